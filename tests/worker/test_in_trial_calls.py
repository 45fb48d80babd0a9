"""What `tn.report`, `tn.steps` and the other in-trial calls do, inside and outside a sweep."""

import json
import math
import random
import shutil
from fractions import Fraction

import pytest
from function_sweeps import run, run_one, steps_of

import tunery as tn

pytestmark = pytest.mark.usefixtures("project")


def test_steps_reports_and_the_state_at_max_steps():
    def train(config):
        model = tn.restore() or []
        for step in tn.steps(99):
            model.append(tn.trial().step)
            tn.report({"speed": 10 * step})
            tn.report({"loss": config["x"] / step}, state=model)
        tn.note(after_loop=True, same_config=tn.config() == config)

    trial = run_one(train, max_steps=2)

    assert (trial.status, trial.score, trial.restore()) == ("completed", 0.5, [1, 2])
    assert steps_of(trial) == [(1, {"speed": 10, "loss": 1}), (2, {"speed": 20, "loss": 0.5})]
    assert trial.notes == {"after_loop": True, "same_config": True}


def test_outside_the_loop_only_the_objective_advances_the_step():
    def train(config):
        tn.report({"loss": 3})
        tn.report({"speed": 1})
        tn.report({"loss": 2})
        tn.report({"loss": 1}, step=7.5)
        return 0.25

    trial = run_one(train)

    assert [step for step, _ in steps_of(trial)] == [1, 2, 7.5]
    assert (trial.score, trial.step) == (0.25, 7.5)


@pytest.mark.parametrize(("max_steps", "expected"), [(None, [2, 3, 4]), (3, [2, 3])])
def test_reports_after_the_loop_go_on_from_its_end_but_not_past_max_steps(max_steps, expected):
    def train(config):
        for step in tn.steps(3):
            if step == 2:
                tn.report({"loss": 3})
        tn.report({"loss": 2})
        tn.report({"loss": 1})

    trial = run_one(train, max_steps=max_steps)

    assert ([step for step, _ in steps_of(trial)], trial.score) == (expected, 1)


def test_a_loop_of_the_users_own_ends_at_max_steps():
    def train(config):
        model = []
        while True:
            model.append(0)
            tn.report({"loss": len(model)}, state=model)

    trial = run_one(train, max_steps=3)

    assert (trial.status, trial.step, trial.restore()) == ("completed", 3, [0, 0, 0])


def test_returned_values_and_numpy_scalars():
    def train(config):
        import numpy as np

        return [
            1,
            np.float32(0.5),
            np.array([2.0]),
            Fraction(1, 4),
            {"loss": np.int64(3), "ok": np.bool_(True), "each": np.arange(2), "name": "a"},
        ][config["x"]]

    trials = run(train, {"x": [0, 1, 2, 3, 4]}).trials

    assert [trial.score for trial in trials] == [1, 0.5, 2, 0.25, 3]
    assert json.dumps(trials[-1].metrics) == '{"loss": 3, "ok": true, "each": [0, 1], "name": "a"}'


def test_each_mistake_fails_its_trial_with_the_fix():
    mistakes = {
        "must be a dict": lambda: tn.report(0.5),
        "must be one number": lambda: tn.report({"loss": "low"}),
        "a model goes in `state=`": lambda: tn.report({"loss": 1, "model": object()}),
        "a report may hold 1 MB": lambda: tn.report({"loss": 1, "text": "x" * 1_000_001}),
        "may hold 1 MB": lambda: {"loss": 1, "text": "x" * 1_000_001},
        "hold 1 MB": lambda: tn.note(text="x" * 1_000_001),
        "Steps can't go back": lambda: [tn.report({"loss": 1}, step=step) for step in (2, 1)],
        "step must be a number": lambda: tn.report({"loss": 1}, step="one"),
        "has no end": lambda: tn.steps(),
        "needs a whole number": lambda: tn.steps(2.5),
        "returned a tuple": lambda: (1, 2),
        "Did you mean 'los'": lambda: {"los": 1},
        "or use `save=`": lambda: tn.report({"loss": 1}, state=(n for n in ())),
        "`save` must be a function": lambda: tn.report({"loss": 1}, save="model.pt"),
    }

    def train(config):
        return mistakes.get(config["x"], lambda: {"loss": 1, "text": "x" * 900_000})()

    *failed, fine = run(train, {"x": [*mistakes, "none"]}).trials

    for trial in failed:
        assert trial.status == "failed"
        assert trial.config["x"] in trial.reason
    assert len(fine.metrics["text"]) == 900_000


def test_stop_raises_trial_exit_past_except_exception_and_keeps_the_state():
    def train(config):
        tn.report({"loss": 1}, state="model")
        try:
            tn.stop("it diverged")
        except Exception:
            tn.note(seen="Exception")
        except tn.TrialExit:
            tn.note(seen="TrialExit")
        tn.report({"loss": 0})

    trial = run_one(train)

    assert (trial.status, trial.reason, trial.score) == ("stopped", "it diverged", 1)
    assert (trial.notes, trial.restore()) == ({"seen": "TrialExit"}, "model")


def test_a_trial_that_the_scheduler_stops_runs_its_finally_block():
    def train(config):
        try:
            for _ in tn.steps():
                tn.report({"loss": config["x"]})
        finally:
            tn.note(cleaned=True)

    sweep = run(train, {"x": list(range(9))}, max_steps=9, scheduler="asha")

    last = sweep.trials[-1]
    assert (last.status, last.notes) == ("stopped", {"cleaned": True})
    assert last.step < 9


def test_tn_trial_describes_the_running_trial():
    def train(config):
        trial = tn.trial()
        (trial.dir / "mine").write_text(str(trial.id))
        tn.note(fixed=[trial.step, trial.checkpoint, trial.changed, trial.rank, trial.replicas])
        tn.note(dir=trial.dir, seeded=random.random() == random.Random(trial.seed).random())
        return trial.seed

    sweep = run(train, {"x": [1, 2]})

    assert len({trial.score for trial in sweep.trials}) == 2
    for trial in sweep.trials:
        assert trial.notes["fixed"] == [0, None, {}, 0, 1]
        assert trial.notes["seeded"]
        assert (sweep.path / trial.notes["dir"] / "mine").read_text() == str(trial.id)


@pytest.mark.parametrize(
    ("score", "expected", "step"), [("last", 5, 3), ("best", 1, 2), ("mean", 3, 3)]
)
def test_the_score_and_its_checkpoint(score, expected, step):
    def train(config):
        for step, loss in zip(tn.steps(), [3, 1, 5], strict=True):
            tn.report(
                {"loss": loss}, save=lambda to, step=step: (to / "step").write_text(f"{step}")
            )

    trial = run_one(train, score=score, max_steps=3)

    assert (trial.score, (trial.checkpoint / "step").read_text()) == (expected, str(step))
    assert trial.restore() is None
    shutil.rmtree(trial.checkpoint)
    with pytest.raises(tn.TuneryError, match=r"trial 1's checkpoint, .* has been removed"):
        trial.restore()


def test_the_best_step_is_saved_when_its_state_comes_in_a_later_report():
    def train(config):
        for step, loss in zip(tn.steps(), [math.nan, 3, 1, 5], strict=True):
            tn.report({"loss": loss})
            tn.report({"speed": 1}, state=step)

    trial = run_one(train, score="best", max_steps=4)

    assert (trial.score, trial.restore()) == (1, 3)


def test_shared_arrays_are_mapped_and_writes_stay_in_their_trial():
    import numpy as np

    data = tn.share({"rows": np.ones(100_000), "columns": np.ones((3, 2), order="F"), "name": "a"})

    def train(config):
        rows = data.get()["rows"]
        total = rows.sum() + data.get()["columns"].sum()
        rows[:] = 0
        base = rows
        while isinstance(base, np.ndarray):
            base = base.base
        return {"loss": total, "held_by": type(base.obj).__name__}

    for trial in run(train, {"x": [1, 2]}).trials:
        assert trial.metrics == {"loss": 100_006, "held_by": "mmap"}


def test_outside_a_sweep_the_calls_do_nothing_and_load_nothing_heavy(project):
    script = """
import sys
before = set(sys.modules)
import tunery as tn
assert (tn.restore(), tn.config(), list(tn.steps(3))) == (None, {}, [1, 2, 3])
assert (tn.trial().checkpoint, tn.trial().step, tn.share(7).get()) == (None, 0, 7)
tn.report({"loss": 1}, state=1, save=print), tn.note(a=1), tn.stop("why")
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert project.python("-c", script).stdout == "tunery\n"
    assert not list(project.folder.iterdir())


def test_a_trial_holds_none_of_the_engine_and_no_heavy_library():
    def train(config):
        import sys

        tn.report({"loss": 1, "modules": list(sys.modules)}, state=1)

    loaded = set(run_one(train).metrics["modules"])

    assert not loaded & {"numpy", "rich", "psutil", "sqlite3", "tunery.runtime", "tunery.engine"}
