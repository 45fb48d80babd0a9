"""The built-in policy of the allocator, which chooses the replicas of elastic trials.

It plans a share of the replicas for each trial, and resizes a trial when that saves more time than
the restart costs. While the scheduler has more trials to start than there is room for, replicas go
to more trials. After that, they go to the trials that would end last.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple

from tunery.engine.allocator import ReplicaPool
from tunery.engine.step_times import MovingMean, SpeedModel, SpeedModels, Timings
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.resources import Request
from tunery.model.trials import ENDED, TrialState

_SHARE_BEYOND_GRANT = 0.3
"""The share of a trial's steps after its grant that it is expected to run."""

_LEAST_RETURN = 0.08
"""Replicas stay idle unless 1% more of them would make a job this many percent faster."""

_GAIN_EXPONENT = 0.5
"""The weight of a job's gain against its length, in choosing who gets the next replica.

At 0 the longest job would get it however little it gains, but lengths are only guesses.
"""

_MARGIN = 2.0
"""A resize must be predicted to save this many times the cost of a restart."""

_COOL_DOWN = 4.0
"""The least time between two resizes of a trial, in multiples of a restart's time."""

_LEAST_SPEEDUP = 1.15
"""A trial is resized for its own sake only if its steps get this many times faster."""
_TURN, _SHORTEST_TURN = 20.0, 600.0
"""An interrupted trial's wait for a turn: in restart times, and at least in seconds."""

_TRIALS_FOR_EACH_FACT = 8
"""A plan is reused for one more fact for each this many running trials. It visits them all."""


class StepsLeft(NamedTuple):
    """An estimate of the steps that a trial will still run."""

    in_attempt: float
    """The steps before it would pause or end anyway. A resize saves nothing after these."""
    in_all: float


class StepsLeftEstimator:
    """Estimates the steps that trials will still run, from the scheduler's past decisions."""

    def __init__(self, sweep_state: SweepState) -> None:
        self.steps_of_latest = 1.0
        """The steps that the most recently started or resumed trial had left at that time."""
        self._sweep_state = sweep_state
        self._goes_on = MovingMean(0.5, 1)
        """How often a trial that has used its grant gets another at once."""
        self._full_length = MovingMean()
        self._judged: set[int] = set()
        self._grants: dict[int, tuple[float, float]] = {}
        """The steps at which each live trial's latest grant began and ends."""
        self._granted = 0.0
        self._trials = 0

    @property
    def mean_steps(self) -> float:
        """Return the steps that a trial has been granted, on average."""
        return max(self._granted / max(self._trials, 1), 1)

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Reached(trial):
                self._judged.add(trial)
            case facts.Granted(trial):
                self._note_decision(trial, goes_on=True)
                state = self._sweep_state.trial(trial)
                before = self._grants[trial][1] if trial in self._grants else state.step
                self._trials += trial not in self._grants
                self._grants[trial] = (state.step, until := self._until(state, state.step))
                self._granted += max(until - before, 0)
                if not state.replicas:
                    self.steps_of_latest = self.of(state).in_all
            case facts.Halted(trial) if fact.outcome != "interrupted":
                self._note_decision(trial, goes_on=False)
            case facts.Ended(trial) if fact.status in ENDED:
                self._judged.discard(trial)
                self._grants.pop(trial, None)
                if fact.status == "completed":
                    self._full_length.add(self._sweep_state.trial(trial).step)

    def _note_decision(self, trial: int, goes_on: bool) -> None:
        if trial in self._judged:
            self._judged.remove(trial)
            self._goes_on.add(goes_on)

    def of(self, trial: TrialState) -> StepsLeft:
        step = trial.step if trial.replicas else trial.latest.step if trial.latest else 0
        until, end = self._until(trial, step), self._end(trial, step)
        left, beyond = until - step, max(end - until, 0)
        span = max(until - self._grants[trial.id][0], 1) if trial.id in self._grants else 1
        odds = self._goes_on.value / max(1 - self._goes_on.value, 0.01)
        further = min(span * odds, beyond)
        return StepsLeft(left + further, left + max(further, _SHARE_BEYOND_GRANT * beyond))

    def _end(self, trial: TrialState, step: float) -> float:
        """Estimate the trial's last step. With no evidence, assume that it is halfway."""
        if max_steps := trial.max_steps:
            return max_steps
        return self._full_length.value if self._full_length.value >= step > 0 else 2 * step + 1

    def _until(self, trial: TrialState, step: float) -> float:
        """Estimate the step at which the trial's grant ends."""
        if trial.until is None:
            return self._end(trial, step)
        until = trial.until
        if self._sweep_state.spec.clock != "step":
            until = until * trial.step / trial.position if trial.position > 0 else 0
        elif self._sweep_state.spec.length:
            until = self._sweep_state.due_step(trial) or 0
        return min(max(until, step + 1), trial.max_steps or 1e12)


@dataclass(slots=True)
class TrialShare:
    """One trial in a plan, which the functions below call a job."""

    speed: SpeedModel
    steps: float
    """The steps that it has left."""
    node_size: int
    """The most replicas that fit on one node."""
    held: int
    """The replicas that it has now."""
    share: int
    """The replicas that the plan gives it."""

    def seconds(self, replicas: int) -> float:
        """Predict how long the remaining steps take with this many replicas."""
        return self.steps * self.speed.seconds(replicas, 1 + (replicas > self.node_size))


def _share_spare_replicas(jobs: Sequence[TrialShare], spare: int, most: int) -> None:
    """Add `spare` replicas to the jobs' shares, each time where they are most needed."""
    bids = [bid for index, job in enumerate(jobs) for bid in _bid(job, index, most, spare)]
    heapq.heapify(bids)
    while bids and spare > 0:
        _, index, share = heapq.heappop(bids)
        job = jobs[index]
        if share - job.share <= spare:
            spare, job.share = spare - (share - job.share), share
        for bid in _bid(job, index, most, spare):
            heapq.heappush(bids, bid)


def _grow_to_meet_deadline(job: TrialShare, deadline: float, most: int) -> None:
    """Raise the job's share until it ends in time, or gains too little from more."""
    while job.seconds(job.share) > deadline:
        share, gain = _next_share(job, most)
        if gain < _LEAST_RETURN or job.seconds(job.share) * gain**_GAIN_EXPONENT <= deadline:
            return
        job.share = share


def _bid(job: TrialShare, index: int, most: int, spare: int) -> Iterator[tuple[float, int, int]]:
    """Yield the heap entry (priority, index, share) for a larger share, if that gains enough."""
    share, gain = _next_share(job, min(most, job.share + spare))
    if gain >= _LEAST_RETURN:
        yield -job.seconds(job.share) * gain**_GAIN_EXPONENT, index, share


def _next_share(job: TrialShare, most: int) -> tuple[int, float]:
    """Return the best larger share and its gain, which is 1 if speed grows as replicas do.

    Doubling is tried as well as a small step, since it may repay the cost of a second node.
    """
    share, now = job.share, job.seconds(job.share)
    if share >= most or now <= 0:
        return share, 0.0
    small = share + max(share // 8, 1)
    options = (min(small, job.node_size) if share < job.node_size else small, 2 * share)
    gains = {
        more: math.log(now / job.seconds(more)) / math.log(more / share)
        for more in (min(option, most) for option in options)
    }
    best = max(gains, key=gains.__getitem__)
    return best, gains[best]


@dataclass(slots=True)
class _Plan:
    """The shares that the trials should have, by trial id."""

    lasts_until: int = 0
    """The plan is valid until the sweep has more facts than this."""
    jobs: dict[int, TrialShare] = field(default_factory=dict)
    new_trial_share: int = 0
    """The share of a trial that came after the plan."""
    lacking: int = 0
    """Replicas that some trials should have, and that are not free."""
    neediest: int | None = None
    """The running trial that would end last, of those that have less than their share."""
    is_awaited: bool = False
    """True if a trial is waiting for replicas in order to start."""


class GoodputPolicy:
    """The `AllocationPolicy` that aims to end the sweep soonest, from measured step times."""

    name = "the allocator"

    def __init__(
        self, sweep_state: SweepState, pool: ReplicaPool, startable: Callable[[], int]
    ) -> None:
        self.timings = Timings(sweep_state)
        self.outlook = StepsLeftEstimator(sweep_state)
        self._sweep_state = sweep_state
        self._pool = pool
        self._startable = startable
        self._speeds = SpeedModels(self.timings)
        self._resized: set[int] = set()
        self._displaced: dict[int, float] = {}
        """The time since which each interrupted trial has been in the queue."""
        # Neither outlasts the attempts that are running, so a new controller needs neither.
        self._plan = _Plan()
        self._resizable: set[int] = set()

    def observe(self, fact: facts.Fact) -> None:
        self.timings.observe(fact)
        self.outlook.observe(fact)
        match fact:
            case facts.Halted(trial) if fact.replicas is not None:
                self._resized.add(trial)
            case facts.Launched(trial):
                self._displaced.pop(trial, None)
            case facts.Ended(trial):
                self._resizable.discard(trial)
                self._displaced.pop(trial, None)
                if trial not in self._pool.returning:
                    self._resized.discard(trial)
                    if fact.outcome == "interrupted":
                        self._displaced[trial] = fact.time
                if fact.status in ENDED:
                    self._speeds.forget(trial)

    def at_start(self, trial: TrialState, request: Request, room: int) -> int:
        if room == self._pool.least:
            return room
        plan = self._current_plan(request)
        share = plan.jobs[trial.id].share if trial.id in plan.jobs else plan.new_trial_share
        if not self.timings.typical:
            # Start on one node. The cost of several can be learned only by comparison with that.
            room = max(min(room, self._pool.together([], request)), self._pool.least)
        return self._best_within(min(share, room), trial, request)[0]

    def at_report(self, trial: TrialState, request: Request, room: int) -> int:
        self._resizable.add(trial.id)
        held, cost = trial.replicas, self.timings.restart
        if held == self._pool.least and self._owes_a_turn(trial):
            return 0
        if len(self._sweep_state.queued) > len(self._pool.returning):
            room = held  # The free replicas are kept for the next queued trial.
        if room == self._pool.least or self._is_cooling(trial):
            return held
        plan = self._current_plan(request)
        if (job := plan.jobs.get(trial.id)) is None or job.share == held:
            return held
        replicas, then = self._best_within(min(job.share, room), trial, request)
        now = job.speed.seconds(held, self.timings.nodes(trial))
        steps = self.outlook.of(trial).in_attempt
        if now > then * _LEAST_SPEEDUP:
            saving = steps * (now - then)
        elif replicas < held:
            saving = self._saving_for_others(plan, held - replicas, steps * now, steps * then)
        else:
            return held
        if saving <= _MARGIN * cost:
            return held
        plan.lacking -= max(held - replicas, 0)
        return replicas

    def _is_cooling(self, trial: TrialState) -> bool:
        """Return True if it is too soon to resize the trial.

        Its last resize must be timed first. Until some step is timed, a restart's cost is unknown.
        """
        if trial.id not in self._resized:
            return not self.timings.typical
        has_run = self._sweep_state.time - trial.launched_at
        return self.timings.reports(trial) < 2 or has_run < _COOL_DOWN * self.timings.restart

    def _owes_a_turn(self, trial: TrialState) -> bool:
        """Return True if the trial should give its replicas to one that has waited long.

        When machines have left, the trials take turns on those that remain.
        """
        since = next(iter(self._displaced.values()), None)
        if since is None or self._pool.resizing:
            return False
        turn = max(_TURN * self.timings.restart, _SHORTEST_TURN)
        if self._sweep_state.time - max(since, trial.launched_at) < turn:
            return False
        pace = self._speeds.of(trial.id).seconds(trial.replicas, self.timings.nodes(trial))
        return self.outlook.of(trial).in_attempt * pace > turn

    def _best_within(self, most: int, trial: TrialState, request: Request) -> tuple[int, float]:
        """Return the fastest number of replicas up to `most`, and its seconds for a step.

        Fewer replicas on one node may be faster than more on several.
        """
        speed, together = self._speeds.of(trial.id), self._pool.together([trial], request)
        if most <= together:
            return most, speed.seconds(most, 1)
        spread = speed.seconds(most, 2)
        if together >= self._pool.least and (compact := speed.seconds(together, 1)) <= spread:
            return together, compact
        return most, spread

    def _saving_for_others(self, plan: _Plan, freed: int, kept_for: float, ends: float) -> float:
        """Estimate the seconds that other trials save if a trial gives up `freed` replicas.

        The trial would otherwise hold them for `kept_for` seconds. Without them, it ends in `ends`
        seconds.
        """
        if plan.lacking <= 0:
            return 0.0
        if plan.is_awaited:
            return kept_for
        if plan.neediest not in self._sweep_state.running:
            return 0.0
        steps = self.outlook.of(self._sweep_state.trial(plan.neediest)).in_attempt
        job = replace(plan.jobs[plan.neediest], steps=steps)
        before, after = job.seconds(job.held), job.seconds(min(job.held + freed, job.share))
        # The trial that grows has to restart as well.
        return min(before - max(after, ends), kept_for) - self.timings.restart

    # Planning

    def _current_plan(self, request: Request) -> _Plan:
        if self._sweep_state.size > self._plan.lasts_until:
            self._plan = self._new_plan(request)
        return self._plan

    def _new_plan(self, request: Request) -> _Plan:
        """Divide the replicas among the running and queued trials, and those yet to start."""
        sweep_state, pool, least = self._sweep_state, self._pool, self._pool.least
        unstarted = self._startable()
        wanting = len(sweep_state.running) + len(sweep_state.queued) + unstarted
        size = pool.size(request, wanting * pool.most)
        node_size = pool.together(sweep_state.running.values(), request)
        jobs: dict[int, TrialShare] = {}
        for trial in chain(
            sweep_state.running.values(), islice(sweep_state.queued.values(), size // least)
        ):
            if trial.halt and not trial.is_resizing:
                continue
            if trial.replicas and trial.id not in self._resizable and self.timings.reports(trial):
                size -= trial.replicas
                continue
            held = pool.resizing.get(trial.id, trial.replicas)
            steps = self.outlook.of(trial).in_all
            jobs[trial.id] = TrialShare(self._speeds.of(trial.id), steps, node_size, held, least)

        plan = _Plan(
            sweep_state.size + len(sweep_state.running) // _TRIALS_FOR_EACH_FACT, jobs, least
        )
        typical = TrialShare(self._speeds.of(None), self.outlook.mean_steps, node_size, 0, least)
        free = size - sum(job.held for job in jobs.values())
        if (spare := size - least * (len(jobs) + unstarted)) > 0:
            steps = self.outlook.steps_of_latest
            newcomers = [replace(typical, steps=steps) for _ in range(unstarted)]
            _share_spare_replicas([*jobs.values(), *newcomers], spare, pool.most)
            plan.new_trial_share = newcomers[-1].share if newcomers else least
        else:
            work = sum(least * job.seconds(least) for job in jobs.values())
            work += unstarted * least * typical.seconds(least)
            for job in jobs.values():
                _grow_to_meet_deadline(job, work / max(size, 1), pool.most)

        needy = [job for job in jobs.values() if job.share > job.held]
        outside = least * (unstarted + sum(not job.held for job in needy))
        plan.is_awaited = outside > max(free, 0)
        plan.lacking = sum(job.share - job.held for job in needy) + least * unstarted - free
        ends = {
            trial_id: job.seconds(job.held)
            for trial_id, job in jobs.items()
            if job.share > job.held > 0
        }
        plan.neediest = max(ends, key=ends.__getitem__, default=None)
        return plan
