"""Kernel density estimates over points that mix numbers with categories.

The `bohb` searcher uses `Density`, and `tpe` uses `Parzen`. Points are the rows of an array.
`categories` has an entry for each column. It is 0 for a number in [0, 1). Otherwise it is the
number of categories, which the column holds by index.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_LEAST_BANDWIDTH = 1e-3
_PARZEN_WIDTH = 0.18
_PARZEN_MIXING = 1.3
"""Scales the bandwidth of categories.

It is high, so that a category with unlucky first trials is tried again.
"""
_BELOW_ONE = 1 - 2**-53


class Density:
    """A density with a Gaussian kernel on each number, and Aitchison-Aitken on each category."""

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

    def log_at(self, queries: Array) -> Array:
        """Return the logarithm of the density at each row of `queries`."""
        logs = np.zeros((len(queries), len(self._points)))
        for kernel, at, centres in zip(self._kernels, queries.T, self._points.T, strict=True):
            logs += kernel.log(at[:, None] - centres)
        return _log_sum(logs) - math.log(len(self._points))

    def draw(self, size: int, widening: float, rng: np.random.Generator) -> Array:
        """Draw `size` points, from kernels that are `widening` times as wide."""
        drawn = self._points[rng.integers(len(self._points), size=size)]
        for kernel, column in zip(self._kernels, drawn.T, strict=True):
            column[:] = kernel.draw(column, widening, rng)
        return drawn


class Parzen:
    """Weighted kernels and a uniform prior, for few points. NaN in a point is uniform too.

    The kernels narrow as points are added, and not as they draw together, so a search that feeds
    on its own draws doesn't collapse onto its first good result.
    """

    def __init__(self, points: Array, categories: Sequence[int], weights: Array) -> None:
        size, dimensions = points.shape
        self._points = np.vstack([points, np.full(dimensions, np.nan)])
        self._weights = np.append(weights * size / (weights.sum() or 1), 1) / (size + 1)
        self._categories = categories
        narrowings = (1 + (~np.isnan(points)).sum(axis=0)) ** -0.3
        self._kernels = [
            _Categorical(count, (1 - 1 / count) * min(1, _PARZEN_MIXING * narrowing))
            if count
            else _Mirrored(_PARZEN_WIDTH * narrowing)
            for narrowing, count in zip(narrowings, categories, strict=True)
        ]

    def log_at(self, queries: Array) -> Array:
        """Return the logarithm of the density at each query, over the columns that aren't NaN."""
        logs = np.tile(np.log(self._weights), (len(queries), 1))
        columns = zip(self._kernels, self._categories, queries.T, self._points.T, strict=True)
        for kernel, count, at, centres in columns:
            near = kernel.log_between(at[:, None], centres)
            near[:, np.isnan(centres)] = -math.log(count or 1)
            near[np.isnan(at)] = 0
            logs += near
        return _log_sum(logs)

    def draw(self, size: int, widening: float, rng: np.random.Generator) -> Array:
        """Draw `size` points, from kernels that are `widening` times as wide."""
        drawn = self._points[rng.choice(len(self._points), size, p=self._weights)]
        for kernel, count, column in zip(self._kernels, self._categories, drawn.T, strict=True):
            uniform = rng.integers(count, size=size) if count else rng.random(size)
            column[:] = np.where(np.isnan(column), uniform, kernel.draw(column, widening, rng))
        return drawn


def impute(points: Array, categories: Sequence[int], rng: np.random.Generator) -> Array:
    """Return a copy with each NaN drawn from the rest of its column, or else uniformly."""
    filled = points.copy()
    for column, count in zip(filled.T, categories, strict=True):
        missing = np.isnan(column)
        if missing.all():
            column[:] = rng.integers(count, size=len(column)) if count else rng.random(len(column))
        elif missing.any():
            column[missing] = rng.choice(column[~missing], missing.sum())
    return filled


def reflect(numbers: Array) -> Array:
    """Reflect numbers at the ends into [0, 1). Clipping would pile draws up on the ends."""
    reflected: Array = np.minimum(1 - np.abs(numbers % 2 - 1), _BELOW_ONE)
    return reflected


class _Gaussian:
    def __init__(self, bandwidth: float) -> None:
        self._bandwidth = max(bandwidth, _LEAST_BANDWIDTH)

    def log(self, gaps: Array) -> Array:
        height = -math.log(self._bandwidth * math.sqrt(math.tau))
        return height - gaps**2 * (0.5 / self._bandwidth**2)

    def draw(self, centres: Array, widening: float, rng: np.random.Generator) -> Array:
        return reflect(rng.normal(centres, self._bandwidth * widening))


class _Mirrored(_Gaussian):
    """A Gaussian kernel whose mass beyond the nearer end is reflected back, as its draws are."""

    def log_between(self, queries: Array, centres: Array) -> Array:
        images = np.where(centres < 0.5, -centres, 2 - centres)
        direct = self.log(queries - centres)
        logs: Array = direct + np.log1p(np.exp(self.log(queries - images) - direct))
        return logs


class _Categorical:
    """An Aitchison-Aitken kernel. Its bandwidth is the weight that the other categories share."""

    def __init__(self, count: int, bandwidth: float) -> None:
        self._count = count
        self._bandwidth = max(bandwidth, _LEAST_BANDWIDTH)

    def log(self, gaps: Array) -> Array:
        other = self._bandwidth / max(self._count - 1, 1)
        return np.where(gaps == 0, math.log1p(-self._bandwidth), math.log(other))

    def log_between(self, queries: Array, centres: Array) -> Array:
        return self.log(queries - centres)

    def draw(self, centres: Array, widening: float, rng: np.random.Generator) -> Array:
        redrawn = rng.random(len(centres)) < self._bandwidth * widening
        return np.where(redrawn, rng.integers(self._count, size=len(centres)), centres)


def _log_sum(logs: Array) -> Array:
    """Return the log of the sum of each row's exponentials, without underflow."""
    peaks = logs.max(axis=1)
    result: Array = peaks + np.log(np.exp(logs - peaks[:, None]).sum(axis=1))
    return result


def _impurity(column: Array) -> float:
    """Return the chance that two draws differ: a spread that ignores the categories' order."""
    shares = np.unique(column, return_counts=True)[1] / len(column)
    return 1 - float(shares @ shares)
