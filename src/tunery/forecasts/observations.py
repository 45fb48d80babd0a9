"""What is known of one trial when a forecast is made: its curves and its state.

A position is a step, scaled to `max_steps` where trials differ in length. A loss is a value of an
objective, with its sign set so that lower is better. sample.py makes the observations.
"""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tunery.forecasts.rungs import Rungs
from tunery.model.values import Config, Step

State = Literal["unfinished", "stopped", "completed", "failed"]

# The recent part of a curve begins at this share of its steps.
_RECENT = 0.47


@dataclass(frozen=True)
class Losses:
    """One objective's losses by position. NaN is held as infinity."""

    positions: tuple[Step, ...]
    values: tuple[float, ...]
    """The loss at each position."""

    @property
    def first_finite_position(self) -> Step:
        """Return the first position with a finite loss, or infinity if there is none."""
        pairs = zip(self.positions, self.values, strict=True)
        return next((position for position, value in pairs if value < math.inf), math.inf)

    def at(self, position: Step) -> tuple[float, float]:
        """Return the first loss at or after the position, and how far it is above the recent mean.

        Past the end of the curve, the last loss is used. An empty curve gives NaN.
        """
        if not self.values:
            return math.nan, 0.0
        end = min(bisect_left(self.positions, position), len(self.values) - 1)
        if (last := self.values[end]) == math.inf:
            return last, 0.0
        start = max(0, min(bisect_right(self.positions, _RECENT * self.positions[end]), end - 1))
        recent = [value for value in self.values[start : end + 1] if value < math.inf]
        return last, last - sum(recent) / len(recent)


@dataclass(frozen=True, eq=False)
class Observation:
    """What was known of a trial when it last reached a rung or ended."""

    trial: int
    config: Config
    state: State
    position: Step
    curves: tuple[Losses, ...]
    """The learning curve of each objective."""
    losses: tuple[float, ...]
    """The trial's scores, as losses."""
    is_outdated: bool = False
    """True if the trial ran before a parameter was added or removed, or `max_steps` was raised."""

    def readings(self, rungs: Rungs) -> list[list[tuple[float, float]]]:
        """Return `Losses.at` for each objective, at each rung that the trial has reached.

        A completed trial counts as having reached every rung.
        """
        if (known := self._cached_readings.get(rungs.positions)) is None:
            reached = rungs.positions[: rungs.count_reached(self.position)]
            positions = rungs.positions if self.state == "completed" else reached
            known = [[curve.at(position) for position in positions] for curve in self.curves]
            self._cached_readings.clear()
            self._cached_readings[rungs.positions] = known
        return known

    @cached_property
    def _cached_readings(self) -> dict[tuple[int, ...], list[list[tuple[float, float]]]]:
        """Return the cache of `readings`, which holds its result for the latest rungs."""
        return {}
