"""Turns a rung's scores on several objectives into one loss each, by Pareto front and spread."""

import math
from collections.abc import Sequence

from tunery.model.spec import Objective
from tunery.numerics.front import Point, is_no_worse

# An arrival is ranked among this many, which bounds the work.
_MOST_RIVALS = 64
# So many of a front tie for first place. Were there no limit, a wide one would stop nothing.
_MOST_LEADERS = 10


class Contest:
    """A trial's loss is the share of its rivals that are ahead of it, and 0 for a leader.

    The rivals are the latest arrivals and the leaders. An objective that none has is left out.
    """

    def __init__(self, objectives: Sequence[Objective]) -> None:
        self._objectives = objectives
        self._points: dict[int, Point] = {}
        self._losses: dict[int, float] = {}
        self._is_full = False

    def enter(self, trial: int, scores: Sequence[float | None]) -> dict[int, float]:
        """The trial's loss and, while every arrival is still a rival, the others' new ones."""
        self.leave(trial)
        if scores[0] is None:
            return {trial: math.inf}
        if len(self._points) == _MOST_RIVALS:
            oldest = next(iter(self._points))
            self.leave(next((rival for rival in self._points if self._losses[rival]), oldest))
            self._is_full = True
        self._points[trial] = tuple(map(Objective.loss, self._objectives, scores))
        self._losses = self._rank()
        return {trial: self._losses[trial]} if self._is_full else self._losses

    def leave(self, trial: int) -> None:
        self._points.pop(trial, None)

    def beater_of(self, trial: int) -> tuple[int, list[float | None]] | None:
        """The best rival that dominates the trial, and its scores."""
        if (own := self._points.get(trial)) is None:
            return None
        beaters = (
            r for r, point in self._points.items() if point != own and is_no_worse(point, own)
        )
        if (rival := min(beaters, key=self._losses.__getitem__, default=None)) is None:
            return None
        pairs = zip(self._objectives, self._points[rival], strict=True)
        return rival, [each.score(loss) if loss < math.inf else None for each, loss in pairs]

    def _rank(self) -> dict[int, float]:
        import numpy as np

        from tunery.numerics.pareto import fronts, pareto_order

        distinct = list(dict.fromkeys(self._points.values()))
        rows = np.array(distinct, dtype=float)
        rows = rows[:, np.isfinite(rows).any(axis=0)]
        numbers = fronts(rows)
        leaders = min(_MOST_LEADERS, int((numbers == 0).sum()))
        losses = {
            distinct[row]: 0.0 if place < leaders else place / len(distinct)
            for place, row in enumerate(pareto_order(rows, numbers).tolist())
        }
        return {trial: losses[point] for trial, point in self._points.items()}
