"""Chooses the file and the name that give a metric, and passes on the rows of that file.

`NamedFiles` and `ObjectiveSearch` build on it. They say which files to follow, and when to choose.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

from tunery.worker.commands.evaluations import AmbiguousObjectiveError, OutputError
from tunery.worker.commands.files.events import STEP
from tunery.worker.commands.files.formats import TextSource
from tunery.worker.commands.files.series import (
    EventCounter,
    FileRows,
    Series,
    place_of,
)
from tunery.worker.commands.files.tail import FileTail
from tunery.worker.commands.files.written import (
    WrittenFiles,
    shown_path,
)
from tunery.worker.commands.metric_parser import MetricRow
from tunery.worker.commands.numbers import EPOCH, STEPS, counter_named
from tunery.worker.commands.steps import ScriptPosition

MAX_FILES = 200
_MAX_LISTED = 30


@dataclass(frozen=True)
class WantedMetrics:
    """What is to be read from some files."""

    name: str
    """The metric that decides which file is read."""
    others: Sequence[str] = ()
    step_metric: str | None = None
    start: ScriptPosition = ScriptPosition()  # noqa: RUF009
    max_steps: int | None = None


class Search:
    """Follows some files, and passes on the rows of the one that gives a metric."""

    def __init__(self, wanted: WantedMetrics, written: WrittenFiles) -> None:
        self.chosen: Series | None = None
        self._wanted = wanted
        self._written = written
        self._tails: dict[str, FileTail] = {}
        self._origins: dict[str, FileRows] = {}
        self._event_counter: EventCounter | None = None
        self._has_passed_rows = False

    def _follow(self, tail: FileTail) -> None:
        self._tails[tail.path] = tail
        new = FileRows(tail.path, self._wanted.name)
        self._origins.setdefault(new.place, new).paths.add(tail.path)

    def _read(self, tail: FileTail, is_complete: bool) -> bool:
        """Read the next chunk of a file. Return True if it has more."""
        rows = tail.read(is_complete)
        self._origins[place_of(tail.path)].add(rows, isinstance(tail.source, TextSource))
        return tail.is_behind

    def _best(self, found: Iterable[Series]) -> list[Series]:
        """Return the series whose names match best, unless all of those are other measures."""
        found = list(found)
        best = [series for series in found if series.match == min(s.match for s in found)]
        return [] if len(best) == 1 and best[0].is_other_measure else best

    def _all_series(self) -> list[Series]:
        return [series for origin in self._origins.values() for series in origin.series.values()]

    def _choose(self, found: list[Series], is_complete: bool) -> None:
        """Choose among equally good series, or raise an error if they are not one measure."""
        own = [series for series in found if not self._is_shared(series)]
        if not own:
            raise self._sharing_error(found[0])
        usable = [series for series in own if not series.is_other_measure]
        if not usable or not all(a.agrees_with(b, is_complete) for a, b in combinations(own, 2)):
            raise self._ambiguity_error(own)
        # A table says which counter is the epoch, and keeps more digits.
        self.chosen = min(
            usable,
            key=lambda s: (not s.first_rows[0].counters, s.origin.has_events, -s.count, str(s)),
        )
        if self.chosen.origin.has_events:
            resumed = next((n for n in (EPOCH, STEP) if n in self._wanted.start.counters), None)
            self._event_counter = EventCounter(self._wanted.name, self.chosen.name, resumed)

    def _check(self, chosen: Series, found: list[Series], is_complete: bool) -> None:
        """Raise an error if another trial writes the chosen file, or another series differs."""
        if (chosen.origin.rows or is_complete) and self._is_shared(chosen):
            raise self._sharing_error(chosen)
        for other in found:
            # One value may be a final one, of which the chosen file has not heard yet.
            is_due = is_complete or (other.count > 1 and chosen.count > 1)
            is_rival = other is not chosen and other.match <= chosen.match and is_due
            if is_rival and not (chosen.agrees_with(other, is_complete) or self._is_shared(other)):
                raise self._ambiguity_error([chosen, other])

    def _take(self, chosen: Series, is_last: bool) -> list[MetricRow]:
        """Return the new rows of the chosen file, under the names that the sweep uses."""
        origin, wanted = chosen.origin, self._wanted
        rows = origin.rows
        for other in self._origins.values():
            other.rows = []
        names = {
            name: metric
            for metric in (*wanted.others, wanted.step_metric)
            if metric and rows and (name := origin.name_for(metric))
        }
        # An event's `step_metric` is in an event of its own, which may be still to come.
        awaited = {name for name, metric in names.items() if metric == wanted.step_metric}
        if origin.has_events and not is_last and awaited and not awaited & rows[-1].metrics.keys():
            origin.rows = [rows.pop()]
        for row in rows:
            self._rename(row, names | {chosen.name: wanted.name})
            if origin.has_events and counter_named(wanted.step_metric or "") in STEPS:
                row.metrics.setdefault(str(wanted.step_metric), row.counters[STEP].value)
        if self._event_counter:
            rows = list(self._event_counter.counted(rows, is_last))
        for row in rows:
            _describe(row, chosen, wanted.name)
        return self._without_history(rows)

    def _rename(self, row: MetricRow, names: dict[str, str]) -> None:
        kept = {self._wanted.name, *self._wanted.others}
        row.metrics = {names.get(name, name): value for name, value in row.metrics.items()}
        causes = ((names.get(name, name), cause) for name, cause in row.unreadable.items())
        row.unreadable = {name: cause for name, cause in causes if name in kept}
        row.blank = {names.get(name, name) for name in row.blank} & kept

    def _without_history(self, rows: list[MetricRow]) -> list[MetricRow]:
        """Drop the rows before a resumed trial's checkpoint, if the program writes them again."""
        name, start = self._wanted.name, self._wanted.start
        if self._has_passed_rows or not any(name in row.metrics for row in rows):
            return rows
        self._has_passed_rows = True
        for index, row in enumerate(rows if start.counters else ()):
            counters = {counter: count.value for counter, count in row.counters.items()}
            if counters == start.counters and row.metrics.get(name) == start.value:
                return rows[index:]
        return rows

    def _is_shared(self, series: Series) -> bool:
        return any(map(self._written.is_shared, series.origin.paths))

    def _sharing_error(self, series: Series) -> OutputError:
        path = max(series.origin.paths, key=self._written.is_shared)
        return AmbiguousObjectiveError(
            f"it writes {self._wanted.name} to {shown_path(path)} while another trial does, so "
            f"their values can't be told apart. {self._written.fix_for_sharing(path)}, or set "
            "`workers: 1`"
        )

    def _ambiguity_error(self, found: list[Series]) -> OutputError:
        name, last = self._wanted.name, found[-1]
        listed = ", ".join(
            f"{s} (first {s.values[0]:g})" if s.values else str(s) for s in found[:8]
        )
        tags = len({series.name for series in found}) == len(found)
        full = {series.origin.full_name(series.name) for series in found}
        if tags and name not in {series.name for series in found}:
            fix = f"Make one of those names the objective, such as {last.name}"
        elif last.origin.has_events and len(full) == len(found):
            fix = (
                f"Add the folder to the objective's name, as in {last.origin.full_name(last.name)}"
            )
        else:
            *others, file = (self._written.as_pattern(series.origin.place) for series in found)
            file = shown_path(last.origin.place) if file in others else file
            fix = f"Name the file, as in `metrics: {{{name}: {{file: '{file}'}}}}`"
        return AmbiguousObjectiveError(f"{name} could be any of these: {listed}. {fix}")

    def _names_seen(self) -> str:
        """Return the names that the files have, by file, for a message."""
        origins = [origin for origin in self._origins.values() if origin.names]
        has_folders = sum(origin.has_events for origin in origins) > 1
        listed = []
        for origin in origins[:5]:
            names = [origin.full_name(name) if has_folders else name for name in origin.names]
            more = ", ..." if len(names) > _MAX_LISTED else ""
            listed.append(f"{shown_path(origin.place)} has {', '.join(names[:_MAX_LISTED])}{more}")
        return "; ".join(listed)


def _describe(row: MetricRow, series: Series, name: str) -> None:
    """Set a row's text to its file and what it says of the metric, if it says anything."""
    if name in row.metrics or name in row.unreadable or name in row.blank:
        counters = [f"{counter}={count.value}" for counter, count in row.counters.items()]
        value = f"{series.name}={row.metrics.get(name, '?')}"
        said = row.text or " ".join([*row.words, *counters, value])
        row.text = f"{shown_path(series.origin.place)}: {said}"
