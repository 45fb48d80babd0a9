"""The data for the dashboard's page, and the report's file. Testing the page needs a browser."""

import json
import math
import re

import pytest

import tunery as tn
from tunery.cli.main import main
from tunery.web import page_data
from tunery.web.page_data import changes_of
from tunery.web.registry import SweepRegistry

SPACE = {
    "lr": tn.Float(1e-4, 1, log=True),
    "kind": ["a", "</script>"],
    "head": {"when": {"kind": "a"}, "width": tn.Int(1, 9, when="lr > 0.01")},
    "fixed": 3,
}


def curve(config):
    for step in range(1, 10):
        yield 1, {"loss": config["lr"] + 1 / step}


@pytest.fixture
def oracle(tmp_path):
    with tn.Oracle(SPACE, minimize="loss", search="random", path=tmp_path / "sweep") as oracle:
        yield oracle


def test_an_update_has_only_what_changed(oracle):
    first, second, third = (oracle.ask().id for _ in range(3))
    oracle.tell(first, 2.0)
    open_sweep = SweepRegistry(oracle.sweep.path).get()
    whole = changes_of(open_sweep)
    assert [row["status"] for row in whole["trials"]] == ["completed", "running", "running"]
    assert list(changes_of(open_sweep, whole["cursor"])) == ["cursor", "now"]
    bars = page_data.timeline_of(open_sweep)

    oracle.tell(second, 1.0)
    update = changes_of(open_sweep, whole["cursor"])
    assert "about" not in update
    assert [(row["id"], row["scores"]) for row in update["trials"]] == [(second, [1.0])]
    assert [lead[1:] for lead in update["leads"]] == [(second, 1.0)]
    assert [bar[3] for bar in page_data.timeline_of(open_sweep, bars["next"])["bars"]] == [second]

    # No fact names the third, but it no longer shows as running.
    oracle.close()
    last = changes_of(open_sweep, update["cursor"])
    assert [(row["id"], row["status"] == "running") for row in last["trials"]] == [(third, False)]
    for cursor in ("nonsense", "a.b.1", "a.b.-1"):
        assert len(changes_of(open_sweep, cursor)["trials"]) == 3


def test_nan_is_sent_as_text_and_a_curve_can_start_at_a_step(oracle):
    trial = oracle.ask().id
    for step, loss in enumerate([3.0, math.inf, math.nan], 1):
        oracle.report(trial, {"loss": loss}, step=step)
    open_sweep = SweepRegistry(oracle.sweep.path).get()
    assert changes_of(open_sweep)["trials"][0]["scores"] == ["NaN"]
    history = page_data.history(open_sweep, trial)
    assert page_data.curve_in(history, "loss", 2) == [(2, "Infinity"), (3, "NaN")]
    assert page_data.curve_in(history, "loss", most=2) == [(1, 3.0), (3, "NaN")]


def test_parameters_are_described_with_their_ranges_and_conditions(oracle):
    lr, kind, width, fixed = changes_of(SweepRegistry(oracle.sweep.path).get())["about"][
        "parameters"
    ]
    assert (lr["low"], lr["high"], lr["log"], lr["when"]) == (1e-4, 1, True, "")
    assert (kind["choices"], fixed["kind"]) == (SPACE["kind"], "constant")
    assert (width["name"], width["when"]) == ("head.width", "kind is a and lr > 0.01")


def test_the_analysis_is_cached_while_a_live_sweep_changes(oracle):
    def tell(count):
        for _ in range(count):
            trial = oracle.ask()
            oracle.tell(trial.id, trial.config["lr"])

    open_sweep = SweepRegistry(oracle.sweep.path).get()
    tell(1)
    assert open_sweep.cache.findings.of(open_sweep.source)["importance"] == []
    open_sweep.cache.findings._wait_until = math.inf
    tell(19)
    assert open_sweep.cache.findings.of(open_sweep.source) == {
        "importance": [],
        "advice": [],
        "stale": True,
    }
    oracle.close()
    assert (
        dict(open_sweep.cache.findings.of(open_sweep.source)["importance"])
        == oracle.sweep.importance()
    )


def test_a_report_holds_the_sweep_and_no_value_can_end_its_script(tmp_path, capsys):
    options = {"minimize": "loss", "max_steps": 9, "scheduler": "asha", "search": "random"}
    sweep = tn.simulate(curve, SPACE, **options, trials=20, seed=0, path=tmp_path / "runs/one")
    file = tmp_path / "report.html"
    assert main(["report", str(sweep.path), "-o", str(file)]) == 0
    text = file.read_text()
    assert text.count("</script>") == text.count("<script") == 3
    assert str(tmp_path) not in text

    data = json.loads(re.search(r'id="data">(.*?)</script>', text)[1])
    state, leads = data["changes"]["state"], data["changes"]["leads"]
    assert state["rungs"] == [1, 3]
    assert state["best"]["id"] == leads[-1][1] == sweep.best.id
    assert state["savings"]["ran"] == sum(trial.step for trial in sweep.trials)
    assert {row["values"]["kind"] for row in data["changes"]["trials"]} == set(SPACE["kind"])
    [(_, points)] = data["trials"][str(sweep.best.id)]["curves"]
    assert points == [[entry["step"], entry["metrics"]["loss"]] for entry in sweep.best.history]

    tn.simulate(curve, SPACE, **options, trials=1, path=tmp_path / "runs/other")
    for folder, output, cause in [
        (tmp_path / "runs", file, "Did you mean"),
        (tmp_path / "nowhere", file, "there is no sweep"),
        (sweep.path, sweep.path / "sweep.db", "sweep's own files"),
    ]:
        assert main(["report", str(folder), "-o", str(output)]) == 2
        assert cause in capsys.readouterr().err
    assert file.read_text() == text
