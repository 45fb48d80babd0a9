"""Chooses the steps at which the default scheduler may judge a trial."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from tunery.model.values import Step

_LAST_SHARE = 0.6
"""The share of a training at the last rung. Each earlier rung is at half of the next one's."""
_MOST_RUNGS = 6
_CAREFUL_SHARE = 0.25
"""The share of a training before which no trial is judged while nothing is known."""


@dataclass(frozen=True)
class Rungs:
    """The rungs in order. The end of training comes after them, and has the next index."""

    positions: tuple[int, ...]
    length: float
    """The usual length of a training, which is less than `max_steps` if trials end sooner."""

    @classmethod
    def for_length(cls, length: float, earliest: Step) -> "Rungs":
        """Return the rungs of a training of this length, with none before `earliest`."""
        first = max(1, math.ceil(earliest))
        wanted = (round(length * _LAST_SHARE / 2**count) for count in range(_MOST_RUNGS))
        positions = sorted({max(first, position) for position in wanted})
        return cls(tuple(position for position in positions if position < round(length)), length)

    @property
    def end(self) -> int:
        """Return the index that stands for the end of training."""
        return len(self.positions)

    @property
    def shares(self) -> list[float]:
        """Return the share of a training at each rung, and 1 for its end."""
        return [*(position / self.length for position in self.positions), 1.0]

    @property
    def careful(self) -> int:
        """Return the index of the first rung that is used while nothing is known."""
        return next(at for at, share in enumerate(self.shares) if share >= _CAREFUL_SHARE)

    def count_reached(self, position: Step) -> int:
        """Return how many rungs are at or before a position."""
        return bisect_right(self.positions, position)
