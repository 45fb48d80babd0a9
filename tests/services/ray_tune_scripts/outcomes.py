"""Runs small experiments whose outcome is certain, on whatever `import ray` gives.

The arguments are a name for the results, the address of a Ray with one CPU or "local", and the
experiments to run, by default all.
"""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch
from ray.tune.stopper import TrialPlateauStopper

# These differ from run to run. Ray's tables also turn the objects in a config into JSON.
UNSTEADY = ("time", "date", "pid", "hostname", "node_ip", "trial_id", "logdir", "experiment_tag")
OBJECTS = ("config/b", "config/kind")
LOSSES = [5.0, 2.0, 4.0, 3.0, 3.0, 3.0, 3.0]


class Model:
    pass


def train(config, scale):
    start = 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            start = int(Path(folder, "step").read_text())
    for step in range(start + 1, len(LOSSES) + 1):
        if step == config.get("fails_at") and (not start or config.get("always")):
            raise KeyError("no such column")
        metrics = {"loss": LOSSES[step - 1] * scale + config["a"], "eval": {"step": step}}
        if step % 2:
            tune.report(metrics)
            continue
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


class Counter(tune.Trainable):
    def setup(self, config):
        self.total = 0

    def step(self):
        self.total += self.config["a"]
        return {"loss": -self.total, "timesteps_this_iter": 10, "done": self.total >= 9}

    def save_checkpoint(self, folder):
        Path(folder, "step").write_text(str(self.iteration))

    def reset_config(self, config):
        self.total = 0
        return True


def steady(row):
    return {
        name: f"{value:.9g}" if isinstance(value, float) else repr(value)
        for name, value in sorted(row.items())
        if value is not None and value == value and name not in OBJECTS
        if not any(word in name.replace("timesteps", "") for word in UNSTEADY)
    }


def step_of(checkpoint):
    return checkpoint and [Path(checkpoint.path).name, Path(checkpoint.path, "step").read_text()]


def outcome(name, trainable, space, run=None, **tuning):
    grid = tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(metric="loss", mode="min", reuse_actors=True, **tuning),
        run_config=tune.RunConfig(
            name=name, storage_path=os.path.abspath(output), verbose=0, **run or {}
        ),
    ).fit()
    paths = [result.path for result in grid]
    scopes = ("last", "all", "avg", "last-5-avg")
    return {
        "trials": [
            {
                "metrics": steady(result.metrics),
                "history": [steady(row) for row in result.metrics_dataframe.to_dict("records")],
                "latest": step_of(result.checkpoint),
                "kept": [[step_of(c), m["loss"]] for c, m in result.best_checkpoints],
                "on_disk": sorted(path.name for path in Path(result.path).glob("checkpoint_*")),
                "is_key_error": isinstance(result.error, KeyError),
            }
            for result in grid
        ],
        "best": [paths.index(grid.get_best_result(scope=scope).path) for scope in scopes],
        "table": [steady(row) for row in grid.get_dataframe().to_dict("records")],
        "table of best": [steady(r) for r in grid.get_dataframe("loss", "min").to_dict("records")],
        "counts": [len(grid), grid.num_terminated, grid.num_errors],
    }


def draw(trial):
    if trial.suggest_categorical("kind", ["flat", "deep"]) == "deep":
        trial.suggest_int("net/layers", 2, 5)
    trial.suggest_float("a", 0, 1)
    return {"fixed": [1, 2]}


output, address, *names = sys.argv[1:]
ray.init(**{"num_cpus": 1} if address == "local" else {"address": address})
function = tune.with_parameters(train, scale=2)
mixed = {
    "b": tune.grid_search([(1, 2), None]),
    "a": tune.grid_search([0, 1]),
    "net": {"rate": tune.loguniform(1e-3, 1), "sizes": [tune.randint(1, 9), 7]},
    "kind": tune.choice([Model, "text"]),
    "round": tune.quniform(0, 1, 0.25),
    "even": tune.qrandint(2, 10, 2),
    "twice": tune.sample_from(lambda spec: 2 * spec.config.even),
}
best_two = tune.CheckpointConfig(2, "loss", "min")
# Ray starts a process for each experiment, which takes seconds. So some check several things.
experiments = {
    "grid": partial(
        outcome,
        "grid",
        function,
        mixed,
        {"stop": {"eval/step": 3}},
        num_samples=2,
        search_alg=BasicVariantGenerator([{"a": 5}], random_state=3),
    ),
    "checkpoints": partial(
        outcome,
        "checkpoints",
        function,
        {"a": 0, "always": True, "fails_at": tune.grid_search([0, 4])},
        {"checkpoint_config": best_two},
    ),
    "retry": partial(
        outcome,
        "retry",
        function,
        {"a": 0, "fails_at": 4},
        {"failure_config": tune.FailureConfig(1)},
    ),
    "asha": partial(
        outcome,
        "asha",
        function,
        {"a": tune.grid_search([3, 1, 2, 0, 4])},
        scheduler=ASHAScheduler(max_t=6, reduction_factor=2),
    ),
    "class": partial(
        outcome,
        "class",
        Counter,
        {"a": tune.grid_search([1, 3])},
        {
            "stop": {"timesteps_total": 50},
            "checkpoint_config": tune.CheckpointConfig(
                checkpoint_frequency=2, checkpoint_at_end=True
            ),
        },
    ),
    "optuna_and_stopper": partial(
        outcome,
        "optuna_and_stopper",
        function,
        {},
        {"stop": TrialPlateauStopper("loss", num_results=2, grace_period=1)},
        num_samples=4,
        search_alg=ConcurrencyLimiter(OptunaSearch(draw, "loss", "min", seed=1), 1),
    ),
}
outcomes = {name: experiments[name]() for name in names or experiments}
Path(f"{output}.json").write_text(json.dumps(outcomes, indent=1))
ray.shutdown()
