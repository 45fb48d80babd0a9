"""`optimize(..., workers=N)`: real trials in worker processes, served by the caller's study."""

import json
import signal
import threading
from functools import partial
from pathlib import Path

import optuna as real
import pytest

import tunery as tn
import tunery.optuna as optuna
from tunery.optuna._outer_state import changed_variables

from support.optuna_studies import assert_mirrors, outcomes, training
from support.project import wait_until


def test_one_worker_gives_optunas_trials(project):
    studies = [
        module.create_study(
            sampler=real.samplers.TPESampler(seed=1, n_startup_trials=4),
            pruner=real.pruners.MedianPruner(n_startup_trials=2),
        )
        for module in (real, optuna)
    ]
    studies[0].optimize(training, n_trials=8, catch=ArithmeticError)
    # With `storage`, trials take the route that they take to a cluster.
    studies[1].optimize(training, n_trials=8, catch=ArithmeticError, workers=1, storage="shared")
    assert outcomes(studies[0]) == outcomes(studies[1])
    assert {"COMPLETE", "PRUNED", "FAIL"} == {trial.state.name for trial in studies[1].trials}
    assert_mirrors(studies[1].sweep, studies[1])


def test_a_script_uses_its_study_its_objects_and_its_errors_in_workers(project):
    project.write(
        "tune.py",
        """
        import json, os, signal, time, warnings
        from pathlib import Path
        import tunery.optuna as optuna

        warnings.simplefilter("ignore")

        class Diverged(Exception):
            def __init__(self, step, loss):
                super().__init__(f"at step {step}")
                self.loss = loss

        class Model:
            pass

        choices, seen, ended = [Model(), lambda: 1, Model], [], []

        def objective(trial):
            assert isinstance(trial, optuna.Trial)
            choice = trial.suggest_categorical("choice", choices)
            assert any(choice is one for one in choices)
            seen.append(x := trial.suggest_float("x", 0, 1))
            print("training", x, flush=True)
            trial.set_user_attr("model", Model())
            trial.set_user_attr("pid", os.getpid())
            if trial.number == 0:
                while len(study.trials) < 2:  # This is the caller's study, and not a copy.
                    time.sleep(0.01)
            if trial.number == 1 and not Path("killed").exists():
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if trial.number == 2:
                raise Diverged(3, 9.5)
            if trial.number == 3:
                trial.study.stop()
            return x

        study = optuna.create_study(path="run")
        callbacks = [lambda _, trial: ended.append(trial)]
        study.optimize(objective, workers=2, catch=Diverged, callbacks=callbacks)
        assert len(ended) == len(study.trials) >= 4
        assert [t.number for t in study.trials if t.state.name != "COMPLETE"] == [2]
        assert isinstance(study.best_trial.user_attrs["model"], Model)
        assert os.getpid() not in [t.user_attrs["pid"] for t in study.trials]
        print(json.dumps([t.params["x"] for t in study.trials]))
        """,
    )
    result = project.python("tune.py")
    xs, trials = json.loads(result.stdout), tn.load("run").trials
    assert "The objective changes `seen`" in result.stderr
    assert [trial.config["x"] for trial in trials] == xs
    assert (project / "run/trials/2/log.txt").read_text().count(f"training {xs[1]}") == 2
    assert "Diverged: at step 3" in trials[2].reason


def test_an_uncaught_error_of_the_last_trials_reaches_the_caller(project):
    study = optuna.create_study()
    with pytest.raises(FileNotFoundError, match="missing"):
        study.optimize(lambda trial: Path("missing.csv").read_text(), n_trials=2, workers=2)
    assert {trial.status for trial in study.sweep.trials} == {"failed"}


def test_ctrl_c_ends_the_workers_and_fails_their_trials(project):
    project.write(
        "tune.py",
        """
        import time
        from pathlib import Path
        import tunery.optuna as optuna

        def objective(trial):
            Path(f"began-{trial.number}").touch()
            time.sleep(600)

        study = optuna.create_study(path="run")
        try:
            study.optimize(objective, workers=2)
        except KeyboardInterrupt:
            print([trial.state.name for trial in study.trials])
        """,
    )
    process = project.spawn("tune.py")
    wait_until(lambda: len(list(project.folder.glob("began-*"))) == 2)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[0] == "['FAIL', 'FAIL']\n"
    assert [trial.status for trial in tn.load("run").trials] == ["failed", "failed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "1 or more"),
        ({"executor": "slurn", "workers": 1}, "slurm"),
        ({"resources": {"replicas": 2}}, "one process"),
        ({"workers": 1}, "`lock` is a lock"),
    ],
)
def test_bad_input_is_refused_before_any_trial(project, options, message):
    study, lock = optuna.create_study(), threading.Lock()
    with pytest.raises(tn.TuneryError, match=message):
        study.optimize(lambda trial: lock.locked(), n_trials=1, **options)
    with pytest.raises(TypeError, match="'workers'"):
        study.optimize(training, n_trials=1, worker=2)
    assert study.trials == []


best, history, settings = None, [], {"scale": 2}


class Tuner:
    def __init__(self):
        self.scores, self.calls, self.data = [], 0, [1]

    def __call__(self, trial):
        self.calls += 1
        self.model = self.data[0]
        self.scores.append(self.model)


def remember(score):
    global best
    best = score
    history.append(score)


def reads(trial):
    local = {}
    local["scale"] = settings["scale"]
    local[settings["scale"]] = history
    return sum(history) * settings.get("scale")


def test_changes_to_outer_variables_are_found():
    assert changed_variables(lambda trial: remember(1)) == ["best", "history"]
    assert changed_variables(Tuner()) == ["self.calls", "self.model", "self.scores"]
    assert changed_variables(partial(lambda log, trial: log.append(1), [])) == ["log"]
    assert changed_variables(reads) == changed_variables(training) == []
