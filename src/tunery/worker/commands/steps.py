"""Gathers the rows of a script's output into reports, each with a step and its metrics."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tunery.model.errors import nearest
from tunery.model.values import Metrics
from tunery.worker.commands.blanks import Blanks
from tunery.worker.commands.counters import (
    EPOCH,
    EPOCHS,
    Count,
    counter_named,
)
from tunery.worker.commands.evaluations import Evaluation, Evaluations, OutputError, Purpose
from tunery.worker.commands.metrics import Row
from tunery.worker.commands.numbering import Length, Numbering, Place, Report
from tunery.worker.commands.numbers import Number

MAX_NAMES = 200
"""The distinct names kept, besides the objectives and the counter."""

# A script that begins by printing its settings must leave room for the metrics that matter.
_MAX_NAMES_BETWEEN_STEPS = 150


@dataclass
class _Carried:
    """The metrics of lines that no step has taken along yet."""

    essential: frozenset[str | None]
    metrics: Metrics = field(default_factory=dict)
    names: set[str] = field(default_factory=set)

    def add(self, metrics: Mapping[str, Number], max_names: int) -> None:
        for name, value in metrics.items():
            if name not in self.essential and len(self.names) < max_names:
                self.names.add(name)
            if name in self.essential or name in self.names:
                self.metrics[name] = value

    def take(self) -> Metrics:
        taken, self.metrics = self.metrics, {}
        return taken


class Steps:
    """Turns rows into reports. An evaluation takes along the metrics of earlier rows.

    With no objective, every row with metrics is a step. The `others` are later objectives, which
    may also follow their step's row.
    """

    def __init__(
        self,
        objective: str | None,
        step_metric: str | None = None,
        start: Place | None = None,
        length: Length | None = None,
        others: Sequence[str] = (),
        pools_folds: bool = False,
    ) -> None:
        start, length = start or Place(), length or Length()
        self._objective = objective
        self._step_metric = step_metric
        self._length = length
        self._others = others
        self._given: set[str] = set()
        """The later objectives that have had a number."""
        self._awaited: set[str] = set()
        """The later objectives that the last step went without."""
        self._carried = _Carried(frozenset((step_metric, *others)))
        self._numbering = Numbering(start, length, step_metric, objective)
        self._last_step = start.step
        self._has_steps = False
        self._counter: Number | None = start.step or None
        self._blanks = Blanks(has_resumed=start.value is not None)
        self._evaluations = None
        if objective:
            unit = counter_named(step_metric) if step_metric else (*length.counters, EPOCH)[0]
            stretch = length.until and start.step and length.until - start.step
            purpose = Purpose(objective, length.max_steps, unit not in EPOCHS, pools_folds, stretch)
            self._evaluations = Evaluations(purpose, _row_at(start, objective))

    @property
    def untrained(self) -> Row | None:
        """The latest row from before any training."""
        return self._evaluations.untrained if self._evaluations else None

    def add(self, row: Row) -> list[Report]:
        """Take one row, and return the reports that it completes."""
        for name in (self._objective, *self._others):
            if name in row.unreadable:
                raise _unreadable(name, row)
        self._read_step_metric(row)
        if self._evaluations is None:
            return self._add_without_objective(row)
        if self._objective in row.blank and (due := self._blanks.add(row)):
            return self._as_nan(due)
        if self._objective not in row.metrics:
            self._carried.add(row.metrics, _MAX_NAMES_BETWEEN_STEPS)
            released = self._reports(self._evaluations.see(row.counters))
            return [*released, *self._reports_of(self._numbering.see(row)), *self._latecomers()]
        self._blanks.saw_number(row)
        return self._add_evaluation(row)

    def _as_nan(self, rows: Iterable[Row]) -> list[Report]:
        nan = {str(self._objective): math.nan}
        scored = (replace(row, metrics=row.metrics | nan) for row in rows)
        return [report for row in scored for report in self._add_evaluation(row)]

    def _add_evaluation(self, row: Row) -> list[Report]:
        assert self._evaluations is not None
        row.metrics |= dict.fromkeys(row.blank & self._given, math.nan)
        self._carried.add({k: v for k, v in row.metrics.items() if k != self._objective}, MAX_NAMES)
        kept = self._carried.metrics.keys() | {self._objective}
        earlier = {k: v for k, v in self._carried.metrics.items() if k not in row.metrics}
        row.carried = earlier | {k: v for k, v in row.metrics.items() if k in kept}
        self._given |= row.carried.keys() & self._others
        return self._reports(self._evaluations.add(row))

    def amend(self, row: Row) -> list[Report]:
        """Take a row that belongs to the last step, if there has been one."""
        if not self._has_steps or self._numbering.is_holding:
            return self.add(row)
        value = row.metrics.pop(self._objective or "", None)
        self._carried.add(row.metrics, MAX_NAMES)
        metrics = self._carried.take() | ({} if value is None else {str(self._objective): value})
        return [Report(self._last_step, metrics)] if metrics else []

    def finish(self) -> list[Report]:
        """Return all that is left, once the script has ended by itself."""
        reports = self._as_nan(self._blanks.finish())
        reports += self._reports(self._evaluations.finish()) if self._evaluations else []
        reports += self._reports_of(self._numbering.finish())
        if self._has_steps and self._step_metric and self._counter is None:
            match = nearest(self._step_metric, self._carried.names)
            mend = f"Did you mean {match!r}?" if match else "Print it, or remove `step_metric`"
            raise OutputError(
                f"never gave {self._step_metric!r}, which is the `step_metric`. {mend}"
            )
        if not (self._has_steps or self._last_step) and (untrained := self.untrained):
            reports += self._only_result(untrained)
        return [*reports, *self.rest()]

    def rest(self) -> list[Report]:
        """Return the metrics that no step has taken along, at the last step."""
        return [Report(self._last_step, rest)] if (rest := self._carried.take()) else []

    def _only_result(self, row: Row) -> list[Report]:
        """Report a lone `step 0`, if the script was told to do one step and so numbers from 0."""
        if self._length.flag is None or (self._length.until or self._length.max_steps) != 1:
            raise OutputError(
                f"it gave {self._objective} only before training, in {row.text!r}. "
                "Have it evaluate at least once after that"
            )
        evaluation = Evaluation(replace(row, counters={}, step=1))
        return self._reports([evaluation]) + self._reports_of(self._numbering.finish())

    def _read_step_metric(self, row: Row) -> None:
        if self._step_metric is None:
            return
        if math.isfinite(count := row.metrics.get(self._step_metric, math.nan)):
            self._counter = int(count) if count % 1 == 0 and abs(count) < 2**63 else count
        row.step = self._counter or 0
        # Under a name of its own, it is the outermost counter.
        if self._counter is not None and not counter_named(self._step_metric):
            row.context = {**row.context, EPOCH: Count(self._counter)}

    def _add_without_objective(self, row: Row) -> list[Report]:
        if not row.metrics:
            return []
        self._carried.add(row.metrics, MAX_NAMES)
        end, before = self._length.max_steps or math.inf, self._last_step
        self._last_step = row.step if self._step_metric else min(before + 1, end)
        self._has_steps = True
        is_past_end = self._last_step > before >= end and self._length.flag is None
        place = Place(self._last_step)
        return [Report(place.step, self._carried.take(), place, row.seen_at, is_past_end)]

    def _reports(self, evaluations: Iterable[Evaluation]) -> list[Report]:
        return self._reports_of([n for each in evaluations for n in self._numbering.add(each)])

    def _reports_of(self, numbered: Iterable[tuple[Row, Report]]) -> list[Report]:
        reports = []
        for row, report in numbered:
            report.metrics = row.carried | report.metrics
            for name, value in row.carried.items():
                if self._carried.metrics.get(name) is value:
                    del self._carried.metrics[name]
            self._last_step, self._has_steps = report.step, True
            self._awaited = {name for name in self._others if name not in report.metrics}
            reports.append(report)
        return reports

    def _latecomers(self) -> list[Report]:
        if self._step_metric and self._counter != self._last_step:
            return []
        arrived = self._awaited & self._carried.metrics.keys()
        self._awaited -= arrived
        late = {name: self._carried.metrics.pop(name) for name in arrived}
        return [Report(self._last_step, late)] if late else []


def _row_at(place: Place, objective: str) -> Row | None:
    if place.value is None:
        return None
    counters = {name: Count(value) for name, value in place.counters.items()}
    return Row({objective: place.value}, counters)


def _unreadable(name: str | None, row: Row) -> OutputError:
    cause = row.unreadable[str(name)]
    regex = rf"{name}: *\S+ +\( *(\S+)\)" if "(" in cause else rf"{name}: *([\d.]+)"
    return OutputError(
        f"it prints {name} as {cause}: {row.text!r}. Print a plain number, or put a regex's "
        f"group around the one that counts, as in `metrics: {{{name}: {{regex: '{regex}'}}}}`"
    )
