"""The model of the `gp` searcher, and the optimizer that finds the configs that a model favours.

`Surrogate` fits a Gaussian process to the results. How far a trial was trained is one more input,
so the model learns how much an early score says of a late one, and where. Candidates are judged at
the furthest point that any trial has reached.

`AcquisitionOptimizer` searches for the maximum of an acquisition function, which says how much a
config is worth trying.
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
    fit_kernel,
    log_expected_improvement,
)
from tunery.numerics.scaling import robust_scaled
from tunery.searchers.coding import ConfigEncoder
from tunery.searchers.learning import CurvePoint, TrialResult, TrialResults
from tunery.space.blocks import Repeated
from tunery.space.domains import Scalar
from tunery.space.region import Region
from tunery.space.space import Space

_MOST_LEVELS = 100
"""A parameter with more values than this is treated as continuous."""

_MOST_MASKS = 10_000
"""The size of the cache that says which parameters of a row are inactive."""
_WIDE_DRAWS = 150
_NEAR_DRAWS = 150
_NEAR_SPREAD = 0.15
_CLIMB_SPREADS = (0.07, 0.02)
"""The standard deviation of the moves in each round of refining the best candidates."""
_CLIMB_DRAWS = 100
_CLIMBERS = 5
"""How many of the best candidates each round refines."""
_WALKS = 60
_MOST_WALK_MOVES = 8
_MOVED = 5
"""About this many parameters change at once. With many, a move in all of them seldom improves."""

_MOST_TRIALS = 100
"""The most trials in the model, so that a suggestion takes no longer as the sweep grows."""

_MOST_LATEST = 30
_MOST_PENDING = 64
_STARTS = 5
"""How many of the best trials the search for candidates starts from."""
_REFIT_GROWTH = 1.2
"""The kernel is fitted again when the number of results has grown by this factor."""
_OPTIMISM = 2.5
"""Standard deviations of optimism, where a poor guess is stopped early and so costs little."""

_MARGINS = (0, 0.5)
"""By how much to beat the best.

One is drawn at random, and the second can leave a local optimum.
"""

_Acquisition = Callable[[Array], Array]
"""Gives a value for each row of model inputs. A higher value is more worth trying."""


class Surrogate:
    """Ranks configs by a Gaussian process for each objective."""

    def __init__(self, space: Space, results: TrialResults) -> None:
        self._results = results
        self._optimizer = AcquisitionOptimizer(space)
        self._is_category = np.append(self._optimizer.is_category, False)
        self._kernels: dict[int, Array] = {}
        self._fitted_at = 0
        self._threads = ThreadpoolController()

    def candidates(self, leaders: list[TrialResult], seed: int) -> Iterator[Config]:
        """Return configs, the most promising first. `leaders` are the best results so far."""
        rng = np.random.default_rng(seed)
        starts = leaders[:_STARTS] if len(self._results.objectives) == 1 else leaders
        # Matrices this small are slower on many threads, and the trials use the cores.
        with self._threads.limit(limits=1):
            acquisition = self._fit_acquisition(self._sample(leaders, rng), rng)
            return self._optimizer.maximize(acquisition, self._rows(starts), rng)

    def _sample(self, leaders: list[TrialResult], rng: np.random.Generator) -> list[TrialResult]:
        """Choose the trials to fit: the best, the latest, and others at random.

        The latest are included so that a poor guess is not made again.
        """
        results = self._results
        latest = (result for result in reversed(results.all.values()) if result.losses)
        ranks = rng.choice(len(results), min(len(results), _MOST_TRIALS), replace=False)
        drawn = chain(leaders, islice(latest, _MOST_LATEST), map(results.__getitem__, ranks))
        return list({result.trial: result for result in drawn}.values())[:_MOST_TRIALS]

    def _fit_acquisition(self, sample: list[TrialResult], rng: np.random.Generator) -> _Acquisition:
        """Fit the models, and return the acquisition function.

        It is the gain in hypervolume for several objectives, an optimistic bound where trials are
        stopped early, and otherwise the expected improvement.
        """
        readings = [reading for result in sample for reading in result.readings]
        losses, progress = (
            np.array([reading.losses for reading in readings]),
            self._progress(readings),
        )
        furthest = progress[np.isfinite(losses[:, 0])].max()

        def at_furthest(points: Array) -> Array:
            return np.column_stack([points, np.full(len(points), furthest)])

        tried = self._inputs(sample)
        counts = [len(result.readings) for result in sample]
        inputs = np.column_stack([np.repeat(tried, counts, axis=0), progress])
        pending = list(islice(reversed(self._results.pending.values()), _MOST_PENDING))
        models = self._models(inputs, losses, at_furthest(self._inputs(pending)))

        def lower_bounds(points: Array, optimism: float) -> Array:
            forecasts = [model.forecast(at_furthest(points)) for model in models]
            return np.column_stack([mean - optimism * deviation for mean, deviation in forecasts])

        if len(models) > 1:
            gain = FrontGain(lower_bounds(tried, 0), rng)
            return lambda points: gain(lower_bounds(points, 1))
        if self._results.are_judged_early:
            return lambda points: -lower_bounds(points, _OPTIMISM)[:, 0]
        target = models[0].fitted.min() - rng.choice(_MARGINS)
        return lambda points: log_expected_improvement(
            *models[0].forecast(at_furthest(points)), target
        )

    def _models(self, inputs: Array, losses: Array, pending: Array) -> list[Posterior]:
        """Return a model for each objective that any trial has reported."""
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
        """Return how far each reading is, on a log scale from 0 at the earliest to 1 at the end."""
        positions = np.maximum([reading.position for reading in readings], 1e-9)
        if not len(early := positions[positions < math.inf]):
            return np.ones(len(readings))
        start, end = early.min(), max(self._results.end or 0, 1.5 * early.max())
        progress: Array = np.log(np.minimum(positions, end) / start) / math.log(end / start)
        return progress

    def _inputs(self, results: list[TrialResult]) -> Array:
        return self._optimizer.inputs(self._rows(results))

    def _rows(self, results: list[TrialResult]) -> Array:
        return self._optimizer.rows([self._results.point(result) for result in results])


class AcquisitionOptimizer:
    """Maximizes an acquisition function over a space, by random search with local refinement.

    It works on the rows of `ConfigEncoder`. Many are judged at once, so it rounds them to the
    values that exist, and hides their inactive parameters, without decoding each row.
    """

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
        """Return rows as a model's inputs. An inactive parameter gets the same value in all."""
        return np.where(np.isnan(rows), np.where(self.is_category, -1, 0.5), rows)

    def maximize(
        self, acquisition: Callable[[Array], Array], leaders: Array, rng: np.random.Generator
    ) -> Iterator[Config]:
        """Return candidate configs, with the highest value of `acquisition` first.

        They are drawn from the whole space, from near the rows in `leaders`, and then from near the
        best of those draws.
        """
        starts = np.where(np.isnan(leaders), self._anywhere(len(leaders), rng), leaders)
        near = self._near(starts, _NEAR_DRAWS, _NEAR_SPREAD, rng)
        rows = self._rounded(np.vstack([self._anywhere(_WIDE_DRAWS, rng), near]))
        # Where almost all draws break a constraint, candidates come from walks that keep to them.
        is_narrow = len(self._first_allowed(rows)) < _CLIMBERS
        if is_narrow and (inside := self._first_allowed(starts)):
            rows = self._walks(inside, _MOST_WALK_MOVES, rng)
        values = acquisition(self._active_inputs(rows))
        for spread in _CLIMB_SPREADS:
            if not (climbers := self._first_allowed(rows[np.argsort(-values)])):
                break
            if is_narrow:
                more = self._walks(climbers, 2, rng)
            else:
                more = self._rounded(self._near(np.array(climbers), _CLIMB_DRAWS, spread, rng))
            rows = np.vstack([rows, more])
            values = np.append(values, acquisition(self._active_inputs(more)))
        return map(self._coding.decode, rows[np.argsort(-values, kind="stable")])

    def _first_allowed(self, rows: Array) -> list[Array]:
        """Return the first few rows that meet the constraints."""
        return list(islice(filter(self._is_allowed, rows), _CLIMBERS))

    def _walks(self, starts: list[Array], most_moves: int, rng: np.random.Generator) -> Array:
        """Return the ends of random walks from `starts` that keep to the constraints."""
        random, rows = Random(int(rng.integers(2**31))), []
        for _ in range(_WALKS):
            start = self._coding.point(random.choice(starts))
            end = self._region.walk(start, random.randint(1, most_moves), random)
            rows.append(self._coding.row(end))
        return self._rounded(np.array(rows))

    def _is_allowed(self, row: Array) -> bool:
        return not self._space.constraints or self._space.allows(self._coding.decode(row))

    def _anywhere(self, count: int, rng: np.random.Generator) -> Array:
        """Draw rows uniformly from the whole space."""
        shares = rng.random((count, self._space.dimensions))
        return np.where(self.is_category, np.floor(shares * self._categories), shares)

    def _near(self, centres: Array, count: int, spread: float, rng: np.random.Generator) -> Array:
        """Draw rows near the centres, with moves whose standard deviation is `spread`."""
        rows = centres[rng.integers(len(centres), size=count)]
        is_moved = rng.random(rows.shape) < _MOVED / rows.shape[1]
        moves = rng.normal(0, spread, rows.shape) * is_moved
        # Clipping puts draws on the bounds, where the best value often is.
        numbers = np.clip(rows + moves, *self._reach)
        labels = np.where(rng.random(rows.shape) < spread, self._anywhere(count, rng), rows)
        return np.where(self.is_category, labels, numbers)

    def _rounded(self, rows: Array) -> Array:
        """Round the rows, in place, to the values that their parameters can have."""
        for at, levels in self._levels.items():
            rows[:, at] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, rows[:, at])]
        return rows

    def _active_inputs(self, rows: Array) -> Array:
        """Return candidate rows as a model's inputs, with their inactive parameters hidden."""
        if not self._deciding:
            return rows
        return self.inputs(np.where([self._inactive(row) for row in rows], np.nan, rows))

    def _inactive(self, row: Array) -> Mask:
        """Return which of the row's coordinates are inactive."""
        if (key := row[self._deciding].tobytes()) not in self._masks:
            if len(self._masks) == _MOST_MASKS:
                self._masks.clear()
            self._masks[key] = np.isnan(self._coding.encode(self._coding.decode(row)))
        return self._masks[key]


def _levels_of(domain: Scalar) -> Array | None:
    """Return the coordinates of an ordered parameter's values, or None unless they are few."""
    if domain.categories or not domain.finite:
        return None
    axis = domain.axis(every_value=True)
    if axis.size is None or axis.size > _MOST_LEVELS:
        return None
    return np.array([domain.share(value) for value in axis.values()])


def _deciding_coordinates(space: Space) -> list[int]:
    """Return the coordinates that may decide whether another coordinate is active."""
    block = space.block
    needed = frozenset().union(*(leaf.needs for leaf in block.leaves))
    return [
        block.offsets[leaf.name] + index
        for leaf in block.leaves
        if leaf.name in needed
        or (isinstance(leaf.domain, Repeated) and not isinstance(leaf.domain.item, Scalar))
        for index in range(leaf.domain.dimensions)
    ]
