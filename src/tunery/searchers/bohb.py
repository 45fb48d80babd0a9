"""The `bohb` searcher, which draws configs where good results are dense and bad ones are not.

A budget here is the number of steps at which a result was measured. The searcher takes the largest
budget that has enough results, and fits one kernel density to the good results and another to the
bad. It draws from the first, and suggests the draw with the best ratio of the two. A third of its
configs are random.

The paper is "BOHB: Robust and Efficient Hyperparameter Optimization at Scale" (Falkner et al.,
2018).
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from tunery.model.facts import Created, Ended, Fact, Granted, Opened, Reached, Reopened
from tunery.model.interfaces import Suggestion
from tunery.model.seeds import derive_seed
from tunery.model.spec import Objective
from tunery.model.trials import as_score
from tunery.model.values import Config, Step
from tunery.numerics.density import Array, Density, impute
from tunery.numerics.ranking import Ranking
from tunery.searchers.coding import ConfigEncoder
from tunery.searchers.sampling import RandomSearch

_RANDOM_SHARE = 1 / 3
_GOOD_PERCENT = 15
_DRAWS = 64
_WIDENING = 3
"""Candidates are drawn from kernels that are this many times as wide as the fitted ones."""
_MOST_POINTS = 256  # In one density, so that a suggestion takes no longer as the sweep grows.


class BohbSearch(RandomSearch):
    """Models the largest budget that has enough results, and searches at random until one has."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._objective: Objective | None = None
        self._full_budget: Step = math.inf
        self._configs: dict[int, Config] = {}
        self._heading_for: dict[int, Step] = {}
        """The budget that each trial is running to.

        If the trial fails, it counts as worst there.
        """
        self._rankings: defaultdict[Step, Ranking] = defaultdict(Ranking)

    def _prepare(self) -> None:
        super()._prepare()
        self._coding = ConfigEncoder(self.space)
        self._points: dict[int, Array] = {}

    def revise(self, trial: int, config: Config) -> None:
        self._configs[trial] = config
        self._points.pop(trial, None)

    def observe(self, fact: Fact) -> None:
        super().observe(fact)
        match fact:
            case Opened():
                self._objective = fact.spec.objective
                self._full_budget = fact.spec.max_steps or math.inf
            case Created():
                self._configs[fact.trial] = fact.config
            case Granted():
                self._heading_for[fact.trial] = self._budget(fact.until)
            case Reached():
                self._record(fact.trial, fact.until, fact.score)
            case Ended(status="completed"):
                self._record(fact.trial, None, fact.score)
            case Ended(status="failed"):
                self._record(fact.trial, self._heading_for.get(fact.trial), None)
            case Reopened():
                for ranking in self._rankings.values():
                    ranking.discard(fact.trial)

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        seed = derive_seed(self.seed, "bohb", self._position)
        if (config := self._first_allowed(self._promising(seed), is_new, seed)) is not None:
            return Suggestion(config, self._position)
        return super().suggest(is_new)

    def _budget(self, until: Step | None) -> Step:
        return self._full_budget if until is None else until

    def _record(self, trial: int, until: Step | None, score: float | None) -> None:
        if self._objective:
            self._rankings[self._budget(until)].add(trial, self._objective.loss(as_score(score)))

    def _promising(self, seed: int) -> Iterator[Config]:
        """Yield the model's draws, best first. Yield none if this config is to be random."""
        rng = np.random.default_rng(seed)
        if (
            rng.random() < _RANDOM_SHARE
            or not self.space.dimensions
            or not (groups := self._groups())
        ):
            return
        good, bad = (self._density(trials, rng) for trials in groups)
        draws = good.draw(_DRAWS, _WIDENING, rng)
        for best in np.argsort(bad.log_at(draws) - good.log_at(draws), kind="stable"):
            yield self._coding.decode(draws[best])

    def _groups(self) -> tuple[list[int], list[int]] | None:
        """Return the good and the bad trials of the largest budget that has enough, or None."""
        for budget in sorted(self._rankings, reverse=True):
            if groups := _split(self._rankings[budget], least=self.space.dimensions + 1):
                return groups
        return None

    def _density(self, trials: list[int], rng: np.random.Generator) -> Density:
        for trial in set(trials) - self._points.keys():
            self._points[trial] = self._coding.encode(self._configs[trial])
        points = np.array([self._points[trial] for trial in trials])
        return Density(impute(points, self.space.categories, rng), self.space.categories)


def _split(ranking: Ranking, least: int) -> tuple[list[int], list[int]] | None:
    """Return the good trials and the bad, or None without `least` of each. No failure is good."""
    size = len(ranking)
    good = min(max(least, size * _GOOD_PERCENT // 100), ranking.count_below(math.inf))
    if min(good, size - good) < least:
        return None
    return _thinned(ranking, range(good)), _thinned(ranking, range(good, size))


def _thinned(ranking: Ranking, ranks: range) -> list[int]:
    """Return at most `_MOST_POINTS` trials, evenly spread over these ranks."""
    return [ranking[rank] for rank in ranks[:: math.ceil(len(ranks) / _MOST_POINTS)]]
