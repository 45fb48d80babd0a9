"""Provides the helpers and constants of Ray Tune that programs commonly import."""

import os
from enum import IntEnum

from tunery.tune._configs import flattened as flatten_dict
from tunery.tune.sample import merged as merge_dicts

__all__ = [
    "DEFAULT_RESULTS_DIR",
    "DONE",
    "SHOULD_CHECKPOINT",
    "TIMESTEPS_TOTAL",
    "TIME_TOTAL_S",
    "TRAINING_ITERATION",
    "Verbosity",
    "flatten_dict",
    "merge_dicts",
]

DEFAULT_RESULTS_DIR = os.environ.get("TUNE_RESULT_DIR") or os.path.expanduser("~/ray_results")
DONE = "done"
SHOULD_CHECKPOINT = "should_checkpoint"
TIME_TOTAL_S = "time_total_s"
TIMESTEPS_TOTAL = "timesteps_total"
TRAINING_ITERATION = "training_iteration"


class Verbosity(IntEnum):
    """The values of `verbose`. Tunery shows its progress at every value but the first."""

    V0_MINIMAL = 0
    V1_EXPERIMENT = 1
    V2_TRIAL_NORM = 2
    V3_TRIAL_DETAILS = 3
