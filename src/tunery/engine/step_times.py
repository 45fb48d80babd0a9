"""Measures how long the steps and restarts of elastic trials take, and predicts step times.

`goodput_policy.py` uses the predictions. A layout is a number of replicas, whether they span nodes,
and a batch size.
"""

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

# How far a fit may move from its prior, for the sweep's model and for one trial's.
_SWEEP_SPREAD = 2.0
_TRIAL_SPREAD = 1.5
_GROWTH_TO_REFIT = 1.25
"""The sweep's model is fitted again when its data has grown by this factor."""


@dataclass(slots=True)
class MovingMean:
    """A mean that slowly forgets old values, since machines and models change their speed."""

    value: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.count += 1
        self.value += (value - self.value) / min(self.count, 50)


@dataclass(slots=True)
class BatchStats:
    """The batch sizes and the gradient noise of a trial that adapts its batch size."""

    first: float
    noise_scale: float
    most_per_replica: float


@dataclass(slots=True)
class TrialTimings:
    """The measured step times of one trial."""

    steps: dict[Layout, MovingMean] = field(default_factory=dict)
    """The mean logarithm of a step's seconds, in each layout."""
    timed: int = 0
    """The number of measurements in `steps`."""
    first_step: tuple[Layout, float] | None = None
    """The layout and the seconds of its very first step, which include the start-up."""
    batch: BatchStats | None = None


@dataclass(slots=True)
class _Attempt:
    """The measurements of a running attempt."""

    replicas: int
    nodes: int
    is_resumed: bool
    time: float
    step: Step
    """The step of its latest report, or of its launch. `time` is when that was."""
    reports: int = 0
    first_report: tuple[float, Step] = (0.0, 0)
    """The seconds and the steps to its first report."""
    halted_at: float | None = None


class Timings:
    """Measures the step times and restart times of all trials, from the facts."""

    def __init__(self, sweep_state: SweepState) -> None:
        self.by_trial: dict[int, TrialTimings] = {}
        self.typical: dict[Layout, MovingMean] = {}
        """Over all trials, the mean logarithm of a step's seconds in each layout."""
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
        """Return the seconds that it takes to save, exit, start and load.

        Until a trial has resumed, the time of a first start is used for the last two.
        """
        coming = self._resuming if self._resuming.count else self.start_up
        return max(coming.value, 0) + self._leaving.value

    def reports(self, trial: TrialState) -> int:
        """Return the number of timed reports in the trial's running attempt."""
        return self._attempts[trial.id].reports

    def nodes(self, trial: TrialState) -> int:
        """Return 1 if the trial's running attempt is on one node, and 2 if it is on more."""
        return self._attempts[trial.id].nodes

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Reported(trial) if attempt := self._attempts.get(trial):
                objective = self._sweep_state.spec.objective
                is_scored = objective is None or objective.metric in fact.metrics
                if is_scored and fact.step > attempt.step:
                    self._time_report(attempt, fact)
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
                    # An attempt that could not save at once has trained since the halt.
                    self._leaving.add(fact.time - max(attempt.halted_at, attempt.time))
                if fact.status in ENDED:
                    self.by_trial.pop(trial, None)

    def _time_report(self, attempt: _Attempt, report: facts.Reported) -> None:
        timings = self.by_trial.setdefault(report.trial, TrialTimings())
        batch = self._note_batch(timings, self._sweep_state.trial(report.trial))
        layout = Layout(attempt.replicas, attempt.nodes, batch)
        seconds, steps = report.time - attempt.time, report.step - attempt.step
        attempt.time, attempt.step = report.time, report.step
        attempt.reports += 1
        step_seconds = max(seconds / steps, _SHORTEST)
        if attempt.reports == 1:
            attempt.first_report = (seconds, steps)
            timings.first_step = timings.first_step or (layout, step_seconds)
            return
        if attempt.reports == 2:
            overhead = attempt.first_report[0] - attempt.first_report[1] * step_seconds
            (self._resuming if attempt.is_resumed else self.start_up).add(overhead)
        self._add_step(timings, layout, math.log(step_seconds))

    def _add_step(self, timings: TrialTimings, layout: Layout, log_seconds: float) -> None:
        if layout not in timings.steps:
            _mean_of(self.typical, layout).add(log_seconds)
            if timings.steps:
                first, before = next(iter(timings.steps.items()))
                _mean_of(self.changes, (first, layout)).add(log_seconds - before.value)
                self.changes_seen += 1
        _mean_of(timings.steps, layout).add(log_seconds)
        timings.timed += 1

    def _note_batch(self, timings: TrialTimings, trial: TrialState) -> float:
        """Update the trial's batch statistics. Return its batch as a multiple of its first."""
        size, noise = (_positive(trial.metrics.get(name)) for name in (BATCH_SIZE, NOISE_SCALE))
        if size is None:
            return 1.0
        batch = timings.batch = timings.batch or BatchStats(size, 0.0, 0.0)
        batch.noise_scale = noise or batch.noise_scale
        batch.most_per_replica = max(batch.most_per_replica, size / trial.replicas)
        return size / batch.first


def _mean_of(means: dict[_Key, MovingMean], key: _Key) -> MovingMean:
    """Return the mean for `key`. If there are too many means, drop the least used one first."""
    if key not in means and len(means) >= _MOST_LAYOUTS:
        del means[min(means, key=lambda other: means[other].count)]
    return means.setdefault(key, MovingMean())


def _positive(value: Json) -> float | None:
    return value if isinstance(value, int | float) and 1e-9 < value < 1e15 else None


@dataclass(frozen=True, slots=True)
class SpeedModel:
    """Predicts the step time of one trial."""

    model: StepTime
    scale: float
    batch: BatchStats | None = None

    def seconds(self, replicas: int, nodes: int) -> float:
        """Predict the seconds for as much progress as one step at the first batch size makes."""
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
    """Fits a model to how all trials have scaled, and from that a model for each trial."""

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._shared = OPTIMISTIC_PRIOR
        self._shared_from = 0
        self._trial_models: dict[int, tuple[tuple[int, int], StepTime]] = {}

    def forget(self, trial: int) -> None:
        self._trial_models.pop(trial, None)

    def of(self, trial: int | None) -> SpeedModel:
        """Return the trial's model. With None, return that of a trial yet to be created."""
        timings, shared = self._timings, self._shared_model()
        measured = timings.by_trial.get(trial) if trial else None
        if trial and measured and measured.steps:
            model = self._trial_model(trial, measured) if len(measured.steps) > 1 else shared
            steps = measured.steps
        elif measured and measured.first_step:
            layout, seconds = measured.first_step
            seconds = max(seconds - max(timings.start_up.value, 0), seconds / 100)
            return SpeedModel(shared, seconds / layout.under(shared), measured.batch)
        else:
            model, steps = shared, timings.typical
        total = sum(
            m.count * (m.value - math.log(timed_layout.under(model)))
            for timed_layout, m in steps.items()
        )
        count = sum(mean.count for mean in steps.values())
        return SpeedModel(
            model, math.exp(total / max(count, 1)), measured.batch if measured else None
        )

    def _shared_model(self) -> StepTime:
        timings = self._timings
        if timings.changes_seen > self._shared_from * _GROWTH_TO_REFIT:
            changes = timings.changes.items()
            comparisons = [Comparison(*pair, mean.value, mean.count) for pair, mean in changes]
            self._shared = fit_step_time(comparisons, OPTIMISTIC_PRIOR, _SWEEP_SPREAD)
            self._shared_from = timings.changes_seen
        return self._shared

    def _trial_model(self, trial: int, measured: TrialTimings) -> StepTime:
        *_, latest = measured.steps.values()
        version = (len(measured.steps), latest.count.bit_length() + measured.timed.bit_length())
        if trial not in self._trial_models or self._trial_models[trial][0] != version:
            base, known = max(measured.steps.items(), key=lambda pair: pair[1].count)
            comparisons = [
                Comparison(base, layout, mean.value - known.value, mean.count)
                for layout, mean in measured.steps.items()
                if layout != base
            ]
            self._trial_models[trial] = (
                version,
                fit_step_time(comparisons, self._shared, _TRIAL_SPREAD),
            )
        return self._trial_models[trial][1]
