"""Holds what the callbacks of all frameworks share: choosing metrics, and reporting a model."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tunery.tune import session
from tunery.tune.checkpoint import Checkpoint

Names = str | Sequence[str] | Mapping[str, str] | None
"""The metrics to report: all, some by name, or the framework's name for each of Tune's."""


def pairs_of(names: Names, known: Mapping[str, Any]) -> Mapping[str, str]:
    """Return the framework's name for each metric to report."""
    if isinstance(names, Mapping) and names:
        return names
    return {name: name for name in ([names] if isinstance(names, str) else names or known)}


def chosen(names: Names, known: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics to report, by Tune's names."""
    return {name: known[theirs] for name, theirs in pairs_of(names, known).items()}


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def report(metrics: dict[str, Any], filename: str, save: Callable[[str], object] | None) -> None:
    """Report metrics, with a checkpoint if there is a `save` that writes the model to a path."""
    if save is None:
        session.report(metrics)
        return
    with tempfile.TemporaryDirectory() as folder:
        save(os.path.join(folder, filename))
        session.report(metrics, checkpoint=Checkpoint(folder))


class BoosterCallback:
    """Reports each round of boosting, with a checkpoint every `frequency` rounds and at the end."""

    CHECKPOINT_NAME: str

    def __init__(
        self,
        metrics: Names = None,
        filename: str | None = None,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    ) -> None:
        self._names, self._filename = metrics, filename or self.CHECKPOINT_NAME
        self._frequency, self._saves_at_end = frequency, checkpoint_at_end
        self._postprocess = results_postprocessing_fn or dict

    def _is_due(self, rounds: int) -> bool:
        return bool(self._frequency) and rounds % self._frequency == 0

    def _report(self, known: Mapping[str, Any], model: Any, saves: bool) -> None:
        metrics = self._postprocess(chosen(self._names, known)) if known else {}
        # The model of a cross-validation can't be saved.
        report(metrics, self._filename, getattr(model, "save_model", None) if saves else None)
