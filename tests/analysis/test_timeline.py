"""The timeline that is built from the facts, and its Chrome trace."""

import json

from traces import trace_of

import tunery as tn
from tunery.analysis.timeline import Timeline
from tunery.cli.main import main
from tunery.model import facts
from tunery.model.resources import Allocation, Seat
from tunery.results.opening import open_sweep

from support.project import wait_until
from support.sweeping import COUNTING


def test_pauses_and_transfers_between_machines_are_shown(project, capsys):
    project.write("train.py", COUNTING)
    pbt = {"name": "pbt", "perturbation_interval": 1, "hyperparam_mutations": ["x"]}
    options = {"scheduler": pbt, "max_steps": 3, "trials": 2, "workers": 1, "quiet": True}
    options |= {"listen": "127.0.0.1:0", "storage": str(project / "store"), "path": "sweep"}
    tn.run("train.py:train", {"x": tn.Float(0, 1)}, minimize="loss", **options)

    events = trace_of("sweep", capsys)
    attempts = [e for e in events if e["cat"] == "attempt"]
    assert any(e["name"].endswith("(paused)") for e in attempts)
    moves = [e for e in events if e["cat"] in ("upload", "download")]
    assert {e["thread"] for e in moves} == {"local 1: transfers"}
    assert len([e for e in moves if e["name"] == "upload checkpoint"]) >= 4
    for move in moves:
        own = (e for e in attempts if e["args"]["trial"] == move["args"]["trial"])
        assert any(e["ts"] <= move["ts"] <= move["end"] <= e["end"] for e in own)


def test_lanes_are_reused_and_idle_time_is_counted(project):
    def curve(config):
        return [(config["seconds"], {"loss": 1})]

    tn.simulate(curve, {"seconds": [1, 2, 7]}, search="grid", workers=2, path="sweep")
    timeline = Timeline()
    open_sweep("sweep", timeline.observe)

    assert [(bar.lane, bar.start, bar.end) for bar in timeline.bars] == [
        (0, 0, 1),
        (1, 0, 2),
        (0, 1, 8),
    ]
    assert timeline.idle_share(8) == timeline.idle_share(100) == 6 / 16


def test_a_host_that_has_left_is_not_idle():
    def launched(trial, host, time):
        return facts.Launched(trial, 1, Allocation(1, seats=(Seat(host),)), "", time=time)

    timeline = Timeline()
    for fact in (
        launched(1, "stays", 0),
        launched(2, "goes", 0),
        facts.Ended(1, "completed", "", time=2),
        facts.Left("goes", "it was preempted", grace=30, time=3),
        facts.Ended(2, "interrupted", "", time=4),
        launched(2, "stays", 5),
    ):
        timeline.observe(fact, None)

    assert [(timeline.lanes[bar.lane].label, bar.end, bar.outcome) for bar in timeline.bars] == [
        ("stays 1", 2, "completed"),
        ("goes 1", 4, "interrupted"),
        ("stays 1", None, ""),
    ]
    assert timeline.idle_share(10) == 3 / 14


def test_resizes_are_shown(project, capsys):
    def allocate(trial, room):
        return 1 if trial.step < 2 else 2

    def curve(config):
        return [(1, {"loss": 1})] * 4

    resources = {"gpus": 1, "replicas": [1, 2], "allocate": allocate}
    tn.simulate(curve, {"x": 1}, resources=resources, max_steps=4, workers=2, path="sweep")

    events = trace_of("sweep", capsys)
    assert [e["name"] for e in events] == ["trial 1 (resized)", "trial 1", "trial 1"]
    assert events[0]["args"]["resized to"] == 2


def test_a_crashed_controllers_attempts_are_closed_and_its_record_is_not_overwritten(
    project, capsys
):
    project.write("hang.py", "import time\ndef train(config): time.sleep(600)")
    flags = ("--function", "hang.py:train", "--space", "{x: 1}", "--path", "sweep")
    controller = project.spawn_tunery("run", *flags)
    wait_until(lambda: main(["show", "sweep", "1"]) == 0 and tn.load("sweep").trials[0].attempts)
    controller.kill()
    controller.communicate()
    wait_until(lambda: tn.load("sweep").reason)

    assert [event["name"] for event in trace_of("sweep", capsys)] == ["trial 1 (interrupted)"]
    (project / "link.json").symlink_to("sweep/sweep.db")
    before = (project / "sweep/sweep.db").read_bytes()
    for name in ("link.json", "sweep/sweep.db-wal", "sweep/sweep.lock", "sweep", "no/trace.json"):
        assert main(["timeline", "sweep", "-o", name]) == 2
        assert capsys.readouterr().err.startswith(f"error: -o: {name} ")
    assert (project / "sweep/sweep.db").read_bytes() == before
    for _ in range(2):
        assert main(["timeline", "sweep", "-o", "sweep/trace.json"]) == 0
    assert json.loads((project / "sweep/trace.json").read_text())["traceEvents"]
