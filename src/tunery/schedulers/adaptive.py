"""The default scheduler, which cuts trials only as early as the sweep's own results justify.

It forecasts each trial's final value, and gives a free slot to whichever trial promises the most
improvement for its cost: a paused one or a new one. It also trains the leader in full at
intervals, and some new configs too, as a check on the early values.
"""

import math
from dataclasses import dataclass, field
from itertools import islice
from random import Random
from typing import TYPE_CHECKING, NamedTuple

from tunery.forecasts.observations import Observation
from tunery.forecasts.sample import Sample
from tunery.model import facts
from tunery.model.interfaces import Create, Decision, Release, Run, Stop, Suspend, View
from tunery.model.trials import TrialState
from tunery.model.values import Step
from tunery.numerics.front import Point, gap_to
from tunery.schedulers.base import ComparingScheduler
from tunery.schedulers.costs import Costs
from tunery.schedulers.prospects import Stage, chance_of, log_improvement, rate

if TYPE_CHECKING:
    from tunery.forecasts.forecast import Forecast

# Rates and improvements are logs, on the standard scale of the forecasts.
_AMBITION = 0.17
"""The bar is this far ahead of the leader, for each factor of e in the trainings that are left."""
_LONGEST_HORIZON = 100
_NEW_TRIAL_HANDICAP = 0.67
"""Going on also teaches the searcher, which a trial's own rate leaves out."""
_HANDICAP_PER_LEAD = 0.26
_HANDICAP_IF_FEW_TRIALS = 0.4
"""Where `trials` is the limit, a new trial also uses one of those up."""
_HANDICAP_IF_FINAL = 0.9
"""A trial that can't pause gets the benefit of the doubt, since stopping it can't be undone."""
_NEGLIGIBLE = -7.0
"""An improvement that is not worth any training."""
_LARGE = -2.0
"""An improvement that makes a trial a likely winner."""

_FINISH_INTERVAL = 2.3
"""The most trainings that pass before the leader is trained in full."""
_INTERVAL_PER_LEAD = 0.34
_COMPLETED_BEFORE_CHECKS = 3
# The share of the compute that goes to checks grows as the searcher gets more final values.
_CHECK_SHARE = 0.44
_CHECK_SHARE_GROWTH = 0.23
_CHECK_SHARE_PER_LEAD = 0.2
_CHECK_SHARE_RANGE = (0.17, 0.7)

_TRAININGS_PER_TRIAL = 0.46
"""The most that is spent where only `trials` limits the sweep."""
_MOST_EXCESS = 2
"""Trainings that may be spent beyond that, on likely winners."""
_SHORTEST = 0.85
"""Where lengths differ, a trial is tried if this share of its expected rest fits."""
_MOST_COLLAPSES = 4
"""Where every run collapses, looking for one that doesn't would train them all in full."""
_RESERVE_IF_FINAL = 0.7
"""Trainings to spare before a leader that can't pause is given up for a new trial."""
_CHECKPOINTS_HELD = 12
_MOST_FINISHING = 8
_NANS_IN_A_ROW = 2
_MOST_WITHOUT_NUMBERS = 3
"""Trials that may run to their ends while the objective has been NaN in every report."""
_LATE_FAILURES_BEFORE_DISTRUST = 2
_ROUNDING = 1e-4


@dataclass(kw_only=True)
class Adaptive(ComparingScheduler):
    name = "adaptive"
    weighs_all_objectives = True

    time_attr: str = field(default="step", init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_max_steps()
        self.sample = Sample()
        self.costs = Costs(self.sample)
        self.paused: dict[int, None] = {}
        self.held: dict[int, None] = {}
        """The paused trials that have not been released."""
        self.finishing: dict[int, None] = {}
        """The trials that may run to their ends."""
        self.created = 0
        self.completed = 0
        self.has_model = False
        """A trial has completed that the sweep would be glad to return."""
        self.late_failures = 0
        """How many trials failed or diverged after they were let run to their ends."""
        self.finished_at = 0.0
        """The steps that had been trained when a trial was last let run to its end."""
        self.checked_at = 0.0
        self._unstarted_checks: set[int] = set()
        self._nans: dict[int, int] = {}
        """How many of a running trial's latest values are NaN or infinite."""
        self._first_number: Step = math.inf
        """The earliest step at which any trial had a number."""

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
                    self._unstarted_checks.add(fact.trial)
                    self.checked_at = self.costs.steps
            case facts.Granted():
                self._unstarted_checks.discard(fact.trial)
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
        if (value := report.metrics.get(self._objective.metric)) is None:
            return
        if math.isfinite(value):
            self._nans.pop(report.trial, None)
            if report.step < self._first_number:
                self._first_number = report.step
        elif report.step >= self._first_number:  # Before that, it may be undefined for all.
            self._nans[report.trial] = self._nans.get(report.trial, 0) + 1

    def _end(self, ended: facts.Ended) -> None:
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
            self.has_model |= not has_collapsed or self.completed >= _MOST_COLLAPSES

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
            return Run(trial.id, None if trial.id in self._unstarted_checks else self.next_rung(0))
        if not self.sample.snapshot.observations:
            may_start = not self.costs.goals or self.costs.room(view).unclaimed >= 1 - _ROUNDING
            return Create() if view.can_create and may_start else None
        return _Choice(self, view).best()

    def describe(self) -> list[str]:
        """Return a line for the progress display, on how early trials are judged."""
        snapshot = self.sample.snapshot
        if not (self.completed and snapshot.rungs.positions):
            return []
        forecast = snapshot.forecast
        if forecast.first == snapshot.rungs.end:
            return []
        share, trust = snapshot.rungs.shares[forecast.first], forecast.trust[forecast.first]
        return [
            f"Trials are first judged at {share:.0%} of their training. Values there have a "
            f"correlation of about {trust:.2f} with final ones."
        ]

    def next_rung(self, position: Step) -> int | None:
        """Return the first trusted rung after a position, or None if only the end is left."""
        snapshot = self.sample.snapshot
        rungs = snapshot.rungs
        has_evidence = snapshot.observations or snapshot.spec.earlier_trust
        first = snapshot.forecast.first if has_evidence else rungs.careful
        return next((each for each in rungs.positions[first:] if each > position), None)

    def _judge(self, trial: TrialState, view: View) -> Decision:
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
        if self._first_number == math.inf:
            return self.late_failures < _MOST_WITHOUT_NUMBERS
        return trial.step < self._first_number

    def _stop_diverged(self, view: View) -> Stop | None:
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
    """What completing it is expected to gain over the trials that are complete or about to be."""
    leads: bool
    """No other trial has a better forecast."""
    is_likely: bool
    """It may well be the winner."""
    next_cost: float
    rest: float


class _Choice:
    """One decision on how to use a slot: the waiting trial's, or a free one."""

    def __init__(self, scheduler: Adaptive, view: View) -> None:
        self._scheduler, self._view, self._costs = scheduler, view, scheduler.costs
        self._spec = scheduler.sample.snapshot.spec
        self._forecast: Forecast = scheduler.sample.snapshot.forecast
        forecast = self._forecast
        self._room = self._costs.room(view)
        self._has_finisher = scheduler.has_model or bool(scheduler.finishing)
        self._reserve = 0.0 if self._has_finisher else self._costs.resume_reserve(view)
        self._shares = forecast.rungs.shares
        self._front = forecast.front or [forecast.new_trial]
        finishing = map(scheduler.sample.get, islice(scheduler.finishing, _MOST_FINISHING))
        self._finished = forecast.completed_front + forecast.front_of(filter(None, finishing))

        self._pace = self._trainings_per_trial()
        self._spent = self._costs.trainings + (self._costs.under_way(view)[0] if self._pace else 0)
        horizon, self._spare = self._room.total, math.inf
        if self._pace:
            allowed = self._pace * (scheduler.created + view.left.trials)
            horizon = min(horizon, allowed - self._spent)
            self._spare = horizon - view.left.trials * self._shares[forecast.first]
        self._ambition = _AMBITION * math.log1p(min(max(horizon, 0), _LONGEST_HORIZON))
        self._candidates = [each for each in self._gather() if self._fits(each)]

    def _trainings_per_trial(self) -> float | None:
        """Return what may be spent on average, if `trials` and no `budget` limits the sweep."""
        if (trials := self._spec.trials) is None or self._spec.budget:
            return None
        # A small sweep must still be able to complete a few.
        allowed = max(_TRAININGS_PER_TRIAL * trials, 2 + 0.3 * trials)
        return allowed / max(self._scheduler.created + self._view.left.trials, 1)

    def _gather(self) -> list[_Candidate]:
        """Rate the waiting trial, and the paused ones that have the best forecasts."""
        scheduler, forecast = self._scheduler, self._forecast
        released = (trial for trial in forecast.best_unfinished if trial in scheduler.paused)
        by_rung: dict[tuple[int | None, bool], tuple[float, Observation]] = {}
        for observation in filter(None, map(scheduler.sample.get, (*scheduler.held, *released))):
            kind = forecast.rung_of(observation), bool(self._view.trial(observation.trial).latest)
            gap = gap_to(self._front, forecast.mean_of(observation))
            if kind not in by_rung or gap < by_rung[kind][0]:
                by_rung[kind] = gap, observation
        observations = [observation for _, observation in by_rung.values()]
        if (waiting := self._view.waiting) and (own := scheduler.sample.get(waiting.id)):
            observations.append(own)
        return list(map(self._rate, observations))

    def _rate(self, observation: Observation) -> _Candidate:
        forecast, trial = self._forecast, self._view.trial(observation.trial)
        rung, mean = forecast.rung_of(observation), forecast.mean_of(observation)
        has_lost_steps = trial.status == "paused" and trial.latest is None
        done = 0 if has_lost_steps else min(trial.position / self._costs.length, 1)
        start = self._costs.start(self._view, is_resume=True) * (trial.status == "paused")
        stages = self._stages(rung, done, start)
        rest = self._costs.rest_of(trial, self._view)
        gap, behind = self._gap_to_finished(mean), gap_to(self._front, mean)
        improvement = log_improvement(gap, sum(stage.variance for stage in stages))
        return _Candidate(
            trial,
            rate(behind + self._ambition, stages),
            improvement,
            behind <= 0 and len(mean) == 1,
            rung is not None and (improvement > _LARGE or (gap < 0 and len(mean) == 1)),
            rest * stages[0].cost / sum(stage.cost for stage in stages),
            rest,
        )

    def _stages(self, rung: int | None, done: float, start: float) -> list[Stage]:
        ends = self._shares[self._forecast.first if rung is None else rung + 1 :]
        costs = (max(end - at, 1e-3) for at, end in zip([done - start, *ends], ends, strict=False))
        return list(map(Stage, costs, self._forecast.variances(rung)))

    def _gap_to_finished(self, mean: Point) -> float:
        return max(gap_to(self._finished, mean), gap_to(self._front, mean) - 1)

    def _fits(self, candidate: _Candidate) -> bool:
        """Tell whether the trial can complete. Where lengths differ, it may be a short one."""
        share = _SHORTEST if self._costs.length != self._spec.max_steps else 1
        return candidate.rest * share <= self._room.each + _ROUNDING

    def best(self) -> Run | Create | None:
        view, room, waiting = self._view, self._room.each, self._view.waiting
        leader = max(self._candidates, key=lambda each: each.improvement, default=None)
        kept = leader.rest if leader and self._must_fit(leader) else 0
        kept += self._reserve if leader and leader.trial.resumable else 0
        allowed = [e for e in self._candidates if e is leader or room - e.next_cost >= kept]
        best = max(allowed, key=lambda each: each.rate, default=None)
        own = next((each for each in allowed if each.trial is waiting), None)
        if own and own.trial.position < (self._scheduler.next_rung(0) or 0):
            return self._go_on(own, leader)  # Its values can't be trusted yet.
        if not view.can_create:
            return self._without_new_trials(leader, best)
        if self._do_leaders_fail() and room >= 1 - _ROUNDING:
            return Run(own.trial.id) if own else Create(is_check=True, memo={"check": True})

        bar = self._rate_of_new_trial()
        if own and (own.rate > bar or (own.leads and not own.trial.resumable)):
            return self._go_on(own, leader)
        if leader and self._is_due(leader):
            # Stopping a trial that can't pause is final, but so is the cost of a hopeless one.
            is_hopeless = not leader.trial.resumable and leader.rate < bar - 1
            if not (is_hopeless and self._has_finisher):
                return Run(leader.trial.id)
        first_cost = self._shares[self._forecast.first] + self._costs.start(view, is_resume=False)
        margin = _RESERVE_IF_FINAL if kept and leader and not leader.trial.resumable else 0
        new_fits = room >= 1 - _ROUNDING and room - first_cost >= kept + margin
        is_crowded = view.running > bool(waiting) and self._room.unclaimed < 1 + kept - _ROUNDING
        if new_fits and not is_crowded and room >= kept + 1 and self._is_check_due():
            return Create(is_check=True, memo={"check": True})
        if best and (best.rate > bar or not new_fits):
            return self._go_on(best, leader)
        if new_fits:
            return None if is_crowded else Create()
        return self._use_up()

    def _do_leaders_fail(self) -> bool:
        """Tell whether good early values have led only to failures, so that they mean nothing."""
        failures = self._scheduler.late_failures
        return failures >= _LATE_FAILURES_BEFORE_DISTRUST and not self._has_finisher

    def _must_fit(self, leader: _Candidate) -> bool:
        """Tell whether the leader is good enough to keep what it needs to complete."""
        of_new = log_improvement(self._gap_to_finished(self._forecast.new_trial), 0.5)
        return not self._has_finisher or self._room.each < 1 or leader.improvement > of_new - 1

    def _rate_of_new_trial(self) -> float:
        forecast, scheduler = self._forecast, self._scheduler
        gap = gap_to(self._front, forecast.new_trial) + self._ambition
        bar = rate(gap, self._stages(None, 0, self._costs.start(self._view, is_resume=False)))
        bar += _HANDICAP_PER_LEAD * forecast.lead - _NEW_TRIAL_HANDICAP
        if (waiting := self._view.waiting) and not waiting.resumable:
            bar -= _HANDICAP_IF_FINAL
        if self._pace:
            # Spending runs ahead at first, so that early results can guide the later trials.
            share_left = self._view.left.trials / (scheduler.created + self._view.left.trials)
            excess = self._spent - self._pace * scheduler.created - share_left
            bar += min(max(excess, -1), 3) - _HANDICAP_IF_FEW_TRIALS
        return bar

    def _is_due(self, leader: _Candidate) -> bool:
        """Tell whether it is time to train the leader in full."""
        since = (self._costs.steps - self._scheduler.finished_at) / self._costs.length
        interval = _FINISH_INTERVAL * math.exp(_INTERVAL_PER_LEAD * self._forecast.lead)
        return since >= interval and (self._spare >= leader.rest or not self._has_finisher)

    def _is_check_due(self) -> bool:
        if self._scheduler.completed < _COMPLETED_BEFORE_CHECKS or self._spare < 1:
            return False
        growth = _CHECK_SHARE_GROWTH * math.log((min(self._costs.trainings, 40) + 2) / 12)
        share = _CHECK_SHARE + growth - _CHECK_SHARE_PER_LEAD * self._forecast.lead
        since = (self._costs.steps - self._scheduler.checked_at) / self._costs.length
        least, most = _CHECK_SHARE_RANGE
        return since * min(max(share, least), most) >= 1

    def _go_on(self, candidate: _Candidate, leader: _Candidate | None) -> Run:
        if candidate is leader:
            needed = leader.rest + 0.5 + self._reserve * leader.trial.resumable
            is_last_chance = not self._has_finisher and self._room.each < needed
            if is_last_chance or self._is_due(leader):
                return Run(leader.trial.id)
        return self._to_next_rung(candidate.trial)

    def _to_next_rung(self, trial: TrialState) -> Run:
        return Run(trial.id, self._scheduler.next_rung(trial.position))

    def _without_new_trials(self, leader: _Candidate | None, best: _Candidate | None) -> Run | None:
        """Go on with the trials that could still win, and with any if a budget is to be used."""
        view = self._view
        uses_budget = self._spec.budget is not None and self._spec.trials is None
        if not (leader and best):
            has_nothing = not (self._has_finisher or self._candidates)
            return self._resume_any() if uses_budget or has_nothing else None
        if not self._has_finisher:
            # Of trials that reach a rung together, only the best needs to go on.
            is_alone = view.running == bool(view.waiting) or not leader.trial.resumable
            if is_alone or leader.rate > self._rate_of_new_trial():
                return self._go_on(leader, leader)
        if self._spare < best.next_cost:
            likely = (each for each in self._candidates if each.is_likely)
            own = next((each for each in likely if each.trial is view.waiting), None)
            if own or (leader.is_likely and self._spare > -_MOST_EXCESS):
                return self._go_on(own or leader, leader)
            return None
        if uses_budget or leader.improvement > _NEGLIGIBLE:
            own = next((each for each in self._candidates if each.trial is view.waiting), best)
            return self._go_on(own if own.rate > best.rate - 0.5 else best, leader)
        return None

    def _use_up(self) -> Run | Create | None:
        """Spend a remainder that is too small for any trial to complete."""
        view = self._view
        is_shared = self._room.unclaimed < math.inf and view.running > bool(view.waiting)
        if view.waiting and not (is_shared and not self._has_finisher):
            return self._to_next_rung(view.waiting)
        return None if is_shared else Create()

    def _resume_any(self) -> Run | None:
        view = self._view
        if view.waiting:
            return self._to_next_rung(view.waiting)
        paused = next(iter(self._scheduler.held or self._scheduler.paused), None)
        return Run(paused) if paused and not view.running else None

    def explain(self, trial: TrialState) -> str:
        """Return why the waiting trial doesn't go on, as the rest of a sentence on its score."""
        own = next((each for each in self._candidates if each.trial is trial), None)
        observation, forecast = self._scheduler.sample.get(trial.id), self._forecast
        if own is None or observation is None:
            return "came when too little of the budget or the time was left to complete the trial"
        rung = forecast.rung_of(observation)
        if rung is None:
            return "came when the rest of the budget was needed for another trial"
        place, count = forecast.rank_at(observation, rung)
        gap = gap_to(self._front, forecast.mean_of(observation))
        ranked, is_one = f"ranked {place} of {count} there", len(self._spec.objectives) == 1
        if gap <= 0 and is_one:
            return "was the most promising at the time, and was paused to compare with later ones"
        if gap <= 0:
            return f"{ranked}. It may be on the Pareto front, but others would add more to that"
        # With few trials, the scale of the forecasts is itself in doubt.
        chance = chance_of(-gap / math.sqrt(sum(forecast.variances(rung)) + 2 / count))
        odds = f"about {chance:.0%}" if chance >= 0.01 else "under 1%"
        aim = "beat the leader" if is_one else "reach the Pareto front"
        return f"{ranked}, and its chance to {aim} was {odds}"
