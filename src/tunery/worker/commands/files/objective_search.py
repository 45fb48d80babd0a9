"""Looks for an objective that is not printed, in the files that the trial writes."""

import math
import os
import re
import time
from collections import Counter
from contextlib import suppress

from tunery.worker.commands.evaluations import AmbiguousObjectiveError, OutputError
from tunery.worker.commands.files.events import is_event_file
from tunery.worker.commands.files.search import MAX_FILES, Search, WantedMetrics
from tunery.worker.commands.files.series import (
    FileRows,
    Series,
    is_same_value,
    place_of,
)
from tunery.worker.commands.files.tail import CHUNK, FileTail
from tunery.worker.commands.files.written import (
    Stamp,
    WrittenFiles,
    shown_path,
    stamp_of,
)
from tunery.worker.commands.metric_parser import MetricRow
from tunery.worker.commands.numbers import EPOCH, Number
from tunery.worker.observer._tunery_observer import TABLES

_SUFFIXES = (*TABLES, ".txt", ".log")
_HOLDS_DATA = re.compile(r"(?i)(?:/\.?\w*cache/.*|/[^/]*(?:predict|preds|cache)[^/]*)\Z")
_MAX_UNCOUNTED = 200
"""A table with more rows than this and no counter holds data."""
_MAX_SEARCHED_BYTES = 64 << 20
_HEADER_BYTES = 1 << 16

_WAIT_AFTER_TWO = 1.0
"""Seconds that the output has to give the objective too, once a file has given it twice."""
_WAIT_AFTER_ONE = 10.0
"""The same, while a file has given it only once."""

# The first trial to know where the objective comes from tells the others, which then needn't wait.
_SOURCE = "source"
_OUTPUT, _EVENTS, _TABLE = "output", "events", "table"


class ObjectiveSearch(Search):
    """Looks for the objective in a trial's tables and event files, unless the trial prints it.

    Until a file is chosen, errors wait for the program's end, since it may yet print the objective.
    """

    def __init__(self, wanted: WantedMetrics, written: WrittenFiles) -> None:
        super().__init__(wanted, written)
        # A name in a file may have other separators and another case, but has this word.
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", wanted.name) or [wanted.name]
        self._word = max(words, key=len).lower().encode()
        self._searched: dict[str, tuple[Stamp | None, int]] = {}
        """For each file without that word, its stamp and how far it has been searched."""
        self._passed_over: dict[str, str] = {}
        """The files that may have the objective but are not read, each with the reason."""
        self._counts: Counter[str] = Counter()
        self._checked = 0
        self._errors: list[OutputError] = []
        self._printed: MetricRow | None = None
        self._is_off = False

    def is_active(self, is_complete: bool) -> bool:
        """Return False if the objective has been printed, or is still expected to be."""
        is_expected = not (self.chosen or is_complete) and self._written.recall(_SOURCE) == _OUTPUT
        return not (self._is_off or is_expected)

    @property
    def advice(self) -> str:
        """What the trial's files have instead of the objective."""
        if self.chosen or self._is_off:
            return ""
        name, parts = self._wanted.name, []
        for path in list(self._searched)[:20]:
            self._add(path)
            with suppress(OutputError):
                self._read(self._tails[path], is_complete=True)
        if names := self._names_seen():
            parts.append(f"Of the files that it wrote, {names}")
        for path, reason in list(self._passed_over.items())[:1]:
            parts.append(
                f"{shown_path(path)} was not read, because {reason}. To read it, set "
                f"`metrics: {{{name}: {{file: '{self._written.as_pattern(path)}'}}}}`"
            )
        return ". ".join(parts)

    def see_printed(self, row: MetricRow) -> None:
        """Take a printed row with the objective. It wins, unless a file has been chosen by now."""
        if self.chosen:
            self._printed = row if self._wanted.name in row.metrics else self._printed
        elif not self._is_off:
            self._is_off = True
            self._written.tell(_SOURCE, _OUTPUT)

    def rows(self, is_last: bool = False, is_complete: bool = False) -> list[MetricRow]:
        """Return the new rows. `is_complete` says that the program has ended by itself."""
        self._find_files()
        self._read_files(is_complete)
        found = [s for s in self._all_series() if self._is_of_training(s, is_complete)]
        if not self.chosen:
            self._choose_if_due(self._best(found), is_complete)
        if not self.chosen:
            return []
        self._check(self.chosen, found, is_complete)
        if is_complete:
            self._check_printed(self.chosen)
        return self._take(self.chosen, is_last)

    def unrounded(self, value: Number, rounding: float, epoch: Number) -> Number:
        """Return the value that the files have for an epoch, if it rounds to the printed `value`.

        Otherwise return `value`. Each call forgets the rows of earlier epochs.
        """
        self._find_files()
        self._read_files(is_complete=False)
        for origin in self._origins.values():
            # The last row may not have its epoch yet.
            origin.rows[:-1] = [r for r in origin.rows[:-1] if r.metrics.get(EPOCH, -1) >= epoch]
        # A table keeps more digits than an event does.
        for series in sorted(self._best(self._all_series()), key=lambda s: s.origin.has_events):
            for row in () if self._is_shared(series) else reversed(series.origin.rows):
                logged = row.metrics.get(series.name, math.nan)
                if row.metrics.get(EPOCH) == epoch and abs(logged - value) <= rounding * 1.01:
                    return logged
        return value

    def _find_files(self) -> None:
        """Follow the files that have gained the objective's word. Others are never parsed."""
        files = self._written.files
        for path in list(files)[self._checked :]:
            is_table = path.lower().endswith(_SUFFIXES) and not self._holds_data(path)
            self._counts[suffix := os.path.splitext(path)[1]] += is_table
            if is_event_file(path) or (is_table and self._counts[suffix] <= MAX_FILES):
                self._searched[path] = (files[path].stamp, 0)
        self._checked = len(files)
        for path in [path for path in self._searched if self._has_word(path)]:
            if files[path].size is None and not is_event_file(path):
                del self._searched[path]
                self._passed_over[path] = "its rows can't be told from those of earlier runs"
            else:
                self._add(path)

    def _holds_data(self, path: str) -> bool:
        home = self._written.work if self._written.is_in_work(path) else os.getcwd()
        return bool(_HOLDS_DATA.search("/" + os.path.relpath(path, home)))

    def _has_word(self, path: str) -> bool:
        (before, offset), stamp = self._searched[path], stamp_of(path)
        if stamp is None or stamp == before:
            return False
        is_csv = path.lower().endswith((".csv", ".tsv"))
        # A small file is searched whole, since it may have been rewritten.
        offset = 0 if is_csv or stamp[1] < max(offset, CHUNK) else offset
        end = _HEADER_BYTES if is_csv else stamp[1] if is_event_file(path) else _MAX_SEARCHED_BYTES
        with suppress(OSError), open(path, "rb") as file:
            while offset < end:
                file.seek(max(0, offset - len(self._word)))
                data = file.read(min(CHUNK, end))
                if self._word in data.lower():
                    return True
                if offset >= (offset := file.tell()):
                    break
        self._searched[path] = (stamp, offset)
        # The objective may be a tag after its folder's name.
        return (
            is_event_file(path) and self._word in os.path.basename(place_of(path)).lower().encode()
        )

    def _add(self, path: str) -> None:
        del self._searched[path]
        self._follow(FileTail(path, self._written.files[path], self._written.began / 1e9))

    def _read_files(self, is_complete: bool) -> None:
        for path, tail in list(self._tails.items()):
            origin = self._origins[place_of(path)]
            is_chosen = self.chosen is not None and self.chosen.origin is origin
            try:
                while self._read(tail, is_complete) and (is_chosen or not _is_data(origin)):
                    pass
            except OutputError as error:
                if is_chosen:
                    raise
                self._errors.append(error)
                del self._tails[path]
                continue
            if not is_chosen and _is_data(origin):
                del self._tails[path]
                if origin.series:
                    self._passed_over[path] = "its rows have no epoch or step that changes"
                origin.rows, origin.series = [], {}
            elif tail.is_plain_text and not is_chosen:
                del self._tails[path]
                self._passed_over[path] = "it is neither CSV nor JSON lines"

    def _is_of_training(self, series: Series, is_complete: bool) -> bool:
        """Return False for a first row without a counter, which may be the first of a data file."""
        return is_complete or bool(series.first_rows[0].counters) or series.is_named_as_log

    def _choose_if_due(self, best: list[Series], is_complete: bool) -> None:
        if not best:
            if is_complete and self._errors:
                raise self._errors[0]
            return
        kinds, known = {_kind_of(series) for series in best}, self._written.recall(_SOURCE)
        count = max(series.count for series in best)
        waited = time.monotonic() - min(series.first_rows[0].seen_at for series in best)
        has_waited = waited >= (_WAIT_AFTER_TWO if count > 1 else _WAIT_AFTER_ONE)
        if not (is_complete or has_waited or known in kinds):
            return
        try:
            self._choose(best, is_complete)
        except OutputError:
            # A program that only Tunery ends would otherwise run for ever.
            if is_complete or known or count > (self._wanted.max_steps or count) + 1:
                raise
        if self.chosen:
            self._written.tell(_SOURCE, _kind_of(self.chosen))

    def _check_printed(self, chosen: Series) -> None:
        """Raise an error if the objective was printed late, with a value that the file lacks."""
        if (row := self._printed) is None:
            return
        name = self._wanted.name
        if not any(is_same_value(row.metrics[name], v, row.rounding) for v in chosen.values):
            file = self._written.as_pattern(chosen.origin.place)
            raise AmbiguousObjectiveError(
                f"{name} could be {chosen}, or the other value that it printed later, in "
                f"{row.text!r}. For the file, set `metrics: {{{name}: {{file: '{file}'}}}}`. "
                "For the line, give a `regex` there"
            )


def _is_data(origin: FileRows) -> bool:
    """Return True if a table's rows are of examples, and so are not worth reading on."""
    if origin.series:
        return all(series.is_data for series in origin.series.values())
    return len(origin.rows) > _MAX_UNCOUNTED and not any(row.counters for row in origin.rows[-50:])


def _kind_of(series: Series) -> str:
    return _EVENTS if series.origin.has_events else _TABLE
