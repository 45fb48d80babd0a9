"""Provides Ray Tune's callbacks for XGBoost."""

import os
from typing import Any

from xgboost import Booster
from xgboost.callback import TrainingCallback

from tunery.tune.checkpoint import Checkpoint
from tunery.tune.integration._reporting import BoosterCallback, Names

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]


class TuneReportCheckpointCallback(BoosterCallback, TrainingCallback):  # type: ignore[misc]
    """Reports metrics such as `eval-logloss` after each round, and saves the model."""

    CHECKPOINT_NAME = "model.ubj"
    _unsaved: dict[str, Any] | None = None
    """The latest round's metrics, if that round has no checkpoint."""

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> Any:
        """Load the model that this callback has saved."""
        return Booster(model_file=os.path.join(checkpoint, filename))

    def after_iteration(self, model: Any, epoch: int, evals_log: dict[str, Any]) -> bool:
        known = {
            f"{data}-{metric}": values[-1]
            for data, metrics in evals_log.items()
            for metric, values in metrics.items()
        }
        self._unsaved = None if self._is_due(epoch + 1) else known
        self._report(known, model, saves=self._unsaved is None)
        return False

    def after_training(self, model: Any) -> Any:
        if self._saves_at_end and self._unsaved is not None:
            self._report(self._unsaved, model, saves=True)
        return model


class TuneReportCallback(TuneReportCheckpointCallback):
    """Reports metrics after each round, and saves nothing."""

    def __init__(self, metrics: Names = None, results_postprocessing_fn: Any = None) -> None:
        super().__init__(metrics, None, 0, False, results_postprocessing_fn)
