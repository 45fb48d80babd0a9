"""Ray Tune programs, of the old API and the new, each with Tunery's import as its first line."""

import json
import signal
import textwrap

import pytest

import tunery as tn

from support.project import wait_until

PRELUDE = """\
import tunery.ray
import functools, json, os, pathlib, random, tempfile
import ray
from ray import air, tune

def show(**values):
    print(json.dumps(values))

def settings(**more):
    return tune.RunConfig(name="e", storage_path="results", verbose=0, **more)
"""


@pytest.fixture(autouse=True)
def home(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder))
    monkeypatch.setenv("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def run(project, source, *arguments):
    """Run a program, and return all that it has passed to `show`."""
    project.write("program.py", PRELUDE + textwrap.dedent(source))
    lines = project.python("program.py", *arguments).stdout.splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}


def test_the_old_api_runs_from_the_command_line_with_no_line_changed(project):
    project.write(
        "training.py",
        """
        import os
        from ray import tune

        def train(config, checkpoint_dir=None, data=None):
            start = int(open(f"{checkpoint_dir}/epoch").read()) + 1 if checkpoint_dir else 0
            for epoch in range(start, 4):
                if epoch == 3 and not start and config["x"] == 2:
                    raise OSError("once")
                with tune.checkpoint_dir(epoch) as folder:
                    open(os.path.join(folder, "epoch"), "w").write(str(epoch))
                tune.report(loss=abs(epoch - 1) + config["x"], start=start, rows=len(data))
            open("own-file", "w").write(tune.get_trial_id())
        """,
    )
    project.write(
        "main.py",
        """
        import os, sys
        from functools import partial
        import ray
        from ray.tune import CLIReporter
        from training import train

        ray.init(num_cpus=8, log_to_driver=False)
        analysis = ray.tune.run(
            partial(train, data=sys.argv[1]),
            config={"x": ray.tune.grid_search([2, 1])},
            resources_per_trial={"cpu": 4, "gpu": 0},
            num_samples=2,
            max_failures=1,
            keep_checkpoints_num=1,
            checkpoint_score_attr="min-loss",
            progress_reporter=CLIReporter(metric_columns=["loss"]),
            name="old",
        )
        best = analysis.get_best_trial("loss", "min", "last")
        assert best.config == {"x": 1} and best.last_result["rows"] == 3
        assert [trial.last_result["start"] for trial in analysis.trials] == [3, 0, 3, 0]
        assert [trial.last_result["training_iteration"] for trial in analysis.trials] == [4] * 4
        assert open(f"{best.logdir}/own-file").read() == best.trial_id
        assert open(os.path.join(best.checkpoint.value, "epoch")).read() == "3"
        assert analysis.get_best_checkpoint(best, "loss", "min").path.endswith("_000001")
        assert sum(name.startswith("checkpoint") for name in os.listdir(best.logdir)) == 2
        again = ray.tune.ExperimentAnalysis("~/ray_results/old")
        assert again.get_best_logdir("loss", "min", scope="all") == best.logdir
        assert list(again.dataframe("loss", "min")["loss"]) == [2, 1, 2, 1]
        assert list(again.trial_dataframes[best.logdir]["config/x"]) == [1] * 4
        """,
    )
    project.python("-m", "tunery.ray", "main.py", "abc")
    assert [t.status for t in tn.load(project / "ray_results/old").trials] == ["completed"] * 4


def test_stop_rules_complete_trials_and_callbacks_see_each_result(project):
    shown = run(
        project,
        """
        import numpy as np
        from ray.air import session
        from ray.tune.stopper import CombinedStopper, MaximumIterationStopper

        class Net:
            pass

        def train(config):
            assert config["net"] is Net and config["sizes"] == (1, 2) and os.environ["SET"] == "1"
            while True:
                session.report({"eval": {"acc": config["x"]}, "matrix": np.eye(2)})

        class Note(tune.Callback):
            seen = []
            def on_trial_result(self, iteration, trials, trial, result, **info):
                self.seen.append([str(trial), result["done"]])
            def on_trial_complete(self, iteration, trials, trial, **info):
                self.seen.append(trial.status)

        class AfterFour(tune.Stopper):
            def stop_all(self):
                return Note.seen.count("TERMINATED") == 4

        ray.init(num_cpus=1, runtime_env={"env_vars": {"SET": "1"}})
        space = {"x": tune.grid_search([1, 2]), "net": Net, "sizes": (1, 2)}
        tuning = tune.TuneConfig(
            metric="eval/acc", mode="max", trial_name_creator=lambda trial: f"x{trial.config['x']}"
        )
        def fit(stop):
            running = settings(stop=stop, callbacks=[Note()])
            tuner = tune.Tuner(train, param_space=space, tune_config=tuning, run_config=running)
            return tuner.fit()

        first = fit({"eval/acc": 2, "training_iteration": 2})
        show(seen=Note.seen, matrix=first.get_best_result().metrics["matrix"].shape)
        show(statuses=[trial.status for trial in tunery.load("results/e").trials])
        tuning.num_samples = -1
        second = fit(CombinedStopper(MaximumIterationStopper(3), AfterFour()))
        show(steps=[result.metrics.get("training_iteration") for result in second])
        show(files=[len(open(f"{r.path}/result.json").readlines()) for r in (*first, *second)])
        """,
    )
    assert shown["seen"] == [["x1", False], ["x1", True], "TERMINATED", ["x2", True], "TERMINATED"]
    assert shown["matrix"] == [2, 2]
    assert shown["statuses"] == ["completed", "completed"]
    assert shown["steps"] == [3, 3]
    # The second experiment has the name of the first, whose files are still where they were.
    assert shown["files"] == [2, 1, 3, 3]
    assert [trial.status for trial in tn.load(project / "results/e").trials] == ["completed"] * 2


def test_checkpoints_hold_what_was_reported_and_callbacks_can_ask_for_them(project):
    shown = run(
        project,
        """
        import time

        def train(config):
            for step in range(config["steps"]):
                pathlib.Path("model").write_text(str(step))
                tune.report({"loss": step}, checkpoint=tune.Checkpoint.from_directory("."))

        class Count(tune.Trainable):
            def setup(self, config):
                self._step = 0
            def step(self):
                self._step += 1
                return {"loss": self._step}
            def save_checkpoint(self, folder):
                pathlib.Path(folder, "model").write_text(str(self._step))

        class Watch(tune.Callback):
            seen = []
            def on_trial_result(self, result, **info):
                result["should_checkpoint"] = result["loss"] % 2 == 0
                time.sleep(0.05)  # A trial that did not wait would get ahead.
            def on_checkpoint(self, checkpoint, **info):
                files = pathlib.Path(checkpoint.path).rglob("*")
                self.seen.append({file.name: file.read_text() for file in files})

        common = {"metric": "loss", "mode": "min", "callbacks": [Watch()], "verbose": 0}
        steps = {"steps": tune.grid_search([3, 0])}
        analysis = tune.run(train, config=steps, keep_checkpoints_num=1, **common)
        show(function=Watch.seen, statuses=[trial.status for trial in analysis.trials])
        Watch.seen = []
        tune.run(Count, stop={"loss": 4}, **common)
        show(asked=Watch.seen)
        """,
    )
    assert shown["function"] == [{"model": "0"}, {"model": "1"}, {"model": "2"}]
    assert shown["statuses"] == ["TERMINATED", "TERMINATED"]
    assert shown["asked"] == [{"model": "2"}, {"model": "4"}]


def test_a_population_shows_one_result_for_each_member(project):
    shown = run(
        project,
        """
        from ray.tune.schedulers import HyperBandScheduler, PopulationBasedTraining
        from ray.tune.schedulers.pb2 import PB2

        class Walk(tune.Trainable):
            def setup(self, config, start):
                self.at = start
            def step(self):
                self.at += self.config["rate"]
                return {"at": self.at, "noise": random.random(), "id": self.trial_id}
            def save_checkpoint(self, folder):
                return {"at": self.at}
            def load_checkpoint(self, state):
                self.at = state["at"]

        def walk(config):
            saved = tune.get_checkpoint()
            at, first = saved.to_dict()["at"] if saved else (0, 1)
            for step in range(first, 7):
                at += config["rate"]
                state = air.Checkpoint.from_dict({"at": (at, step + 1)}) if step % 2 == 0 else None
                name = tune.get_context().get_trial_id()
                tune.report({"at": at, "noise": random.random(), "id": name}, checkpoint=state)

        ray.init(num_cpus=1)
        clock = {"time_attr": "training_iteration", "perturbation_interval": 2, "synch": True}
        pbt = PopulationBasedTraining(hyperparam_mutations={"rate": [1, 2, 3, 4]}, **clock)
        for name, trainable, scheduler in [
            ("class", tune.with_parameters(Walk, start=0), pbt),
            ("function", walk, pbt),
            ("pb2", walk, PB2(hyperparam_bounds={"rate": [1, 4]}, **clock)),
            ("hyperband", tune.with_parameters(Walk, start=0), HyperBandScheduler(max_t=6)),
        ]:
            analysis = tune.run(
                trainable, name, "at", "max", config={"rate": tune.grid_search([1, 2, 4])},
                scheduler=scheduler, stop={"training_iteration": 6}, verbose=0,
            )
            assert all(r["id"] == t.trial_id for t in analysis.trials for r in t.results)
            assert name == "hyperband" or analysis.best_checkpoint.to_dict()
            keys = ("training_iteration", "at", "noise")
            rows = [[[r[key] for key in keys] for r in t.results] for t in analysis.trials]
            show(**{name: rows})
        """,
    )
    for name in ("class", "function", "pb2"):
        assert [[step for step, _, _ in rows] for rows in shown[name]] == [[1, 2, 3, 4, 5, 6]] * 3
        # The slowest walker goes on from where the fastest was after two steps.
        assert shown[name][0][2][1] > 8
        noise = [noise for rows in shown[name] for _, _, noise in rows]
        assert len(set(noise)) == len(noise)
        assert any(trial.parent for trial in tn.load(project / "ray_results" / name).trials)
    assert shown["hyperband"][2][-1][:2] == [6, 24]


RESTORABLE = """
import sys, time

HERE = pathlib.Path.cwd()

def train(config):
    saved = tune.get_checkpoint()
    start = saved.to_dict()["step"] if saved else 0
    for step in range(start + 1, 4):
        if step == 3 and (HERE / "broken").exists():
            if config["x"] == 1:
                raise KeyError("column")
            (HERE / "waiting").touch()
            while (HERE / "broken").exists():
                time.sleep(0.01)
        checkpoint = tune.Checkpoint.from_dict({"step": step})
        tune.report({"loss": step, "start": start}, checkpoint=checkpoint)

ray.init(num_cpus=1)
if tune.Tuner.can_restore("results/e"):
    tuner = tune.Tuner.restore("results/e", train, **{sys.argv[1]: True})
    show(before=[type(result.error).__name__ for result in tuner.get_results()])
else:
    tuner = tune.Tuner(train, param_space={"x": tune.grid_search([1, 2, 3])}, run_config=settings())
results = tuner.fit()
show(ends=[[r.config["x"], r.metrics["start"], r.metrics["training_iteration"]] for r in results])
show(errors=results.num_errors, lengths=[len(result.metrics_dataframe) for result in results])
"""


@pytest.mark.parametrize(
    ("choice", "start"),
    [("resume_errored", 2), pytest.param("restart_errored", 0, marks=pytest.mark.services)],
)
def test_a_killed_experiment_is_restored(project, choice, start):
    project.write("broken", "")
    project.write("program.py", PRELUDE + RESTORABLE)
    first = project.spawn("program.py")
    wait_until((project / "waiting").exists)
    wait_until(lambda: tn.load(project / "results/e").trials[1].checkpoint_step == 2)
    first.send_signal(signal.SIGKILL)
    first.communicate()
    wait_until(lambda: not project.processes())
    (project / "broken").unlink()
    shown = run(project, RESTORABLE, choice)
    assert shown["before"] == ["KeyError", "NoneType"]
    assert shown["ends"] == [[1, start, 3], [2, 2, 3], [3, 0, 3]]
    assert (shown["errors"], shown["lengths"]) == (0, [3, 3, 3])


@pytest.mark.services
def test_searchers_suggest_the_configs_and_hear_the_results(project):
    shown = run(
        project,
        """
        import optuna
        from ray.tune.search import ConcurrencyLimiter, Repeater, Searcher
        from ray.tune.search.optuna import OptunaSearch
        from ray.tune.suggest.hyperopt import HyperOptSearch

        def loss(config):
            return {"loss": (config["x"] - 0.3) ** 2 + config.get("depth", 0)}

        def space(trial):
            if trial.suggest_categorical("kind", ["flat", "deep"]) == "deep":
                trial.suggest_int("depth", 1, 3)
            trial.suggest_float("x", 0, 1)

        class Listed(Searcher):
            told, left = [], [0.3, 1.3]
            def suggest(self, trial_id):
                return {"x": self.left.pop(0)} if self.left else Searcher.FINISHED
            def on_trial_complete(self, trial_id, result=None, error=False):
                self.told.append(result["loss"])

        def configs(search, samples, config=None, **more):
            analysis = tune.run(
                loss, "e", "loss", "min", search_alg=search, num_samples=samples, config=config,
                verbose=0, **more,
            )
            return [trial.config for trial in analysis.trials]

        sampler = lambda: optuna.samplers.TPESampler(n_startup_trials=2, seed=1)
        study = optuna.create_study(sampler=sampler())
        study.optimize(lambda trial: space(trial) or loss(trial.params)["loss"], 5)
        show(expected=[trial.params for trial in study.trials])
        show(optuna=configs(ConcurrencyLimiter(OptunaSearch(space, sampler=sampler()), 1), 5))
        show(names=list(tunery.load("~/ray_results/e").to_pandas().columns))
        show(own=configs(Repeater(Listed("loss", "min"), 2), 9), told=sorted(Listed.told))

        ranges = {"x": tune.uniform(0, 1), "pair": tune.choice([(1, 2)]), "fixed": 3}
        tpe = lambda: HyperOptSearch(points_to_evaluate=[{"x": 0.5}], n_initial_points=2)
        show(tpe=configs(tpe(), 3, ranges), more=configs(tpe(), 5, ranges, resume=True))
        """,
    )
    assert shown["optuna"] == shown["expected"]
    assert {"config.kind", "config.depth", "config.x"} <= set(shown["names"])
    assert [list(c.values()) for c in shown["own"]] == [[0.3, 0], [0.3, 1], [1.3, 0], [1.3, 1]]
    assert shown["told"] == [0, 1]
    assert shown["tpe"][0] == {"x": 0.5, "pair": [1, 2], "fixed": 3}
    assert shown["more"][:3] == shown["tpe"]
    assert len({config["x"] for config in shown["more"]}) == 5


def test_failures_are_results_for_a_tuner_and_errors_for_run(project):
    shown = run(
        project,
        """
        def train(config):
            raise ZeroDivisionError("no")

        results = tune.Tuner(train, tune_config=tune.TuneConfig(num_samples=6)).fit()
        show(errors=[type(error).__name__ for error in results.errors])
        show(text=open(f"{results[0].path}/error.txt").read())
        try:
            tune.run(train, "fast", num_samples=5, fail_fast=True, max_concurrent_trials=1)
        except tune.TuneError:
            show(tried=len(tunery.load("~/ray_results/fast").trials))

        class Broken(tune.Callback):
            def on_trial_result(self, **info):
                raise LookupError("mine")

        try:
            tune.run(lambda config: 1, callbacks=[Broken()])
        except LookupError as error:
            show(raised=str(error))
        """,
    )
    assert shown["errors"] == ["ZeroDivisionError"] * 6
    assert "ZeroDivisionError: no" in shown["text"]
    assert (shown["tried"], shown["raised"]) == (1, "mine")


REFUSED = {
    "import ray.rllib.algorithms": "`ray.rllib` (RLlib)",
    "from ray import data": "`ray.data` (Ray Data)",
    "from ray.train.torch import TorchTrainer": "`ray.train.torch.TorchTrainer`",
    "from ray.tune.search.ax import AxSearch": "`ray.tune.search.ax`",
    "ray.remote(len)": "`ray.remote`",
    "tune.run('PPO')": "'PPO'",
    "tune.run(len, loggers=[])": "`loggers` of tune.run",
    "tune.run(len, storage_path='s3://bucket')": "s3://",
    "tune.run(len, resume='PROMPT')": "'PROMPT'",
    "tune.run(len, resources_per_trial={'cpu': 1, 'extra_cpu': 2})": "`extra_cpu`",
    "tune.run(len, resources_per_trial={'cpu': 1, 'disk': 2})": "needs 2 disk",
    "tune.run(len, checkpoint_freq=1)": "for a Trainable class",
    "tune.run(len, scheduler='asha')": "needs a `metric` and a `mode`",
    "tune.run(lambda config, data: 0)": "missing a required argument: 'data'",
    "tune.with_resources(len, lambda config: {})": "a function as a trial's resources",
    "ray.shutdown(); ray.init(runtime_env={'pip': ['x']})": "`pip`",
    "type('S', (tune.schedulers.FIFOScheduler,), {'on_trial_result': len})": "`on_trial_result`",
    "type('P', (tune.schedulers.PB2,), {'_get_new_config': len})": "`_get_new_config`",
    "type('G', (tune.search.BasicVariantGenerator,), {'next_trial': len})": "`next_trial`",
    "tune.run(type('T', (tune.Trainable,), {'step': len, 'save': len}))": "its own `save`",
    "tune.report({'loss': 1}, checkpoint_dir_name='best')": "`checkpoint_dir_name`",
    "tune.Tuner.restore('nowhere', len)": "there is no experiment",
    "tune.Tuner.restore('past', len, storage_filesystem=len)": "`storage_filesystem`",
    "tune.Tuner.can_restore('past') and tune.Tuner.restore('past', len)": "Ray itself wrote",
    "tune.run(len, 'past', storage_path='.', resume='AUTO')": "Ray itself wrote",
    "tune.run(functools.wraps(tune.with_resources(len, {'disk': 3}))(lambda c: 0))": "needs 3 disk",
}


def test_what_is_not_supported_is_refused_by_name_before_anything_is_written(project):
    project.write("past/experiment_state-2025-01-01_10-00-00.json", "{}")
    shown = run(
        project,
        f"""
        for line in {list(REFUSED)!r}:
            try:
                exec(line)
            except tunery.TuneryError as error:
                show(**{{line: str(error)}})
        """,
    )
    assert {line: text for line, text in REFUSED.items() if text not in shown.get(line, "")} == {}
    assert not (project / "ray_results").exists()
    assert len(list((project / "past").iterdir())) == 1


def test_a_ray_that_is_imported_already_is_left_alone(project):
    project.write("ray/__init__.py", "IS_REAL = True\nis_initialized = lambda: True")
    project.write(
        "program.py",
        """
        import ray
        from tunery import tune

        def train(config):
            import ray
            return {"is_real": ray.IS_REAL}

        assert tune.Tuner(train).fit()[0].metrics["is_real"]
        import tunery.ray
        """,
    )
    errors = project.python("program.py", status=1).stderr
    assert "what its `ray.init` was given does not apply" in errors
    assert "the real Ray has been imported already" in errors


def test_only_a_program_that_asks_for_tune_gets_the_aliases(project):
    lines = [
        "import sys, tunery.cli.import_ray",
        "assert 'tunery.tune' not in sys.modules",
        "from tunery import tune",
        "from ray.tune import Stopper",
        "assert Stopper is tune.Stopper",
    ]
    project.python("-c", "\n".join(lines))
