"""Reads what `tunery timeline` prints, and checks that its events nest."""

import json
from collections import defaultdict

import pytest

from tunery.cli.main import main


def trace_of(folder, capsys):
    """Return the complete events, each with the names of its process, thread and parents."""
    capsys.readouterr()
    assert main(["timeline", str(folder)]) == 0
    events = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"].endswith("_name")}
    complete, stacks = [e for e in events if e["ph"] == "X"], defaultdict(list)
    for event in complete:
        stack, event["end"] = stacks[event["tid"]], event["ts"] + event["dur"]
        assert type(event["ts"]) is type(event["dur"]) is int
        while stack and stack[-1]["end"] <= event["ts"]:
            stack.pop()
        assert all(outer["ts"] <= event["ts"] <= event["end"] <= outer["end"] for outer in stack)
        event["inside"] = [outer["name"] for outer in stack]
        event["process"], event["thread"] = names[event["pid"]], names[event["tid"]]
        stack.append(event)
    return complete
