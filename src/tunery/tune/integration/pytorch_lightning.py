"""Provides Ray Tune's callbacks for Lightning, under either name of its package."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tunery.tune._refusals import UsageError
from tunery.tune.integration._reporting import Names, listed, pairs_of, report

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_in_use = [name for name in _PACKAGES if name in sys.modules]
_installed = (name for name in _PACKAGES if find_spec(name.partition(".")[0]))
_Callback: Any = import_module(next(iter(_in_use), None) or next(_installed, _PACKAGES[0])).Callback

_HOOKS = [name.removeprefix("on_") for name in vars(_Callback) if name.startswith("on_")]


class TuneReportCheckpointCallback(_Callback):  # type: ignore[misc]
    """Reports logged metrics with a checkpoint, at the hooks that `on` names."""

    def __init__(
        self,
        metrics: Names = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | list[str] = "validation_end",
    ) -> None:
        self._names, self._filename, self._saves = metrics, filename, save_checkpoints
        self._hooks = listed(on)
        for hook in set(self._hooks).difference(_HOOKS):
            raise UsageError(f"Lightning has no hook `on_{hook}`. Change `on`.")

    def _handle(self, trainer: Any, pl_module: Any) -> None:
        known = trainer.callback_metrics
        pairs = pairs_of(self._names, known).items()
        metrics = {name: known[theirs].item() for name, theirs in pairs if theirs in known}
        if metrics and not trainer.sanity_checking:
            report(metrics, self._filename, trainer.save_checkpoint if self._saves else None)


def _method_for(hook: str) -> Callable[..., None]:
    def method(self: Any, trainer: Any, pl_module: Any, *more: Any, **named: Any) -> None:
        if hook in self._hooks:
            self._handle(trainer, pl_module)

    return method


for _hook in _HOOKS:
    setattr(TuneReportCheckpointCallback, f"on_{_hook}", _method_for(_hook))


class TuneReportCallback(TuneReportCheckpointCallback):
    """Reports logged metrics, and saves nothing."""

    def __init__(self, metrics: Names = None, on: str | list[str] = "validation_end") -> None:
        super().__init__(metrics, save_checkpoints=False, on=on)
