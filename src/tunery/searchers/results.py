"""What a searcher knows of each trial: its config, and its latest scores at whatever step."""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass

from tunery.model import facts
from tunery.model.spaces.space import Space
from tunery.model.spec import Objective
from tunery.model.trials import ENDED
from tunery.model.values import Config, Step


@dataclass(slots=True)
class Result:
    trial: int
    config: Config
    losses: tuple[float, ...] = ()
    """One for each objective, lower being better, or none yet. A failure has infinities."""
    position: Step = 0
    status: facts.Status = "pending"
    point: list[float | None] | None = None
    """`Results.point` fills it in."""


class Results:
    def __init__(self, space: Space) -> None:
        self.objectives: tuple[Objective, ...] = ()
        self.all: dict[int, Result] = {}
        self.pending: dict[int, Result] = {}
        """Those whose first score is still to come."""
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
            case facts.Opened():
                self.objectives = fact.spec.objectives
            case facts.Created(trial):
                self.all[trial] = self.pending[trial] = Result(trial, fact.config)
            case facts.Reached(trial):
                self.all[trial].position = fact.position
                self._score(self.all[trial], fact.losses(self.objectives))
            case facts.Ended(trial):
                self._end(self.all[trial], fact)
            case facts.Reopened(trial):
                self._score(self.all[trial], ())
                self.all[trial].status, self.pending[trial] = "pending", self.all[trial]

    def _end(self, result: Result, ended: facts.Ended) -> None:
        result.status = ended.status
        if ended.status == "failed":
            self._score(result, (math.inf,) * len(self.objectives))
        elif ended.status == "completed" or (ended.status == "stopped" and ended.score is not None):
            self._score(result, ended.losses(self.objectives))
        elif ended.status in ENDED:
            self.pending.pop(result.trial, None)

    def _score(self, result: Result, losses: tuple[float, ...]) -> None:
        self.pending.pop(result.trial, None)
        if result.losses:
            del self._order[bisect_left(self._order, (result.losses, result.trial))]
        result.losses = losses
        if losses:
            insort(self._order, (losses, result.trial))
