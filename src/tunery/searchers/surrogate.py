"""A Gaussian process over configs and how far they were trained, and the configs that it favours.

Progress is one more input, so the model learns how much an early score says of a late one, and
where. Candidates are judged at the furthest point that any trial has reached.
"""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice

import numpy as np
from threadpoolctl import ThreadpoolController

from tunery.model.values import Config
from tunery.numerics.acquisition import FrontGain, expected_improvement
from tunery.numerics.matern import Array, Posterior, fit_kernel
from tunery.numerics.scaling import tamed
from tunery.searchers.results import Reading, Result, Results
from tunery.searchers.terrain import Terrain
from tunery.space.space import Space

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


class Surrogate:
    def __init__(self, space: Space, results: Results) -> None:
        self._results = results
        self._terrain = Terrain(space)
        self._is_category = np.append(self._terrain.is_category, False)
        self._kernels: dict[int, Array] = {}
        self._fitted_at = 0
        self._threads = ThreadpoolController()

    def candidates(self, leaders: list[Result], seed: int) -> Iterator[Config]:
        """The most promising first."""
        rng = np.random.default_rng(seed)
        starts = leaders[:_STARTS] if len(self._results.objectives) == 1 else leaders
        # Matrices this small are slower on many threads, and the cores are the trials'.
        with self._threads.limit(limits=1):
            promise = self._promise(self._sample(leaders, rng), rng)
            return self._terrain.climb(promise, self._rows(starts), rng)

    def _sample(self, leaders: list[Result], rng: np.random.Generator) -> list[Result]:
        """The best, the latest (lest a poor guess be made again), and others by chance."""
        results = self._results
        latest = (result for result in reversed(results.all.values()) if result.losses)
        ranks = rng.choice(len(results), min(len(results), _MOST_TRIALS), replace=False)
        drawn = chain(leaders, islice(latest, _MOST_LATEST), map(results.__getitem__, ranks))
        return list({result.trial: result for result in drawn}.values())[:_MOST_TRIALS]

    def _promise(self, sample: list[Result], rng: np.random.Generator) -> _Promise:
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
            known, outputs = inputs[~np.isnan(column)], tamed(column[~np.isnan(column)])
            kernel = self._kernels.get(index)
            if is_due or kernel is None:
                kernel = fit_kernel(known, self._is_category, outputs, kernel)
                self._kernels[index] = kernel
            every_input = np.vstack([known, pending])
            models.append(Posterior(kernel, every_input, self._is_category, outputs))
        return models

    def _progress(self, readings: list[Reading]) -> Array:
        """From 0 at the earliest of them to 1 at the end, on a log scale."""
        positions = np.maximum([reading.position for reading in readings], 1e-9)
        if not len(early := positions[positions < math.inf]):
            return np.ones(len(readings))
        start, end = early.min(), max(self._results.end or 0, 1.5 * early.max())
        progress: Array = np.log(np.minimum(positions, end) / start) / math.log(end / start)
        return progress

    def _places(self, results: list[Result]) -> Array:
        return self._terrain.inputs(self._rows(results))

    def _rows(self, results: list[Result]) -> Array:
        return self._terrain.rows([self._results.point(result) for result in results])
