"""Measures how long the steps and restarts of elastic trials take, and predicts step times."""

import math
from dataclasses import dataclass, field
from typing import TypeVar

from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.trials import ENDED, TrialState
from tunery.model.values import Json, Step
from tunery.numerics.goodput import Comparison, Layout, StepTime, best_batch, efficiency
from tunery.numerics.throughput import OPTIMISTIC_PRIOR, fit_step_time

NOISE_SCALE, BATCH_SIZE = "noise_scale", "batch_size"
_MOST_LAYOUTS = 48
_SHORTEST = 1e-6
_Key = TypeVar("_Key")

_SWEEP_SPREAD = 2.0
_TRIAL_SPREAD = 1.5
_GROWTH_TO_REFIT = 1.25


@dataclass(slots=True)
class MovingMean:
    """It forgets slowly, since machines and models change their pace."""

    value: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.count += 1
        self.value += (value - self.value) / min(self.count, 50)


@dataclass(slots=True)
class BatchStats:
    """Of a trial that adapts it."""

    first: float
    noise_scale: float
    most_per_replica: float


@dataclass(slots=True)
class TrialTimings:
    """One trial's. Times are kept as logarithms."""

    steps: dict[Layout, MovingMean] = field(default_factory=dict)
    timed: int = 0
    opening: tuple[Layout, float] | None = None
    """Its very first step, which holds the start-up too."""
    batch: BatchStats | None = None


@dataclass(slots=True)
class _Attempt:
    replicas: int
    nodes: int
    is_resumed: bool
    time: float
    step: Step
    """With `time`, its latest mark."""
    reports: int = 0
    lead: tuple[float, Step] = (0.0, 0)
    """The seconds and the steps to its first report."""
    halted_at: float | None = None


class Timings:
    def __init__(self, sweep_state: SweepState) -> None:
        self.paces: dict[int, TrialTimings] = {}
        self.typical: dict[Layout, MovingMean] = {}
        self.changes: dict[tuple[Layout, Layout], MovingMean] = {}
        """Over all trials, the log ratio of a step's time in two layouts."""
        self.changes_seen = 0
        self.start_up = MovingMean()
        self._resuming = MovingMean()
        self._leaving = MovingMean()
        self._sweep_state = sweep_state
        self._attempts: dict[int, _Attempt] = {}

    @property
    def restart(self) -> float:
        """The seconds to save, leave, start and load. A first start stands in until one is seen."""
        coming = self._resuming if self._resuming.count else self.start_up
        return max(coming.value, 0) + self._leaving.value

    def reports(self, trial: TrialState) -> int:
        """In its running attempt."""
        return self._attempts[trial.id].reports

    def nodes(self, trial: TrialState) -> int:
        return self._attempts[trial.id].nodes

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Reported(trial) if attempt := self._attempts.get(trial):
                objective = self._sweep_state.spec.objective
                is_scored = objective is None or objective.metric in fact.metrics
                if is_scored and fact.step > attempt.step:
                    self._time(attempt, fact)
            case facts.Launched(trial):
                state, hosts = self._sweep_state.trial(trial), self._sweep_state.hosts
                nodes = {hosts[s.host].node for s in fact.allocation.seats if s.host in hosts}
                shape = (state.replicas, 1 + (len(nodes) > 1))
                self._attempts[trial] = _Attempt(*shape, bool(state.loaded), fact.time, state.step)
            case facts.Halted(trial) if fact.outcome == "paused" or fact.replicas is not None:
                self._attempts[trial].halted_at = fact.time
            case facts.Ended(trial):
                attempt = self._attempts.pop(trial, None)
                if attempt and attempt.halted_at is not None:
                    # One that could not save at once has trained since.
                    self._leaving.add(fact.time - max(attempt.halted_at, attempt.time))
                if fact.status in ENDED:
                    self.paces.pop(trial, None)

    def _time(self, attempt: _Attempt, report: facts.Reported) -> None:
        pace = self.paces.setdefault(report.trial, TrialTimings())
        batch = self._note_batch(pace, self._sweep_state.trial(report.trial))
        layout = Layout(attempt.replicas, attempt.nodes, batch)
        seconds, steps = report.time - attempt.time, report.step - attempt.step
        attempt.time, attempt.step = report.time, report.step
        attempt.reports += 1
        each = max(seconds / steps, _SHORTEST)
        if attempt.reports == 1:
            attempt.lead = (seconds, steps)
            pace.opening = pace.opening or (layout, each)
            return
        if attempt.reports == 2:
            overhead = attempt.lead[0] - attempt.lead[1] * each
            (self._resuming if attempt.is_resumed else self.start_up).add(overhead)
        self._add_step(pace, layout, math.log(each))

    def _add_step(self, pace: TrialTimings, layout: Layout, log_seconds: float) -> None:
        if layout not in pace.steps:
            _mean_of(self.typical, layout).add(log_seconds)
            if pace.steps:
                first, before = next(iter(pace.steps.items()))
                _mean_of(self.changes, (first, layout)).add(log_seconds - before.value)
                self.changes_seen += 1
        _mean_of(pace.steps, layout).add(log_seconds)
        pace.timed += 1

    def _note_batch(self, pace: TrialTimings, trial: TrialState) -> float:
        """Returns the batch as a multiple of the first."""
        size, noise = (_positive(trial.metrics.get(name)) for name in (BATCH_SIZE, NOISE_SCALE))
        if size is None:
            return 1.0
        batch = pace.batch = pace.batch or BatchStats(size, 0.0, 0.0)
        batch.noise_scale = noise or batch.noise_scale
        batch.most_per_replica = max(batch.most_per_replica, size / trial.replicas)
        return size / batch.first


def _mean_of(means: dict[_Key, MovingMean], key: _Key) -> MovingMean:
    if key not in means and len(means) >= _MOST_LAYOUTS:
        del means[min(means, key=lambda other: means[other].count)]
    return means.setdefault(key, MovingMean())


def _positive(value: Json) -> float | None:
    return value if isinstance(value, int | float) and 1e-9 < value < 1e15 else None


@dataclass(frozen=True, slots=True)
class SpeedModel:
    """One trial's."""

    model: StepTime
    scale: float
    batch: BatchStats | None = None

    def seconds(self, replicas: int, nodes: int) -> float:
        """For what one step teaches at the first batch size."""
        batch = self.batch
        if batch is None or not batch.noise_scale:
            return self.scale * self.model.seconds(replicas, nodes, 1.0)
        first, noise = max(round(batch.first), 1), batch.noise_scale
        most = round(batch.most_per_replica * replicas)
        size = best_batch(
            noise, first, first, most, lambda m: self.model.seconds(replicas, nodes, m / first)
        )
        seconds = self.scale * Layout(replicas, nodes, size / first).under(self.model)
        return seconds / efficiency(noise, first, size)


class SpeedModels:
    """A trial's model starts from the sweep's, which is fitted to how all of them have scaled."""

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._shared = OPTIMISTIC_PRIOR
        self._shared_from = 0
        self._own: dict[int, tuple[tuple[int, int], StepTime]] = {}

    def forget(self, trial: int) -> None:
        self._own.pop(trial, None)

    def of(self, trial: int | None) -> SpeedModel:
        """With None, that of a trial which has yet to be made."""
        timings, shared = self._timings, self._shared_model()
        pace = timings.paces.get(trial) if trial else None
        if trial and pace and pace.steps:
            model = self._own_model(trial, pace) if len(pace.steps) > 1 else shared
            steps = pace.steps
        elif pace and pace.opening:
            layout, seconds = pace.opening
            seconds = max(seconds - max(timings.start_up.value, 0), seconds / 100)
            return SpeedModel(shared, seconds / layout.under(shared), pace.batch)
        else:
            model, steps = shared, timings.typical
        total = sum(m.count * (m.value - math.log(at.under(model))) for at, m in steps.items())
        count = sum(mean.count for mean in steps.values())
        return SpeedModel(model, math.exp(total / max(count, 1)), pace.batch if pace else None)

    def _shared_model(self) -> StepTime:
        timings = self._timings
        if timings.changes_seen > self._shared_from * _GROWTH_TO_REFIT:
            changes = timings.changes.items()
            comparisons = [Comparison(*pair, mean.value, mean.count) for pair, mean in changes]
            self._shared = fit_step_time(comparisons, OPTIMISTIC_PRIOR, _SWEEP_SPREAD)
            self._shared_from = timings.changes_seen
        return self._shared

    def _own_model(self, trial: int, pace: TrialTimings) -> StepTime:
        *_, latest = pace.steps.values()
        version = (len(pace.steps), latest.count.bit_length() + pace.timed.bit_length())
        if trial not in self._own or self._own[trial][0] != version:
            base, known = max(pace.steps.items(), key=lambda pair: pair[1].count)
            comparisons = [
                Comparison(base, layout, mean.value - known.value, mean.count)
                for layout, mean in pace.steps.items()
                if layout != base
            ]
            self._own[trial] = (version, fit_step_time(comparisons, self._shared, _TRIAL_SPREAD))
        return self._own[trial][1]
