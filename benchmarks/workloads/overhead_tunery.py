"""One overhead workload on Tunery. Arguments: the workload, the set-up and the number of trials."""

import sys
import time
from typing import Any

import tunery as tn

Config = dict[str, Any]


def empty(config: Config) -> float:
    return config["x"]


def empty_with_numpy(config: Config) -> float:
    import numpy  # noqa: F401

    return config["x"]


def empty_with_sklearn(config: Config) -> float:
    import sklearn.neural_network  # noqa: F401

    return config["x"]


def reports(config: Config) -> None:
    for _ in tn.steps():
        tn.report({"loss": 1.0})


def first_trial(config: Config) -> dict[str, float]:
    return {"loss": 0.0, "began": time.time()}


workload, setup, trials = sys.argv[1:]
began = time.perf_counter()
sweep = tn.run(
    globals()[workload],
    {"x": tn.Float(0, 1)},
    minimize="loss",
    search="random",
    scheduler="asha" if workload == "reports" else "fifo",
    trials=int(trials),
    max_steps=500 if workload == "reports" else None,
    workers=2,
    reuse=setup == "reuse",
    path="sweep",
    quiet=True,
)
seconds = time.perf_counter() - began

assert [trial.status for trial in sweep.trials] == ["completed"] * int(trials)
print(sweep.trials[0].metrics["began"] if workload == "first_trial" else seconds)
