"""Finds configs that meet the constraints, when too few do for random draws to hit them.

Searchers fall back on it. It moves a point into the valid region, and then walks at random there.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from random import Random

from tunery.model.errors import InputError
from tunery.model.expression import Values
from tunery.space.blocks import Formula
from tunery.space.domains import Point
from tunery.space.space import Space

# Both limits are multiplied by the number of coordinates that the constraints depend on.
_REPAIR_STEPS = 60
_MIXING_MOVES = 12

_MOST_SHRINKS = 8
_SHARE_OF_RANDOM_STEPS = 0.02
_TOP = 1 - 2**-53


class Region:
    """The points of the unit cube whose configs meet the constraints.

    `values_at` gives a point's values, where they are not simply what the space decodes.
    """

    def __init__(self, space: Space, values_at: Callable[[Point], Values] | None = None) -> None:
        self._values_at = values_at or self._constrained_values
        self._offsets = space.block.offsets
        self._coordinates: dict[Formula, list[int]] = {}
        names: set[str] = set()
        for constraint in space.constraints:
            leaves = space.block.lineage(constraint.needs)
            names.update(leaf.name for leaf in leaves)
            self._coordinates[constraint] = [
                self._offsets[leaf.name] + index
                for leaf in leaves
                for index in range(leaf.domain.dimensions)
            ]
        self._leaves = space.block.lineage(names)
        self._movable = sorted({axis for axes in self._coordinates.values() for axis in axes})

    def draw(self, start: Point, rng: Random) -> list[float] | None:
        """Return a point from anywhere in the region, or None if none was found from `start`."""
        point = self.repair(start, rng)
        return point and self.walk(point, _MIXING_MOVES * len(self._movable), rng)

    def repair(self, start: Point, rng: Random) -> list[float] | None:
        """Move one coordinate at a time toward the region, until the point is in it."""
        point = list(start)
        gaps = self._gaps(point)
        for _ in range(_REPAIR_STEPS * len(self._movable)):
            if not gaps:
                break
            broken = rng.choice(list(gaps))
            if not self._coordinates[broken]:
                return None
            axis = rng.choice(self._coordinates[broken])
            shares = [rng.random(), _nudged(point[axis], rng), _nudged(point[axis], rng)]
            options = [_with_coordinate(point, axis, share) for share in shares]
            if broken.has_equality and (solved := self._solved(point, axis, broken)):
                options.append(solved)
            # A step that makes things worse is the only way out of a dead end.
            is_random = rng.random() < _SHARE_OF_RANDOM_STEPS
            for option in options[:1] if is_random else options:
                if _total_gap(option_gaps := self._gaps(option)) <= _total_gap(gaps) or is_random:
                    point, gaps = option, option_gaps
        return None if gaps else point

    def walk(self, start: Point, moves: int, rng: Random) -> list[float]:
        """Walk at random within the region. A long walk ends anywhere in it about equally often."""
        point = list(start)
        for _ in range(moves if self._movable else 0):
            point = self._move(point, rng)
        return point

    def _move(self, point: list[float], rng: Random) -> list[float]:
        """Draw along a line through the point, and shorten the line after each miss."""
        first, second = rng.choice(self._movable), rng.choice(self._movable)
        # Moving two against each other follows a thin region, such as that of a fixed sum.
        line = {second: -1, first: 1} if rng.random() < 0.5 else {first: 1}
        low = max(-point[axis] if sign > 0 else point[axis] - _TOP for axis, sign in line.items())
        high = min(_TOP - point[axis] if sign > 0 else point[axis] for axis, sign in line.items())
        for _ in range(_MOST_SHRINKS):
            distance, moved = rng.uniform(low, high), point.copy()
            for axis, sign in line.items():
                moved[axis] = min(max(point[axis] + sign * distance, 0.0), _TOP)
            if not (gaps := self._gaps(moved)):
                return moved
            if len(line) == 1 and (fixed := self._fix_equalities(moved, gaps, first, rng)):
                return fixed
            low, high = (distance, high) if distance < 0 else (low, distance)
        return point

    def _fix_equalities(
        self, point: list[float], gaps: dict[Formula, float], moved: int, rng: Random
    ) -> list[float] | None:
        """Make up for a move by solving each broken equality for another coordinate."""
        for broken in gaps:
            others = [axis for axis in self._coordinates[broken] if axis != moved]
            if not (broken.has_equality and others):
                return None
            point = self._solved(point, rng.choice(others), broken) or point
        return None if self._gaps(point) else point

    def _solved(self, point: list[float], axis: int, equality: Formula) -> list[float] | None:
        """Return the point with one coordinate moved to where the equality's two sides cross."""
        from scipy.optimize import brentq  # Slow to import, and few spaces need it.

        def gap(share: float) -> float:
            return equality.gap(self._values_at(_with_coordinate(point, axis, share)))

        # An expression may have no value at the very end of a range, such as at 0.
        for margin in (0.0, 1e-9):
            with suppress(InputError):
                ends = margin, _TOP - margin
                if gap(ends[0]) * gap(ends[1]) > 0:
                    return None
                return _with_coordinate(
                    point, axis, brentq(gap, *ends, xtol=1e-17, maxiter=30, disp=False)
                )
        return None

    def _gaps(self, point: Point) -> dict[Formula, float]:
        """Return the constraints that the point breaks, each with how far it is from holding."""
        try:
            values = self._values_at(point)
            return {
                constraint: gap
                for constraint in self._coordinates
                if (gap := constraint.gap(values))
            }
        except InputError:
            return dict.fromkeys(self._coordinates, math.inf)

    def _constrained_values(self, point: Point) -> Values:
        known: dict[str, object] = {}
        for leaf in self._leaves:
            if leaf.is_active(known):
                known[leaf.name] = leaf.domain.decode(point, self._offsets[leaf.name], known)
        return known


def _with_coordinate(point: Sequence[float], axis: int, share: float) -> list[float]:
    return [*point[:axis], share, *point[axis + 1 :]]


def _nudged(share: float, rng: Random) -> float:
    """Move a share part of the way to an end. Small moves are as likely as large ones."""
    return share + (rng.choice((0.0, _TOP)) - share) * 10 ** -(4 * rng.random() ** 2)


def _total_gap(gaps: dict[Formula, float]) -> float:
    # The logarithm keeps a constraint on large numbers from drowning out the others.
    return sum(math.log1p(abs(gap)) for gap in gaps.values())
