"""The base class of the built-in loggers, and what they share."""

import json
import math
import zlib
from collections.abc import Callable
from typing import Any

from tunery.callbacks.base import Callback
from tunery.callbacks.events import EventTranslator
from tunery.model.values import Json, Metrics, flatten
from tunery.results.trial import Trial

_SCORE = "tunery/score"

_LONGEST_NAME = 240
_LARGEST_STEP = 2**63 - 2


class Logger(Callback):
    """It imports its library only in the callbacks' thread, since that takes seconds."""

    translator: EventTranslator

    def __init__(self) -> None:
        self._last: dict[int, dict[str, float]] = {}

    def log(self, trial: Trial, numbers: dict[str, float]) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Called when no event is waiting."""

    def on_trial_report(self, trial: Trial, metrics: dict[str, Any]) -> None:
        numbers = _numbers(metrics)
        self._last.setdefault(trial.id, {}).update(numbers)
        self.log(trial, numbers)

    def on_trial_start(self, trial: Trial) -> None:
        self._last[trial.id] = _numbers(trial.metrics)

    def log_outcome(self, trial: Trial) -> None:
        """The score, and what a function returned after its reports."""
        last = self._last.pop(trial.id, {})
        final = _numbers({**trial.metrics, _SCORE: trial.score})
        # By `repr`, under which NaN is itself.
        self.log(trial, {k: v for k, v in final.items() if repr(v) != repr(last.get(k))})

    def parameters_of(self, trial: Trial) -> dict[str, Json]:
        """As recorded, so that a class is its import path."""
        sweep_state = self.translator.sweep_state
        return flatten(sweep_state.trial(trial.id).config, sweep_state.paths)

    @property
    def sweep_name(self) -> str:
        """With part of the sweep's id, since `fresh` starts another in the same folder."""
        folder = self.translator.folder
        return f"{folder.name if folder else 'simulation'}-{self.translator.sweep_state.sweep[:6]}"


class CleanNames:
    """Names in the form that a tool takes. Two that would become one are kept apart."""

    def __init__(self, clean: Callable[[str], str]) -> None:
        self._clean = clean
        self._given: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        if name not in self._given:
            cleaned = self._clean(name[:_LONGEST_NAME])
            if cleaned in self._given.values():
                cleaned += f"_{zlib.crc32(name.encode()):08x}"
            self._given[name] = cleaned
        return self._given[name]


def as_text(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


def whole_step(step: float) -> int:
    return min(math.ceil(step), _LARGEST_STEP)


def _numbers(metrics: Metrics) -> dict[str, float]:
    return {name: float(v) for name, v in metrics.items() if isinstance(v, int | float)}
