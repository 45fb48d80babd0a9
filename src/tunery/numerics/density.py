"""Kernel density estimates over points that mix numbers with categories.

Points are the rows of an array. `categories` has an entry for each column: 0 for a number in
[0, 1), or else how many values there are, which the column holds by index.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_LEAST_BANDWIDTH = 1e-3
_BELOW_ONE = 1 - 2**-53


def impute(points: Array, categories: Sequence[int], rng: np.random.Generator) -> Array:
    """A copy with each NaN drawn from the rest of its column, or uniformly if there is no rest."""
    filled = points.copy()
    for column, count in zip(filled.T, categories, strict=True):
        missing = np.isnan(column)
        if missing.all():
            column[:] = rng.integers(count, size=len(column)) if count else rng.random(len(column))
        elif missing.any():
            column[missing] = rng.choice(column[~missing], missing.sum())
    return filled


class Density:
    """A Gaussian kernel on each number, and an Aitchison-Aitken kernel on each category."""

    def __init__(self, points: Array, categories: Sequence[int]) -> None:
        size, dimensions = points.shape
        narrowing = size ** (-1 / (dimensions + 4))  # Scott's rule.
        self._points = points
        self._kernels = [
            _Categorical(count, _impurity(column) * narrowing)
            if count
            else _Gaussian(1.06 * float(column.std()) * narrowing)
            for column, count in zip(points.T, categories, strict=True)
        ]

    def log_at(self, places: Array) -> Array:
        """The logarithm of the density at each of `places`."""
        logs = np.zeros((len(places), len(self._points)))
        for kernel, at, centres in zip(self._kernels, places.T, self._points.T, strict=True):
            logs += kernel.log(at[:, None] - centres)
        # Measured from the nearest point, the sum can't underflow.
        peaks = logs.max(axis=1)
        result: Array = peaks + np.log(np.exp(logs - peaks[:, None]).mean(axis=1))
        return result

    def draw(self, size: int, widening: float, rng: np.random.Generator) -> Array:
        """Points near this density's own, from kernels that are `widening` times as wide."""
        drawn = self._points[rng.integers(len(self._points), size=size)]
        for kernel, column in zip(self._kernels, drawn.T, strict=True):
            column[:] = kernel.draw(column, widening, rng)
        return drawn


class _Gaussian:
    def __init__(self, bandwidth: float) -> None:
        self._bandwidth = max(bandwidth, _LEAST_BANDWIDTH)

    def log(self, gaps: Array) -> Array:
        height = -math.log(self._bandwidth * math.sqrt(math.tau))
        return height - gaps**2 * (0.5 / self._bandwidth**2)

    def draw(self, centres: Array, widening: float, rng: np.random.Generator) -> Array:
        drawn = rng.normal(centres, self._bandwidth * widening)
        # The ends reflect, since clipping would pile draws up on them.
        reflected: Array = np.minimum(1 - np.abs(drawn % 2 - 1), _BELOW_ONE)
        return reflected


class _Categorical:
    """Its bandwidth is the weight that a point shares out among the other categories."""

    def __init__(self, count: int, bandwidth: float) -> None:
        self._count = count
        self._bandwidth = max(bandwidth, _LEAST_BANDWIDTH)

    def log(self, gaps: Array) -> Array:
        other = self._bandwidth / max(self._count - 1, 1)
        return np.where(gaps == 0, math.log1p(-self._bandwidth), math.log(other))

    def draw(self, centres: Array, widening: float, rng: np.random.Generator) -> Array:
        redrawn = rng.random(len(centres)) < self._bandwidth * widening
        return np.where(redrawn, rng.integers(self._count, size=len(centres)), centres)


def _impurity(column: Array) -> float:
    """The odds that two draws differ: a spread that doesn't depend on the categories' order."""
    shares = np.unique(column, return_counts=True)[1] / len(column)
    return 1 - float(shares @ shares)
