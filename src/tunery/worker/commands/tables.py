"""Reads the tables in a program's output, one line at a time.

A table has a header row with a name for each column, or has two columns of names and values. The
metric parser asks a `TableReader` about each line before it looks for other forms.

The comments use these terms:

- A wanted name is that of a metric which the sweep asks for.
- A counter is a column such as `epoch` or `step`.
- A rule is a line drawn across a table, such as `-----`.
- A heading is a line that may be a header. It is one only if a row under it fits.
- A table with sections has lines such as `train/`, each followed by names and values. Its lines are
  held as a block, and become one row.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tunery.worker.commands.names import NAME, Pair, WantedNames, is_qualifier
from tunery.worker.commands.numbers import (
    BLANK,
    Count,
    Counters,
    ParsedNumber,
    Unreadable,
    counter_named,
    counters_in,
    read_value,
    to_number,
)

_MAX_LENGTH = 4000
_BORDERS = "|│┃║"
_DELIMITERS = (re.compile(f"[{_BORDERS}]"), *map(re.compile, "\t;,"))
_RULE = re.compile(r"[-=+:|_\s\u2500-\u257f]*+")
_SPACED_CELL = re.compile(r"\S++(?:[ ]\S++)*+")
_NUMERIC = re.compile(r"(?i)[-+\u2212]?(?:\.?\d|(?:nan|inf)\Z)")
_HAS_A_NUMBER = re.compile(rf"(?i)(?<![^\s,;\"{_BORDERS}])[-+\u2212]?(?:\.?\d|(?:nan|inf)\b)")
_HAS_A_PAIR = re.compile(r"[^\W\d][\"']?[ ]?[=:][ ]*+[-+]?\.?\d")
# A header may have a number within a name, as in `Top 5`.
_HAS_A_NUMERIC_CELL = re.compile(rf"\d\.\d|(?:\A|[ ][ ]|[\t,;{_BORDERS}])[ \"]?[-+]?\.?\d")
_LOGGER_PREFIX = re.compile(
    r".{0,80}?\bINFO\b(?::[\w.]++:|\]?(?:[ ]++\|[ ]\S++)?[ ]-(?=[ ])|[\]:])?"
)
_HEADING = re.compile(r"[^=:]*+")
_LABEL = re.compile(rf"{NAME}(?:[ ]{NAME}){{0,5}}")
_COUNT = re.compile(r"(\d{1,18}(?:\.\d{1,18})?)(?:[ ]?/[ ]?(\d{1,18}))?")
_EMPTY = frozenset(("", "-", "--", "#na#"))
# YOLO draws a progress bar after its headers and rows.
_TRAILING_BAR = re.compile(r":[ ]++\d++%[| ]")

_UNMATCHED = Unreadable("a column of a table, and one row doesn't fit the header")
_UNCOUNTED = Unreadable("a column of a table that has several rows but no counter, such as `epoch`")
TABLE_DOUBTS = (_UNMATCHED, _UNCOUNTED)
"""The values that a wanted name gets in a row that can't be read. Their text says why."""


@dataclass
class TableRow:
    """The values on one line of a table. It is empty if the line is held back or ignored."""

    pairs: list[Pair] = field(default_factory=list)
    counters: Counters = field(default_factory=dict)
    label: str = ""
    """The words that label the row, such as `train` or `Test metric`."""
    text: str = ""


class _Cell(NamedTuple):
    text: str
    start: int
    end: int


class TableReader:
    """Follows the tables in a sequence of lines."""

    def __init__(self, wanted: WantedNames) -> None:
        self._wanted = wanted
        self._heading = ""
        """The line before this one, rules aside, if it may be a header."""
        self._table: _Table | None = None
        """The latest series of rows with a wanted name. Other output may interrupt it."""
        self._adjoining: _Table | None = None
        """The table that the previous line belongs to."""
        self._title = ""
        """The first cell of the latest header with two columns, such as `Test metric`."""
        self._section = ""
        """The current section, such as `train/`, or "" outside a table with sections."""
        self._block: dict[str, tuple[str, str]] = {}
        """By full name, the short name and the value of each line of a table with sections."""
        self._mention = re.compile(wanted.pattern)

    def read(self, line: str) -> TableRow | None:
        """Return what a line says as part of a table, or None if it is not part of one."""
        if len(line) > _MAX_LENGTH:
            return None
        if "INFO" in line and (prefix := _LOGGER_PREFIX.match(line)):
            line = line[prefix.end() :]
        if _RULE.fullmatch(line):
            self._adjoining = self._adjoining if line.strip() else None
            return self._end_block() if self._section and line.strip() else None
        line = _TRAILING_BAR.split(line, 1)[0]
        heading, adjoining = self._heading, self._adjoining
        self._heading, self._adjoining = "", None
        if _HAS_A_PAIR.search(line):
            return None
        sides = _two_cells(line)
        if sides and (self._section or (sides[0].endswith("/") and not sides[1])):
            return self._add_to_block(*sides)
        has_number = bool(_HAS_A_NUMBER.search(line))
        if has_number and (row := self._row(line, heading, adjoining, sides)):
            return row
        if not (has_number and _HAS_A_NUMERIC_CELL.search(line)):
            self._take_heading(line)
            self._title = sides[0] if sides else self._title
        return None

    def _row(
        self, line: str, heading: str, adjoining: "_Table | None", sides: tuple[str, str] | None
    ) -> TableRow | None:
        """Read a line with a number as a row of the latest table that it fits."""
        if not (sides or _HAS_A_NUMERIC_CELL.search(line)):
            return None
        newest = _Table.under(heading, self._wanted) if heading else None
        if sides and not _NUMERIC.match(sides[0]):
            newest = newest if newest and newest.has_wanted else None
        for table in filter(None, (newest, adjoining, self._table)):
            if (row := table.read(line, is_adjoining=table in (newest, adjoining))) is not None:
                self._adjoining = table
                self._table = table if table.has_wanted and table.is_series else self._table
                return row if table.has_wanted or table.counters else None
        if sides:
            return self._name_and_value(*sides)
        return adjoining.unmatched(line) if adjoining else None

    def _take_heading(self, line: str) -> None:
        """Remember a line that the next one may show to be a header."""
        self._heading = line
        # A warning may come between a header and its first row.
        if not (self._table and self._table.has_rows) and self._mention.search(line):
            table = _Table.under(line, self._wanted)
            self._table = table if table and table.has_wanted and table.counters else self._table

    def _name_and_value(self, name: str, text: str) -> TableRow | None:
        """Read a line such as `| test_acc | 0.93 |`."""
        if not _LABEL.fullmatch(name) or len(text.split()) != 1 or not (value := _value(text)):
            return None
        counters = {
            counter: count._replace(is_setting=True)
            for counter, count in _counters({name: text}).items()
        }
        return TableRow([self._wanted.pair(name, value)], counters, self._title)

    def _add_to_block(self, name: str, text: str) -> TableRow:
        """Hold a line of a table with sections, whose counter may come after its metrics."""
        if name.endswith("/") and not text:
            self._section = name
        elif len(self._block) < _MAX_LENGTH:
            self._block[self._section + name] = (name, text)
        return TableRow()

    def _end_block(self) -> TableRow:
        """Return the lines of a table with sections as one row."""
        block, self._block, self._section = self._block, {}, ""
        row = TableRow(counters=_counters(dict(block.values())))
        for full_name, (name, text) in block.items():
            if not (value := _value(text)):
                continue
            pair, wanted = self._wanted.pair(full_name, value), self._wanted.spelled_by(name)
            if wanted and not pair.stands_for and not is_qualifier(full_name.partition("/")[0]):
                pair = Pair(full_name, value, 0, wanted, full_name)
            row.pairs.append(pair)
            if pair.stands_for or full_name in self._wanted:
                row.text = row.text or f"{full_name} | {text}"
        return row


class _Table:
    """A header row, which reads the rows under it."""

    def __init__(
        self, cells: list[_Cell], delimiter: re.Pattern[str] | None, wanted: WantedNames
    ) -> None:
        self._cells = cells
        self._delimiter = delimiter
        self._wanted = wanted
        self._labels: frozenset[str] | None = None
        """The columns that held words in the first row."""
        self._has_total = False
        """True once there has been a row for `all` classes."""
        names = [cell.text for cell in cells]
        # Until a row shows which, a single space may be within a name or between two.
        readings, text = [names], " ".join(names)
        if not (delimiter or _HAS_A_NUMBER.search(text)):
            readings.append(_join_qualifiers(text.split()))
        self._readings = [_column_names(names, wanted) for names in readings if len(names) > 1] or [
            []
        ]
        with_wanted = (names for names in self._readings if any(map(wanted.spelled_by, names)))
        self._use(next(with_wanted, self._readings[0]))

    @classmethod
    def under(cls, line: str, wanted: WantedNames) -> "_Table | None":
        """Return the table that a line would be the header of, or None if it can't be one."""
        if not _HEADING.fullmatch(line):
            return None
        delimiter = next((pattern for pattern in _DELIMITERS if pattern.search(line)), None)
        if delimiter:
            return cls([_Cell(text, 0, 0) for text in _split(line, delimiter)], delimiter, wanted)
        table = cls(cells := _spaced_cells(line), None, wanted)
        # With single spaces only, a line is a sentence unless it begins with a counter.
        is_header = len(cells) > 1 or (table.has_wanted and table.counters[:1] == table._names[:1])
        return table if is_header else None

    @property
    def has_rows(self) -> bool:
        return self._labels is not None

    @property
    def is_series(self) -> bool:
        """True if the rows follow a training, and don't list classes, thresholds or models."""
        first = re.split("[ _/]", self._names[0])[0] if self._names else ""
        return bool(self.counters) or is_qualifier(first) or self._names[:1] == ["loss"]

    def read(self, line: str, is_adjoining: bool) -> TableRow | None:
        """Read a line as a row. Return None if it is not a row, or its columns are uncertain."""
        if (cells := self._cells_of(line)) is None:
            return None
        texts = {name: text for name, text in cells.items() if text not in _EMPTY}
        values = {name: value for name, text in texts.items() if (value := _value(text))}
        labels = frozenset(name for name in texts.keys() - values.keys() if _is_words(texts[name]))
        counters = _counters(texts)
        if self.counters and self.counters[0] not in values:
            return None
        is_like_first = labels == self._labels or (is_adjoining and not self.has_rows)
        if not (counters or is_like_first or (is_adjoining and self.has_wanted)):
            return None
        label = " ".join(text for name, text in texts.items() if name in labels)
        # In `Epoch 3` or `loss 0.3`, the word is a name, and the line is not a row.
        if not values or counters_in(line).keys() - {"#", "##"} or self._wanted.spelled_by(label):
            return None
        is_first, self._labels = not self.has_rows, self._labels if self.has_rows else labels
        # A row for all classes is followed by one for each class.
        self._has_total |= label == "all"
        if self._has_total and label != "all":
            return TableRow()
        if not self.is_series and cells.get(self._names[0], "").isdecimal():
            return TableRow()  # It is likely the number of a class.
        if not (self.is_series or is_first):
            return self._in_doubt(_UNCOUNTED)
        values |= {name: ParsedNumber(count.value) for name, count in _counts(texts)}
        pairs = [self._wanted.pair(name, value) for name, value in values.items() if name]
        return TableRow(pairs, counters, label)

    def unmatched(self, line: str) -> TableRow | None:
        """Return a row of unreadable values if a line continues the table but doesn't fit it."""
        texts = _split(line, self._delimiter) if self._delimiter else line.split()
        texts = [text for text in texts if text not in _EMPTY]
        numbers = sum(1 for text in texts if _NUMERIC.match(text))
        is_row = numbers > max(1, len(texts) / 2) and _NUMERIC.match(texts[0])
        return self._in_doubt(_UNMATCHED) if is_row and self.has_wanted and self.is_series else None

    def _in_doubt(self, doubt: Unreadable) -> TableRow:
        """Return a row in which each wanted column has the unreadable value `doubt`."""
        names = filter(self._wanted.spelled_by, self._names)
        return TableRow([self._wanted.pair(name, doubt) for name in names])

    def _use(self, names: list[str]) -> None:
        """Take `names` for the names of the columns."""
        self._names = names
        self.has_wanted = any(map(self._wanted.spelled_by, self._names))
        self.counters = [name for name in self._names if counter_named(name)]

    def _cells_of(self, line: str) -> dict[str, str] | None:
        """Return the text in each column, or None if that is not certain."""
        if self._delimiter:
            texts = _split(line, self._delimiter)
        elif (aligned := self._aligned(line)) is not None:
            texts = aligned
        else:
            texts = line.split()
            if 2 * sum(map(_is_words, texts)) > len(texts):
                return None
            # A mark such as `*` or `(best)` may follow a full row.
            is_numeric = [bool(_NUMERIC.match(text)) for text in texts]
            if all(is_numeric[: len(self._names)]) and not any(is_numeric[len(self._names) :]):
                texts = texts[: len(self._names)]
        names = next((names for names in self._readings if len(names) == len(texts)), None)
        if names is None or (self.has_rows and len(names) != len(self._names)):
            return None
        if len(names) != len(self._names):
            self._use(names)
        repeated = {name for name in self._names if self._names.count(name) > 1}
        cells = zip(self._names, texts, strict=True)
        return {name: text for name, text in cells if name not in repeated}

    def _aligned(self, line: str) -> list[str] | None:
        """Return the text in each column, if every cell lines up with the edge of one name."""
        starts = {cell.start: index for index, cell in enumerate(self._cells)}
        ends = {cell.end: index for index, cell in enumerate(self._cells)}
        texts, last = [""] * len(self._cells), -1
        for cell in _spaced_cells(line):
            columns = {starts.get(cell.start), ends.get(cell.end)} - {None}
            if len(columns) != 1 or sum(1 for _ in _HAS_A_NUMBER.finditer(cell.text)) > 1:
                return None
            column = columns.pop()
            if column is None or column <= last:
                return None
            texts[column], last = cell.text, column
        return texts


def _split(line: str, delimiter: re.Pattern[str]) -> list[str]:
    """Split a line at a delimiter, leaving out the table's outer borders."""
    line = line.strip(" ")
    if line[:1] in _BORDERS and line[-1:] in _BORDERS:
        line = line[1:-1]
    return [text.strip(' \t"') for text in delimiter.split(line)]


def _two_cells(line: str) -> tuple[str, str] | None:
    """Return the cells of a line with two columns between borders, or None for any other line."""
    cells = _DELIMITERS[0].split(line.strip(), 4)
    if len(cells) != 4 or cells[0] or cells[3]:
        return None
    return cells[1].strip(), cells[2].strip()


def _spaced_cells(line: str) -> list[_Cell]:
    """Split a line where it has two or more spaces."""
    return [_Cell(match[0], *match.span()) for match in _SPACED_CELL.finditer(line)]


def _join_qualifiers(words: list[str]) -> list[str]:
    """Return the words as names, in which `val` and `loss` make the one name `val loss`."""
    names: list[str] = []
    for index, word in enumerate(words):
        if index and is_qualifier(words[index - 1]):
            names[-1] += f" {word}"
        else:
            names.append(word)
    return names


def _column_names(texts: list[str], wanted: WantedNames) -> list[str]:
    """Return the names that a header's cells give their columns."""
    # YOLO puts brackets around a group of columns, and spaCy abbreviates the epoch and the step.
    names = [" ".join((text if "(" in text else text.rstrip(")")).split()) for text in texts]
    if names[:2] == ["E", "#"]:
        return ["epoch", "step", *names[2:]]
    # Elsewhere, a plural such as `steps` is more likely a setting or the length of an episode.
    is_plural = not counter_named(names[0]) and counter_named(names[0].removesuffix("s"))
    is_counter = is_plural and names[0] not in wanted and any(map(wanted.spelled_by, names))
    return [names[0][:-1], *names[1:]] if is_counter else names


def _is_words(text: str) -> bool:
    return text[:1].isalpha() and _value(text) is None


def _value(text: str) -> ParsedNumber | Unreadable | None:
    """Read a cell, which must hold nothing but its value."""
    value = read_value(text)
    if value is BLANK or not isinstance(value, ParsedNumber):
        return value
    # Rich shortens a cell that doesn't fit.
    return Unreadable(text) if text.endswith("…") or re.match(r"\S+ +[-\d]", text) else value


def _counts(texts: dict[str, str]) -> Iterator[tuple[str, Count]]:
    """Yield the name and the count of each cell that is a counter."""
    for name, text in texts.items():
        if counter_named(name) and (match := _COUNT.fullmatch(text)):
            yield name, Count(to_number(match[1]), to_number(match[2]) if match[2] else None)


def _counters(texts: dict[str, str]) -> Counters:
    """Return a row's counts under the counters' standard names, such as `epoch`."""
    return {str(counter_named(name)): count for name, count in _counts(texts)}
