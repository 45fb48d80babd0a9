"""Gathers the metrics of a script's lines into steps."""

import math
from collections.abc import Mapping, Sequence

from tunery.model.errors import nearest
from tunery.model.values import Metrics, Step

MAX_NAMES = 200
"""The distinct names kept, besides the objectives and the counter."""

# A script that begins by printing its settings must leave room for the metrics that matter.
_MAX_NAMES_BETWEEN_STEPS = 150


class StepCounter:
    """A line that holds the objective is a step, and takes along the metrics of earlier lines.

    Steps go on from `start`, unless `step_metric` names the script's own counter. With no
    objective, every line with metrics is a step. The `others` are later objectives, which may
    also follow their step's line.
    """

    def __init__(
        self,
        objective: str | None,
        step_metric: str | None,
        start: Step,
        others: Sequence[str] = (),
    ) -> None:
        self._objective = objective
        self._others = others
        self._awaited: set[str] = set()
        """The later objectives that the last step went without."""
        self._step_metric = step_metric
        self._counter = start
        self._last_step = start
        self._carried: Metrics = {}
        self._names: set[str] = set()
        self._has_steps = False
        self._has_counter = step_metric is None or start > 0

    @property
    def complaint(self) -> str | None:
        """Without the counter, every result is that of step 0, and no trial is ever stopped."""
        if self._has_counter or not self._has_steps:
            return None
        match = nearest(str(self._step_metric), self._names)
        mend = f"Did you mean {match!r}?" if match else "Print it, or remove `step_metric`"
        return f"never gave {self._step_metric!r}, which is the `step_metric`. {mend}"

    def add(self, metrics: Mapping[str, float]) -> tuple[Step, Metrics] | None:
        """Takes the metrics of one line, and gives the step that they complete, if any."""
        if not metrics:
            return None
        is_step = self._objective is None or self._objective in metrics
        self._carry(metrics, MAX_NAMES if is_step else _MAX_NAMES_BETWEEN_STEPS)
        if self._step_metric is None:
            self._counter += 1 if is_step else 0
        elif math.isfinite(count := metrics.get(self._step_metric, math.nan)):
            self._counter, self._has_counter = int(count) if _is_whole(count) else count, True
        if not is_step:
            return self._latecomers()
        self._last_step, self._has_steps = self._counter, True
        self._awaited = {name for name in self._others if name not in self._carried}
        return self.finish()

    def amend(self, metrics: Mapping[str, float]) -> tuple[Step, Metrics] | None:
        """Takes metrics that belong to the last step, if there has been one."""
        if not self._has_steps:
            return self.add(metrics)
        self._carry(metrics, MAX_NAMES)
        return self.finish()

    def _latecomers(self) -> tuple[Step, Metrics] | None:
        if not self._awaited or self._counter != self._last_step:
            return None
        late = {name: self._carried.pop(name) for name in self._awaited & self._carried.keys()}
        self._awaited -= late.keys()
        return (self._last_step, late) if late else None

    def finish(self) -> tuple[Step, Metrics] | None:
        """The metrics that no step has taken along yet, at the last step."""
        carried, self._carried = self._carried, {}
        return (self._last_step, carried) if carried else None

    def _carry(self, metrics: Mapping[str, float], max_names: int) -> None:
        for name, value in metrics.items():
            is_essential = name in (self._objective, self._step_metric) or name in self._others
            if not is_essential and len(self._names) < max_names:
                self._names.add(name)
            if is_essential or name in self._names:
                self._carried[name] = value


def _is_whole(count: float) -> bool:
    return count % 1 == 0 and abs(count) < 2**63
