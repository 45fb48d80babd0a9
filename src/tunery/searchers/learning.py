"""`LearningSearch`, the base class of the `tpe`, `gp`, `genetic` and `auto` searchers.

The other classes keep the trials' results for it, and know which are the best.
"""

import math
from abc import abstractmethod
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import NamedTuple

from tunery.model import facts
from tunery.model.facts import Ended, Fact, Reached
from tunery.model.interfaces import Suggestion
from tunery.model.seeds import derive_seed
from tunery.model.spec import Objective
from tunery.model.values import Config, Step
from tunery.searchers.sampling import SobolSearch
from tunery.space.space import Space

_SPARE = 50
"""How many extra results `BestResults` collects before it drops all but the best."""


@dataclass
class LearningSearch(SobolSearch):
    """A searcher that learns from results. A subclass gives the candidates.

    It suggests the first candidate that is new and meets the constraints, or else the next Sobol
    point.
    """

    def __post_init__(self) -> None:
        self._results = TrialResults(self.space)
        self._leaders = BestResults(self._results, self._most_leaders)
        super().__post_init__()

    def _prepare(self) -> None:
        super()._prepare()
        self._results.space = self.space
        self._has_sobol_left = True

    def revise(self, trial: int, config: Config) -> None:
        result = self._results.all[trial]
        result.config, result.point = config, None

    @property
    @abstractmethod
    def _most_leaders(self) -> int:
        """The most results that the subclass asks `_leaders` for."""

    @abstractmethod
    def _candidates(self, seed: int) -> Iterator[Config]:
        """Yield configs, best first, or none while too little is known.

        `seed` is different for each suggestion.
        """

    def _is_turn_of_sobol(self) -> bool:
        """Tell whether the next config should be a Sobol point, whatever the model knows."""
        return False

    def observe(self, fact: Fact) -> None:
        super().observe(fact)
        self._results.observe(fact)
        self._leaders.observe(fact)

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        """Suggest a config from the model or from Sobol, or return None if neither has one.

        Under a tight constraint, either source may find a config when the other can't.
        """
        if self._is_turn_of_sobol():
            return self._from_sobol(is_new) or self._from_model(is_new)
        return self._from_model(is_new) or self._from_sobol(is_new)

    def suggest_quickly(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        """Suggest a Sobol point if there is one, for when the model is slower than the workers."""
        return self._from_sobol(is_new) or self._from_model(is_new)

    def _from_model(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        seed = derive_seed(self.seed, "search", len(self._results.all))
        candidates = self._candidates(seed) if self.space.dimensions else ()
        config = self._first_allowed(candidates, is_new, seed)
        return None if config is None else Suggestion(config)

    def _from_sobol(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        suggestion = super().suggest(is_new) if self._has_sobol_left else None
        self._has_sobol_left = suggestion is not None
        return suggestion


class CurvePoint(NamedTuple):
    """A trial's losses at one position of its learning curve."""

    position: Step
    """The position on the scheduler's clock. It is infinite if the trial completed or failed."""
    losses: tuple[float, ...]
    """One loss for each objective, with NaN for one that had not been reported yet."""


@dataclass(slots=True)
class TrialResult:
    """What a searcher knows of one trial."""

    trial: int
    config: Config
    losses: tuple[float, ...] = ()
    """One loss for each objective, or none yet. Infinity means failed or unknown."""
    readings: tuple[CurvePoint, ...] = ()
    """The first and the latest point of its curve, or the only one."""
    status: facts.Status = "pending"
    point: tuple[Space, list[float | None]] | None = None
    """The cache of `TrialResults.point`, with the space that it is for."""


class TrialResults:
    """The results of all trials, kept up to date from the facts and ranked by their losses."""

    def __init__(self, space: Space) -> None:
        self.objectives: tuple[Objective, ...] = ()
        self.all: dict[int, TrialResult] = {}
        self.pending: dict[int, TrialResult] = {}
        """The trials whose first score is still to come."""
        self.configs = 0
        """How many trials have been created, not counting repeats."""
        self.end: Step | None = None
        """Where a full training ends on the scheduler's clock, if that is known."""
        self.are_judged_early = False
        """True once any trial has been judged before its end."""
        self.space = space
        self._order: list[tuple[tuple[float, ...], int]] = []

    def __len__(self) -> int:
        """Return how many trials have losses."""
        return len(self._order)

    def __getitem__(self, rank: int) -> TrialResult:
        """Return the result of this rank, from 0 for the best by the first objective."""
        return self.all[self._order[rank][1]]

    def point(self, result: TrialResult) -> list[float | None]:
        """Return the trial's point in the unit cube, with None for inactive or outdated values."""
        if result.point is None or result.point[0] is not self.space:
            result.point = self.space, self.space.encode(result.config)
        return result.point[1]

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Opened(spec=spec):
                self.objectives = spec.objectives
                self.end = spec.max_steps if spec.clock == "step" else None
            case facts.Created(trial):
                self.all[trial] = self.pending[trial] = TrialResult(trial, fact.config)
                self.configs += fact.origin != "repeat"
            case facts.Reached(trial):
                self.are_judged_early = True
                self._read(self.all[trial], fact.position, fact)
            case facts.Ended(trial):
                self._end(self.all[trial], fact)
            case facts.Reopened(trial):
                self._rank(self.all[trial], ())
                self.all[trial] = self.pending[trial] = TrialResult(trial, self.all[trial].config)

    def _end(self, result: TrialResult, ended: facts.Ended) -> None:
        result.status = ended.status
        if ended.status in ("failed", "completed"):
            self._read(result, math.inf, ended)
        elif ended.status == "stopped" and ended.score is not None:
            self._read(result, result.readings[-1].position if result.readings else math.inf, ended)
        elif ended.status == "stopped":
            self.pending.pop(result.trial, None)

    def _read(self, result: TrialResult, position: Step, fact: facts.Reached | facts.Ended) -> None:
        """Store the fact's scores as the trial's latest losses."""
        self.pending.pop(result.trial, None)
        if fact.score is None or result.status == "failed":
            position, losses = math.inf, [math.inf] * len(self.objectives)
        else:
            missing = math.inf if result.status == "completed" else math.nan
            reported = chain([fact.score], fact.others, repeat(None))
            scores = zip(self.objectives, reported, strict=False)
            losses = [
                missing if score is None else objective.loss(score) for objective, score in scores
            ]
        earlier = [first for first in result.readings[:1] if first.position < position]
        result.readings = (*earlier, CurvePoint(position, tuple(losses)))
        self._rank(result, tuple(math.inf if math.isnan(loss) else loss for loss in losses))

    def _rank(self, result: TrialResult, losses: tuple[float, ...]) -> None:
        """Set the trial's losses, and move it in the ranking. Empty losses take it out."""
        if result.losses:
            del self._order[bisect_left(self._order, (result.losses, result.trial))]
        result.losses = losses
        if losses:
            insort(self._order, (losses, result.trial))


class BestResults:
    """Keeps track of the best `most` results. It must observe each fact after `results` has."""

    def __init__(self, results: TrialResults, most: int) -> None:
        self._results = results
        self._most = most
        self._pool: dict[int, TrialResult] = {}
        """With several objectives, the results that may be among the best."""

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Reached | Ended) and len(self._results.objectives) > 1:
            self._pool[fact.trial] = self._results.all[fact.trial]
            if len(self._pool) > self._most + _SPARE:
                self._pool = {result.trial: result for result in self.best(self._most)}

    def best(self, count: int) -> list[TrialResult]:
        """Return at most `count` results, best first. A failure is never among them."""
        if len(self._results.objectives) == 1:
            ranks = range(min(count, len(self._results)))
            return list(filter(_is_scored, map(self._results.__getitem__, ranks)))
        if not (scored := list(filter(_is_scored, self._pool.values()))):
            return []
        import numpy as np  # Imported late, so that the first trial need not wait.

        from tunery.numerics.pareto import pareto_order

        order = pareto_order(np.array([result.losses for result in scored]))
        return [scored[index] for index in order[:count]]


def _is_scored(result: TrialResult) -> bool:
    return bool(result.losses) and math.inf not in result.losses
