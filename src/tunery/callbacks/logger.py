"""The base class of the built-in TensorBoard and MLflow loggers, and their shared helpers."""

import json
import math
import zlib
from collections.abc import Callable
from typing import Any

from tunery.callbacks.base import Callback
from tunery.callbacks.events import EventTranslator
from tunery.model.values import Json, Metrics, flatten
from tunery.results.trial import Trial

_SCORE_METRIC = "tunery/score"

_LONGEST_NAME = 240
_LARGEST_STEP = 2**63 - 2


class Logger(Callback):
    """A callback that sends the trials' numeric metrics to a tracking tool.

    A subclass imports its library only in the callbacks' thread, since the import takes seconds.
    """

    translator: EventTranslator
    """The source of the sweep's state. The dispatcher sets it before the first event."""

    def __init__(self) -> None:
        self._last_logged: dict[int, dict[str, float]] = {}

    def log(self, trial: Trial, numbers: dict[str, float]) -> None:
        """Log these metrics at the trial's current step."""
        raise NotImplementedError

    def flush(self) -> None:
        """Send anything that is buffered. The dispatcher calls this when no event is waiting."""

    def on_trial_report(self, trial: Trial, metrics: dict[str, Any]) -> None:
        numbers = _numbers(metrics)
        self._last_logged.setdefault(trial.id, {}).update(numbers)
        self.log(trial, numbers)

    def on_trial_start(self, trial: Trial) -> None:
        self._last_logged[trial.id] = _numbers(trial.metrics)

    def log_outcome(self, trial: Trial) -> None:
        """Log an ended trial's score, and any metrics that it returned after its last report."""
        last = self._last_logged.pop(trial.id, {})
        final = _numbers({**trial.metrics, _SCORE_METRIC: trial.score})
        # Compare by `repr`, so that NaN equals NaN.
        self.log(trial, {k: v for k, v in final.items() if repr(v) != repr(last.get(k))})

    def parameters_of(self, trial: Trial) -> dict[str, Json]:
        """Return the trial's parameters by dotted name, as recorded. A class is its import path."""
        sweep_state = self.translator.sweep_state
        return flatten(sweep_state.trial(trial.id).config, sweep_state.paths)

    @property
    def sweep_name(self) -> str:
        """The sweep's name in the tool.

        It includes part of the sweep's id, since `fresh` starts another sweep in the same folder.
        """
        folder = self.translator.folder
        return f"{folder.name if folder else 'simulation'}-{self.translator.sweep_state.sweep[:6]}"


class CleanNames:
    """A mapping from names to the form that a tool accepts.

    If two names would get the same form, the second gets a checksum as a suffix.
    """

    def __init__(self, clean: Callable[[str], str]) -> None:
        self._clean = clean
        self._cleaned: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        if name not in self._cleaned:
            cleaned = self._clean(name[:_LONGEST_NAME])
            if cleaned in self._cleaned.values():
                cleaned += f"_{zlib.crc32(name.encode()):08x}"
            self._cleaned[name] = cleaned
        return self._cleaned[name]


def as_text(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


def whole_step(step: float) -> int:
    """Round a step up to a 64-bit whole number, which is what both tools need."""
    return min(math.ceil(step), _LARGEST_STEP)


def _numbers(metrics: Metrics) -> dict[str, float]:
    return {name: float(v) for name, v in metrics.items() if isinstance(v, int | float)}
