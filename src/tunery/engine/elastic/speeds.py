"""Predicted step times. The models are disposable: they are fitted to the timings when asked."""

import math
from dataclasses import dataclass

from tunery.engine.elastic.timings import Batch, Pace, Timings
from tunery.numerics.goodput import Comparison, Layout, StepTime, best_batch, efficiency
from tunery.numerics.throughput import HOPEFUL, fit

_SWEEP_SPREAD = 2.0
_TRIAL_SPREAD = 1.5
_GROWTH_TO_REFIT = 1.25


@dataclass(frozen=True, slots=True)
class Speed:
    """One trial's."""

    model: StepTime
    scale: float
    batch: Batch | None = None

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


class Speeds:
    """A trial's model starts from the sweep's, which is fitted to how all of them have scaled."""

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._shared = HOPEFUL
        self._shared_from = 0
        self._own: dict[int, tuple[tuple[int, int], StepTime]] = {}

    def forget(self, trial: int) -> None:
        self._own.pop(trial, None)

    def of(self, trial: int | None) -> Speed:
        """With None, that of a trial which has yet to be made."""
        timings, shared = self._timings, self._shared_model()
        pace = timings.paces.get(trial) if trial else None
        if trial and pace and pace.steps:
            model = self._own_model(trial, pace) if len(pace.steps) > 1 else shared
            steps = pace.steps
        elif pace and pace.opening:
            layout, seconds = pace.opening
            seconds = max(seconds - max(timings.start_up.value, 0), seconds / 100)
            return Speed(shared, seconds / layout.under(shared), pace.batch)
        else:
            model, steps = shared, timings.typical
        total = sum(m.count * (m.value - math.log(at.under(model))) for at, m in steps.items())
        count = sum(mean.count for mean in steps.values())
        return Speed(model, math.exp(total / max(count, 1)), pace.batch if pace else None)

    def _shared_model(self) -> StepTime:
        timings = self._timings
        if timings.changes_seen > self._shared_from * _GROWTH_TO_REFIT:
            changes = timings.changes.items()
            comparisons = [Comparison(*pair, mean.value, mean.count) for pair, mean in changes]
            self._shared = fit(comparisons, HOPEFUL, _SWEEP_SPREAD)
            self._shared_from = timings.changes_seen
        return self._shared

    def _own_model(self, trial: int, pace: Pace) -> StepTime:
        *_, latest = pace.steps.values()
        version = (len(pace.steps), latest.count.bit_length() + pace.timed.bit_length())
        if trial not in self._own or self._own[trial][0] != version:
            base, known = max(pace.steps.items(), key=lambda pair: pair[1].count)
            comparisons = [
                Comparison(base, layout, mean.value - known.value, mean.count)
                for layout, mean in pace.steps.items()
                if layout != base
            ]
            self._own[trial] = (version, fit(comparisons, self._shared, _TRIAL_SPREAD))
        return self._own[trial][1]
