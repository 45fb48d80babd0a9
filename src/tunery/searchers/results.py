"""What a searcher knows of each trial: its config, and its latest scores at whatever step."""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import chain, repeat
from typing import NamedTuple

from tunery.model import facts
from tunery.model.spec import Objective
from tunery.model.values import Config, Step
from tunery.space.space import Space


class Reading(NamedTuple):
    position: Step
    """On the scheduler's clock, and infinite for a trial that completed or failed."""
    losses: tuple[float, ...]
    """NaN for an objective that had yet to be given."""


@dataclass(slots=True)
class Result:
    trial: int
    config: Config
    losses: tuple[float, ...] = ()
    """One for each objective, lower being better, or none yet. Infinity is failed or unknown."""
    readings: tuple[Reading, ...] = ()
    """Its first and its latest, or its only one."""
    status: facts.Status = "pending"
    point: list[float | None] | None = None
    """`Results.point` fills it in."""


class Results:
    def __init__(self, space: Space) -> None:
        self.objectives: tuple[Objective, ...] = ()
        self.all: dict[int, Result] = {}
        self.pending: dict[int, Result] = {}
        """Those whose first score is still to come."""
        self.configs = 0
        """How many have been created, without their repeats."""
        self.end: Step | None = None
        """Where a full training ends on the scheduler's clock, if that is known."""
        self.are_judged_early = False
        self._space = space
        self._order: list[tuple[tuple[float, ...], int]] = []

    def __len__(self) -> int:
        """How many have losses."""
        return len(self._order)

    def __getitem__(self, rank: int) -> Result:
        """Best first, by the first objective."""
        return self.all[self._order[rank][1]]

    def point(self, result: Result) -> list[float | None]:
        """Its place in the unit cube, with None for a parameter that is inactive or outdated."""
        if result.point is None:
            result.point = self._space.encode(result.config)
        return result.point

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Opened(spec=spec):
                self.objectives = spec.objectives
                self.end = spec.max_steps if spec.clock == "step" else None
            case facts.Created(trial):
                self.all[trial] = self.pending[trial] = Result(trial, fact.config)
                self.configs += fact.origin != "repeat"
            case facts.Reached(trial):
                self.are_judged_early = True
                self._read(self.all[trial], fact.position, fact)
            case facts.Ended(trial):
                self._end(self.all[trial], fact)
            case facts.Reopened(trial):
                self._rank(self.all[trial], ())
                self.all[trial] = self.pending[trial] = Result(trial, self.all[trial].config)

    def _end(self, result: Result, ended: facts.Ended) -> None:
        result.status = ended.status
        if ended.status in ("failed", "completed"):
            self._read(result, math.inf, ended)
        elif ended.status == "stopped" and ended.score is not None:
            self._read(result, result.readings[-1].position if result.readings else math.inf, ended)
        elif ended.status == "stopped":
            self.pending.pop(result.trial, None)

    def _read(self, result: Result, position: Step, fact: facts.Reached | facts.Ended) -> None:
        self.pending.pop(result.trial, None)
        if fact.score is None or result.status == "failed":
            position, losses = math.inf, [math.inf] * len(self.objectives)
        else:
            missing = math.inf if result.status == "completed" else math.nan
            given = chain([fact.score], fact.others, repeat(None))
            scores = zip(self.objectives, given, strict=False)
            losses = [missing if score is None else each.loss(score) for each, score in scores]
        earlier = [first for first in result.readings[:1] if first.position < position]
        result.readings = (*earlier, Reading(position, tuple(losses)))
        self._rank(result, tuple(math.inf if math.isnan(loss) else loss for loss in losses))

    def _rank(self, result: Result, losses: tuple[float, ...]) -> None:
        if result.losses:
            del self._order[bisect_left(self._order, (result.losses, result.trial))]
        result.losses = losses
        if losses:
            insort(self._order, (losses, result.trial))
