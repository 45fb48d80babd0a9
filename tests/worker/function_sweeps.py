"""Short ways to run a sweep of a function in the test's own process."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

import tunery as tn

DEFAULTS = {
    "minimize": "loss",
    "search": "grid",
    "scheduler": "fifo",
    "workers": 1,
    "abort_after": 0,
    "quiet": True,
}


def run(target, space=None, **options):
    return tn.run(target, space or {"x": [1]}, **DEFAULTS | options)


def run_one(target, **options):
    (trial,) = run(target, **options).trials
    return trial


@contextmanager
def started(target, space=None, **options):
    sweep = tn.start(target, space or {"x": [1]}, **DEFAULTS | options)
    try:
        yield sweep
    finally:
        sweep.stop()


def steps_of(trial):
    return [(entry["step"], entry["metrics"]) for entry in trial.history]


def log_of(sweep, trial):
    return sweep.path / "trials" / str(trial) / "log.txt"


# For trials


def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.005)


def is_first_time(name):
    is_first = not os.path.exists(name)
    Path(name).touch()
    return is_first


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")
