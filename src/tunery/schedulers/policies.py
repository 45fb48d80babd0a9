"""The `bandit`, `median_stopping` and `truncation_selection` schedulers.

These are Azure ML's early termination policies. Each judges a trial at every multiple of an
interval, against the values that the other trials had at that point. They differ in which value
they compare and where they put the cut-off. They stop trials, and never pause them.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from random import Random
from typing import Annotated, NamedTuple

from msgspec import Meta

from tunery.model import facts
from tunery.model.errors import InputError
from tunery.model.interfaces import Decision, Run, Stop, View
from tunery.model.registry import argument
from tunery.model.trials import ENDED, TrialState, as_score, next_report
from tunery.model.units import counted, format_number
from tunery.model.values import Step
from tunery.numerics.ranking import Ranking
from tunery.schedulers.base import ComparingScheduler, NonNegative, Positive, start_next


class _Summary(NamedTuple):
    """A summary of a trial's losses up to a step. The mean leaves out those that were NaN."""

    step: Step = -math.inf
    latest: float = math.inf
    least: float = math.inf
    mean: float = 0.0
    scored: int = 0

    def then(self, step: Step, loss: float) -> "_Summary":
        """Return the summary after one more loss."""
        if loss == math.inf:
            return self._replace(step=step, latest=loss)
        least, scored = min(self.least, loss), self.scored + 1
        mean = self.mean + (loss / scored - self.mean / scored)
        # Rounding must not make a flat curve's mean better than its best.
        return _Summary(step, loss, least, max(mean, least), scored)


@dataclass(kw_only=True)
class _Policy(ComparingScheduler, ABC):
    """Judges a trial at each multiple of the interval, against all as they were at that point."""

    evaluation_interval: Positive = argument(1, "Trials are judged at the multiples of this")
    delay_evaluation: NonNegative = argument(0, "No trial is judged before this")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.evaluation_interval < 1e-9:
            raise InputError("is too short. Give 1 to judge every step.", ("evaluation_interval",))
        delayed = math.ceil(round(self.delay_evaluation / self.evaluation_interval, 9))
        self._first = max(delayed, 1) * self.evaluation_interval
        self._check_start("delay_evaluation" if delayed > 1 else "evaluation_interval", self._first)
        self._curves: dict[int, list[_Summary]] = {}
        """A summary at each step, for each trial that has yet to end."""
        self._evaluations: dict[float, Ranking] = {}
        """The ranking of the trials at each multiple of the interval."""

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Reported(trial) if self._objective.metric in fact.metrics:
                curve = self._curves.setdefault(trial, [_Summary()])
                while curve[-1].step >= fact.step:  # It has started over, or repeats a step.
                    curve.pop()
                loss = self._objective.loss(as_score(fact.metrics[self._objective.metric]))
                curve.append(curve[-1].then(fact.step, loss))
            case facts.Reached(trial) if trial in self._curves:
                ranking = self._evaluations.setdefault(self._intervals(fact.position), Ranking())
                ranking.add(trial, self._measure(self._curves[trial][-1]))
            case facts.Ended(trial) if fact.status in ENDED:
                self._curves.pop(trial, None)

    def decide(self, view: View, rng: Random) -> Decision | None:
        if not (trial := view.waiting):
            return start_next(view, self._first) if view.has_room else None
        summary, intervals = self._curves[trial.id][-1], self._intervals(trial.position)
        if summary.latest == math.inf:
            return Stop(trial.id, f"{self._objective.metric} was NaN at {self._where(trial)}")
        if reason := self._reason_to_stop(trial, summary, self._evaluations[intervals]):
            return Stop(trial.id, reason)
        following = (intervals + 1) * self.evaluation_interval
        return Run(trial.id, max(following, next_report(trial.position)))

    @abstractmethod
    def _measure(self, summary: _Summary) -> float:
        """Return the loss of a trial that other trials are compared with."""

    @abstractmethod
    def _reason_to_stop(self, trial: TrialState, summary: _Summary, ranking: Ranking) -> str | None:
        """Return the reason to stop the trial, or None to continue it. It is in the ranking."""

    def _intervals(self, position: Step) -> float:
        """Return how many whole intervals have passed at a position."""
        passed = round(position / self.evaluation_interval, 9)
        return math.floor(passed) if math.isfinite(passed) else passed

    def _format_score(self, loss: float) -> str:
        return format_number(self._objective.score(loss))

    def _format_best(self, trial: TrialState, summary: _Summary) -> str:
        """Format the start of a reason, such as "its best loss by step 3, 0.9,"."""
        at = self._where(trial)
        return f"its best {self._objective.metric} by {at}, {self._format_score(summary.least)},"


@dataclass(kw_only=True)
class Bandit(_Policy):
    """Stops a trial whose best value is not within a slack of the best trial's."""

    name = "bandit"

    slack_factor: NonNegative | None = argument(
        None, "How far behind the best trial another may be, as a ratio"
    )
    slack_amount: NonNegative | None = argument(
        None, "How far behind the best trial another may be, in the metric's units"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.slack_factor is None) == (self.slack_amount is None):
            raise InputError(
                "bandit needs either `slack_factor`, a ratio such as 0.1, or `slack_amount`, a "
                "distance in the metric's own units. Give just one of them."
            )

    def _measure(self, summary: _Summary) -> float:
        return summary.least

    def _reason_to_stop(self, trial: TrialState, summary: _Summary, ranking: Ranking) -> str | None:
        best = ranking.loss(ranking[0])
        if self.slack_factor is None:
            slack, cut_off = f"slack_amount {self.slack_amount}", best + (self.slack_amount or 0)
        else:
            slack, ratio = f"slack_factor {self.slack_factor}", 1 + self.slack_factor
            cut_off = max(best * ratio, best / ratio)  # Which is worse depends on the sign.
        if summary.least <= cut_off or math.isclose(summary.least, cut_off, rel_tol=1e-12):
            return None
        return (
            f"{self._format_best(trial, summary)} was not within {slack} of trial {ranking[0]}'s "
            f"{self._format_score(best)} (cut-off {self._format_score(cut_off)})"
        )


@dataclass(kw_only=True)
class MedianStopping(_Policy):
    """Stops a trial whose best value is worse than the median of all trials' running means."""

    name = "median_stopping"

    def _measure(self, summary: _Summary) -> float:
        return summary.mean if summary.scored else math.inf

    def _reason_to_stop(self, trial: TrialState, summary: _Summary, ranking: Ranking) -> str | None:
        if summary.least <= (median := ranking.quantile(0.5)):
            return None
        return (
            f"{self._format_best(trial, summary)} was worse than the median of the running means "
            f"of {counted(len(ranking), 'trial')} ({self._format_score(median)})"
        )


@dataclass(kw_only=True)
class TruncationSelection(_Policy):
    """Stops a trial that is among the worst few percent of those that have come as far."""

    name = "truncation_selection"

    truncation_percentage: Annotated[int, Meta(ge=1, le=99)] | None = argument(
        None, "The share of trials that count as the worst, and are stopped"
    )
    exclude_finished_jobs: bool = argument(False, "Compare only with trials that have not ended")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.truncation_percentage is None:
            raise InputError(
                "truncation_selection needs `truncation_percentage`, the share of trials to stop. "
                "Give a whole number from 1 to 99."
            )
        self._percent = self.truncation_percentage
        self._entered: dict[int, list[float]] = {}
        """The evaluations that each trial is to be taken out of when it ends."""

    def observe(self, fact: facts.Fact) -> None:
        super().observe(fact)
        match fact:
            case facts.Reached(trial) if self.exclude_finished_jobs:
                self._entered.setdefault(trial, []).append(self._intervals(fact.position))
            case facts.Ended(trial) if fact.status in ENDED:
                for intervals in self._entered.pop(trial, ()):
                    self._evaluations[intervals].discard(trial)

    def _measure(self, summary: _Summary) -> float:
        return summary.latest

    def _reason_to_stop(self, trial: TrialState, summary: _Summary, ranking: Ranking) -> str | None:
        kept = len(ranking) - len(ranking) * self._percent // 100
        if summary.latest <= (cut_off := ranking.loss(ranking[kept - 1])):
            return None
        return (
            f"{self._objective.metric} {self._format_score(summary.latest)} "
            f"at {self._where(trial)} was in the worst {self._percent}% "
            f"of {counted(len(ranking), 'trial')} (cut-off {self._format_score(cut_off)})"
        )
