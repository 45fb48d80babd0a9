"""Joins a program's output streams, metric files and logging calls into one sequence of steps.

`ProgramRun` feeds a `MetricReader` whatever the program writes, and gets reports back.
"""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from tunery.command.command import Command
from tunery.transport.messages import AttemptSettings
from tunery.worker.commands.evaluations import AmbiguousObjectiveError
from tunery.worker.commands.lines import LineSplitter
from tunery.worker.commands.listeners import LoggedCall
from tunery.worker.commands.metric_parser import MetricParser, MetricRow
from tunery.worker.commands.numbers import INDEX, Count, CounterContext, counters_among
from tunery.worker.commands.steps import ScriptPosition, StepBuilder, StepReport, TrainingLength

Reports = Iterator[list[StepReport]]
"""One list for each row that completes any reports."""

_CHUNK = 1 << 20
_MARK_BYTES = 64
"""The bytes before a file's read offset that are compared, to notice a rewrite."""
_LOGGING_CALLS = {"wandb": "`wandb.log`", "mlflow": "`mlflow.log_metric`"}


class MetricReader:
    """Reads one run of a program. It raises `OutputError` where it would have to guess."""

    def __init__(
        self,
        command: Command,
        files: Mapping[str, str],
        rules: AttemptSettings,
        start: ScriptPosition,
        length: TrainingLength,
    ) -> None:
        self._command = command
        self._files = files
        self._objective = rules.metric
        self._wanted = [name for name in (rules.metric, *rules.others, command.step_metric) if name]
        self._steps = StepBuilder(
            rules.metric, command.step_metric, start, length, rules.others, rules.pools_steps
        )
        self._tails = {path: _FileTail(path) for path in files.values()}
        self._parsers = {path: self._parser(path) for path in (None, *self._tails)}
        self._streams: defaultdict[int, LineSplitter] = defaultdict(LineSplitter)
        self._contexts: defaultdict[int | str | None, CounterContext] = defaultdict(CounterContext)
        self._runs = _RunFilter(rules.metric)
        self._is_stopped = False
        self._is_captured = False
        self._row_of_step: str | None = None
        self._unread = ""
        """A line that has the objective's name in a form that is not read."""

    @property
    def advice(self) -> str:
        """How to supply a missing objective, or "" if simply printing it would do."""
        if self._is_captured:
            calls = " or ".join(_LOGGING_CALLS[library] for library in self._command.capture)
            return f"Log it with {calls}, or name it in `metrics` to have it read from the output"
        if not self._unread:
            return ""
        name = str(self._objective)
        if name in self._parsers[None].parse(self._unread).blank:
            return f"It printed {self._unread!r}, which has no number for it"
        is_heading = not re.search(rf"{re.escape(name)}\W+\d", self._unread)
        regex = r"^ *\d+ +\S+ +(\S+)" if is_heading else rf"{name}[ |]+([\d.]+)"
        return (
            f"It printed {self._unread!r}, but only `name=value` and `name: value` are read. Give "
            f"a regex for it, such as `metrics: {{{name}: {{regex: '{regex}'}}}}`"
        )

    def stop(self) -> None:
        """Ignore all further output, files and logging calls."""
        self._is_stopped = True

    def from_output(self, stream: int, data: bytes) -> Reports:
        """Read a chunk of output. `stream` is the descriptor that it came from."""
        return self._read(self._streams[stream].feed(data), stream)

    def from_capture(self, logged: LoggedCall) -> Reports:
        """Read a logging call. From now on, only names in `metrics` are read from the output."""
        self._is_captured = True
        if not self._is_stopped and self._runs.admits(logged):
            yield from self._read_call(logged)

    def from_files(self) -> Reports:
        """Read the lines that the metric files have gained."""
        for path, tail in self._tails.items():
            yield from self._read(tail.new_lines(), path)

    def rest(self, has_succeeded: bool) -> Reports:
        """Read what is left once the program has exited."""
        for stream, splitter in self._streams.items():
            yield from self._read(splitter.finish(), stream)
        for path, tail in self._tails.items():
            yield from self._read([*tail.new_lines(), *tail.splitter.finish()], path)
        if self._is_stopped:
            return
        for logged in self._runs.finish() if has_succeeded else ():
            yield from self._read_call(logged)
        yield self._steps.finish() if has_succeeded else self._steps.rest()

    def _parser(self, path: str | None) -> MetricParser:
        """Return a parser for a metric file, or for the output streams if `path` is None."""
        patterns = {
            name: source["regex"]
            for name, source in self._command.metrics.items()
            if "regex" in source and self._files.get(name) == path
        }
        return MetricParser(patterns, self._wanted)

    def _read(self, lines: Iterable[str], source: int | str) -> Reports:
        """Parse lines from a source, which is a stream's descriptor or a file's path."""
        if self._is_stopped:
            return
        path, now = source if isinstance(source, str) else None, time.monotonic()
        has_objective = self._objective is None or self._is_from(self._objective, path)
        for line in lines:
            row = self._parsers[path].parse(line)
            if not self._unread and (row.blank or not row.text) and has_objective:
                self._note_if_unread(line)
            if not (row.metrics or row.counters or row.unreadable or row.blank):
                continue
            # A metric is taken from one place, or a line that goes to two would count twice.
            row.metrics = {k: v for k, v in row.metrics.items() if self._is_from(k, path)}
            row.unreadable = {k: v for k, v in row.unreadable.items() if self._is_from(k, path)}
            row.blank = {name for name in row.blank if self._is_from(name, path)}
            row.counters = row.counters if has_objective else {}
            row.context, row.seen_at = self._contexts[source].update(row.counters), now
            if reports := self._steps.add(row):
                yield reports

    def _read_call(self, logged: LoggedCall) -> Reports:
        metrics = {
            name: v for name, v in logged.metrics.items() if name not in self._command.metrics
        }
        row = MetricRow(metrics, counters_among(metrics), text=str(metrics)[:200], is_call=True)
        if not row.counters and logged.step is not None:
            row.counters[INDEX] = Count(logged.step)
        row.context, row.seen_at = self._contexts[None].update(row.counters), time.monotonic()
        if logged.amends or (logged.row is not None and logged.row == self._row_of_step):
            reports = self._steps.amend(row)
        elif reports := self._steps.add(row):
            self._row_of_step = logged.row
        if reports:
            yield reports

    def _note_if_unread(self, line: str) -> None:
        """Remember a line that names the objective but gave no value, for `advice`."""
        name = self._objective
        if name and name in line and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", line):
            self._unread = " ".join(line[:200].split())

    def _is_from(self, name: str, path: str | None) -> bool:
        """Return True if a metric is to be read from this file, or from the output for None."""
        if self._is_captured and name not in self._command.metrics:
            return False
        is_objective = name in self._wanted and name != self._command.step_metric
        return self._files.get(name) == path if is_objective or name in self._files else True


class _RunFilter:
    """Keeps a tracking library's runs apart, such as one for each fold and one for their mean.

    The trial's run is the first outer one that logs the objective. The others' calls are held.
    """

    def __init__(self, objective: str | None) -> None:
        self._objective = objective
        self._trial_run: str | None = None
        self._held: dict[str, list[LoggedCall]] = {}
        self._last_to_score: str | None = None

    def admits(self, logged: LoggedCall) -> bool:
        """Return True if a call is to be read now. Otherwise hold it."""
        if self._objective in logged.metrics:
            self._last_to_score = logged.run
            if self._trial_run is None and not logged.is_inner:
                self._trial_run = logged.run
        is_other = logged.is_inner if self._trial_run is None else logged.run != self._trial_run
        if is_other and self._objective:
            self._held.setdefault(logged.run, []).append(logged)
        return not (is_other and self._objective)

    def finish(self) -> list[LoggedCall]:
        """Return the calls of another run, if that is the only one with the objective."""
        if self._last_to_score == self._trial_run:
            return []
        scoring = [
            calls
            for calls in self._held.values()
            if any(self._objective in logged.metrics for logged in calls)
        ]
        if self._trial_run is None and len(scoring) == 1:
            return scoring[0]
        count = len(scoring) + (self._trial_run is not None)
        raise AmbiguousObjectiveError(
            f"it logs {self._objective} in {count} runs, and no "
            "one of them is the trial's result. Have the run that it starts first log the result "
            "last, or make the objective a name that only one run logs"
        )


class _FileTail:
    """Reads the lines that a file gains. What it held at the start belongs to another run."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.splitter = LineSplitter()
        self._offset = 0
        self._mark = b""
        self._stale_since: int | None = None
        with suppress(OSError), open(path, "rb") as file:
            self._remember(file.fileno(), file.seek(0, os.SEEK_END))
            self._stale_since = os.fstat(file.fileno()).st_mtime_ns

    def new_lines(self) -> list[str]:
        lines: list[str] = []
        with suppress(OSError), open(self._path, "rb") as file:
            if self._was_rewritten(file.fileno()):
                lines += self.splitter.finish()
                self._offset, self.splitter = 0, LineSplitter()
            file.seek(self._offset)
            while data := file.read(_CHUNK):
                lines += self.splitter.feed(data)
            self._remember(file.fileno(), file.tell())
        return lines

    def _was_rewritten(self, descriptor: int) -> bool:
        status = os.fstat(descriptor)
        if self._stale_since not in (None, status.st_mtime_ns):
            self._stale_since = None
            # A run that repeats exactly can write again just what was there.
            if status.st_size == self._offset:
                return True
        return _bytes_before(descriptor, self._offset) != self._mark

    def _remember(self, descriptor: int, offset: int) -> None:
        self._offset, self._mark = offset, _bytes_before(descriptor, offset)


def _bytes_before(descriptor: int, offset: int) -> bytes:
    """Return the last bytes of a file before `offset`."""
    return os.pread(descriptor, min(offset, _MARK_BYTES), max(0, offset - _MARK_BYTES))
