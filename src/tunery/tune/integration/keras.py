"""Provides Ray Tune's callbacks for Keras."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from keras.callbacks import Callback

from tunery.tune._refusals import UsageError
from tunery.tune.integration._reporting import Names, chosen, listed, report

__all__ = ["ReportCheckpointCallback", "TuneReportCallback", "TuneReportCheckpointCallback"]

_PHASES = ("epoch", "train", "test", "predict", "train_batch", "test_batch", "predict_batch")
_HOOKS = [f"{phase}_{edge}" for phase in _PHASES for edge in ("begin", "end")]

Hooks = str | list[str]


class ReportCheckpointCallback(Callback):  # type: ignore[misc]
    """Reports the logs at some hooks, and at those of `checkpoint_on` also saves the model."""

    _filename = "model.keras"

    def __init__(
        self,
        checkpoint_on: Hooks = "epoch_end",
        report_metrics_on: Hooks = "epoch_end",
        metrics: Names = None,
    ) -> None:
        super().__init__()
        self._names = metrics
        self._hooks = {*listed(checkpoint_on), *listed(report_metrics_on)}
        self._saves_every = dict.fromkeys(listed(checkpoint_on), 1)
        self._calls: Counter[str] = Counter()
        for hook in self._hooks.difference(_HOOKS):
            raise UsageError(f"Keras has no hook `on_{hook}`. Use one such as `epoch_end`.")

    def _handle(self, logs: dict[str, Any], when: str) -> None:
        self._calls[when] += 1
        saves = when in self._saves_every and self._calls[when] % self._saves_every[when] == 0
        report(chosen(self._names, logs), self._filename, self.model.save if saves else None)


def _method_for(hook: str) -> Callable[..., None]:
    def method(self: Any, *arguments: Any, logs: dict[str, Any] | None = None) -> None:
        if hook in self._hooks:
            given = (each for each in (logs, *arguments) if isinstance(each, dict))
            self._handle(next(given, {}), hook)

    return method


for _hook in _HOOKS:
    setattr(ReportCheckpointCallback, f"on_{_hook}", _method_for(_hook))


class TuneReportCheckpointCallback(ReportCheckpointCallback):
    """Takes the arguments above, or `filename`, `frequency` and `on` as before Ray 2.7."""

    def __init__(
        self,
        metrics: Names = None,
        filename: str = "model.keras",
        frequency: int | list[int] = 1,
        on: Hooks = "epoch_end",
        *,
        checkpoint_on: Hooks | None = None,
        report_metrics_on: Hooks | None = None,
    ) -> None:
        saving = on if checkpoint_on is None else checkpoint_on
        super().__init__(saving, on if report_metrics_on is None else report_metrics_on, metrics)
        every = frequency if isinstance(frequency, list) else [frequency] * len(listed(saving))
        self._filename, self._saves_every = filename, dict(zip(listed(saving), every, strict=True))


class TuneReportCallback(ReportCheckpointCallback):
    """Reports the logs, and saves nothing."""

    def __init__(self, metrics: Names = None, on: Hooks = "epoch_end") -> None:
        super().__init__([], on, metrics)
