"""Provides Ray Tune's callbacks for LightGBM."""

import os
from typing import Any

from lightgbm import Booster

from tunery.tune.checkpoint import Checkpoint
from tunery.tune.integration._reporting import BoosterCallback, Names

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]


class TuneReportCheckpointCallback(BoosterCallback):
    """Reports metrics such as `eval-binary_error` after each round, and saves the model."""

    CHECKPOINT_NAME = "model.txt"

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> Any:
        """Load the model that this callback has saved."""
        return Booster(model_file=os.path.join(checkpoint, filename))

    def __call__(self, env: Any) -> None:
        known: dict[str, float] = {}
        for data, metric, value, _, *deviation in env.evaluation_result_list:
            if deviation and deviation[0] is not None:  # It is the mean of a cross-validation.
                known |= {f"{data}-{metric}-mean": value, f"{data}-{metric}-stdv": deviation[0]}
            else:
                known[f"{data}-{metric}"] = value
        rounds = env.iteration + 1
        is_last = self._saves_at_end and rounds == env.end_iteration
        self._report(known, env.model, saves=is_last or self._is_due(rounds))


class TuneReportCallback(TuneReportCheckpointCallback):
    """Reports metrics after each round, and saves nothing."""

    def __init__(self, metrics: Names = None, results_postprocessing_fn: Any = None) -> None:
        super().__init__(metrics, None, 0, False, results_postprocessing_fn)
