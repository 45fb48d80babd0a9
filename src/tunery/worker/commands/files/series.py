"""Collects the values that files give under the names that could be one metric's."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from enum import IntEnum

from tunery.worker.commands.files.events import STEP, is_event_file
from tunery.worker.commands.files.written import shown_path
from tunery.worker.commands.metric_parser import MetricRow
from tunery.worker.commands.names import name_key
from tunery.worker.commands.numbers import EPOCH, Number, counters_among

_MAX_ROWS_BEFORE = 1000
"""The most rows that are kept from before the first one with the metric."""
_MAX_NAMES = 1000
_CHANGES_MEANING = re.compile(
    r"(?i)(?<![a-z])(?:train(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|dev|test(?:ing)?"
    r"|best|min|max)(?![a-z])"
)
_NAME_OF_A_LOG = re.compile(r"(?i)metric|history|progress|(?<![a-z])logs?(?![a-z])")


class Match(IntEnum):
    """How well a name in a file matches a metric's. Lower is better."""

    EXACT = 0
    SAME_KEY = 1
    LAST_PART = 2
    """It is the metric's name after a prefix, as in `charts/episodic_return`."""


@dataclass(eq=False)
class Series:
    """The values of one name in one `FileRows`."""

    origin: "FileRows"
    name: str
    match: Match
    is_other_measure: bool
    """True if a prefix such as `train/` makes it another metric than the one without."""
    first_rows: list[MetricRow] = field(default_factory=list)
    values: list[Number] = field(default_factory=list)
    count: int = 0
    """The number of rows with the name, also those in which its value is unreadable."""

    def __str__(self) -> str:
        return f"{self.name} in {shown_path(self.origin.place)}"

    @property
    def is_data(self) -> bool:
        """True if the rows look like those of examples, and not like those of a training."""
        first, *others = self.first_rows
        if self.origin.has_events or not others:
            return False
        if not first.counters:
            return not self.is_named_as_log
        return len(others) > 1 and all(row.counters == first.counters for row in others)

    @property
    def is_named_as_log(self) -> bool:
        return bool(_NAME_OF_A_LOG.search(os.path.basename(self.origin.place)))

    def agrees_with(self, other: "Series", is_complete: bool) -> bool:
        """Return True if two series may be the same measure, perhaps logged at different rates."""
        for part, whole in ((self.values, other.values), (other.values, self.values)):
            remaining = iter(whole)
            # While they grow, either file may be ahead, so only first values are looked for.
            wanted = part if is_complete else part[:1]
            if all(any(is_same_value(value, found) for found in remaining) for value in wanted):
                return True
        return False


class FileRows:
    """The rows of one table or text file, or of a trial's event files in one folder."""

    def __init__(self, path: str, metric: str) -> None:
        self.has_events = is_event_file(path)
        self.place = place_of(path)
        self.paths: set[str] = set()
        self.rows: list[MetricRow] = []
        """The rows that have not been taken yet."""
        self.series: dict[str, Series] = {}
        self.names: dict[str, None] = {}
        self._metric = metric
        self._is_text = False

    def add(self, rows: Iterable[MetricRow], is_text: bool) -> None:
        """Add rows. Those of plain text have had their names matched by the parser."""
        self._is_text = is_text
        for row in rows:
            for name in (*row.metrics, *row.unreadable):
                if name not in self.names:
                    self._add_name(name)
                if series := self.series.get(name):
                    series.count += 1
                    series.values += [row.metrics[name]] if name in row.metrics else []
                    series.first_rows += [row] if len(series.first_rows) < 3 else []
            if self.rows and not is_text and _continues(row, self.rows[-1]):
                self.rows[-1].metrics |= row.metrics
            else:
                self.rows.append(row)
        if not self.series:
            del self.rows[:-_MAX_ROWS_BEFORE]

    def full_name(self, name: str) -> str:
        """Return a tag with its folder's name, which tells Keras's `train` from `validation`."""
        return f"{os.path.basename(self.place)}/{name}" if self.has_events else name

    def name_for(self, wanted: str) -> str | None:
        """Return the one name in these rows that stands for another wanted metric, if any does."""
        found = [(m, name) for name in self.names if (m := self._match(name, wanted)) and not m[1]]
        best = [name for match, name in found if match == min(found)[0]]
        return best[0] if len(best) == 1 else None

    def _add_name(self, name: str) -> None:
        if match := self._match(name, self._metric):
            self.series[name] = Series(self, name, *match)
        if match or len(self.names) < _MAX_NAMES:
            self.names[name] = None

    def _match(self, name: str, wanted: str) -> tuple[Match, bool] | None:
        """Return how well a name matches, and whether its prefix makes it another measure."""
        names, key = (name, self.full_name(name)), name_key(wanted)
        if wanted in names:
            return Match.EXACT, False
        if self._is_text:
            return None
        if key in map(name_key, names):
            return Match.SAME_KEY, False
        for separator in re.finditer("[/.]", name):
            if name_key(name[separator.end() :]) == key:
                return Match.LAST_PART, bool(_CHANGES_MEANING.search(name[: separator.start()]))
        return None


class EventCounter:
    """Gives the rows of event files their counter, since an event's step has no unit.

    Steps that go 0, 1 number the epochs. Steps that stay at 0 were never given. Any others count
    the work done, so that 0 is before training.
    """

    def __init__(self, name: str, tag: str, resumed_unit: str | None) -> None:
        self._name = name
        self._held: list[MetricRow] = []
        # Keras names its tags so.
        self._unit = resumed_unit or (EPOCH if tag.startswith("epoch_") else None)

    def counted(self, rows: Iterable[MetricRow], is_last: bool) -> Iterator[MetricRow]:
        """Yield the rows with their counters. A first one at step 0 waits for the next."""
        for row in rows:
            if self._unit is None and self._name in row.metrics:
                step = row.counters[STEP].value
                if self._held:
                    self._unit = "" if step == 0 else EPOCH if step == 1 else STEP
                elif step:
                    self._unit = STEP
            if self._held or self._name in row.metrics:
                self._held.append(row)
            else:
                row.counters = {}
                yield row
            if self._unit is not None:
                yield from self._release()
        if is_last:
            yield from self._release()

    def _release(self) -> list[MetricRow]:
        held, self._held = self._held, []
        for row in held:
            is_counted = self._unit and self._name in row.metrics
            row.counters = {str(self._unit): row.counters[STEP]} if is_counted else {}
        return held


def place_of(path: str) -> str:
    """Return what a file's rows are collected under: its folder for an event file, or itself."""
    return os.path.dirname(path) if is_event_file(path) else path


def is_same_value(one: Number, other: Number, rounding: float = 0.0) -> bool:
    """Return True if two numbers are one value, apart from 32-bit floats and rounding."""
    if not (math.isfinite(one) and math.isfinite(other)):
        return str(float(one)) == str(float(other))
    gap, size = abs(one - other), abs(one)
    if gap <= max(size * 1e-6, rounding * 1.01):
        return True
    # Python writes 0.5 for 0.500, so few digits don't show that a value was rounded.
    return gap <= size / 200 and gap <= 0.51 * max(map(_last_digit, (one, other)))


def _last_digit(number: Number) -> float:
    """Return the place value of a number's last decimal."""
    return 10.0 ** int(Decimal(repr(number)).as_tuple().exponent)


def _continues(row: MetricRow, last: MetricRow) -> bool:
    """Return True if a row only adds other metrics to the last, as each TensorBoard scalar does."""
    if not row.counters or (row.counters, row.words) != (last.counters, last.words):
        return False
    if row.unreadable or row.blank:
        return False
    return all(counters_among({name: 0}) for name in row.metrics.keys() & last.metrics.keys())
