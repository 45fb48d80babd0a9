"""Pareto fronts of tuples of losses, for the engine, the schedulers and the analyses.

Lower is better in each coordinate. A point dominates another if it is no worse in any coordinate
and better in one. The front is the points that no other dominates. Points with up to three
coordinates need no numpy. `pareto.py` has the routines for arrays.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

Point = tuple[float, ...]


class Front:
    """The points added so far that no other dominates."""

    def __init__(self) -> None:
        # The points are sorted. With two coordinates the second then falls, so a look at one
        # neighbour is enough.
        self._points: list[Point] = []

    def add(self, point: Point) -> bool:
        """Add a point. Return False if an earlier point was as good in every coordinate."""
        points = self._points
        if self._cover(point) is not None:
            return False
        start = end = bisect_left(points, point)
        if len(point) > 2:
            points[start:] = [point, *(p for p in points[start:] if not is_no_worse(point, p))]
        else:
            while end < len(points) and point[-1] <= points[end][-1]:
                end += 1
            points[start:end] = [point]
        return True

    def dominates(self, point: Point) -> bool:
        return self._cover(point) not in (None, point)

    def _cover(self, point: Point) -> Point | None:
        """Return a point of the front that is no worse than this one, or None."""
        end = bisect_right(self._points, point)
        before = self._points[max(0, end - 1) if len(point) <= 2 else 0 : end]
        return next((other for other in before if is_no_worse(other, point)), None)


def is_no_worse(point: Point, other: Point) -> bool:
    return all(mine <= theirs for mine, theirs in zip(point, other, strict=True))


def gap_to(front: Sequence[Point], point: Point) -> float:
    """Return by how much a point must improve to reach the front. It is negative beyond it."""
    if not front:
        return -math.inf
    if len(point) == 1:
        return point[0] - min(front)[0]
    return max(min(a - b for a, b in zip(point, other, strict=True)) for other in front)


def non_dominated(points: Sequence[Point]) -> set[Point]:
    """Return the Pareto front of the points."""
    ordered = sorted(set(points))
    if ordered and len(ordered[0]) > 3:
        from tunery.numerics.pareto import first_front

        return {ordered[index] for index in first_front(ordered)}
    # Only an earlier point can dominate, and its first coordinate is sure to be no worse.
    rest = Front()
    return {point for point in ordered if rest.add(point[1:] or (0.0,))}


def crowding_distances(points: Sequence[Point]) -> list[float]:
    """Return how far each point of a front is from its neighbours. It is infinite at the ends."""
    distances = [0.0] * len(points)
    for values in zip(*points, strict=True):
        order = sorted(range(len(values)), key=values.__getitem__)
        if span := values[order[-1]] - values[order[0]]:
            distances[order[0]] = distances[order[-1]] = math.inf
            for before, index, after in zip(order, order[1:], order[2:], strict=False):
                distances[index] += (values[after] - values[before]) / span
    return distances
