"""One pausing workload on Tunery. Arguments: the workload and the set-up."""

import sys

from pausing_training import MAX_STEPS, PBT_INTERVAL, TRIALS, WORKERS, Attempt

import tunery as tn

SCHEDULERS = {
    "pbt": {"name": "pbt", "hyperparam_mutations": ["x"], "perturbation_interval": PBT_INTERVAL},
    "hyperband": "hyperband",
}


def train(config: dict[str, float]) -> None:
    attempt = Attempt(config["x"], tn.restore())
    for _ in tn.steps():
        tn.report(attempt.train(), state=attempt.state)


workload, setup = sys.argv[1:]
sweep = tn.run(
    train,
    {"x": tn.Float(0, 1)},
    minimize="loss",
    search="random",
    scheduler=SCHEDULERS[workload],
    trials=TRIALS[workload],
    max_steps=MAX_STEPS[workload],
    workers=WORKERS,
    reuse=setup == "reuse",
    path="sweep",
    quiet=True,
)
assert {trial.status for trial in sweep.trials} <= {"completed", "stopped"}
