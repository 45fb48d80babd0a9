"""A real disk that fills: a small tmpfs, mounted where only this test's processes see it."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.services

TRAIN = """
    import tunery as tn

    def train(config):
        tn.restore()
        if config["fills"] == "log":
            print("x" * 100_000)
        state = bytes(100_000) if config["fills"] == "checkpoint" else None
        tn.report({"loss": config["n"]}, state=state)
"""


@pytest.mark.parametrize("fills", ["record", "log", "checkpoint"])
def test_a_full_disk_halts_the_sweep_cleanly_and_it_resumes(project, fills):
    project.write("train.py", TRAIN)
    project.write(
        "sweep.yaml",
        f"""
        function: train.py:train
        space: {{n: {{int: [1, 100]}}, fills: {fills}}}
        search: grid
        minimize: loss
        keep: all
        path: disk/sweep
        quiet: true
        """,
    )
    tunery = f"{sys.executable} -m tunery"
    script = f"""
        mkdir disk && mount -t tmpfs -o size=700k tmpfs disk || exit 99
        {tunery} run sweep.yaml > /dev/null; echo $? > status
        mount -o remount,size=100m disk
        {tunery} run sweep.yaml > /dev/null && {tunery} trials disk/sweep --json
    """
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert project.lines("status") == ["1"]
    assert "can't go on" in result.stderr
    assert "No space left" in result.stderr or "disk is full" in result.stderr
    assert "Traceback" not in result.stderr
    trials = json.loads(result.stdout)
    assert [(t["status"], t["score"]) for t in trials] == [("completed", n) for n in range(1, 101)]
