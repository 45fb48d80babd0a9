"""A Gaussian process over configs and how far they were trained, and the configs that it favours.

Progress is one more input, so the model learns how much an early score says of a late one, and
where. Candidates are judged at the furthest point that any trial has reached.

Rows are as in `ConfigEncoder`. Many are judged at once, so they are rounded to the values that
exist, and their inactive parameters hidden, without decoding each.
"""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice
from random import Random

import numpy as np
from threadpoolctl import ThreadpoolController

from tunery.model.values import Config
from tunery.numerics.gaussian_process import (
    Array,
    FrontGain,
    Mask,
    Posterior,
    expected_improvement,
    fit_kernel,
)
from tunery.numerics.scaling import robust_scaled
from tunery.searchers.coding import ConfigEncoder
from tunery.searchers.learning import CurvePoint, TrialResult, TrialResults
from tunery.space.blocks import Repeated
from tunery.space.domains import Scalar
from tunery.space.region import Region
from tunery.space.space import Space

_MOST_LEVELS = 100
"""A parameter with more values is as good as continuous."""

_MOST_MASKS = 10_000
_WIDE_DRAWS = 150
_NEAR_DRAWS = 150
_NEAR_SPREAD = 0.15
_CLIMB_SPREADS = (0.07, 0.02)
_CLIMB_DRAWS = 100
_CLIMBERS = 5
_WALKS = 60
_MOST_WALK_MOVES = 8
_MOVED = 5
"""About so many parameters change at once: with many, a step in all is seldom uphill."""

_MOST_TRIALS = 100
"""In the model, so that a suggestion takes no longer as the sweep grows."""

_MOST_LATEST = 30
_MOST_PENDING = 64
_STARTS = 5
_REFIT_GROWTH = 1.2
_BOLDNESS = 2.5
"""Standard deviations of optimism, where a poor guess is stopped early and so costs little."""

_MARGINS = (0, 0.5)
"""By how much to beat the best. Only the second leaves a basin that has been refined to its end."""

_Promise = Callable[[Array], Array]


class AcquisitionOptimizer:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._coding = ConfigEncoder(space)
        self._region = Region(space)
        self._categories = np.array(space.categories)
        self.is_category: Mask = self._categories > 0
        self._reach = np.array([domain.reach for domain in space.coordinates]).T
        self._levels = {
            at: levels
            for at, domain in enumerate(space.coordinates)
            if (levels := _levels_of(domain)) is not None
        }
        self._deciding = _deciding_coordinates(space)
        self._masks: dict[bytes, Mask] = {}

    def rows(self, points: list[list[float | None]]) -> Array:
        rows = [self._coding.row(point) for point in points]
        return np.array(rows).reshape(len(points), self._space.dimensions)

    def inputs(self, rows: Array) -> Array:
        """For a model. All that lack a parameter are alike in it."""
        return np.where(np.isnan(rows), np.where(self.is_category, -1, 0.5), rows)

    def climb(
        self, promise: Callable[[Array], Array], leaders: Array, rng: np.random.Generator
    ) -> Iterator[Config]:
        """Configs from all over, from near the `leaders` and then from near the best of those.

        `promise` is given inputs, and the most promising come first.
        """
        starts = np.where(np.isnan(leaders), self._anywhere(len(leaders), rng), leaders)
        near = self._near(starts, _NEAR_DRAWS, _NEAR_SPREAD, rng)
        rows = self._rounded(np.vstack([self._anywhere(_WIDE_DRAWS, rng), near]))
        # Where almost all draws break a constraint, candidates come from walks that keep to them.
        is_narrow = len(self._first_allowed(rows)) < _CLIMBERS
        if is_narrow and (inside := self._first_allowed(starts)):
            rows = self._walks(inside, _MOST_WALK_MOVES, rng)
        values = promise(self._active_inputs(rows))
        for spread in _CLIMB_SPREADS:
            if not (climbers := self._first_allowed(rows[np.argsort(-values)])):
                break
            if is_narrow:
                more = self._walks(climbers, 2, rng)
            else:
                more = self._rounded(self._near(np.array(climbers), _CLIMB_DRAWS, spread, rng))
            rows = np.vstack([rows, more])
            values = np.append(values, promise(self._active_inputs(more)))
        return map(self._coding.decode, rows[np.argsort(-values, kind="stable")])

    def _first_allowed(self, rows: Array) -> list[Array]:
        return list(islice(filter(self._is_allowed, rows), _CLIMBERS))

    def _walks(self, starts: list[Array], most_moves: int, rng: np.random.Generator) -> Array:
        random, rows = Random(int(rng.integers(2**31))), []
        for _ in range(_WALKS):
            start = self._coding.point(random.choice(starts))
            end = self._region.walk(start, random.randint(1, most_moves), random)
            rows.append(self._coding.row(end))
        return self._rounded(np.array(rows))

    def _is_allowed(self, row: Array) -> bool:
        return not self._space.constraints or self._space.allows(self._coding.decode(row))

    def _anywhere(self, count: int, rng: np.random.Generator) -> Array:
        shares = rng.random((count, self._space.dimensions))
        return np.where(self.is_category, np.floor(shares * self._categories), shares)

    def _near(self, centres: Array, count: int, spread: float, rng: np.random.Generator) -> Array:
        rows = centres[rng.integers(len(centres), size=count)]
        is_moved = rng.random(rows.shape) < _MOVED / rows.shape[1]
        moves = rng.normal(0, spread, rows.shape) * is_moved
        # Clipping puts draws on the bounds, where the best value often is.
        numbers = np.clip(rows + moves, *self._reach)
        labels = np.where(rng.random(rows.shape) < spread, self._anywhere(count, rng), rows)
        return np.where(self.is_category, labels, numbers)

    def _rounded(self, rows: Array) -> Array:
        for at, levels in self._levels.items():
            rows[:, at] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, rows[:, at])]
        return rows

    def _active_inputs(self, rows: Array) -> Array:
        if not self._deciding:
            return rows
        return self.inputs(np.where([self._inactive(row) for row in rows], np.nan, rows))

    def _inactive(self, row: Array) -> Mask:
        if (key := row[self._deciding].tobytes()) not in self._masks:
            if len(self._masks) == _MOST_MASKS:
                self._masks.clear()
            self._masks[key] = np.isnan(self._coding.encode(self._coding.decode(row)))
        return self._masks[key]


def _levels_of(domain: Scalar) -> Array | None:
    """The coordinates of an ordered parameter's values, if they are few."""
    if domain.categories or not domain.finite:
        return None
    axis = domain.axis(every_value=True)
    if axis.size is None or axis.size > _MOST_LEVELS:
        return None
    return np.array([domain.share(value) for value in axis.values()])


def _deciding_coordinates(space: Space) -> list[int]:
    """Those on which it may depend whether another is active."""
    block = space.block
    needed = frozenset().union(*(leaf.needs for leaf in block.leaves))
    return [
        block.offsets[leaf.name] + place
        for leaf in block.leaves
        if leaf.name in needed
        or (isinstance(leaf.domain, Repeated) and not isinstance(leaf.domain.item, Scalar))
        for place in range(leaf.domain.dimensions)
    ]


class Surrogate:
    def __init__(self, space: Space, results: TrialResults) -> None:
        self._results = results
        self._terrain = AcquisitionOptimizer(space)
        self._is_category = np.append(self._terrain.is_category, False)
        self._kernels: dict[int, Array] = {}
        self._fitted_at = 0
        self._threads = ThreadpoolController()

    def candidates(self, leaders: list[TrialResult], seed: int) -> Iterator[Config]:
        """The most promising first."""
        rng = np.random.default_rng(seed)
        starts = leaders[:_STARTS] if len(self._results.objectives) == 1 else leaders
        # Matrices this small are slower on many threads, and the cores are the trials'.
        with self._threads.limit(limits=1):
            promise = self._promise(self._sample(leaders, rng), rng)
            return self._terrain.climb(promise, self._rows(starts), rng)

    def _sample(self, leaders: list[TrialResult], rng: np.random.Generator) -> list[TrialResult]:
        """The best, the latest (lest a poor guess be made again), and others by chance."""
        results = self._results
        latest = (result for result in reversed(results.all.values()) if result.losses)
        ranks = rng.choice(len(results), min(len(results), _MOST_TRIALS), replace=False)
        drawn = chain(leaders, islice(latest, _MOST_LATEST), map(results.__getitem__, ranks))
        return list({result.trial: result for result in drawn}.values())[:_MOST_TRIALS]

    def _promise(self, sample: list[TrialResult], rng: np.random.Generator) -> _Promise:
        readings = [reading for result in sample for reading in result.readings]
        losses, progress = np.array([each.losses for each in readings]), self._progress(readings)
        furthest = progress[np.isfinite(losses[:, 0])].max()

        def trained(places: Array) -> Array:
            return np.column_stack([places, np.full(len(places), furthest)])

        tried = self._places(sample)
        counts = [len(result.readings) for result in sample]
        inputs = np.column_stack([np.repeat(tried, counts, axis=0), progress])
        pending = list(islice(reversed(self._results.pending.values()), _MOST_PENDING))
        models = self._models(inputs, losses, trained(self._places(pending)))

        def hoped(places: Array, boldness: float) -> Array:
            forecasts = [model.forecast(trained(places)) for model in models]
            return np.column_stack([mean - boldness * deviation for mean, deviation in forecasts])

        if len(models) > 1:
            gain = FrontGain(hoped(tried, 0), rng)
            return lambda places: gain(hoped(places, 1))
        if self._results.are_judged_early:
            return lambda places: -hoped(places, _BOLDNESS)[:, 0]
        bar = models[0].fitted.min() - rng.choice(_MARGINS)
        return lambda places: expected_improvement(*models[0].forecast(trained(places)), bar)

    def _models(self, inputs: Array, losses: Array, pending: Array) -> list[Posterior]:
        """One for each objective that any trial has given."""
        if is_due := len(self._results) >= _REFIT_GROWTH * self._fitted_at:
            self._fitted_at = len(self._results)
        models = []
        for index, column in enumerate(losses.T):
            if not np.isfinite(column).any():
                continue
            known, outputs = inputs[~np.isnan(column)], robust_scaled(column[~np.isnan(column)])
            kernel = self._kernels.get(index)
            if is_due or kernel is None:
                kernel = fit_kernel(known, self._is_category, outputs, kernel)
                self._kernels[index] = kernel
            every_input = np.vstack([known, pending])
            models.append(Posterior(kernel, every_input, self._is_category, outputs))
        return models

    def _progress(self, readings: list[CurvePoint]) -> Array:
        """From 0 at the earliest of them to 1 at the end, on a log scale."""
        positions = np.maximum([reading.position for reading in readings], 1e-9)
        if not len(early := positions[positions < math.inf]):
            return np.ones(len(readings))
        start, end = early.min(), max(self._results.end or 0, 1.5 * early.max())
        progress: Array = np.log(np.minimum(positions, end) / start) / math.log(end / start)
        return progress

    def _places(self, results: list[TrialResult]) -> Array:
        return self._terrain.inputs(self._rows(results))

    def _rows(self, results: list[TrialResult]) -> Array:
        return self._terrain.rows([self._results.point(result) for result in results])
