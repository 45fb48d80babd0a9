"""Defines Ray Tune's stoppers, which see each result and end a trial or the whole experiment."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np

from tunery.tune._refusals import UsageError, check_mode

__all__ = [
    "CombinedStopper",
    "ExperimentPlateauStopper",
    "FunctionStopper",
    "MaximumIterationStopper",
    "NoopStopper",
    "Stopper",
    "TimeoutStopper",
    "TrialPlateauStopper",
]


class Stopper:
    """The base class of stoppers. Pass one as `stop`."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Return True to end the trial that gave this result."""
        return False

    def stop_all(self) -> bool:
        """Return True to end the experiment."""
        return False

    def _seconds(self) -> float:
        """Return the time after which the experiment ends, even if no trial reports."""
        return math.inf


class NoopStopper(Stopper):
    """Stops nothing."""


class FunctionStopper(Stopper):
    """Ends a trial when `function(trial_id, result)` is true."""

    def __init__(self, function: Callable[[str, dict[str, Any]], bool]) -> None:
        self._function = function

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self._function(trial_id, result)


class CombinedStopper(Stopper):
    """Stops whatever any of its stoppers stops."""

    def __init__(self, *stoppers: Stopper) -> None:
        self._stoppers = stoppers

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return any(stopper(trial_id, result) for stopper in self._stoppers)

    def stop_all(self) -> bool:
        return any(stopper.stop_all() for stopper in self._stoppers)

    def _seconds(self) -> float:
        return min((stopper._seconds() for stopper in self._stoppers), default=math.inf)


class MaximumIterationStopper(Stopper):
    """Ends each trial after `max_iter` results."""

    def __init__(self, max_iter: int) -> None:
        self._most = max_iter
        self._counts: Counter[str] = Counter()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._counts[trial_id] += 1
        return self._counts[trial_id] >= self._most


class TimeoutStopper(Stopper):
    """Ends the experiment after `timeout` seconds."""

    def __init__(self, timeout: float | timedelta) -> None:
        self._timeout = seconds_of(timeout)
        self._began: float | None = None

    def stop_all(self) -> bool:
        self._began = self._began or time.monotonic()
        return time.monotonic() - self._began >= self._timeout

    def _seconds(self) -> float:
        return self._timeout


class TrialPlateauStopper(Stopper):
    """Ends a trial whose last `num_results` values have a standard deviation below `std`.

    With a `metric_threshold`, its latest value must also be at least as good as that.
    """

    def __init__(
        self,
        metric: str,
        std: float = 0.01,
        num_results: int = 4,
        grace_period: int = 4,
        metric_threshold: float | None = None,
        mode: str | None = None,
    ) -> None:
        check_mode(mode)
        if metric_threshold and not mode:
            raise UsageError('`metric_threshold` needs a `mode`, "min" or "max".')
        self._metric, self._std, self._window = metric, std, num_results
        self._fewest = max(num_results, grace_period)
        self._threshold, self._mode = metric_threshold, mode
        self._values: dict[str, list[Any]] = defaultdict(list)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        values = self._values[trial_id]
        values.append(result.get(self._metric))
        if len(values) < self._fewest or None in (recent := values[-self._window :]):
            return False
        if self._threshold is not None and self._mode:
            shortfall = (recent[-1] - self._threshold) * (1 if self._mode == "min" else -1)
            if shortfall > 0:
                return False
        return bool(np.std(recent) < self._std)


class ExperimentPlateauStopper(Stopper):
    """Ends the experiment once its `top` best results have stayed within `std` of each other."""

    def __init__(
        self, metric: str, std: float = 0.001, top: int = 10, mode: str = "min", patience: int = 0
    ) -> None:
        check_mode(mode)
        if top < 2 or patience < 0 or std <= 0:
            raise UsageError("`top` must be 2 or more, `std` above 0, and `patience` 0 or more.")
        self._metric, self._std, self._top = metric, std, top
        self._mode, self._patience = mode, patience
        self._best: list[float] = []
        self._level_for = 0

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        values = [*self._best, result[self._metric]]
        self._best = sorted(values, reverse=self._mode == "max")[: self._top]
        self._level_for = self._level_for + 1 if self.has_plateaued() else 0
        return self.stop_all()

    def has_plateaued(self) -> bool:
        return len(self._best) == self._top and bool(np.std(self._best) <= self._std)

    def stop_all(self) -> bool:
        return self.has_plateaued() and self._level_for >= self._patience


def seconds_of(duration: float | timedelta) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else float(duration)
