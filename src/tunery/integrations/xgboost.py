"""A callback that reports, pauses and resumes an XGBoost training."""

from typing import Any

import xgboost
from xgboost.callback import EarlyStopping, LearningRateScheduler, TrainingCallback

from tunery.integrations._training import Training, is_in_trial, locals_of
from tunery.integrations._versions import require_supported
from tunery.worker import calls

__all__ = ["TuneryCallback"]

require_supported(xgboost)

_EARLY_STOPPING_STATE = ("stopping_history", "best_scores", "current_rounds")


class TuneryCallback(TrainingCallback):  # type: ignore[misc]
    """Reports each boosting round as a step, and pauses and resumes the training.

    It takes no arguments. Metrics are named `SET-METRIC`, such as `valid-rmse`. A trial's
    `restore()` returns its `Booster`. Outside a sweep, the callback does nothing.

    Example:
        ```python
        from tunery.integrations.xgboost import TuneryCallback

        def train(config):
            evals = [(valid_set, "valid")]
            xgboost.train(config, train_set, 100, evals=evals, callbacks=[TuneryCallback()])

        tn.run(train, space, minimize="valid-rmse", trials=20, max_steps=100)
        ```
    """

    def __init__(self) -> None:
        super().__init__()
        self._rounds: _Rounds | None = None

    def before_training(self, model: Any) -> Any:
        if not is_in_trial():
            return model
        call = locals_of(xgboost.train, xgboost.cv)
        container = locals_of(xgboost.callback.CallbackContainer.before_training)["self"]
        # Run last, so that a checkpoint includes what the other callbacks did in its round.
        container.callbacks = [*(each for each in container.callbacks if each is not self), self]
        self._rounds = _Rounds(model, container, call["num_boost_round"])
        return self._rounds.model

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        return self._rounds is not None and not self._rounds.begin()

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if self._rounds:
            self._rounds.end(has_ended=False)
        # Never stop here. `cv` would mistake that for early stopping, and look for its best round.
        return False

    def after_training(self, model: Any) -> Any:
        rounds, self._rounds = self._rounds, None
        # A callback that stops the training hides that round from those after it.
        if rounds and rounds.is_in_round:
            rounds.end(has_ended=True)
        return model


class _Rounds:
    """Reports the boosting rounds of one training, and counts them over all attempts."""

    def __init__(self, model: Any, container: Any, total: int) -> None:
        self.model = model
        self.is_in_round = False
        self._container = container
        self._total = total
        self._training = Training()
        if self._training.checkpoint:
            self._resume(self._training.saved)

    def begin(self) -> bool:
        """Begin a round. Return False if the training is over."""
        self.is_in_round = not self._training.is_over
        return self.is_in_round

    def end(self, has_ended: bool) -> None:
        """Report the round. `has_ended` says that another callback has stopped the training."""
        self.is_in_round = False
        is_cv, training = self._container.is_cv, self._training
        metrics = {
            f"{data}-{name}": values[-1][0] if is_cv else values[-1]
            for data, log in self._container.history.items()
            for name, values in log.items()
        }
        training.report(
            metrics,
            # XGBoost counts from 0 again in each attempt.
            has_ended=has_ended or training.step + 1 >= self._total,
            extra_state=None if is_cv else self._extra_state,
            state=None if is_cv else self.model,
        )

    def _extra_state(self) -> dict[str, Any]:
        return {
            "history": self._container.history,
            "patience": [
                {name: getattr(stopper, name) for name in _EARLY_STOPPING_STATE}
                for stopper in self._callbacks(EarlyStopping)
            ],
        }

    def _resume(self, saved: dict[str, Any]) -> None:
        """Restore the booster, its history, and the early stopping and learning rate callbacks."""
        restored, done = calls.restore(), self._training.step
        if calls.trial().changed:
            self.model.load_model(restored.save_raw())  # Load the trees, keep the new parameters.
        else:
            self.model = restored
        self.model.set_param("seed", self._training.new_seed())
        self._container.history.update(saved["history"])
        for stopper, state in zip(self._callbacks(EarlyStopping), saved["patience"], strict=False):
            vars(stopper).update(state, starting_round=self.model.num_boosted_rounds())
        for schedule in self._callbacks(LearningRateScheduler):
            rate_after = schedule.learning_rates
            self.model.set_param("learning_rate", rate_after(done - 1))
            schedule.learning_rates = lambda round, at=rate_after: at(round + done)

    def _callbacks(self, kind: type) -> list[Any]:
        return [each for each in self._container.callbacks if isinstance(each, kind)]
