"""The `median` scheduler: the median stopping rule.

After the grace period, a trial is judged at each report. It is stopped if its best value is worse
than the median of the other trials' running means at the same position. If too few others have come
that far, the trial may pause to let them catch up.

The rule is from "Google Vizier: A Service for Black-Box Optimization" (Golovin et al., 2017).
"""

import math
import statistics
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import islice
from random import Random
from typing import Annotated

from msgspec import Meta

from tunery.model import facts
from tunery.model.interfaces import Decision, Run, Stop, Suspend, View
from tunery.model.registry import argument
from tunery.model.spec import Spec
from tunery.model.trials import TrialState, as_score, next_report
from tunery.model.units import format_number
from tunery.model.values import Step
from tunery.numerics.ranking import Ranking
from tunery.schedulers.base import ComparingScheduler, NonNegative, start_next

# The median is taken over this many of the latest trials, so that a decision's cost is bounded.
_MOST_COMPARED = 300
_BELOW_MEDIAN = "below the median"
"""The recorded memo of a pause that takes the place of a stop."""


@dataclass
class _Trace:
    """One trial's losses, as far as the rule needs them."""

    latest: float = math.inf
    least: float = math.inf
    positions: list[Step] = field(default_factory=list)
    totals: list[float] = field(default_factory=list)
    """The sum of the losses from the grace period up to each position."""
    yielded_at: float = -math.inf
    """The position at which the trial last paused to let others catch up."""

    def mean_up_to(self, position: Step) -> float | None:
        """Return the running mean at a position, or None if the trial has not reached it."""
        count = bisect_right(self.positions, position)
        has_reached = count and self.positions[-1] >= position
        return self.totals[count - 1] / count if has_reached else None


@dataclass(kw_only=True)
class MedianRule(ComparingScheduler):
    """Stops a trial whose best value is worse than the median of the others' running means."""

    name = "median"

    grace_period: NonNegative = argument(1, "No trial is judged before this")
    min_samples_required: Annotated[int, Meta(ge=1)] = argument(
        3, "The fewest other trials to compare with"
    )
    min_time_slice: NonNegative = argument(
        0, "The least progress between two pauses for want of others"
    )
    hard_stop: bool = argument(
        True, "If false, a poor trial is paused, and finishes when nothing else waits"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_start("grace_period", self.grace_period)
        self._traces: dict[int, _Trace] = {}
        self._yielded = Ranking()
        """The trials that paused because too few others had come as far, least trained first."""
        self._soft_stopped = Ranking()
        """The trials that were paused instead of stopped, best first."""
        self._judged: set[int] = set()
        """The trials that have been found to be below the median."""
        self._expected: int | None = None

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Created(trial) | facts.Reopened(trial):
                self._traces[trial] = _Trace()
                self._judged.discard(trial)
            case facts.Reported(trial) if self._objective.metric in fact.metrics:
                trace = self._traces[trial]
                trace.latest = self._objective.loss(as_score(fact.metrics[self._objective.metric]))
                trace.least = min(trace.least, trace.latest)
            case facts.Reached(trial):
                trace = self._traces[trial]
                trace.positions.append(fact.position)
                trace.totals.append(trace.latest + (trace.totals[-1] if trace.totals else 0))
            case facts.Halted(trial, "paused") if fact.memo == _BELOW_MEDIAN:
                self._judged.add(trial)
            case facts.Ended(trial, "paused") if trial in self._judged:
                self._soft_stopped.add(trial, self._traces[trial].least)
            case facts.Ended(trial, "paused"):
                trace = self._traces[trial]
                trace.yielded_at = trace.positions[-1]
                self._yielded.add(trial, trace.yielded_at)
            case facts.Granted(trial) | facts.Ended(trial):
                self._yielded.discard(trial)
                self._soft_stopped.discard(trial)
            case facts.Opened(spec=Spec(expected=expected)) | facts.Amended(expected=expected):
                self._expected = expected

    def decide(self, view: View, rng: Random) -> Decision | None:
        if trial := view.waiting:
            return self._judge(trial, view)
        if not view.has_room:
            return None
        behind = view.trial(self._yielded[0]) if self._yielded else None
        if behind and (median := self._median(behind)) is not None:
            return (self.hard_stop and self._stop_if_worse(behind, median)) or _step_on(behind)
        if decision := start_next(view, self.grace_period):
            return decision
        if behind:
            return _step_on(behind)
        return Run(self._soft_stopped[0]) if self._soft_stopped else None

    def _judge(self, trial: TrialState, view: View) -> Decision:
        """Continue, pause or stop a trial that has just reported."""
        trace = self._traces[trial.id]
        if trace.latest == math.inf:
            return Stop(trial.id, f"{self._objective.metric} was NaN at {self._where(trial)}")
        if (median := self._median(trial)) is not None:
            stop = self._stop_if_worse(trial, median)
            if stop and not self.hard_stop and trial.resumable:
                return Suspend(trial.id, stop.reason, memo=_BELOW_MEDIAN)
            return (self.hard_stop and stop) or _step_on(trial)
        has_had_its_slice = trial.position - trace.yielded_at > self.min_time_slice
        if trial.resumable and has_had_its_slice and self._another_waits(trial, view):
            return Suspend(trial.id, f"{self._result(trial)} had too few others to compare with")
        return _step_on(trial)

    def _another_waits(self, trial: TrialState, view: View) -> bool:
        """Tell whether a new trial, or one that is less trained, could use this trial's slot."""
        is_ahead = self._yielded and self._yielded.loss(self._yielded[0]) < trial.position
        # With no end to new trials, yielding to them would keep the leaders waiting for ever.
        has_more = view.can_create and len(self._traces) < (self._expected or 0)
        return bool(view.unstarted or has_more or is_ahead)

    def _median(self, trial: TrialState) -> float | None:
        """Return the median of the others' running means here, or None if there are too few."""
        latest = islice(reversed(self._traces.items()), _MOST_COMPARED)
        means = (trace.mean_up_to(trial.position) for other, trace in latest if other != trial.id)
        known = [mean for mean in means if mean is not None]
        return statistics.median(known) if len(known) >= self.min_samples_required else None

    def _stop_if_worse(self, trial: TrialState, median: float) -> Stop | None:
        if (least := self._traces[trial.id].least) <= median:
            return None
        best, others = (format_number(self._objective.score(loss)) for loss in (least, median))
        return Stop(
            trial.id,
            f"its best {self._objective.metric} by {self._where(trial)}, {best}, was worse "
            f"than the median of the others ({others})",
        )


def _step_on(trial: TrialState) -> Run:
    """Run the trial to its next report."""
    return Run(trial.id, next_report(trial.position))
