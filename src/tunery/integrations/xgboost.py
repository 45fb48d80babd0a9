"""A callback for XGBoost."""

from typing import Any

import xgboost
from xgboost.callback import EarlyStopping, LearningRateScheduler, TrainingCallback

from tunery.integrations._training import Training, is_in_trial, locals_of
from tunery.worker import calls

__all__ = ["TuneryCallback"]

_PATIENCE = ("stopping_history", "best_scores", "current_rounds")


class TuneryCallback(TrainingCallback):  # type: ignore[misc]
    """Reports each boosting round as a step, as `SET-METRIC`, and pauses and resumes the training.

    A trial's `restore()` is its `Booster`. Outside a sweep it does nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self._rounds: _Rounds | None = None

    def before_training(self, model: Any) -> Any:
        if not is_in_trial():
            return model
        call = locals_of(xgboost.train, xgboost.cv)
        container = locals_of(xgboost.callback.CallbackContainer.before_training)["self"]
        # Last, so that the others have had their say when a round is saved.
        container.callbacks = [*(each for each in container.callbacks if each is not self), self]
        self._rounds = _Rounds(model, container, call["num_boost_round"])
        return self._rounds.model

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        return self._rounds is not None and not self._rounds.begin()

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if self._rounds:
            self._rounds.end(has_ended=False)
        return False  # `cv` would take a stop here for early stopping's, and seek its best round.

    def after_training(self, model: Any) -> Any:
        rounds, self._rounds = self._rounds, None
        # A callback that stops the training hides that round from those after it.
        if rounds and rounds.is_in_round:
            rounds.end(has_ended=True)
        return model


class _Rounds:
    def __init__(self, model: Any, container: Any, total: int) -> None:
        self.model = model
        self.is_in_round = False
        self._container = container
        self._total = total
        self._training = Training()
        if self._training.checkpoint:
            self._resume(self._training.saved)

    def begin(self) -> bool:
        self.is_in_round = not self._training.is_over
        return self.is_in_round

    def end(self, has_ended: bool) -> None:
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
                {name: getattr(stopper, name) for name in _PATIENCE}
                for stopper in self._callbacks(EarlyStopping)
            ],
        }

    def _resume(self, saved: dict[str, Any]) -> None:
        restored, done = calls.restore(), self._training.step
        if calls.trial().changed:
            self.model.load_model(restored.save_raw())  # The trees, under the new parameters.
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
