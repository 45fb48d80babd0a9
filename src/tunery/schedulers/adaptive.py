"""The default scheduler, `adaptive`, which cuts trials only as early as the results justify.

It forecasts each trial's final value (see `tunery.forecasts`). It gives a free slot to the paused
or new trial that promises the most improvement for its cost. It also trains the leader in full at
intervals. Some new configs are trained in full too, as a check on the early values.

The comments use these terms:

- A training is the cost of one trial that runs to its end. It is the unit of all costs.
- A trial's improvement is the log of its expected improvement, on the forecasts' standard scale.
- Its rate is that improvement per training of expected cost, also as a log (see `prospects.py`).
- The leader is the waiting or paused trial with the greatest improvement.
- The lead, `Forecast.lead`, measures how far the best trial is ahead of a typical one.
- A check is a new config that is trained in full, whatever its early values are.
- A trial has collapsed if its last value is far worse than its own best.

To follow a decision, start at `Adaptive.decide`, and go on to `_Choice.best`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from random import Random
from typing import TYPE_CHECKING, NamedTuple

from tunery.forecasts.observations import Observation
from tunery.forecasts.sample import Sample
from tunery.model import facts
from tunery.model.hints import request_of
from tunery.model.interfaces import Create, Decision, Release, Run, Stop, Suspend, View
from tunery.model.trials import TrialState
from tunery.model.units import counted
from tunery.model.values import Step
from tunery.numerics.front import Point, gap_to
from tunery.schedulers.base import ComparingScheduler
from tunery.schedulers.costs import Costs
from tunery.schedulers.prospects import Stage, chance_of, log_improvement, rate

if TYPE_CHECKING:
    from tunery.forecasts.forecast import Forecast

_AMBITION = 0.17
"""Rates aim this far ahead of the leader, for each factor of e in the trainings that are left."""
_LONGEST_HORIZON = 100
"""The most trainings left that count toward `_AMBITION`."""
_NEW_TRIAL_HANDICAP = 0.67
"""Lowers a new trial's rate.

Continuing a trial also teaches the searcher, which rates leave out.
"""
_HANDICAP_PER_LEAD = 0.26
"""The handicap shrinks by this much for each unit of lead."""
_HANDICAP_IF_FEW_TRIALS = 0.4
"""A further handicap where `trials` is the limit, because a new trial uses one of those up."""
_HANDICAP_IF_CANNOT_PAUSE = 0.9
"""A further handicap where the waiting trial can't pause, because stopping it can't be undone."""
_NEGLIGIBLE_IMPROVEMENT = -7.0
"""An improvement that is not worth any training."""
_LARGE_IMPROVEMENT = -2.0
"""An improvement that makes a trial a likely winner."""
_HOPELESS_RATE_GAP = 1
"""A leader that can't pause is hopeless if its rate is this far below a new trial's."""
_SWITCH_RATE_GAP = 0.5
"""With no new trials to come, a rate must be this much higher to take the waiting trial's slot."""
_OVERSPENDING_RANGE = (-1, 3)
"""The least and the most that spending ahead of the plan adds to a new trial's rate."""
_MOST_BEHIND_FRONT = 1
"""The value to beat is at most this far behind the best forecast, on the standard scale."""
_LEAST_STAGE_COST = 1e-3
"""The least cost of a stage, in trainings, so that no cost is zero or negative."""
_NEW_TRIAL_VARIANCE = 0.5
"""The variance that is assumed for a new trial, when the leader is compared with one."""
_RESERVE_TOLERANCE = 1
"""Budget is reserved for a leader unless its improvement is this far below a new trial's."""
_SCALE_VARIANCE = 2
"""Divided by the trials at a rung, this is the variance that doubt about the scale adds."""

_FINISH_INTERVAL = 2.3
"""The most trainings that pass before the leader is trained in full."""
_INTERVAL_PER_LEAD = 0.34
"""The log of that interval grows by this much for each unit of lead."""
_COMPLETED_BEFORE_CHECKS = 3
"""The trials that must complete before the first check is due."""
# The share of the compute that goes to checks grows as the searcher gets more final values.
_CHECK_SHARE = 0.44
_CHECK_SHARE_GROWTH = 0.23
# The growth follows log((trainings + offset) / scale), until the trainings reach the end.
_CHECK_GROWTH_OFFSET = 2
_CHECK_GROWTH_SCALE = 12
_CHECK_GROWTH_END = 40
_CHECK_SHARE_PER_LEAD = 0.2
_CHECK_SHARE_RANGE = (0.17, 0.7)

_TRAININGS_PER_TRIAL = 0.46
"""The most that is spent where only `trials` limits the sweep."""
# A small sweep may spend more: a fixed number of trainings, and a smaller amount for each trial.
_SMALL_SWEEP_TRAININGS = 2
_SMALL_SWEEP_PER_TRIAL = 0.3
_MOST_EXCESS = 2
"""Trainings that may be spent beyond that, on likely winners."""
_SHARE_THAT_MUST_FIT = 0.85
"""Where lengths differ, a trial may go on if this share of its expected remaining cost fits."""
_MOST_COLLAPSES = 4
"""After this many completed trials, one that collapsed is accepted as the result.

If every run collapses, an endless search for one that doesn't would train them all in full.
"""
_RESERVE_IF_CANNOT_PAUSE = 0.7
"""Trainings to spare before a leader that can't pause is given up for a new trial."""
_LAST_CHANCE_MARGIN = 0.5
"""With no result in sight, the leader runs to its end once fewer trainings than this are spare."""
_CHECKPOINTS_HELD = 12
"""The most paused trials that keep their checkpoints."""
_MOST_FINISHING = 8
"""The most trials on the way to their ends whose forecasts count as if they had completed."""
_NANS_IN_A_ROW = 2
"""A running trial is stopped after this many NaN or infinite values in a row."""
_MOST_WITHOUT_NUMBERS = 3
"""Trials that may run to their ends while the objective has been NaN in every report."""
_LATE_FAILURES_BEFORE_DISTRUST = 2
"""After this many late failures with no usable result, trials are trained in full."""
_ROUNDING = 1e-4
"""The tolerance in comparisons of trainings."""


@dataclass(kw_only=True)
class Adaptive(ComparingScheduler):
    """Keeps track of the trials and their costs. `_Choice` makes each decision from that state."""

    name = "adaptive"
    weighs_all_objectives = True

    time_attr: str = field(default="step", init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.context.learns_length:
            self._require_max_steps()
        self.sample = Sample()
        self.costs = Costs(self.sample)
        self.paused: dict[int, None] = {}
        """The paused trials. This and the next two dicts serve as sets that keep their order."""
        self.held: dict[int, None] = {}
        """The paused trials that have not been released, and so keep their checkpoints."""
        self.finishing: dict[int, None] = {}
        """The trials that have been granted all of their steps and have not ended."""
        self.created = 0
        self.completed = 0
        self.has_usable_result = False
        """True once a trial has completed that is fit to be the sweep's result."""
        self.late_failures = 0
        """How many trials failed or diverged after they were granted all of their steps."""
        self.finished_at = 0.0
        """The steps that the sweep had trained when a trial was last granted all of its steps."""
        self.checked_at = 0.0
        """The steps that the sweep had trained when the latest check was created."""
        self._unstarted_in_full: set[int] = set()
        """The checks and the baseline, which are granted all of their steps at the start."""
        self._nans: dict[int, int] = {}
        """How many of a running trial's latest values are NaN or infinite."""
        self._first_finite_step: Step = math.inf
        """The earliest step at which any trial had a finite value."""

    def observe(self, fact: facts.Fact) -> None:
        self.costs.observe(fact)
        self.sample.observe(fact)
        if type(fact) is facts.Reported:
            self._count_nans(fact)
            return
        match fact:
            case facts.Created():
                self.created += 1
                if fact.memo == {"check": True}:
                    self._unstarted_in_full.add(fact.trial)
                    self.checked_at = self.costs.steps
                elif fact.origin == "initial" and self.sample.snapshot.spec.is_baseline(
                    request_of(fact.config, fact.hints)
                ):
                    self._unstarted_in_full.add(fact.trial)
            case facts.Granted():
                self._unstarted_in_full.discard(fact.trial)
                self._leave_pause(fact.trial)
                if fact.until is None:
                    self.finishing[fact.trial] = None
                    self.finished_at = self.costs.steps
            case facts.Halted():
                self._nans.pop(fact.trial, None)
            case facts.Ended():
                self._end(fact)
            case facts.Released():
                self.held.pop(fact.trial, None)
            case facts.Warned():
                self._note_warning(fact.text)

    def _count_nans(self, report: facts.Reported) -> None:
        """Update the count of the trial's NaN or infinite values in a row."""
        if (value := report.metrics.get(self._objective.metric)) is None:
            return
        if math.isfinite(value):
            self._nans.pop(report.trial, None)
            if report.step < self._first_finite_step:
                self._first_finite_step = report.step
        elif report.step >= self._first_finite_step:  # Before that, it may be undefined for all.
            self._nans[report.trial] = self._nans.get(report.trial, 0) + 1

    def _end(self, ended: facts.Ended) -> None:
        """Update the sets of trials and the counts at the end of an attempt."""
        self._leave_pause(ended.trial)
        self._nans.pop(ended.trial, None)
        if ended.status == "paused":
            self.paused[ended.trial] = self.held[ended.trial] = None
        if ended.status != "pending" and ended.trial in self.finishing:
            del self.finishing[ended.trial]
            self.late_failures += ended.score is None or ended.status == "failed"
        if ended.status == "completed" and ended.score is not None:
            self.completed += 1
            is_last = self.sample.snapshot.spec.score == "last"
            has_collapsed = is_last and ended.trend and ended.trend.has_collapsed(ended.trend.last)
            self.has_usable_result |= not has_collapsed or self.completed >= _MOST_COLLAPSES

    def _leave_pause(self, trial: int) -> None:
        self.paused.pop(trial, None)
        self.held.pop(trial, None)

    def decide(self, view: View, rng: Random) -> Decision | None:
        if trial := view.waiting:
            return self._warn_of_unknown(trial) or self._judge(trial, view)
        if stop := self._stop_diverged(view):
            return stop
        if len(self.held) > _CHECKPOINTS_HELD:
            return Release(max(self.held, key=self._gap_of))
        if not view.has_room:
            return None
        if trial := view.unstarted:
            is_in_full = trial.id in self._unstarted_in_full
            return Run(trial.id, None if is_in_full else self.next_rung(0))
        if not self.sample.snapshot.observations:
            may_start = (
                not self.costs.goals or self.costs.budget_left(view).unclaimed >= 1 - _ROUNDING
            )
            return Create() if view.can_create and may_start else None
        return _Choice(self, view).best()

    def describe(self) -> list[str]:
        """Return lines for the progress display, on the length and how early trials are judged."""
        snapshot = self.sample.snapshot
        if not snapshot.spec.learns_length:
            return self._describe_trust()
        if not self.completed:
            return [
                "No trial is stopped early until one finishes and shows the length of a training."
            ]
        steps = counted(snapshot.rungs.length, "step")
        return [
            f"A training takes {steps}, as learned from finished trials.",
            *self._describe_trust(),
        ]

    def _describe_trust(self) -> list[str]:
        snapshot = self.sample.snapshot
        if not (self.completed and snapshot.rungs.positions):
            return []
        forecast = snapshot.forecast
        if forecast.first == snapshot.rungs.end:
            return []
        share, trust = snapshot.rungs.shares[forecast.first], forecast.trust[forecast.first]
        judged = f"Trials are first judged at {share:.0%} of their training"
        if self.completed < _COMPLETED_BEFORE_CHECKS:
            return [f"{judged}."]  # The correlation is still mostly the prior's.
        return [f"{judged}: values there have a correlation of about {trust:.2f} with final ones."]

    def next_rung(self, position: Step) -> int | None:
        """Return the first trusted rung after a position, or None if only the end is left."""
        snapshot = self.sample.snapshot
        rungs = snapshot.rungs
        has_evidence = snapshot.observations or snapshot.spec.earlier_trust
        first = snapshot.forecast.first if has_evidence else rungs.careful
        return next((rung for rung in rungs.positions[first:] if rung > position), None)

    def _judge(self, trial: TrialState, view: View) -> Decision:
        """Decide what a trial that waits at a rung does next, or fill a free slot first."""
        if trial.score is None:
            if self._may_be_undefined(trial):
                return Run(trial.id, self.next_rung(trial.position))
            return Stop(trial.id, self._result(trial))
        if any(other.metric not in trial.metrics for other in self.context.others):
            # It may be the best on the objective that is to come.
            return Run(trial.id, self.next_rung(trial.position))
        choice = _Choice(self, view)
        if isinstance(best := choice.best(), Run) and (best.trial == trial.id or view.has_room):
            return best
        cut = Suspend if trial.resumable else Stop
        return cut(trial.id, f"{self._result(trial)} {choice.explain(trial)}")

    def _may_be_undefined(self, trial: TrialState) -> bool:
        """Tell whether the objective may be NaN for every config this early in a training."""
        if self._first_finite_step == math.inf:
            return self.late_failures < _MOST_WITHOUT_NUMBERS
        return trial.step < self._first_finite_step

    def _stop_diverged(self, view: View) -> Stop | None:
        """Return the decision to stop a running trial that keeps reporting NaN, or None."""
        for id, count in self._nans.items():
            trial = view.trial(id)
            is_running = trial.status == "running" and not (trial.halt or trial.is_at_end)
            if count >= _NANS_IN_A_ROW and trial.score is None and is_running:
                return Stop(id, self._result(trial))
        return None

    def _gap_of(self, trial: int) -> float:
        """Return how many standard deviations a paused trial's forecast is behind the best."""
        if (observation := self.sample.get(trial)) is None:
            return math.inf
        forecast = self.sample.snapshot.forecast
        gap = gap_to(forecast.front or [forecast.new_trial], forecast.mean_of(observation))
        return gap / math.sqrt(sum(forecast.variances(forecast.rung_of(observation))) + 1e-6)


class _Candidate(NamedTuple):
    """A waiting or paused trial that could go on. Its costs are in trainings."""

    trial: TrialState
    rate: float
    improvement: float
    """The log of its expected gain over the trials that are complete or about to be."""
    leads: bool
    """True if no other trial has a better forecast."""
    is_likely: bool
    """True if it may well be the winner."""
    next_cost: float
    """The cost of reaching its next rung."""
    remaining_cost: float
    """The cost of completing it."""


class _Choice:
    """One decision on how to use a slot: the waiting trial's, or a free one."""

    def __init__(self, scheduler: Adaptive, view: View) -> None:
        self._scheduler, self._view, self._costs = scheduler, view, scheduler.costs
        self._spec = scheduler.sample.snapshot.spec
        self._forecast: Forecast = scheduler.sample.snapshot.forecast
        forecast = self._forecast
        self._left = self._costs.budget_left(view)
        self._expects_result = scheduler.has_usable_result or bool(scheduler.finishing)
        """True if a usable result exists, or a trial is being trained to its end."""
        self._resume_reserve = 0.0 if self._expects_result else self._costs.resume_reserve(view)
        """The trainings that are kept back for the time that resuming the leader may take."""
        self._shares = forecast.rungs.shares
        """The share of a training that is done at each rung."""
        self._front = forecast.front or [forecast.new_trial]
        """The best forecasts. With one objective, there is only one."""
        finishing = map(scheduler.sample.get, islice(scheduler.finishing, _MOST_FINISHING))
        self._finished = forecast.completed_front + forecast.front_of(filter(None, finishing))
        """The best forecasts among the trials that are complete or about to be."""

        self._allowed_per_trial = self._trainings_per_trial()
        granted = self._costs.under_way(view)[0] if self._allowed_per_trial else 0
        self._spent = self._costs.trainings + granted
        # `horizon` is the trainings that may still be spent. `_spare` is what remains of them once
        # each trial to come has reached its first rung. It is finite only if `trials` is the limit.
        horizon, self._spare = self._left.total, math.inf
        if self._allowed_per_trial:
            allowed = self._allowed_per_trial * (scheduler.created + view.left.trials)
            horizon = min(horizon, allowed - self._spent)
            self._spare = horizon - view.left.trials * self._shares[forecast.first]
        self._ambition = _AMBITION * math.log1p(min(max(horizon, 0), _LONGEST_HORIZON))
        self._candidates = [
            candidate for candidate in self._gather_candidates() if self._fits(candidate)
        ]

    def _trainings_per_trial(self) -> float | None:
        """Return the mean trainings that a trial may use, or None unless `trials` is the limit."""
        if (trials := self._spec.trials) is None or self._spec.budget:
            return None
        # A small sweep must still be able to complete a few.
        allowed = max(
            _TRAININGS_PER_TRIAL * trials, _SMALL_SWEEP_TRAININGS + _SMALL_SWEEP_PER_TRIAL * trials
        )
        return allowed / max(self._scheduler.created + self._view.left.trials, 1)

    def _gather_candidates(self) -> list[_Candidate]:
        """Rate the waiting trial, and the paused ones that have the best forecasts."""
        scheduler, forecast = self._scheduler, self._forecast
        released = (trial for trial in forecast.best_unfinished if trial in scheduler.paused)
        by_rung: dict[tuple[int | None, bool], tuple[float, Observation]] = {}
        for observation in filter(None, map(scheduler.sample.get, (*scheduler.held, *released))):
            group = forecast.rung_of(observation), bool(self._view.trial(observation.trial).latest)
            gap = gap_to(self._front, forecast.mean_of(observation))
            if group not in by_rung or gap < by_rung[group][0]:
                by_rung[group] = gap, observation
        observations = [observation for _, observation in by_rung.values()]
        if (waiting := self._view.waiting) and (current := scheduler.sample.get(waiting.id)):
            observations.append(current)
        return list(map(self._rate, observations))

    def _rate(self, observation: Observation) -> _Candidate:
        """Return an observed trial as a candidate, with its rate, improvement and costs."""
        forecast, trial = self._forecast, self._view.trial(observation.trial)
        rung, mean = forecast.rung_of(observation), forecast.mean_of(observation)
        has_lost_steps = trial.status == "paused" and trial.latest is None
        done = 0 if has_lost_steps else min(trial.position / self._costs.length, 1)
        start = self._costs.start_cost(self._view, is_resume=True) * (trial.status == "paused")
        stages = self._stages(rung, done, start)
        remaining_cost = self._costs.remaining_cost_of(trial, self._view)
        gap, behind = self._gap_to_finished(mean), gap_to(self._front, mean)
        improvement = log_improvement(gap, sum(stage.variance for stage in stages))
        return _Candidate(
            trial,
            rate(behind + self._ambition, stages),
            improvement,
            behind <= 0 and len(mean) == 1,
            rung is not None and (improvement > _LARGE_IMPROVEMENT or (gap < 0 and len(mean) == 1)),
            remaining_cost * stages[0].cost / sum(stage.cost for stage in stages),
            remaining_cost,
        )

    def _stages(self, rung: int | None, done: float, start: float) -> list[Stage]:
        """Return the stages of training after `rung`, which is None before any trusted rung.

        `done` is the share of a training that is done, and `start` is the cost of starting.
        """
        ends = self._shares[self._forecast.first if rung is None else rung + 1 :]
        spans = zip([done - start, *ends], ends, strict=False)
        costs = (max(end - begin, _LEAST_STAGE_COST) for begin, end in spans)
        return list(map(Stage, costs, self._forecast.variances(rung)))

    def _gap_to_finished(self, mean: Point) -> float:
        """Return how far a forecast is behind the trials that are complete or about to be."""
        return max(gap_to(self._finished, mean), gap_to(self._front, mean) - _MOST_BEHIND_FRONT)

    def _fits(self, candidate: _Candidate) -> bool:
        """Tell whether the trial can complete. Where lengths differ, it may be a short one."""
        share = _SHARE_THAT_MUST_FIT if self._costs.length != self._spec.max_steps else 1
        return candidate.remaining_cost * share <= self._left.per_trial + _ROUNDING

    def best(self) -> Run | Create | None:
        """Return the best use of the slot, or None to leave it empty for now.

        After three special cases, the order of preference is: the waiting trial, a leader that is
        due, a check, another existing trial, and a new trial.
        """
        leader = max(self._candidates, key=lambda candidate: candidate.improvement, default=None)
        reserved = self._reserved_for(leader)
        affordable = [
            candidate
            for candidate in self._candidates
            if candidate is leader or self._left.per_trial - candidate.next_cost >= reserved
        ]
        top_rated = max(affordable, key=lambda candidate: candidate.rate, default=None)
        waiting = _candidate_for(self._view.waiting, affordable)

        if waiting and self._is_too_early_to_judge(waiting):
            return self._go_on(waiting, leader)
        if not self._view.can_create:
            return self._without_new_trials(leader, top_rated)
        if self._do_leaders_fail() and self._has_whole_training_left():
            return Run(waiting.trial.id) if waiting else _new_check()

        new_rate = self._rate_of_new_trial()
        if waiting and self._keeps_slot(waiting, new_rate):
            return self._go_on(waiting, leader)
        if leader and self._is_due(leader) and not self._is_hopeless(leader, new_rate):
            return Run(leader.trial.id)
        new_fits = self._does_new_trial_fit(leader, reserved)
        is_crowded = self._is_crowded(reserved)
        check_fits = new_fits and not is_crowded and self._left.per_trial >= reserved + 1
        if check_fits and self._is_check_due():
            return _new_check()
        if top_rated and (top_rated.rate > new_rate or not new_fits):
            return self._go_on(top_rated, leader)
        if new_fits:
            return None if is_crowded else Create()
        return self._spend_remainder()

    def _reserved_for(self, leader: _Candidate | None) -> float:
        """Return the trainings that other trials must leave, so that the leader can complete."""
        if leader is None:
            return 0
        to_complete = leader.remaining_cost if self._deserves_reserve(leader) else 0
        return to_complete + (self._resume_reserve if leader.trial.resumable else 0)

    def _is_too_early_to_judge(self, candidate: _Candidate) -> bool:
        """Tell whether the trial has yet to reach the first rung whose values can be trusted."""
        return candidate.trial.position < (self._scheduler.next_rung(0) or 0)

    def _has_whole_training_left(self) -> bool:
        """Tell whether the budget and the time still allow one trial to train in full."""
        return self._left.per_trial >= 1 - _ROUNDING

    def _keeps_slot(self, waiting: _Candidate, new_rate: float) -> bool:
        """Tell whether the waiting trial beats a new one, or leads and could not be resumed."""
        return waiting.rate > new_rate or (waiting.leads and not waiting.trial.resumable)

    def _is_hopeless(self, leader: _Candidate, new_rate: float) -> bool:
        """Tell whether a leader that can't pause is too poor to be trained in full.

        It never is while the sweep has no other result to expect.
        """
        is_far_behind = leader.rate < new_rate - _HOPELESS_RATE_GAP
        return self._expects_result and not leader.trial.resumable and is_far_behind

    def _does_new_trial_fit(self, leader: _Candidate | None, reserved: float) -> bool:
        """Tell whether a new trial could complete, and its first rung leaves what is `reserved`."""
        start = self._costs.start_cost(self._view, is_resume=False)
        first_cost = self._shares[self._forecast.first] + start
        cannot_pause = leader and not leader.trial.resumable
        margin = _RESERVE_IF_CANNOT_PAUSE if reserved and cannot_pause else 0
        leaves_enough = self._left.per_trial - first_cost >= reserved + margin
        return self._has_whole_training_left() and leaves_enough

    def _is_crowded(self, reserved: float) -> bool:
        """Tell whether other running trials have claimed the budget that a new one would need."""
        are_others_running = self._view.running > bool(self._view.waiting)
        return are_others_running and self._left.unclaimed < 1 + reserved - _ROUNDING

    def _do_leaders_fail(self) -> bool:
        """Tell whether good early values have led only to failures, so that they mean nothing."""
        failures = self._scheduler.late_failures
        return failures >= _LATE_FAILURES_BEFORE_DISTRUST and not self._expects_result

    def _deserves_reserve(self, leader: _Candidate) -> bool:
        """Tell whether the leader is good enough to reserve the budget that completes it."""
        new_gap = self._gap_to_finished(self._forecast.new_trial)
        least = log_improvement(new_gap, _NEW_TRIAL_VARIANCE) - _RESERVE_TOLERANCE
        return not self._expects_result or self._left.per_trial < 1 or leader.improvement > least

    def _rate_of_new_trial(self) -> float:
        """Return the rate that an existing trial must beat to be preferred to a new one."""
        forecast, scheduler = self._forecast, self._scheduler
        gap = gap_to(self._front, forecast.new_trial) + self._ambition
        start = self._costs.start_cost(self._view, is_resume=False)
        new_rate = rate(gap, self._stages(None, 0, start))
        new_rate += _HANDICAP_PER_LEAD * forecast.lead - _NEW_TRIAL_HANDICAP
        if (waiting := self._view.waiting) and not waiting.resumable:
            new_rate -= _HANDICAP_IF_CANNOT_PAUSE
        if self._allowed_per_trial:
            # Spending runs ahead at first, so that early results can guide the later trials.
            share_left = self._view.left.trials / (scheduler.created + self._view.left.trials)
            excess = self._spent - self._allowed_per_trial * scheduler.created - share_left
            least, most = _OVERSPENDING_RANGE
            new_rate += min(max(excess, least), most) - _HANDICAP_IF_FEW_TRIALS
        return new_rate

    def _is_due(self, leader: _Candidate) -> bool:
        """Tell whether it is time to train the leader in full."""
        since = (self._costs.steps - self._scheduler.finished_at) / self._costs.length
        interval = _FINISH_INTERVAL * math.exp(_INTERVAL_PER_LEAD * self._forecast.lead)
        return since >= interval and (
            self._spare >= leader.remaining_cost or not self._expects_result
        )

    def _is_check_due(self) -> bool:
        """Tell whether checks have had less than their share of the compute since the last one."""
        if self._scheduler.completed < _COMPLETED_BEFORE_CHECKS or self._spare < 1:
            return False
        trainings = min(self._costs.trainings, _CHECK_GROWTH_END) + _CHECK_GROWTH_OFFSET
        growth = _CHECK_SHARE_GROWTH * math.log(trainings / _CHECK_GROWTH_SCALE)
        share = _CHECK_SHARE + growth - _CHECK_SHARE_PER_LEAD * self._forecast.lead
        since = (self._costs.steps - self._scheduler.checked_at) / self._costs.length
        least, most = _CHECK_SHARE_RANGE
        return since * min(max(share, least), most) >= 1

    def _go_on(self, candidate: _Candidate, leader: _Candidate | None) -> Run:
        """Run the candidate to its next rung, or to its end if it is the leader and that is due."""
        if candidate is leader:
            to_resume = self._resume_reserve * leader.trial.resumable
            needed = leader.remaining_cost + _LAST_CHANCE_MARGIN + to_resume
            is_last_chance = not self._expects_result and self._left.per_trial < needed
            if is_last_chance or self._is_due(leader):
                return Run(leader.trial.id)
        return self._to_next_rung(candidate.trial)

    def _to_next_rung(self, trial: TrialState) -> Run:
        return Run(trial.id, self._scheduler.next_rung(trial.position))

    def _without_new_trials(
        self, leader: _Candidate | None, top_rated: _Candidate | None
    ) -> Run | None:
        """Choose a trial to continue when no new one can be created, or return None.

        It is one that could still win. If only a `budget` limits the sweep, it may be any.
        """
        view = self._view
        uses_budget = self._spec.budget is not None and self._spec.trials is None
        if not (leader and top_rated):
            has_nothing = not (self._expects_result or self._candidates)
            return self._resume_any() if uses_budget or has_nothing else None
        if not self._expects_result:
            # Of trials that reach a rung together, only the best needs to go on.
            is_alone = view.running == bool(view.waiting) or not leader.trial.resumable
            if is_alone or leader.rate > self._rate_of_new_trial():
                return self._go_on(leader, leader)
        if self._spare < top_rated.next_cost:
            likely = (candidate for candidate in self._candidates if candidate.is_likely)
            current = _candidate_for(view.waiting, likely)
            if current or (leader.is_likely and self._spare > -_MOST_EXCESS):
                return self._go_on(current or leader, leader)
            return None
        if uses_budget or leader.improvement > _NEGLIGIBLE_IMPROVEMENT:
            current = _candidate_for(view.waiting, self._candidates) or top_rated
            is_close = current.rate > top_rated.rate - _SWITCH_RATE_GAP
            return self._go_on(current if is_close else top_rated, leader)
        return None

    def _spend_remainder(self) -> Run | Create | None:
        """Spend a remainder that is too small for any trial to complete."""
        view = self._view
        is_shared = self._left.unclaimed < math.inf and view.running > bool(view.waiting)
        if view.waiting and not (is_shared and not self._expects_result):
            return self._to_next_rung(view.waiting)
        return None if is_shared else Create()

    def _resume_any(self) -> Run | None:
        """Continue the waiting trial, or resume a paused one if nothing runs."""
        view = self._view
        if view.waiting:
            return self._to_next_rung(view.waiting)
        paused = next(iter(self._scheduler.held or self._scheduler.paused), None)
        return Run(paused) if paused and not view.running else None

    def explain(self, trial: TrialState) -> str:
        """Return why the waiting trial doesn't go on, as the rest of a sentence on its score."""
        current = _candidate_for(trial, self._candidates)
        observation, forecast = self._scheduler.sample.get(trial.id), self._forecast
        if current is None or observation is None:
            return "came when too little of the budget or the time was left to complete the trial"
        rung = forecast.rung_of(observation)
        if rung is None:
            return "came when the rest of the budget was needed for another trial"
        rank, count = forecast.rank_at(observation, rung)
        gap = gap_to(self._front, forecast.mean_of(observation))
        ranked = f"ranked {rank} of {count} there"
        has_one_objective = len(self._spec.objectives) == 1
        if gap <= 0 and has_one_objective:
            return "was the most promising at the time, and was paused to compare with later ones"
        if gap <= 0:
            return f"{ranked}. It may be on the Pareto front, but others would add more to that"
        # With few trials, the scale of the forecasts is itself in doubt.
        variance = sum(forecast.variances(rung)) + _SCALE_VARIANCE / count
        chance = chance_of(-gap / math.sqrt(variance))
        odds = f"about {chance:.0%}" if chance >= 0.01 else "under 1%"
        aim = "beat the leader" if has_one_objective else "reach the Pareto front"
        return f"{ranked}, and its chance to {aim} was {odds}"


def _new_check() -> Create:
    """Return the decision to create a check. `Adaptive.observe` knows a check by its memo."""
    return Create(is_check=True, memo={"check": True})


def _candidate_for(trial: TrialState | None, candidates: Iterable[_Candidate]) -> _Candidate | None:
    """Return the candidate that stands for `trial`, or None if there is none."""
    return next((candidate for candidate in candidates if candidate.trial is trial), None)
