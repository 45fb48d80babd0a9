"""The `tpe` searcher: a multivariate tree-structured Parzen estimator.

It splits the results into the best `gamma` and the rest, and fits a kernel density to each group.
It draws candidates from the density of the good ones, and suggests the one with the best ratio of
good density to bad.

The paper is "Algorithms for Hyper-Parameter Optimization" (Bergstra et al., 2011).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

import numpy as np
from msgspec import Meta

from tunery.model.registry import argument
from tunery.model.values import Config
from tunery.numerics.density import Array, Parzen
from tunery.searchers.coding import ConfigEncoder
from tunery.searchers.learning import LearningSearch, TrialResult

# The densities have at most so many points, so that a suggestion takes no longer as the sweep
# grows.
_MOST_GOOD = 25
_MOST_BAD = 200
_MOST_PENDING = 64
_WIDENINGS = (1, 2, 4)
"""Factors on the kernels' width.

Wider draws are used if all near ones have run or are not allowed.
"""


@dataclass(kw_only=True)
class TpeSearch(LearningSearch):
    """Suggests configs near the best results, where the other results are scarce."""

    n_startup_trials: Annotated[int, Meta(ge=1)] = argument(
        10, "How many trials are drawn before a model is fitted"
    )
    n_ei_candidates: Annotated[int, Meta(ge=1, le=10_000)] = argument(
        24, "How many candidates are weighed for each trial"
    )
    gamma: Annotated[float, Meta(gt=0, lt=1)] = argument(
        0.15, "The share of results that count as good"
    )

    def _prepare(self) -> None:
        super()._prepare()
        self._coding = ConfigEncoder(self.space)
        self._rows: dict[int, Array] = {}

    def revise(self, trial: int, config: Config) -> None:
        super().revise(trial, config)
        self._rows.pop(trial, None)

    @property
    def _most_leaders(self) -> int:
        return _MOST_GOOD

    def _candidates(self, seed: int) -> Iterator[Config]:
        count = len(self._results)
        if count < self.n_startup_trials:
            return
        if not (leaders := self._leaders.best(min(math.ceil(self.gamma * count), _MOST_GOOD))):
            return
        good_rows, bad_rows = self._table(leaders), self._table(self._others(leaders))
        # On a front, no result is better than the next.
        lead = 1 if len(self._results.objectives) > 1 else len(leaders)
        good = Parzen(good_rows, self.space.categories, np.linspace(lead, 1, len(leaders)))
        bad = Parzen(bad_rows, self.space.categories, np.ones(len(bad_rows)))
        has_inactive = np.isnan(good_rows).any() or np.isnan(bad_rows).any()
        rng = np.random.default_rng(seed)
        for widening in _WIDENINGS:
            draws = good.draw(self.n_ei_candidates, widening, rng)
            points = self._without_inactive(draws) if has_inactive else draws
            for best in np.argsort(bad.log_at(points) - good.log_at(points), kind="stable"):
                yield self._coding.decode(draws[best])

    def _others(self, leaders: list[TrialResult]) -> list[TrialResult]:
        """Return a sample of the bad trials. Pending trials count as bad, to spread workers out."""
        count, good = len(self._results), {result.trial for result in leaders}
        ranks = np.linspace(0, count - 1, min(count, _MOST_BAD)).round().astype(int).tolist()
        others = [self._results[rank] for rank in ranks]
        others += islice(reversed(self._results.pending.values()), _MOST_PENDING)
        return [result for result in others if result.trial not in good]

    def _table(self, results: list[TrialResult]) -> Array:
        """Return the results' configs as rows."""
        table = np.empty((len(results), self.space.dimensions))
        for index, result in enumerate(results):
            if result.trial not in self._rows:
                self._rows[result.trial] = self._coding.encode(result.config)
            table[index] = self._rows[result.trial]
        return table

    def _without_inactive(self, draws: Array) -> Array:
        """Return the draws with NaN for each inactive parameter."""
        return np.array([self._coding.encode(self._coding.decode(row)) for row in draws])
