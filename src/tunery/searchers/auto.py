"""The default searcher, `auto`: a Gaussian process, with a Sobol point every so often.

The Sobol points cover regions that the model has given up on. Without them a search can stay on a
plateau, refining differences that are only noise. The model is in `forecast_surrogate.py` under the
`adaptive` scheduler with one objective, and otherwise in `surrogate.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from random import Random
from typing import TYPE_CHECKING

from tunery.forecasts.sample import Sample
from tunery.model.facts import Fact, Opened
from tunery.model.interfaces import Suggestion
from tunery.model.seeds import derive_seed
from tunery.model.values import Config
from tunery.searchers.gp import GpSearch

if TYPE_CHECKING:
    from tunery.searchers.forecast_surrogate import ForecastSurrogate

_SOBOL_PERIOD_IF_CUT_EARLY = 3
"""Replaces `_SOBOL_PERIOD` where a poor trial is stopped at its first steps, and so costs less."""
_SOBOL_PERIOD = 5
"""One trial in this many is a Sobol point."""
_FORECASTS_BEFORE_MODEL = 5
_LEAST_SOBOL_POINTS = 4
"""The Sobol points before the model is used, however many configs `initial` and `warm_start` gave.
"""
_MOST_PENDING = 64
_VARIATIONS = 3
"""How many values of a newly added parameter are tried with the best earlier config."""
_MOST_SEARCHED = 10
"""How many of the best trials are searched for one that lacks the new parameter."""


@dataclass
class AutoSearch(GpSearch):
    """The `gp` searcher, with Sobol points mixed in, and forecasts where the scheduler has them."""

    # Not an argument here: a later release may mean another algorithm by `auto`.
    n_startup_trials: int = field(default=GpSearch.n_startup_trials, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._is_adaptive = False
        self._paths: set[tuple[str, ...]] = set()
        self._varies_until = 0
        self._sample: Sample | None = None

    def _prepare(self) -> None:
        super()._prepare()
        self._surrogates: dict[bool, ForecastSurrogate] = {}
        """The model for checks under True, and the model for other trials under False."""

    def observe(self, fact: Fact) -> None:
        super().observe(fact)
        if type(fact) is Opened and not self._results.all:
            self._is_adaptive = fact.spec.scheduler.name == "adaptive"
            has_one_objective = len(fact.spec.objectives) == 1
            self._sample = Sample() if self._is_adaptive and has_one_objective else None
        if type(fact) is Opened:
            if self._paths and not set(fact.spec.paths) <= self._paths:
                self._varies_until = self._results.configs + _VARIATIONS
            self._paths = set(fact.spec.paths)
        if self._sample:
            self._sample.observe(fact)

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        return self._vary_best(is_new) or super().suggest(is_new)

    def _vary_best(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        """After a parameter was added, try the best earlier config with a few values of it."""
        if (left := self._varies_until - self._results.configs) <= 0:
            return None
        points = map(self._results.point, self._leaders.best(_MOST_SEARCHED))
        if (best := next((point for point in points if None in point), None)) is None:
            return None
        rng = Random(derive_seed(self.seed, "variations", self._varies_until))
        parts = [rng.sample(range(_VARIATIONS), _VARIATIONS)[left - 1] for _ in best]
        drawn = ((part + rng.random()) / _VARIATIONS for part in parts)
        point = [new if old is None else old for old, new in zip(best, drawn, strict=True)]
        config = self.space.decode(point)
        return Suggestion(config) if self.space.allows(config) and is_new(config) else None

    def suggest_check(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        """Suggest a config to train in full, whatever its early values are expected to be."""
        if not self._has_rungs or self._results.configs < self._varies_until:
            return self.suggest(is_new)
        seed = derive_seed(self.seed, "check", len(self._results.all))
        config = self._first_allowed(self._from_forecasts(seed, is_check=True), is_new, seed)
        return self.suggest(is_new) if config is None else Suggestion(config)

    @property
    def _has_rungs(self) -> bool:
        """True if the search learns from forecasts, and trials can be judged early."""
        return self._sample is not None and bool(self._sample.snapshot.rungs.positions)

    def _point(self, position: int) -> list[float]:
        point = super()._point(position)
        if position or not self._has_rungs:
            return point
        # Where trainings are few, the middle half of the user's ranges is the best first guess.
        pairs = zip(point, self.space.coordinates, strict=True)
        return [share if domain.categories else 0.25 + share / 2 for share, domain in pairs]

    def _is_turn_of_sobol(self) -> bool:
        if self._has_rungs and self._position < _LEAST_SOBOL_POINTS:
            return True
        is_cut_early = self._results.are_judged_early and not self._is_adaptive
        period = _SOBOL_PERIOD_IF_CUT_EARLY if is_cut_early else _SOBOL_PERIOD
        return (self._results.configs + self._has_rungs) % period == 0

    def _candidates(self, seed: int) -> Iterator[Config]:
        if self._has_rungs:
            return self._from_forecasts(seed, is_check=False)
        return super()._candidates(seed)

    def _from_forecasts(self, seed: int, is_check: bool) -> Iterator[Config]:
        """Yield the configs that the model of forecasts favours, or none if it knows too little."""
        assert self._sample is not None
        snapshot, least = self._sample.snapshot, 1 if is_check else _FORECASTS_BEFORE_MODEL
        if len(snapshot.observations) < least or not self.space.dimensions:
            return
        # Imported late, so that the first trials need not wait for scipy.
        from tunery.searchers.forecast_surrogate import ForecastSurrogate

        if is_check not in self._surrogates:
            self._surrogates[is_check] = ForecastSurrogate(self.space, self._results, is_check)
        surrogate = self._surrogates[is_check]
        known = surrogate.known(snapshot.forecast)
        if len(known) >= least and any(observation.state != "failed" for observation in known):
            unseen = chain(reversed(self._results.pending), reversed(self._sample.newer))
            pending = [self._results.all[trial] for trial in islice(unseen, _MOST_PENDING)]
            yield from surrogate.candidates(snapshot.forecast, known, pending, seed)
