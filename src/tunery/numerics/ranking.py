"""A sorted list of trials, with which schedulers compare them."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator


class Ranking:
    """Trial ids in order of their loss, best first. Of two that tie, the older trial is ahead."""

    def __init__(self) -> None:
        self._order: list[tuple[float, int]] = []
        self._losses: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._order)

    def __contains__(self, trial: int) -> bool:
        return trial in self._losses

    def __iter__(self) -> Iterator[int]:
        return (trial for _, trial in self._order)

    def __getitem__(self, rank: int) -> int:
        return self._order[rank][1]

    def add(self, trial: int, loss: float) -> None:
        """Add the trial, or replace its loss."""
        self.discard(trial)
        self._losses[trial] = loss
        insort(self._order, (loss, trial))

    def discard(self, trial: int) -> None:
        if trial in self._losses:
            del self._order[self.rank(trial)]
            del self._losses[trial]

    def loss(self, trial: int) -> float:
        return self._losses[trial]

    def rank(self, trial: int) -> int:
        """Return the trial's rank, from 0 for the best."""
        return bisect_left(self._order, (self._losses[trial], trial))

    def count_below(self, loss: float) -> int:
        return bisect_left(self._order, (loss,))

    def quantile(self, share: float) -> float:
        """Return the interpolated loss at a share from 0 to 1, or infinity if there is none."""
        if not self._order:
            return math.inf
        index = (len(self._order) - 1) * share
        below, above = self._order[math.floor(index)][0], self._order[math.ceil(index)][0]
        return below if below == above else below + (above - below) * (index % 1)
