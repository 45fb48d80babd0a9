"""A Gaussian process over the forecasts of the default scheduler, and the configs that it favours.

A trial counts only from the first rung that the sweep trusts, so a config that is slow to start is
not taken for a bad one.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from tunery.forecasts.forecast import Forecast
from tunery.forecasts.observations import Observation
from tunery.model.values import Config
from tunery.numerics.gaussian_process import Array, Posterior, expected_improvement, fit_kernel
from tunery.searchers.learning import TrialResult, TrialResults
from tunery.searchers.surrogate import AcquisitionOptimizer
from tunery.space.space import Space

_MOST_TRIALS = 80
_MOST_LEADERS = 40
_MOST_LATEST = 20
_STARTS = 5
_REFIT_GROWTH = 1.2
_MARGINS = (0, 0.9)
"""By how much to beat the best. Only the second leaves a basin that has been refined to its end."""
_EDGE_PENALTY = 0.4
"""Standard deviations. The model knows least at the bounds, and would go there for that alone."""
_HOPELESS = 0.9
"""A check heeds a trial that was cut only if its forecast is worse than this."""


class ForecastSurrogate:
    """With `is_for_checks`, it learns from final values and hopeless trials alone."""

    def __init__(self, space: Space, results: TrialResults, is_for_checks: bool) -> None:
        self._results = results
        self._is_for_checks = is_for_checks
        self._terrain = AcquisitionOptimizer(space)
        self._is_category = np.append(self._terrain.is_category, True)
        self._is_range = np.array([not each.finite for each in space.coordinates])
        self._kernel: Array | None = None
        self._fitted_at = 0
        self._threads = ThreadpoolController()

    def known(self, forecast: Forecast) -> list[Observation]:
        """Return the trials to learn from, oldest first."""
        judged = [
            each
            for each in forecast.observations
            if each.state == "failed" or forecast.rung_of(each) is not None
        ]
        if not self._is_for_checks:
            return judged
        return [e for e in judged if e.state == "completed" or forecast.mean_of(e)[0] > _HOPELESS]

    def candidates(
        self,
        forecast: Forecast,
        known: list[Observation],
        pending: Sequence[TrialResult],
        seed: int,
    ) -> Iterator[Config]:
        """Yield configs, the most promising first."""
        rng = np.random.default_rng(seed)
        ranked = sorted(known, key=forecast.mean_of)
        shuffled = (known[at] for at in rng.permutation(len(known)))
        drawn = (*ranked[:_MOST_LEADERS], *known[-_MOST_LATEST:], *shuffled)
        sample = list(dict.fromkeys(drawn))[:_MOST_TRIALS]
        rows = self._rows([self._results.all[each.trial] for each in sample])
        # Trials from before a parameter was added ran with a value of it that is not known.
        inputs = np.column_stack([self._terrain.inputs(rows), [e.is_outdated for e in sample]])
        outputs = np.array([forecast.mean_of(each)[0] for each in sample])
        bar = outputs[0] - rng.choice(_MARGINS)

        # Matrices this small are slower on many threads, and the cores are the trials'.
        with self._threads.limit(limits=1):
            self._refit(inputs, outputs)
            assert self._kernel is not None
            inputs = np.vstack([inputs, _current(self._terrain.inputs(self._rows(pending)))])
            model = Posterior(self._kernel, inputs, self._is_category, outputs)

            def promise(places: Array) -> Array:
                mean, deviation = model.forecast(_current(places))
                to_edge = 4 * ((places - 0.5) ** 2 @ self._is_range) / places.shape[1]
                penalty = _EDGE_PENALTY * to_edge * deviation
                return expected_improvement(mean + penalty, deviation, bar)

            return self._terrain.climb(promise, rows[:_STARTS], rng)

    def _refit(self, inputs: Array, outputs: Array) -> None:
        count = len(self._results)
        if self._kernel is None or count >= _REFIT_GROWTH * self._fitted_at:
            self._kernel = fit_kernel(inputs, self._is_category, outputs, self._kernel)
            self._fitted_at = count

    def _rows(self, results: Sequence[TrialResult]) -> Array:
        return self._terrain.rows([self._results.point(result) for result in results])


def _current(places: Array) -> Array:
    return np.column_stack([places, np.zeros(len(places))])
