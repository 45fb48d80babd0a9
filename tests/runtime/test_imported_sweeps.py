"""Trials from another tool become a sweep that can be read, extended and learned from."""

from dataclasses import replace

import pytest

import tunery as tn
from tunery.cli.main import main
from tunery.model.spec import Objective
from tunery.runtime.importing import ImportedReport, ImportedTrial, SweepWriter, import_trials

AIM = [Objective("value", "minimize")]
UNIT = {"float": [0, 1]}


def past(index, **changes):
    x = index / 10
    reports = [ImportedReport(step, {"value": (x - 0.35) ** 2 + 1 - step / 2}) for step in (1, 2)]
    times = {"started": 1e9 + 60 * index, "ended": 1e9 + 60 * index + 90}
    return replace(
        ImportedTrial(f"t{index}", "completed", {"x": x}, {"x": UNIT}, reports, **times), **changes
    )


def drawing(config):
    loss = (tn.suggest("x", tn.Float(0, 1)) - 0.35) ** 2
    for step in (1, 2, 3, 4):
        yield 1, {"loss": loss + 1 - step / 4}


def test_every_kind_of_trial_reads_back(tmp_path, capsys):
    (checkpoint := tmp_path / "theirs").mkdir()
    trials = [
        past(3, notes={"owner": "me", "model": object()}, checkpoint=checkpoint),
        past(3, key="again"),
        past(4, status="stopped", reason="was pruned", reports=past(4).reports[:1]),
        past(5, status="failed", reason="ValueError", error="Traceback", reports=()),
        ImportedTrial("queued", "pending", {"x": 0.9}),
    ]
    folder = tmp_path / "sweep"
    assert import_trials(folder, AIM, trials) == (5, 0, 0)
    sweep = tn.load(folder)
    assert [(t.status, t.config["x"]) for t in sweep.trials] == [
        (t.status, t.config["x"]) for t in trials
    ]
    assert (sweep.best.id, sweep.best.checkpoint) == (1, checkpoint)
    assert (sweep.best.notes["owner"], sweep.best.restore()) == ("me", None)
    assert [entry["time"] for entry in sweep.best.history] == [45, 90]
    output = ["-o", str(tmp_path / "out")]
    for words in (["status"], ["explain"], ["show", "1"], ["timeline"], ["export", *output]):
        assert main([words[0], str(folder), *words[1:]]) == 0, capsys.readouterr().err

    extended = tn.simulate(drawing, minimize="loss", trials=12, keep=0, path=folder)
    assert (extended.trials[4].status, extended.trials[4].config) == ("completed", {"x": 0.9})
    assert [trial.attempts for trial in extended.trials[:4]] == [1] * 4
    assert checkpoint.exists()


def test_importing_again_adds_only_what_is_new(tmp_path):
    unfinished = [past(0), past(1, status="failed"), ImportedTrial("t2", "pending", {"x": 0.2})]
    import_trials(tmp_path, AIM, unfinished)
    assert import_trials(tmp_path, AIM, unfinished) == (0, 0, 3)
    assert import_trials(tmp_path, AIM, map(past, range(4))) == (1, 2, 1)
    tn.simulate(drawing, minimize="loss", trials=6, max_steps=4, path=tmp_path)
    assert import_trials(tmp_path, AIM, map(past, range(5))) == (1, 0, 4)
    trials = tn.simulate(drawing, minimize="loss", trials=9, max_steps=4, path=tmp_path).trials
    imported = [trial for trial in trials if trial.origin == "imported"]
    assert [t.score for t in imported] == [past(n).reports[1].metrics["value"] for n in range(5)]
    assert len(trials) == 9


@pytest.mark.parametrize("space", [None, {"x": tn.Float(0, 1)}])
@pytest.mark.parametrize("was_declared", [False, True])
@pytest.mark.parametrize("max_steps", [None, 4])
def test_imported_scores_guide_the_search(space, was_declared, max_steps, tmp_path):
    trials = [past(index, **{"domains": {}} if was_declared else {}) for index in range(11)]
    import_trials(tmp_path, AIM, trials, {"x": tn.Float(0, 1)} if was_declared else None)
    options = {"minimize": "loss", "trials": 15, "max_steps": max_steps, "seed": 0}
    new = tn.simulate(drawing, space, path=tmp_path, **options).trials[11:]
    assert len(new) == 4
    assert min(abs(trial.config["x"] - 0.35) for trial in new) < 0.03


@pytest.mark.parametrize("search", ["auto", "grid"])
def test_an_imported_config_is_not_run_again(search, tmp_path):
    import_trials(tmp_path, AIM, [past(1), past(2)])
    space = {"x": [0.1, 0.2, 0.3]}
    sweep = tn.simulate(drawing, space, minimize="loss", search=search, path=tmp_path)
    assert [trial.config["x"] for trial in sweep.trials] == [0.1, 0.2, 0.3]


def test_a_command_extends_it_even_after_a_first_try_that_failed(project):
    import_trials(project / "sweep", AIM, map(past, range(3)))
    flags = ["--space", "{x: {float: [0, 1]}}", "--minimize", "loss", "--path", "sweep"]
    flags += ["--workers", "1", "--abort-after", "1", "--search", "sobol"]
    flags += ["--command", "sh train.sh {x}"]
    project.write("train.sh", "exit 1")
    assert main(["run", *flags]) == 1
    project.write("train.sh", 'echo "loss=$1"')
    assert main(["run", *flags, "--trials", "6"]) == 0
    assert [trial.status for trial in tn.load(project / "sweep").trials[4:]] == ["completed"] * 2


def test_it_serves_as_a_warm_start(tmp_path):
    import_trials(tmp_path, AIM, map(past, (0, 3, 9)))
    for space in (None, {"x": tn.Float(0, 1)}):
        sweep = tn.simulate(drawing, space, minimize="loss", trials=1, warm_start=tmp_path)
        assert sweep.best.config == {"x": 0.3}


def test_another_objective_is_refused(tmp_path):
    import_trials(tmp_path, AIM, [past(0)])
    with pytest.raises(tn.TuneryError, match="another objective"):
        import_trials(tmp_path, [Objective("value", "maximize")], [past(1)])
    with pytest.raises(tn.TuneryError, match="its objective is minimize value"):
        tn.simulate(drawing, maximize="loss", path=tmp_path)
    assert len(tn.load(tmp_path).trials) == 1


def test_an_open_writer_is_read_live_and_takes_any_domain(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", secret := "a1B2c3D4e5F6g7H8")
    with SweepWriter(tmp_path, AIM) as writer:
        for value, domain in ((0.5, UNIT), (secret, {"choice": [secret]}), (1, {"int": [2, 1]})):
            writer.draw(
                id := writer.create(f"trial {len(writer.sweep_state.trials)}"), "x", value, domain
            )
            writer.commit()
            assert tn.load(tmp_path).trials[-1].status == "running"
            writer.end(id, "completed", result={"value": id})
        with pytest.raises(tn.TuneryError):
            SweepWriter(tmp_path, AIM)
    assert [trial.config["x"] for trial in tn.load(tmp_path).trials] == [0.5, "[hidden]", 1]
    assert secret.encode() not in (tmp_path / "sweep.db").read_bytes()


@pytest.mark.parametrize("was_declared", [False, True])
def test_a_fresh_run_of_an_imported_trial_has_its_very_values(was_declared, tmp_path):
    config = {"model": {"x": 7.0}} if was_declared else {"model.x": 7.0}
    domains = {} if was_declared else {"model.x": {"float": [0, 9]}}
    space = {"model": {"x": tn.Float(0, 9)}}
    import_trials(
        tmp_path, AIM, [past(0, config=config, domains=domains)], space if was_declared else None
    )

    def curve(config):
        yield 1, {"loss": tn.suggest("model.x", tn.Float(0, 1))}

    options = {"minimize": "loss", "trials": 1, "confirm": {"top": 1, "seeds": 2}}
    sweep = tn.simulate(curve, None if was_declared else space, path=tmp_path, **options)
    assert [trial.score for trial in sweep.trials[1:]] == [7.0, 7.0]
