"""Numbers a script's evaluations as steps.

A step is one evaluation. It is the script's own counter instead where `step_metric` names that,
where `max_steps` is in the counter's unit, or where evaluations are unevenly spaced.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from msgspec import Struct

from tunery.model.values import Metrics, Step
from tunery.worker.commands.counters import (
    BATCHES,
    EPOCH,
    EPOCHS,
    INDEX,
    STEPS,
    Count,
    Counters,
)
from tunery.worker.commands.evaluations import Evaluation
from tunery.worker.commands.metrics import Row
from tunery.worker.commands.numbers import Number

_MAX_HELD = 2000
_OF_EPISODES = re.compile(r"(?i)episod|reward|return")


class Place(Struct, frozen=True, omit_defaults=True):
    """Where a script is in its training. A checkpoint keeps it, for counting on from there."""

    step: Step = 0
    counters: dict[str, Number] = {}
    value: Number | None = None
    """The objective's."""
    unit: str | None = None
    """The counter that steps follow, or None if they count evaluations."""
    offset: Number = 0
    """What is added to that counter to give the step."""


@dataclass
class Report:
    """The metrics of a step, ready to be sent."""

    step: Step
    metrics: Metrics
    place: Place | None = None
    """Set for an evaluation whose step was counted here."""
    seen_at: float = 0.0
    is_past_end: bool = False
    """The script has gone beyond `max_steps`, however one counts."""
    may_be_last: bool = False
    """The first step may have been from before training, which would make this one the last."""


@dataclass(frozen=True)
class Length:
    """What is known of the length of a training."""

    max_steps: int | None = None
    flag: str | None = None
    """The option through which the script is told its length, or None if it is not told."""
    until: Step | None = None

    @property
    def counters(self) -> tuple[str, ...]:
        """The counters that the length may be in, the likeliest first."""
        flag = (self.flag or "").lower()
        if named := [name for name in (EPOCH, "episode") if name in flag]:
            return (named[0], INDEX)
        if re.search("step|iter|frame|update", flag):
            return (*sorted(STEPS, key=lambda name: name[:4] not in flag), INDEX)
        return (*EPOCHS, *STEPS) if self.flag is not None else ()


class Numbering:
    """Gives each evaluation its step. The first few may be held, until their unit is known."""

    def __init__(
        self, start: Place, length: Length, step_metric: str | None, objective: str | None
    ) -> None:
        self._length = length
        self._step_metric = step_metric
        self._objective = str(objective)
        self._step = start.step
        self._unit, self._offset = start.unit, start.offset
        self._is_fresh = not start.step
        self._held: list[Evaluation] | None = []
        """None once the first have been released."""
        self._zero_based: set[str] = set()
        self._count = math.floor(start.step) if start.unit is None else 0
        self._restarts = 0
        self._first: Row | None = None
        self._last: Row | None = None
        self._per_epoch = 1
        self._in_epoch = 0

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def add(self, evaluation: Evaluation) -> Iterator[tuple[Row, Report]]:
        self._note_zeros(evaluation.row.context | evaluation.row.counters)
        if self._unit is None and not self._step_metric:
            self._choose_unit(evaluation.row)
        if self._held is None or self._step_metric:
            yield from self._numbered(evaluation)
            return
        self._held.append(evaluation)
        if len(self._held) >= _MAX_HELD or not (self._awaits_epoch() or self._awaits_spacing()):
            yield from self.finish()

    def see(self, row: Row) -> Iterator[tuple[Row, Report]]:
        """Take a row without the objective, which may show that the first epoch has ended."""
        self._note_zeros(row.counters)
        if self._held and self._unit in EPOCHS and self._unit in row.counters:
            first = _count_in(self._held[0].row, self._unit)
            if first and row.counters[self._unit].value > first.value:
                yield from self.finish()

    def finish(self) -> Iterator[tuple[Row, Report]]:
        held, self._held = self._held or [], None
        new = [each.row for each in held if not each.replaces]
        if new and self._unit in EPOCHS:
            first = _count_in(new[0], self._unit)
            self._per_epoch = sum(_count_in(row, self._unit) == first for row in new)
        for evaluation in held:
            yield from self._numbered(evaluation)

    def _note_zeros(self, counters: Counters) -> None:
        if self._is_fresh and self._first is None and not self._held:
            zeros = (name for name, count in counters.items() if not count.value)
            self._zero_based.update(name for name in zeros if name in EPOCHS)

    def _choose_unit(self, row: Row) -> None:
        """Look for a counter in whose unit `max_steps` is."""
        if (max_steps := self._length.max_steps) is None or not self._is_fresh:
            return
        counters = row.context | row.counters
        totals = (max_steps, self._length.until)
        told = sorted(self._length.counters, key=lambda name: name not in row.counters)
        for name in (*EPOCHS, *STEPS):
            if name in counters and counters[name].total and counters[name].total in totals:
                told.insert(0, name)
                break
        for name in told:
            if name in counters and counters[name].value <= max_steps:
                count = counters[name].value
                is_whole = count % 1 == 0 and "eval_runtime" not in row.metrics
                self._unit = name
                is_from_one = count == 1 and self._first is None
                self._offset = int(name in self._zero_based and is_whole and not is_from_one)
                return

    def _awaits_epoch(self) -> bool:
        """Tell whether the first epoch may hold more evaluations, which then share its step."""
        assert self._held
        first, last = self._held[0].row, self._held[-1].row
        if self._unit not in EPOCHS or _count_in(first, self._unit) != _count_in(last, self._unit):
            return False
        inner = [last.counters[name] for name in last.counters.keys() & {*STEPS, *BATCHES}]
        epochs = self._length.max_steps or 1
        return any(count.total not in (count.value, count.value * epochs) for count in inner)

    def _awaits_spacing(self) -> bool:
        """Tell whether it is still unknown if evaluations are evenly spaced, and decide if not."""
        assert self._held
        rows = [each.row for each in self._held if not each.replaces]
        if (
            self._unit
            or not self._is_fresh
            or not rows
            or EPOCH in rows[0].context | rows[0].counters
        ):
            return False
        name = next((name for name in STEPS if name in rows[0].counters), None)
        if name is None or any(name not in row.counters for row in rows):
            return False
        counts = [row.counters[name].value for row in rows]
        max_steps = self._length.max_steps
        # Steps that count evaluations are the safe reading, unless `max_steps` is far too many.
        if counts[0] <= 1 or (counts[0] * 10 > max_steps if max_steps else rows[0].is_call):
            return False
        gaps = [later - earlier for earlier, later in pairwise(counts)]
        is_uneven = bool(gaps) and (abs(counts[0] - gaps[0]) > 1 or gaps[0] != gaps[-1])
        if is_uneven or (max_steps and _OF_EPISODES.search(self._objective)):
            self._unit = name
        return self._unit is None and len(gaps) < 2

    def _numbered(self, evaluation: Evaluation) -> Iterator[tuple[Row, Report]]:
        row, max_steps = evaluation.row, self._length.max_steps
        was_at_end = self._step >= (self._length.until or max_steps or math.inf)
        if evaluation.is_summary and was_at_end:
            return
        self._count += not evaluation.replaces
        self._restarts += evaluation.restarts
        before, self._step = self._step, self._step_of(evaluation)
        counters = {name: count.value for name, count in (row.context | row.counters).items()}
        value = row.metrics[self._objective]
        place = Place(self._step, counters, value, self._unit, self._offset)
        report = Report(self._step, {self._objective: value}, place, row.seen_at)
        self._first = self._first or row
        if was_at_end and self._step > before and self._length.flag is None:
            report.is_past_end = self._is_past_end(counters)
            report.may_be_last = self._may_begin_untrained(row)
        elif max_steps and before > max_steps and self._length.flag is None:
            report.is_past_end = self._is_past_end(counters)
        self._last = row
        yield row, report

    def _step_of(self, evaluation: Evaluation) -> Step:
        row = evaluation.row
        if self._step_metric:
            return row.step
        if (count := _count_in(row, self._unit)) is None:
            return self._step if evaluation.replaces else math.floor(self._step) + 1
        if evaluation.restarts:
            self._offset = math.ceil(self._step) + (not count.value)
        step = count.value + self._offset
        # A count from 0 that reaches its total was one too high, and this is the real last step.
        if self._unit in self._zero_based and count.value == count.total == self._length.max_steps:
            step = count.value
        if self._per_epoch > 1 and not evaluation.replaces:
            is_same = self._last is not None and _count_in(self._last, self._unit) == count
            self._in_epoch = self._in_epoch + 1 if is_same else 1
        batch = next((row.counters[name] for name in BATCHES if name in row.counters), None)
        if self._per_epoch > 1 and batch and batch.total:
            is_last = self._in_epoch >= self._per_epoch and batch.value + 1 >= batch.total
            step = step if is_last else round(step - 1 + batch.value / batch.total, 6)
        elif self._per_epoch > 1:
            begin = max(step - 1, self._step if self._last is None else 0)
            step = min(step, round(begin + self._in_epoch / self._per_epoch, 6))
        step = max(step, self._step)
        return int(step) if step % 1 == 0 else step

    def _is_past_end(self, counters: Mapping[str, Number]) -> bool:
        """Tell whether `max_steps` has been passed in each unit that the user may have meant."""
        max_steps = self._length.max_steps or math.inf
        if self._step_metric:
            return True
        if self._unit in STEPS and self._first:
            count = _count_in(self._first, self._unit)
            return self._count > max_steps or bool(count and count.total == max_steps)
        if (name := next((name for name in EPOCHS if name in counters), None)) is None:
            return not self._restarts or self._restarts >= max_steps
        is_zero_based = name in self._zero_based or counters[name] == self._step - 1
        return counters[name] + is_zero_based > max_steps or self._restarts >= max_steps

    def _may_begin_untrained(self, row: Row) -> bool:
        assert self._first is not None
        if self._step_metric or (self._last and self._last.metrics.keys() != row.metrics.keys()):
            return False
        epoch = _count_in(row, EPOCH)
        if (count := epoch or _count_in(row, INDEX)) and count.value == count.total:
            first = _count_in(self._first, EPOCH if epoch else INDEX)
            if first and not first.value:
                return True
        return epoch.value == self._length.max_steps if epoch else not row.counters


def _count_in(row: Row, name: str | None) -> Count | None:
    return row.counters.get(name or "") or row.context.get(name or "")
