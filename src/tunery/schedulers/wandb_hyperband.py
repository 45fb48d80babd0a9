"""The `wandb_hyperband` scheduler, which follows the `early_terminate` of Weights & Biases.

It is successive halving with one bracket and no pauses. Its rungs count a trial's logs, which are
its reports with a finite value of the objective. At each report, a trial is stopped if its best
value is outside about the best 1/`eta` of the values at its latest rung.
"""

import math
from dataclasses import dataclass, field
from random import Random
from typing import Annotated

from msgspec import Meta

from tunery.model import facts
from tunery.model.errors import InputError
from tunery.model.interfaces import Decision, Run, Stop, View
from tunery.model.registry import argument
from tunery.model.trials import TrialState, as_score, next_report
from tunery.model.units import counted, format_number
from tunery.model.values import Step
from tunery.numerics.ranking import Ranking
from tunery.schedulers.base import ComparingScheduler, Positive, start_next

_MOST_RUNGS = 100
_OUT_OF_REACH = 1e18


@dataclass
class _Logs:
    """One trial's reports that have a finite value of the objective."""

    steps: list[Step] = field(default_factory=list)
    """The step of each log."""
    leasts: list[float] = field(default_factory=list)
    """The least loss up to each log."""
    rungs: list[int] = field(default_factory=list)
    """The rungs that the logs have reached."""


@dataclass(kw_only=True)
class WandbHyperband(ComparingScheduler):
    """Stops a trial that is worse than the value at index n / eta of the n at its latest rung."""

    name = "wandb_hyperband"

    min_iter: Positive | None = argument(None, "The first rung, in logs of the metric")
    max_iter: Positive | None = argument(None, "The rungs lie below this, in logs of the metric")
    s: Annotated[int, Meta(ge=1)] | None = argument(None, "How many rungs lie below max_iter")
    eta: Positive = argument(3, "The ratio between rungs. One trial in this many goes on")
    strict: bool = argument(False, "Compare the value at the rung, not the best so far")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time_attr != "step":
            raise InputError("its rungs count logs of the metric. Remove this.", ("time_attr",))
        if self.context.length:
            raise InputError(
                "wandb_hyperband's rungs count logs, and not shares of a trial's length. Give "
                "`max_steps` as a number, or use asha."
            )
        if self.eta <= 1:
            raise InputError(f"must be above 1, not {self.eta}.", ("eta",))
        self._rankings = {rung: Ranking() for rung in sorted(self._rungs()) if rung >= 1}
        if not self._rankings:
            raise InputError("every rung would be below 1. Raise `max_iter`, or lower `eta`.")
        self._first = min(self._rankings)
        self._logs: dict[int, _Logs] = {}

    def _rungs(self) -> list[int]:
        """Return the rungs, counted down from `max_iter` or else up from `min_iter`."""
        # One factor at a time, so that floats round as they do at W&B.
        rungs: list[int] = []
        if (position := self.max_iter) is not None:
            if self.s is None:
                raise InputError("it needs `s`, the number of rungs below it.", ("max_iter",))
            while len(rungs) < min(self.s, _MOST_RUNGS):
                rungs.append(int(position := position / self.eta))
        elif (position := self.min_iter) is not None:
            while len(rungs) < _MOST_RUNGS and position < _OUT_OF_REACH:
                rungs.append(int(position))
                position *= self.eta
        else:
            raise InputError("it has no rungs. Give `min_iter`, or `max_iter` and `s`.")
        return rungs

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Created(trial) | facts.Reopened(trial):
                self._forget_from(trial, -math.inf)
            case facts.Reported(trial) if self._objective.metric in fact.metrics:
                # A step may be given again, or the trial may have gone back after an interruption.
                self._forget_from(trial, fact.step)
                if (score := as_score(fact.metrics[self._objective.metric])) is not None:
                    self._add(trial, fact.step, self._objective.loss(score))

    def _forget_from(self, trial: int, step: Step) -> None:
        """Drop the trial's logs from this step on, and take it out of their rungs."""
        logs = self._logs.setdefault(trial, _Logs())
        while logs.steps and logs.steps[-1] >= step:
            if len(logs.steps) in self._rankings:
                self._rankings[logs.rungs.pop()].discard(trial)
            del logs.steps[-1], logs.leasts[-1]

    def _add(self, trial: int, step: Step, loss: float) -> None:
        logs = self._logs[trial]
        logs.steps.append(step)
        logs.leasts.append(min([loss, *logs.leasts[-1:]]))
        if (count := len(logs.steps)) in self._rankings:
            logs.rungs.append(count)
            self._rankings[count].add(trial, loss)

    def decide(self, view: View, rng: Random) -> Decision | None:
        if trial := view.waiting:
            # The cut-off moves as others reach the rung, so every report is judged.
            return self._stop_if_worse(trial) or Run(trial.id, next_report(trial.position))
        # A script's own counter may begin at 0, which makes the nth log step n - 1.
        return start_next(view, self._first - 1) if view.has_room else None

    def _stop_if_worse(self, trial: TrialState) -> Stop | None:
        logs = self._logs[trial.id]
        if not logs.rungs:
            return None
        ranking = self._rankings[logs.rungs[-1]]
        cut_off = ranking.loss(ranking[int(len(ranking) / self.eta)])
        trial_loss = ranking.loss(trial.id) if self.strict else logs.leasts[-1]
        if trial_loss <= cut_off:
            return None
        value, limit = (
            format_number(self._objective.score(compared)) for compared in (trial_loss, cut_off)
        )
        return Stop(
            trial.id,
            f"its {'' if self.strict else 'best '}{self._objective.metric}, {value}, was worse "
            f"than the cut-off after {counted(logs.rungs[-1], 'log')} ({limit})",
        )
