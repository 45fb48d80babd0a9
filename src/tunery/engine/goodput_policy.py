"""The built-in policy for elastic trials: it plans their shares, and moves each toward its own.

While the scheduler has more to start than there is room for, replicas are best spent on more
trials. Once it hasn't, they go to the trials that the sweep's end is waiting for.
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

_BEYOND_THE_GRANT = 0.3
"""The share of the steps after a grant that the sweep's end is taken to wait for."""

_LEAST_RETURN = 0.08
"""Replicas stay idle unless 1% more of them would make a job this many percent faster."""

_THRIFT = 0.5
"""At 0 the longest job gets the next replica however little it gains. Lengths are only guesses."""

_MARGIN = 2.0
"""A predicted saving must be so many times the restart's cost."""

_COOL_DOWN = 4.0
"""So many restarts' time passes between two resizes of a trial."""

_LEAST_GAIN = 1.15
_TURN, _SHORTEST_TURN = 20.0, 600.0
"""A displaced trial waits so many restarts' time, and so many seconds, before it gets a turn."""

_TRIALS_FOR_EACH_FACT = 8
"""A plan visits every running trial, so the more there are, the more facts it outlasts."""


class StepsLeft(NamedTuple):
    in_attempt: float
    """Before it would pause or end anyway. A resize saves nothing after these."""
    in_all: float


class StepsLeftEstimator:
    def __init__(self, sweep_state: SweepState) -> None:
        self.for_the_latest = 1.0
        """The steps in all before the trial that was last started or resumed, as it was then."""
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
    def for_each_trial(self) -> float:
        """The steps that a trial has been granted, on average."""
        return max(self._granted / max(self._trials, 1), 1)

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Reached(trial):
                self._judged.add(trial)
            case facts.Granted(trial):
                self._note_verdict(trial, goes_on=True)
                state = self._sweep_state.trial(trial)
                before = self._grants[trial][1] if trial in self._grants else state.step
                self._trials += trial not in self._grants
                self._grants[trial] = (state.step, until := self._until(state, state.step))
                self._granted += max(until - before, 0)
                if not state.replicas:
                    self.for_the_latest = self.of(state).in_all
            case facts.Halted(trial) if fact.outcome != "interrupted":
                self._note_verdict(trial, goes_on=False)
            case facts.Ended(trial) if fact.status in ENDED:
                self._judged.discard(trial)
                self._grants.pop(trial, None)
                if fact.status == "completed":
                    self._full_length.add(self._sweep_state.trial(trial).step)

    def _note_verdict(self, trial: int, goes_on: bool) -> None:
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
        return StepsLeft(left + further, left + max(further, _BEYOND_THE_GRANT * beyond))

    def _end(self, trial: TrialState, step: float) -> float:
        """With nothing to go by, a trial is taken to be halfway."""
        if max_steps := trial.max_steps:
            return max_steps
        return self._full_length.value if self._full_length.value >= step > 0 else 2 * step + 1

    def _until(self, trial: TrialState, step: float) -> float:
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
    speed: SpeedModel
    steps: float
    node_size: int
    held: int
    share: int

    def seconds(self, replicas: int) -> float:
        return self.steps * self.speed.seconds(replicas, 1 + (replicas > self.node_size))


def _share_spare_replicas(jobs: Sequence[TrialShare], spare: int, most: int) -> None:
    """Adds `spare` replicas to the shares, each time where they are most needed."""
    bids = [bid for place, job in enumerate(jobs) for bid in _bid(job, place, most, spare)]
    heapq.heapify(bids)
    while bids and spare > 0:
        _, place, share = heapq.heappop(bids)
        job = jobs[place]
        if share - job.share <= spare:
            spare, job.share = spare - (share - job.share), share
        for bid in _bid(job, place, most, spare):
            heapq.heappush(bids, bid)


def _grow_to_meet_deadline(job: TrialShare, deadline: float, most: int) -> None:
    """Raises the share until the job ends in time, or gains too little."""
    while job.seconds(job.share) > deadline:
        share, gain = _next_share(job, most)
        if gain < _LEAST_RETURN or job.seconds(job.share) * gain**_THRIFT <= deadline:
            return
        job.share = share


def _bid(job: TrialShare, place: int, most: int, spare: int) -> Iterator[tuple[float, int, int]]:
    share, gain = _next_share(job, min(most, job.share + spare))
    if gain >= _LEAST_RETURN:
        yield -job.seconds(job.share) * gain**_THRIFT, place, share


def _next_share(job: TrialShare, most: int) -> tuple[int, float]:
    """With its gain: 1 if speed grows as replicas do. Doubling may repay the step to two nodes."""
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
    lasts_until: int = 0
    """The ledger's size."""
    jobs: dict[int, TrialShare] = field(default_factory=dict)
    newcomer: int = 0
    """The share of a trial that came after the plan."""
    lacking: int = 0
    """Replicas that some trials should have, and that are not free."""
    neediest: int | None = None
    is_awaited: bool = False
    """A trial would start, if it had room."""


class GoodputPolicy:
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
        """Since when each interrupted trial has been in the queue."""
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
        plan = self._planned(request)
        share = plan.jobs[trial.id].share if trial.id in plan.jobs else plan.newcomer
        if not self.timings.typical:
            # What several nodes cost can be learned only beside a time on one.
            room = max(min(room, self._pool.together([], request)), self._pool.least)
        return self._best_within(min(share, room), trial, request)[0]

    def at_report(self, trial: TrialState, request: Request, room: int) -> int:
        self._resizable.add(trial.id)
        held, cost = trial.replicas, self.timings.restart
        if held == self._pool.least and self._owes_a_turn(trial):
            return 0
        if len(self._sweep_state.queued) > len(self._pool.returning):
            room = held  # What is free is being gathered for the next in line.
        if room == self._pool.least or self._is_cooling(trial):
            return held
        plan = self._planned(request)
        if (job := plan.jobs.get(trial.id)) is None or job.share == held:
            return held
        replicas, then = self._best_within(min(job.share, room), trial, request)
        now = job.speed.seconds(held, self.timings.nodes(trial))
        steps = self.outlook.of(trial).in_attempt
        if now > then * _LEAST_GAIN:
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
        """Its new size has to be timed, and until some step is, nothing is known of restarts."""
        if trial.id not in self._resized:
            return not self.timings.typical
        has_run = self._sweep_state.time - trial.launched_at
        return self.timings.reports(trial) < 2 or has_run < _COOL_DOWN * self.timings.restart

    def _owes_a_turn(self, trial: TrialState) -> bool:
        """When machines have gone, the trials take turns on those that are left."""
        since = next(iter(self._displaced.values()), None)
        if since is None or self._pool.resizing:
            return False
        turn = max(_TURN * self.timings.restart, _SHORTEST_TURN)
        if self._sweep_state.time - max(since, trial.launched_at) < turn:
            return False
        pace = self._speeds.of(trial.id).seconds(trial.replicas, self.timings.nodes(trial))
        return self.outlook.of(trial).in_attempt * pace > turn

    def _best_within(self, most: int, trial: TrialState, request: Request) -> tuple[int, float]:
        """With its seconds for a step. Fewer replicas on one node may beat more on several."""
        speed, together = self._speeds.of(trial.id), self._pool.together([trial], request)
        if most <= together:
            return most, speed.seconds(most, 1)
        spread = speed.seconds(most, 2)
        if together >= self._pool.least and (compact := speed.seconds(together, 1)) <= spread:
            return together, compact
        return most, spread

    def _saving_for_others(self, plan: _Plan, freed: int, kept_for: float, ends: float) -> float:
        """The replicas would else be `kept_for` so long, and without them the trial `ends` then."""
        if plan.lacking <= 0:
            return 0.0
        if plan.is_awaited:
            return kept_for
        if plan.neediest not in self._sweep_state.running:
            return 0.0
        steps = self.outlook.of(self._sweep_state.trial(plan.neediest)).in_attempt
        job = replace(plan.jobs[plan.neediest], steps=steps)
        before, after = job.seconds(job.held), job.seconds(min(job.held + freed, job.share))
        # It has to restart as well.
        return min(before - max(after, ends), kept_for) - self.timings.restart

    # Planning

    def _planned(self, request: Request) -> _Plan:
        if self._sweep_state.size > self._plan.lasts_until:
            self._plan = self._new_plan(request)
        return self._plan

    def _new_plan(self, request: Request) -> _Plan:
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
        typical = TrialShare(
            self._speeds.of(None), self.outlook.for_each_trial, node_size, 0, least
        )
        free = size - sum(job.held for job in jobs.values())
        if (spare := size - least * (len(jobs) + unstarted)) > 0:
            steps = self.outlook.for_the_latest
            newcomers = [replace(typical, steps=steps) for _ in range(unstarted)]
            _share_spare_replicas([*jobs.values(), *newcomers], spare, pool.most)
            plan.newcomer = newcomers[-1].share if newcomers else least
        else:
            work = sum(least * job.seconds(least) for job in jobs.values())
            work += unstarted * least * typical.seconds(least)
            for job in jobs.values():
                _grow_to_meet_deadline(job, work / max(size, 1), pool.most)

        needy = [job for job in jobs.values() if job.share > job.held]
        outside = least * (unstarted + sum(not job.held for job in needy))
        plan.is_awaited = outside > max(free, 0)
        plan.lacking = sum(job.share - job.held for job in needy) + least * unstarted - free
        ends = {at: job.seconds(job.held) for at, job in jobs.items() if job.share > job.held > 0}
        plan.neediest = max(ends, key=ends.__getitem__, default=None)
        return plan
