"""Asynchronous successive halving (Li et al., 2020), in the form that stops trials."""

import math
from bisect import bisect_right, insort
from collections import defaultdict
from dataclasses import dataclass
from random import Random
from typing import Annotated

from msgspec import Meta

from tunery.model.decisions import Create, Decision, Run, Stop
from tunery.model.errors import InputError
from tunery.model.facts import Fact, Opened, Reached
from tunery.model.interfaces import View
from tunery.model.spec import Spec
from tunery.model.trials import TrialState
from tunery.model.units import format_number
from tunery.model.values import Step


@dataclass
class Asha:
    """At each rung, a trial goes on if it is in the best 1/`reduction_factor` so far."""

    grace_period: Annotated[int, Meta(ge=1)] = 1
    reduction_factor: Annotated[int, Meta(ge=2)] | Annotated[float, Meta(ge=1.1)] = 3

    def __post_init__(self) -> None:
        self._losses: defaultdict[int, list[float]] = defaultdict(list)
        self._last_rung: dict[int, int] = {}
        self._cut_offs: dict[int, float] = {}

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Reached):
            rung = self._rungs[bisect_right(self._rungs, fact.step) - 1]
            self._last_rung[fact.trial] = rung
            self._cut_offs[fact.trial] = quantile(self._losses[rung], 1 / self.reduction_factor)
            insort(self._losses[rung], self._objective.loss(fact.score))
        elif isinstance(fact, Opened):
            self._prepare(fact.spec)

    def decide(self, view: View, rng: Random) -> Decision | None:
        if trial := view.waiting:
            return self._judge(trial)
        if not view.has_room:
            return None
        if trial := view.unstarted:
            return Run(trial.id, self._rung_after(self._last_rung.get(trial.id, 0)))
        return Create() if view.can_create else None

    def _prepare(self, spec: Spec) -> None:
        if spec.objective is None:
            raise InputError("asha compares trials by a metric. Set `minimize` or `maximize`.")
        if spec.max_steps is None:
            raise InputError("asha needs the length of a full training. Set `max_steps`.")
        self._objective = spec.objective
        self._rungs = rungs(self.grace_period, self.reduction_factor, spec.max_steps)

    def _judge(self, trial: TrialState) -> Decision:
        cut_off = self._cut_offs[trial.id]
        if trial.score is not None and self._objective.loss(trial.score) <= cut_off:
            return Run(trial.id, self._rung_after(trial.step))
        metric, step = self._objective.metric, format_number(trial.step)
        if trial.score is None:
            return Stop(trial.id, f"{metric} was NaN or infinite at step {step}")
        return Stop(
            trial.id,
            f"{metric} {format_number(trial.score)} at step {step} was outside the best "
            f"{share_name(self.reduction_factor)} "
            f"(cut-off {format_number(self._objective.score(cut_off))})",
        )

    def _rung_after(self, step: Step) -> int | None:
        index = bisect_right(self._rungs, step)
        return self._rungs[index] if index < len(self._rungs) else None


def rungs(first: int, factor: float, max_steps: int) -> list[int]:
    """The steps at which trials are compared. At `max_steps` there is nothing left to save."""
    steps: list[int] = []
    exact: float = first
    while (step := round(exact)) < max_steps:
        if step not in steps[-1:]:
            steps.append(step)
        exact *= factor
    return steps


def quantile(ordered: list[float], share: float) -> float:
    """Interpolated between neighbours. With nothing to compare with, anything passes."""
    if not ordered:
        return math.inf
    position = (len(ordered) - 1) * share
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below if below == above else below + (above - below) * (position % 1)


def share_name(factor: float) -> str:
    return {2.0: "half", 3.0: "third", 4.0: "quarter"}.get(factor, f"{1 / factor:.0%}")
