"""Gathers the rows of a script's output into reports, each with a step and its metrics.

`MetricReader` passes each row to a `StepBuilder`, which uses the other classes here.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from msgspec import Struct

from tunery.model.errors import nearest
from tunery.model.values import Metrics, Step
from tunery.worker.commands.evaluations import (
    Evaluation,
    EvaluationFilter,
    EvaluationRules,
    OutputError,
)
from tunery.worker.commands.metric_parser import MetricRow
from tunery.worker.commands.numbers import (
    BATCHES,
    EPOCH,
    EPOCHS,
    INDEX,
    STEPS,
    Count,
    Counters,
    Number,
    counter_named,
)
from tunery.worker.commands.spellings import SpellingFilter
from tunery.worker.commands.tables import TABLE_DOUBTS

_MAX_HELD = 2000
_OF_EPISODES = re.compile(r"(?i)episod|reward|return")

MAX_NAMES = 200
"""The distinct names kept, besides the objectives and the counter."""
# A script that begins by printing its settings must leave room for the metrics that matter.
_MAX_NAMES_BETWEEN_STEPS = 150


class ScriptPosition(Struct, frozen=True, omit_defaults=True):
    """Where a script is in its training. A checkpoint keeps it, for counting on from there."""

    step: Step = 0
    counters: dict[str, Number] = {}
    value: Number | None = None
    """The objective's value at this step."""
    unit: str | None = None
    """The counter that steps follow, or None if they count evaluations."""
    offset: Number = 0
    """What is added to that counter to give the step."""


@dataclass
class StepReport:
    """The metrics of a step, ready to be sent."""

    step: Step
    metrics: Metrics
    position: ScriptPosition | None = None
    """Set for an evaluation whose step was counted here."""
    seen_at: float = 0.0
    is_past_end: bool = False
    """True if the script has gone beyond `max_steps`, however one counts."""
    may_be_last: bool = False
    """True if the first step may have been untrained, which would make this one the last."""
    line: str = ""
    """The text that the step was read from. `untrained_line` is one that was passed over."""
    untrained_line: str = ""
    rounding: float = 0.0
    """How far Lightning's bar may have rounded the objective, if a logger has it too."""


@dataclass(frozen=True)
class TrainingLength:
    """What is known of the length of a training."""

    max_steps: int | None = None
    flag: str | None = None
    """The option through which the script is told its length, or None if it is not told."""
    until: Step | None = None
    """The value of `{trial.until}` in this run, if the command takes it."""

    @property
    def counters(self) -> tuple[str, ...]:
        """The counters that the length may be in, the likeliest first."""
        flag = (self.flag or "").lower()
        if named := [name for name in (EPOCH, "episode") if name in flag]:
            return (named[0], INDEX)
        if re.search("step|iter|frame|update", flag):
            return (*sorted(STEPS, key=lambda name: name[:4] not in flag), INDEX)
        return (*EPOCHS, *STEPS) if self.flag is not None else ()


class StepBuilder:
    """Turns rows into reports. An evaluation takes along the metrics of earlier rows.

    With no objective, every row with metrics is a step. The `others` are later objectives, which
    may also follow their step's row.
    """

    def __init__(
        self,
        objective: str | None,
        step_metric: str | None = None,
        start: ScriptPosition | None = None,
        length: TrainingLength | None = None,
        others: Sequence[str] = (),
        pools_folds: bool = False,
    ) -> None:
        start, length = start or ScriptPosition(), length or TrainingLength()
        self._objective = objective
        self._step_metric = step_metric
        self._length = length
        self._others = others
        self._seen_others: set[str] = set()
        """The later objectives that have had a number."""
        self._awaited: set[str] = set()
        """The later objectives that the last step went without."""
        self._carried = _Carried(frozenset((step_metric, *others)))
        self._numbering = StepNumbering(start, length, step_metric, objective)
        self._last_step = start.step
        self._has_steps = False
        self._counter: Number | None = start.step or None
        self._blanks = _BlankFilter(has_resumed=start.value is not None)
        self._spellings = [
            SpellingFilter(name, name == objective)
            for name in dict.fromkeys((objective, *others, step_metric))
            if name
        ]
        self._evaluations = None
        if objective:
            unit = counter_named(step_metric) if step_metric else (*length.counters, EPOCH)[0]
            added_steps = length.until and start.step and length.until - start.step
            rules = EvaluationRules(
                objective, length.max_steps, unit not in EPOCHS, pools_folds, added_steps
            )
            self._evaluations = EvaluationFilter(rules, _row_at(start, objective))

    @property
    def untrained(self) -> MetricRow | None:
        """The latest row from before any training."""
        return self._evaluations.untrained if self._evaluations else None

    def add(self, row: MetricRow) -> list[StepReport]:
        """Take one row, and return the reports that it completes."""
        rows = [row]
        for spellings in self._spellings:
            rows = [settled for row in rows for settled in spellings.add(row)]
        return [report for row in rows for report in self._add(row)]

    def _add(self, row: MetricRow) -> list[StepReport]:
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
            return [
                *released,
                *self._reports_of(self._numbering.see(row)),
                *self._late_objectives(),
            ]
        self._blanks.saw_number(row)
        return self._add_evaluation(row)

    def _as_nan(self, rows: Iterable[MetricRow]) -> list[StepReport]:
        """Treat blank rows as evaluations whose objective is NaN."""
        nan = {str(self._objective): math.nan}
        scored = (replace(row, metrics=row.metrics | nan) for row in rows)
        return [report for row in scored for report in self._add_evaluation(row)]

    def _add_evaluation(self, row: MetricRow) -> list[StepReport]:
        assert self._evaluations is not None
        row.metrics |= dict.fromkeys(row.blank & self._seen_others, math.nan)
        self._carried.add({k: v for k, v in row.metrics.items() if k != self._objective}, MAX_NAMES)
        kept = self._carried.metrics.keys() | {self._objective}
        earlier = {k: v for k, v in self._carried.metrics.items() if k not in row.metrics}
        row.carried = earlier | {k: v for k, v in row.metrics.items() if k in kept}
        self._seen_others |= row.carried.keys() & self._others
        return self._reports(self._evaluations.add(row))

    def amend(self, row: MetricRow) -> list[StepReport]:
        """Take a row that belongs to the last step, if there has been one."""
        if not self._has_steps or self._numbering.is_holding:
            return self.add(row)
        value = row.metrics.pop(self._objective or "", None)
        self._carried.add(row.metrics, MAX_NAMES)
        metrics = self._carried.take() | ({} if value is None else {str(self._objective): value})
        return [StepReport(self._last_step, metrics)] if metrics else []

    def finish(self) -> list[StepReport]:
        """Return all that is left, once the script has ended by itself."""
        rows: list[MetricRow] = []
        for spellings in self._spellings:
            rows = [settled for row in rows for settled in spellings.add(row)]
            rows += spellings.finish()
        reports = [report for row in rows for report in self._add(row)]
        reports += self._as_nan(self._blanks.finish())
        reports += self._reports(self._evaluations.finish()) if self._evaluations else []
        reports += self._reports_of(self._numbering.finish())
        if self._has_steps and self._step_metric and self._counter is None:
            match = nearest(self._step_metric, self._carried.names)
            fix = f"Did you mean {match!r}?" if match else "Print it, or remove `step_metric`"
            raise OutputError(
                f"never gave {self._step_metric!r}, which is the `step_metric`. {fix}"
            )
        if not (self._has_steps or self._last_step) and (untrained := self.untrained):
            reports += self._only_result(untrained)
        return [*reports, *self.rest()]

    def rest(self) -> list[StepReport]:
        """Return the metrics that no step has taken along, at the last step."""
        return [StepReport(self._last_step, rest)] if (rest := self._carried.take()) else []

    def _only_result(self, row: MetricRow) -> list[StepReport]:
        """Report a lone `step 0`, if the script was told to do one step and so numbers from 0."""
        if self._length.flag is None or (self._length.until or self._length.max_steps) != 1:
            raise OutputError(
                f"it gave {self._objective} only before training, in {row.text!r}. "
                "Have it evaluate at least once after that"
            )
        evaluation = Evaluation(replace(row, counters={}, step=1))
        return self._reports([evaluation]) + self._reports_of(self._numbering.finish())

    def _read_step_metric(self, row: MetricRow) -> None:
        if self._step_metric is None:
            return
        if math.isfinite(count := row.metrics.get(self._step_metric, math.nan)):
            self._counter = int(count) if count % 1 == 0 and abs(count) < 2**63 else count
        row.step = self._counter or 0
        # Under a name of its own, it is the outermost counter.
        if self._counter is not None and not counter_named(self._step_metric):
            row.context = {**row.context, EPOCH: Count(self._counter)}

    def _add_without_objective(self, row: MetricRow) -> list[StepReport]:
        if not row.metrics:
            return []
        self._carried.add(row.metrics, MAX_NAMES)
        end, before = self._length.max_steps or math.inf, self._last_step
        self._last_step = row.step if self._step_metric else min(before + 1, end)
        self._has_steps = True
        is_past_end = self._last_step > before >= end and self._length.flag is None
        position = ScriptPosition(self._last_step)
        return [StepReport(position.step, self._carried.take(), position, row.seen_at, is_past_end)]

    def _reports(self, evaluations: Iterable[Evaluation]) -> list[StepReport]:
        return self._reports_of([n for found in evaluations for n in self._numbering.add(found)])

    def _reports_of(self, numbered: Iterable[tuple[MetricRow, StepReport]]) -> list[StepReport]:
        """Add each row's carried metrics to its report."""
        reports = []
        for row, report in numbered:
            report.metrics = row.carried | report.metrics
            report.line = row.text
            # The bar shows `v_num` only if there is a logger.
            if row.is_bar and "v_num" in row.metrics:
                # Its tqdm bar keeps three digits, and pads them with zeros.
                report.rounding = max(row.rounding, abs(row.metrics[str(self._objective)]) / 200)
            report.untrained_line = self.untrained.text if self.untrained else ""
            for name, value in row.carried.items():
                if self._carried.metrics.get(name) is value:
                    del self._carried.metrics[name]
            self._last_step, self._has_steps = report.step, True
            self._awaited = {name for name in self._others if name not in report.metrics}
            reports.append(report)
        return reports

    def _late_objectives(self) -> list[StepReport]:
        """Report the later objectives that were printed after their step's row."""
        if self._step_metric and self._counter != self._last_step:
            return []
        arrived = self._awaited & self._carried.metrics.keys()
        self._awaited -= arrived
        late = {name: self._carried.metrics.pop(name) for name in arrived}
        return [StepReport(self._last_step, late)] if late else []


class StepNumbering:
    """Gives each evaluation its step. The first few may be held, until their unit is known."""

    def __init__(
        self,
        start: ScriptPosition,
        length: TrainingLength,
        step_metric: str | None,
        objective: str | None,
    ) -> None:
        self._length = length
        self._step_metric = step_metric
        self._objective = str(objective)
        self._step = start.step
        self._unit, self._offset = start.unit, start.offset
        self._is_fresh = not start.step
        self._held: list[Evaluation] | None = []
        """The first evaluations, or None once they have been released."""
        self._zero_based: set[str] = set()
        self._count = math.floor(start.step) if start.unit is None else 0
        self._restarts = 0
        self._first: MetricRow | None = None
        self._last: MetricRow | None = None
        self._per_epoch = 1
        """The number of evaluations in the first epoch."""
        self._in_epoch = 0

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def add(self, evaluation: Evaluation) -> Iterator[tuple[MetricRow, StepReport]]:
        """Take an evaluation, and yield each row that now has a step, with its report."""
        self._note_zeros(evaluation.row.context | evaluation.row.counters)
        if self._unit is None and not self._step_metric:
            self._choose_unit(evaluation.row)
        if self._held is None or self._step_metric:
            yield from self._numbered(evaluation)
            return
        self._held.append(evaluation)
        if len(self._held) >= _MAX_HELD or not (self._awaits_epoch() or self._awaits_spacing()):
            yield from self.finish()

    def see(self, row: MetricRow) -> Iterator[tuple[MetricRow, StepReport]]:
        """Take a row without the objective, which may show that the first epoch has ended."""
        self._note_zeros(row.counters)
        if self._held and self._unit in EPOCHS and self._unit in row.counters:
            first = _count_in(self._held[0].row, self._unit)
            if first and row.counters[self._unit].value > first.value:
                yield from self.finish()

    def finish(self) -> Iterator[tuple[MetricRow, StepReport]]:
        """Release the held evaluations, and hold no more."""
        held, self._held = self._held or [], None
        new = [evaluation.row for evaluation in held if not evaluation.replaces]
        if new and self._unit in EPOCHS:
            first = _count_in(new[0], self._unit)
            self._per_epoch = sum(_count_in(row, self._unit) == first for row in new)
        for evaluation in held:
            yield from self._numbered(evaluation)

    def _note_zeros(self, counters: Counters) -> None:
        """Record the counters that start at 0, before the first evaluation."""
        if self._is_fresh and self._first is None and not self._held:
            zeros = (name for name, count in counters.items() if not count.value)
            self._zero_based.update(name for name in zeros if name in EPOCHS)

    def _choose_unit(self, row: MetricRow) -> None:
        """Look for a counter in whose unit `max_steps` is."""
        if (max_steps := self._length.max_steps) is None or not self._is_fresh:
            return
        counters = row.context | row.counters
        totals = (max_steps, self._length.until)
        candidates = sorted(self._length.counters, key=lambda name: name not in row.counters)
        for name in (*EPOCHS, *STEPS):
            if name in counters and counters[name].total and counters[name].total in totals:
                candidates.insert(0, name)
                break
        for name in candidates:
            if name in counters and counters[name].value <= max_steps:
                count = counters[name].value
                is_whole = count % 1 == 0 and "eval_runtime" not in row.metrics
                self._unit = name
                is_from_one = count == 1 and self._first is None
                self._offset = int(name in self._zero_based and is_whole and not is_from_one)
                return

    def _awaits_epoch(self) -> bool:
        """Return True if the first epoch may hold more evaluations, which then share its step."""
        assert self._held
        first, last = self._held[0].row, self._held[-1].row
        if self._unit not in EPOCHS or _count_in(first, self._unit) != _count_in(last, self._unit):
            return False
        inner = [last.counters[name] for name in last.counters.keys() & {*STEPS, *BATCHES}]
        epochs = self._length.max_steps or 1
        return any(count.total not in (count.value, count.value * epochs) for count in inner)

    def _awaits_spacing(self) -> bool:
        """Return True while it is unknown whether evaluations are evenly spaced.

        If they are not, steps follow the script's counter from here on.
        """
        assert self._held
        rows = [evaluation.row for evaluation in self._held if not evaluation.replaces]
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
        # Trials may differ in the timesteps between two evaluations, even if those are even.
        if is_uneven or name == "timestep" or _OF_EPISODES.search(self._objective):
            self._unit = name
        return self._unit is None and len(gaps) < 2

    def _numbered(self, evaluation: Evaluation) -> Iterator[tuple[MetricRow, StepReport]]:
        """Yield an evaluation's row with its report, unless it is a summary after the end."""
        row, max_steps = evaluation.row, self._length.max_steps
        was_at_end = self._step >= (self._length.until or max_steps or math.inf)
        if evaluation.is_summary and was_at_end:
            return
        self._count += not evaluation.replaces
        self._restarts += evaluation.restarts
        before, self._step = self._step, self._step_of(evaluation)
        counters = {name: count.value for name, count in (row.context | row.counters).items()}
        value = row.metrics[self._objective]
        position = ScriptPosition(self._step, counters, value, self._unit, self._offset)
        report = StepReport(self._step, {self._objective: value}, position, row.seen_at)
        self._first = self._first or row
        if was_at_end and self._step > before and self._length.flag is None:
            report.is_past_end = self._is_past_end(counters)
            report.may_be_last = self._may_begin_untrained(row)
        elif max_steps and before > max_steps and self._length.flag is None:
            report.is_past_end = self._is_past_end(counters)
        self._last = row
        yield row, report

    def _step_of(self, evaluation: Evaluation) -> Step:
        """Return an evaluation's step, which is fractional within an epoch."""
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
        """Return True if `max_steps` has been passed in each unit that the user may have meant."""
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

    def _may_begin_untrained(self, row: MetricRow) -> bool:
        """Return True if this row suggests that the first evaluation came before training."""
        assert self._first is not None
        if self._step_metric or (self._last and self._last.metrics.keys() != row.metrics.keys()):
            return False
        epoch = _count_in(row, EPOCH)
        if (count := epoch or _count_in(row, INDEX)) and count.value == count.total:
            first = _count_in(self._first, EPOCH if epoch else INDEX)
            if first and not first.value:
                return True
        return epoch.value == self._length.max_steps if epoch else not row.counters


class _BlankFilter:
    """Decides whether a blank value, such as `loss=None`, means NaN or no evaluation."""

    def __init__(self, has_resumed: bool) -> None:
        self._numbers = int(has_resumed)
        self._last: MetricRow | None = None
        self._held: list[MetricRow] = []
        self._usual = 0
        """The most blanks that the script has printed on its way to a number."""

    def saw_number(self, row: MetricRow) -> None:
        """Take a row with a real value, which shows that the held blanks were no evaluations."""
        # A single blank at the start is more likely a setting or an untrained model's value.
        if self._numbers or len(self._held) > 1:
            self._usual = max(self._usual, len(self._held))
        self._numbers, self._last, self._held = self._numbers + 1, row, []

    def add(self, row: MetricRow) -> list[MetricRow]:
        """Take a blank row, and return those that are now known to stand for NaN."""
        if last := self._last:
            if row.counters.keys() != last.counters.keys() or set(last.words) - set(row.words):
                return []
            row.words = last.words  # Another blank metric's name would count among them.
        if len(self._held) < _MAX_HELD:
            self._held.append(row)
        knows_spacing = self._usual or self._numbers > 1
        return self.finish() if knows_spacing else []

    def finish(self) -> list[MetricRow]:
        """Return the latest blanks, if an evaluation was due among them."""
        if not self._numbers or len(self._held) <= self._usual:
            return []
        due, self._held = self._held[self._usual :], []
        return due


@dataclass
class _Carried:
    """The metrics from earlier lines that wait to be sent with the next step."""

    essential: frozenset[str | None]
    metrics: Metrics = field(default_factory=dict)
    names: set[str] = field(default_factory=set)

    def add(self, metrics: Mapping[str, Number], max_names: int) -> None:
        """Add metrics. New names beyond `max_names` are dropped, unless they are essential."""
        for name, value in metrics.items():
            if name not in self.essential and len(self.names) < max_names:
                self.names.add(name)
            if name in self.essential or name in self.names:
                self.metrics[name] = value

    def take(self) -> Metrics:
        taken, self.metrics = self.metrics, {}
        return taken


def _count_in(row: MetricRow, name: str | None) -> Count | None:
    return row.counters.get(name or "") or row.context.get(name or "")


def _row_at(position: ScriptPosition, objective: str) -> MetricRow | None:
    """Rebuild the row of a checkpoint's evaluation, or return None if it has none."""
    if position.value is None:
        return None
    counters = {name: Count(value) for name, value in position.counters.items()}
    return MetricRow({objective: position.value}, counters)


def _unreadable(name: str | None, row: MetricRow) -> OutputError:
    """Return the error for an objective whose value is not one plain number."""
    cause = row.unreadable[str(name)]
    if any(cause == doubt.text for doubt in TABLE_DOUBTS):
        return OutputError(
            f"it prints {name} as {cause}: {row.text!r}. Give a regex for the value that "
            f"counts, as in `metrics: {{{name}: {{regex: '^ *\\d+ +\\S+ +(\\S+)'}}}}`"
        )
    regex = rf"{name}: *([\d.]+)"
    if "(" in cause:
        regex = rf"{name}: *\S+ +\( *(\S+)\)"
    elif re.search(r"\d ?/ ?\d", cause):
        regex = r": *[\d.]+ ?/ ?([\d.]+)"
    return OutputError(
        f"it prints {name} as {cause}: {row.text!r}. Print a plain number, or put a regex's "
        f"group around the one that counts, as in `metrics: {{{name}: {{regex: '{regex}'}}}}`"
    )
