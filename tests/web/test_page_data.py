"""The data for the dashboard's page, and the report's file. Testing the page needs a browser."""

import json
import math
import re
import time
from types import SimpleNamespace

import pytest

import tunery as tn
from tunery.cli.main import main
from tunery.web import page_cache, page_cells, page_data, page_trial
from tunery.web.page_data import changes_of
from tunery.web.page_paces import Paces
from tunery.web.registry import SweepRegistry
from tunery.web.report import report_of

from support import filter_cases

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
    assert not update.keys() & {"about", "parameters"}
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
    history = page_trial.history(open_sweep, trial)
    later, thinned = (page_trial.curve_in(history, "loss", *given) for given in ([2], [0, 2]))
    assert [point[:2] for point in later] == [(2, "Infinity"), (3, "NaN")]
    assert [point[:2] for point in thinned] == [(1, 3.0), (3, "NaN")]


def test_parameters_are_described_with_their_ranges_and_conditions(oracle):
    lr, kind, width, fixed = changes_of(SweepRegistry(oracle.sweep.path).get())["parameters"]
    assert (lr["low"], lr["high"], lr["log"], lr["when"]) == (1e-4, 1, True, "")
    assert (kind["choices"], fixed["kind"]) == (SPACE["kind"], "constant")
    assert (width["name"], width["when"]) == ("head.width", "kind is a and lr > 0.01")


def test_a_parameter_that_an_edit_has_fixed_keeps_its_scale(oracle):
    sweep = SweepRegistry(oracle.sweep.path).get()
    oracle.ask()
    sweep.remote.update(None, None, {"lr": 0.1})
    lr, *_, fixed = changes_of(sweep)["parameters"]
    assert (lr["kind"], lr["entry"], lr["log"], fixed["kind"]) == ("fixed", "0.1", True, "constant")


def test_the_entry_of_a_drawn_parameter_lacks_its_inferred_condition(tmp_path):
    def drawing(config):
        is_sgd = tn.suggest("optimizer", ["adam", "sgd"]) == "sgd"
        yield 1, {"loss": tn.suggest("momentum", tn.Float(0, 1)) if is_sgd else 1}

    tn.simulate(drawing, minimize="loss", search="random", trials=12, seed=0, path=tmp_path)
    _, momentum = changes_of(SweepRegistry(tmp_path).get())["parameters"]
    assert momentum["when"] == "optimizer is sgd"
    assert list(json.loads(momentum["entry"])) == ["float"]


def test_the_analysis_is_cached_while_a_live_sweep_changes(oracle):
    def tell(count):
        for _ in range(count):
            trial = oracle.ask()
            oracle.tell(trial.id, trial.config["lr"])

    open_sweep = SweepRegistry(oracle.sweep.path).get()
    tell(1)
    assert open_sweep.analyses.get("importance") == {"result": [[]], "stale": False}
    open_sweep.analyses._cached["importance"]._wait_until = math.inf
    tell(19)
    assert open_sweep.analyses.get("importance") == {"result": [[]], "stale": True}
    oracle.close()
    [shares] = open_sweep.analyses.get("importance")["result"]
    assert dict(shares) == oracle.sweep.importance()


def test_a_report_holds_the_sweep_and_no_value_can_end_its_script(tmp_path, capsys):
    options = {"minimize": "loss", "max_steps": 9, "scheduler": "asha", "search": "random"}
    sweep = tn.simulate(curve, SPACE, **options, trials=20, seed=0, path=tmp_path / "runs/one")
    file = tmp_path / "report.html"
    assert main(["report", str(sweep.path), "-o", str(file)]) == 0
    text = file.read_text()
    assert text.count("</script>") == text.count("<script") == 3
    assert str(tmp_path) not in text

    [data] = json.loads(re.search(r'id="data">(.*?)</script>', text)[1])
    state, leads = data["changes"]["state"], data["changes"]["leads"]
    assert state["rungs"] == [1, 3]
    assert state["best"]["id"] == leads[-1][1] == sweep.best.id
    assert state["savings"]["ran"] == sum(trial.step for trial in sweep.trials)
    assert {row["values"]["kind"] for row in data["changes"]["trials"]} == set(SPACE["kind"])
    [(_, points)] = data["trials"][str(sweep.best.id)]["curves"]
    # Each step takes a second.
    assert points == [[e["step"], e["metrics"]["loss"], e["step"]] for e in sweep.best.history]

    for folder, output, cause in [
        (tmp_path / "nowhere", file, "there is no sweep"),
        (sweep.path, sweep.path / "sweep.db", "sweep's own files"),
    ]:
        assert main(["report", str(folder), "-o", str(output)]) == 2
        assert cause in capsys.readouterr().err
    assert file.read_text() == text


def test_a_report_hides_secrets_in_notes_and_in_every_copy_of_a_config(tmp_path, monkeypatch):
    secret, named = "correct-horse-battery", "staple-4711-staple"
    monkeypatch.setenv("MY_TOKEN", secret)
    tn.simulate(curve, {"lr": [0.1]}, minimize="loss", path=tmp_path)
    sweep = SweepRegistry(tmp_path).get()
    sweep.annotation_folder().set_note(1, f"it needs {secret}", "")
    with sweep.source.reading() as sweep_state:  # An earlier release recorded such a value.
        sweep_state.trial(1).config["api_key"] = named
        sweep_state.paths["api_key",] = None
        sweep_state.spec.space["api_key"] = named
    text = report_of([sweep])
    assert "it needs [hidden]" in text
    assert (secret in text, named in text) == (False, False)


def test_the_filter_answers_each_shared_case(tmp_path):
    sweep = filter_cases.make_sweep(tmp_path)
    answers = [(where, page_cells.matching(sweep, where)) for where, _ in filter_cases.MATCHES]
    assert answers == filter_cases.MATCHES
    for where, message in filter_cases.MISTAKES:
        with pytest.raises(tn.TuneryError, match=f"^{re.escape(message)}"):
            page_cells.matching(sweep, where)


def test_cells_are_exact_and_come_only_for_the_trials_that_changed(oracle):
    first, second = oracle.ask().id, oracle.ask().id
    oracle.report(first, {"loss": 1.0, "count": 2**60 + 1})
    sweep, names = SweepRegistry(oracle.sweep.path).get(), ["metrics.count", "metrics.late"]
    whole = page_cells.cells_of(sweep, names, 0)
    assert whole["cells"] == [[{"$number": str(2**60 + 1)}, None], [None, None]]
    oracle.report(second, {"loss": 1.0, "late": math.nan})
    update = page_cells.cells_of(sweep, names, whole["version"])
    assert (update["ids"], update["cells"]) == ([second], [[None], [{"$number": "NaN"}]])


def test_the_failures_count_every_trial_and_list_the_attempts_that_were_retried(tmp_path):
    seen = set()

    def failing(config):
        if (number := config["number"]) or number not in seen:
            seen.add(number)
            raise ValueError("x" * number)
        yield 1, {"loss": 1}

    options = {"minimize": "loss", "search": "grid", "retries": 1, "abort_after": 0}
    tn.simulate(failing, {"number": list(range(111))}, **options, path=tmp_path)
    *failed, retried = changes_of(SweepRegistry(tmp_path).get())["state"]["failures"]
    assert sum(cause["count"] for cause in failed) == 110
    assert "10 rarer causes" in [cause["reason"] for cause in failed]
    assert (retried["kind"], retried["count"]) == ("retried", 1)


def test_a_trials_pace_allows_for_bursts_of_reports_and_for_starting_up():
    paces = Paces()

    def launch(trial, time):
        paces.launch(SimpleNamespace(trial=trial, time=time))

    launch(1, 0)
    assert paces.of(1) == {"heard": 0, "usual": None, "limit": None}
    for moment in (300, 300.1, 300.2, 360.2, 360.3, 360.4):
        paces.report(SimpleNamespace(trial=1, time=moment))
    assert paces.of(1) == pytest.approx({"heard": 360.4, "usual": 60, "limit": 240})
    launch(2, 400)
    assert paces.of(2) == {"heard": 400, "usual": 300, "limit": 1200}


def test_trials_dont_seem_silent_after_the_machine_has_slept(oracle, monkeypatch):
    trial, sweep = oracle.ask().id, SweepRegistry(oracle.sweep.path).get()
    later = SimpleNamespace(time=lambda: time.time() + 3600, time_ns=time.time_ns)
    monkeypatch.setattr(page_cache, "time", later)
    assert changes_of(sweep)["now"] > 3000
    oracle.report(trial, 1.0)
    changes = changes_of(sweep)
    assert changes["now"] - changes["trials"][0]["pace"]["heard"] < 600


def test_sweeps_are_found_in_nested_folders_but_not_behind_links_or_in_other_sweeps(tmp_path):
    for name in ("a", "a/earlier/1", "b/c/d", "b/tunery-runs/e", ".git/f", "node_modules/g"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "sweep.db").touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(tmp_path / ".git/f")
    assert SweepRegistry(tmp_path).names() == ["a", "b/c/d", "b/tunery-runs/e", "linked"]
