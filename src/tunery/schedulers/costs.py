"""Tracks what trials cost, so that the default scheduler can count every limit in trainings.

A training is the cost of one trial that runs to its end.
"""

import math
from itertools import chain, islice
from typing import NamedTuple

from tunery.forecasts.sample import Sample
from tunery.model import facts
from tunery.model.interfaces import View
from tunery.model.trials import TrialState
from tunery.model.values import Step

_MOST_COUNTED = 16
"""With more running trials than this, a sample of this size stands for all of them."""
# A trial that has passed the usual length is expected to need this share of a training more.
_LEAST_REST = 0.15
_TIME_MARGIN = 1.03
"""Multiplies a cost that is estimated from time, so that a trial doesn't just miss a deadline."""
_SLOWEST_RESUME = 1.0
"""The trainings that a resume is assumed to cost until one has been timed."""


class BudgetLeft(NamedTuple):
    """What is left of the `budget` and the `timeout`, in trainings. Each may be infinite."""

    total: float
    """What all workers together can still use, after the grants of the running trials."""
    per_trial: float
    """The most that one more trial can use, since time passes for all at once."""
    unclaimed: float
    """What would be left of a budget if all running trials were trained in full."""


class _Start(NamedTuple):
    """An attempt's first report.

    Its delay, compared with later reports, gives the time to start.
    """

    waited: float
    """The seconds from the launch to the report."""
    trained: Step
    """The steps that were trained in that time."""
    time: float
    position: Step
    is_resume: bool


class Costs:
    """Measures the steps that trials have trained, their pace, and the time that a start takes.

    It must observe each fact before `sample` does, because the sample forgets a trial that ends.
    """

    def __init__(self, sample: Sample) -> None:
        self.steps = 0.0
        """The steps that all trials have trained, up to their last rung or ending."""
        self.goals: dict[int, Step | None] = {}
        """The end of the grant of each trial that runs or is about to."""
        self._sample = sample
        self._seconds = 0.0
        self._positions: dict[int, Step] = {}
        self._counted_until: dict[int, float] = {}
        self._silent: set[int] = set()
        """The trials whose current attempt has not reported yet."""
        self._starts: dict[int, _Start] = {}
        self._start_totals: dict[bool, tuple[float, int]] = {}
        """The total seconds and the number of timed starts. The key is True for resumes."""

    def observe(self, fact: facts.Fact) -> None:
        if type(fact) is facts.Reported:
            if fact.trial in self._silent:
                self._note_start(fact)
            return
        match fact:
            case facts.Granted():
                self.goals.pop(fact.trial, None)
                self.goals[fact.trial] = fact.until
            case facts.Launched():
                self._counted_until[fact.trial] = fact.time
                self._silent.add(fact.trial)
            case facts.Reached():
                self._count(fact.trial, fact.position, fact.time)
            case facts.Ended():
                if fact.trial in self._counted_until:
                    position = self._sample.position_of(fact.trial, fact.step)
                    self._count(fact.trial, position, fact.time)
                    del self._counted_until[fact.trial]
                self._silent.discard(fact.trial)
                if fact.status != "pending":
                    self.goals.pop(fact.trial, None)
                if fact.status not in ("pending", "paused"):
                    self._positions.pop(fact.trial, None)

    def _note_start(self, report: facts.Reported) -> None:
        trial = report.trial
        self._silent.remove(trial)
        position = self._sample.position_of(trial, report.step)
        if position <= self._positions.get(trial, 0):
            self._positions[trial] = 0 if position <= 1 else position - 1  # It lost some steps.
        waited = report.time - self._counted_until[trial]
        trained = position - self._positions.get(trial, 0)
        self._starts[trial] = _Start(waited, trained, report.time, position, report.attempt > 1)

    def _count(self, trial: int, position: Step, now: float) -> None:
        """Add the steps and seconds that the trial has used since it was last counted."""
        self.steps += max(position - self._positions.get(trial, 0), 0)
        self._seconds += now - self._counted_until[trial]
        self._positions[trial], self._counted_until[trial] = position, now
        if (start := self._starts.pop(trial, None)) and position > start.position:
            pace = (now - start.time) / (position - start.position)
            seconds, count = self._start_totals.get(start.is_resume, (0.0, 0))
            seconds += max(start.waited - start.trained * pace, 0)
            self._start_totals[start.is_resume] = seconds, count + 1

    @property
    def length(self) -> float:
        """The usual number of steps in a training."""
        return self._sample.snapshot.rungs.length

    @property
    def trainings(self) -> float:
        """The trainings that have been spent."""
        return self.steps / self.length

    def _seconds_of_training(self) -> float:
        """Return the mean seconds of a full training, or 0 if that is unknown."""
        return self._seconds / self.steps * self.length if self.steps else 0.0

    def start_cost(self, view: View, is_resume: bool) -> float:
        """Return what starting or resuming a trial costs, in trainings.

        It is 0 where time is no limit, so that a seeded sweep repeats.
        """
        total = self._start_totals.get(is_resume) or self._start_totals.get(False)
        if not (total and self._counts_time(view)):
            return 0.0
        seconds, count = total
        return seconds / count / self._seconds_of_training()

    def resume_reserve(self, view: View) -> float:
        """Return the trainings to reserve while no resume has been timed."""
        is_unknown = True not in self._start_totals and self._counts_time(view)
        return _SLOWEST_RESUME if is_unknown else 0.0

    def remaining_cost_of(self, trial: TrialState, view: View) -> float:
        """Return the trainings that a waiting or paused trial needs to complete."""
        position = trial.position if trial.latest or trial.status == "running" else 0
        may_be_longer = self.length < (self._sample.snapshot.spec.max_steps or 0)
        rest = max(1 - position / self.length, _LEAST_REST * may_be_longer)
        if not (trial.position and self._counts_time(view)):
            return rest
        resume = self.start_cost(view, is_resume=True)
        starts = self.start_cost(view, is_resume=False) + resume * (trial.attempts - 1)
        seconds = trial.seconds_at(view.now) / self._seconds_of_training()
        pace = max(seconds - starts, seconds / 4) * self.length / trial.position
        return _TIME_MARGIN * (rest * pace + resume * (trial.status != "running"))

    def _counts_time(self, view: View) -> bool:
        """Tell whether time limits the sweep, and the pace of training is known."""
        left = view.left
        return min(left.seconds, left.worker_seconds) < math.inf and self._seconds_of_training() > 0

    def under_way(self, view: View) -> tuple[float, float]:
        """Return the trainings that running trials need to use their grants, and to complete."""
        granted = whole = 0.0
        waiting, length = view.waiting, self.length
        # The latest are mostly new trials and the oldest mostly long ones, so both are counted.
        goals, half = self.goals.items(), _MOST_COUNTED // 2
        for id, goal in dict(chain(islice(goals, half), islice(reversed(goals), half))).items():
            if (trial := view.trial(id)) is not waiting and trial.position < length:
                granted += max(min(goal or length, length) - trial.position, 0)
                whole += length - trial.position
        scale = max(len(goals) / _MOST_COUNTED, 1) / length
        return granted * scale, whole * scale

    def _seconds_by_first_reports(self, view: View) -> float:
        """Estimate a training's seconds before any trial has reached a rung. It is 0 if unknown."""
        oldest = [view.trial(id) for id in islice(self.goals, _MOST_COUNTED)]
        steps = sum(trial.position for trial in oldest)
        seconds = sum(trial.seconds_at(view.now) for trial in oldest if trial.position)
        return seconds / steps * self.length if steps else 0.0

    def budget_left(self, view: View) -> BudgetLeft:
        """Convert what is left of each of the sweep's limits into trainings."""
        left = view.left
        seconds = self._seconds_of_training() or self._seconds_by_first_reports(view)
        budget, per_trial = left.trainings, math.inf
        if seconds:
            budget, per_trial = min(budget, left.worker_seconds / seconds), left.seconds / seconds
        if min(budget, per_trial) == math.inf:
            return BudgetLeft(math.inf, math.inf, math.inf)
        granted, whole = self.under_way(view)
        total = min(budget, per_trial * view.slots) - granted
        return BudgetLeft(total, min(per_trial, budget - granted), budget - whole)
