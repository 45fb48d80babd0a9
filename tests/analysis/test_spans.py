"""`tn.span` in a trial, in a callback, beside a sweep and outside one."""

import threading

import pytest
from traces import trace_of

import tunery as tn
from tunery.model import facts
from tunery.record.reader import RecordReader

from support.project import wait_until

SECRET = "hunter2-hunter2"
WORK = """
    import os, sys, threading, time
    from concurrent.futures import ThreadPoolExecutor
    import tunery as tn

    def load(part):
        with tn.span("load", part=part, blob="x" * 100_000):
            pass

    def train(config):
        time.time = lambda: 0.0
        with ThreadPoolExecutor(3, "loader") as pool:
            list(pool.map(load, range(3)))
        with tn.span("outer", name="n", url=os.environ["MY_TOKEN"], password="abc") as outer:
            with tn.span("inner", loss=float("nan")):
                pass
            outer.set_attribute("rank", tn.trial().rank)
            try:
                with tn.span("broken"):
                    raise KeyError(os.environ["MY_TOKEN"])
            except KeyError:
                pass
            tn.report({"loss": 1}, state=1)

    if __name__ == "__main__":
        train({})
"""


def recorded(folder, kind):
    found = []
    RecordReader(folder).replay(found.append)
    return [fact for fact in found if isinstance(fact, kind)]


@pytest.mark.parametrize(
    ("target", "replicas"), [("work.py:train", 2), (tn.Command("python work.py"), 1)]
)
def test_spans_nest_under_their_attempt(project, monkeypatch, capsys, target, replicas):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    project.write("work.py", WORK)
    options = {"resources": {"replicas": replicas}, "workers": 1, "path": "sweep", "quiet": True}
    tn.run(target, {"x": 1}, minimize="loss", **options)

    events = trace_of("sweep", capsys)
    for rank in range(replicas):
        lane = {e["name"]: e for e in events if e["thread"] == f"local {rank + 1}"}
        assert lane["inner"]["inside"] == ["trial 1", "outer"]
        assert lane["inner"]["args"] == {"trial": 1, "loss": None}
        hidden = {"url": "[hidden]", "password": "[hidden]"}
        assert lane["outer"]["args"] == {"trial": 1, "name": "n", "rank": rank, **hidden}
        assert lane["broken (failed)"]["args"]["error"] == "KeyError: '[hidden]'"
        loads = [e for e in events if e["thread"].startswith(f"local {rank + 1}: loader_")]
        assert sorted(e["args"]["part"] for e in loads) == [0, 1, 2]
    (save,) = (e for e in events if e["cat"] == "save")
    assert (save["inside"], save["args"]["step"]) == (["trial 1"], 1)
    assert SECRET.encode() not in (project / "sweep/sweep.db").read_bytes()


def test_a_tight_loop_is_thinned_out_and_bad_input_is_refused(project):
    def train(config):
        with tn.span("loop"):
            for number in range(30_000):
                with tn.span(f"item {number}"):
                    pass
        refusals = []
        for name, value in ((7, 1), ("a", object()), ("a", "x" * 2_000_000)):
            try:
                tn.span(name, value=value)
            except tn.TuneryError as error:
                refusals.append(str(error))
        tn.note(refusals=refusals)
        with tn.span("last"):
            tn.stop()

    (trial,) = tn.run(train, {"x": 1}, path="sweep", quiet=True).trials

    spans = recorded(project / "sweep", facts.Timed)
    names = [span.name for span in spans]
    assert 1000 < len(spans) < 5000
    assert "loop" in names
    assert names.count("from here on, most short spans are left out") == 1
    assert not any(span.error for span in spans)
    causes = ("name must be text", "the record can't hold", "a span may hold 1 MB")
    assert all(map(str.__contains__, trial.notes["refusals"], causes))
    assert len(trial.notes["refusals"]) == 3


def test_outside_a_sweep_a_span_does_nothing_and_loads_nothing(project):
    code = (
        "import sys, tunery as tn\n"
        "with tn.span('a', x=object()) as span: span.set_attribute('y', 1)\n"
        "print([name for name in sys.modules if 'msgspec' in name or 'recorder' in name])"
    )
    assert project.python("-c", code).stdout == "[]\n"


def test_spans_beside_a_sweep_and_in_its_callbacks(project, capsys):
    has_timed = threading.Event()

    class Timing(tn.Callback):
        def on_sweep_start(self, sweep):
            with tn.span("callback"):
                pass
            has_timed.set()

    def train(config):
        threading.Event().wait()

    sweep = tn.start(train, {"x": 1}, path="sweep", callbacks=[Timing()], quiet=True)
    try:
        wait_until(has_timed.is_set)
        first, second = tn.span("first").__enter__(), tn.span("second").__enter__()
        wait_until(lambda: recorded(project / "sweep", facts.Timed))
        first.__exit__(None, None, None)
        wait_until(lambda: len(recorded(project / "sweep", facts.Timed)) == 2)
        second.__exit__(None, None, None)
        wait_until(lambda: len(recorded(project / "sweep", facts.Timed)) == 3)
        events = trace_of("sweep", capsys)
    finally:
        sweep.stop()

    assert {event["name"]: event["thread"] for event in events} == {
        "trial 1 (running)": "local 1",
        "callback": "beside the sweep: tunery-callbacks",
        "first": "beside the sweep",
        "second": "beside the sweep (2)",
    }


def test_an_oracle_commits_spans_with_its_next_call(project, capsys):
    oracle = tn.Oracle({"x": [1, 2]}, minimize="loss", path="sweep")
    while trial := oracle.ask():
        with pytest.raises(ZeroDivisionError), tn.span("train", trial=trial.id):
            1 / 0  # noqa: B018
        oracle.tell(trial.id, {"loss": 1})
    with tn.span("too late"):
        pass

    spans = [e for e in trace_of("sweep", capsys) if e["cat"] == "span"]
    assert [(e["name"], e["args"]["trial"]) for e in spans] == [
        ("train (failed)", n) for n in (1, 2)
    ]
