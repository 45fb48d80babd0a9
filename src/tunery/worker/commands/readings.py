"""Joins a program's output streams and metric files into one sequence of steps."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from tunery.model.commands.command import Command
from tunery.model.values import Metrics, Step
from tunery.protocol.local import Rules
from tunery.worker.commands.capture import Logged
from tunery.worker.commands.lines import LineSplitter
from tunery.worker.commands.metrics import MetricParser
from tunery.worker.commands.steps import StepCounter

Reading = tuple[Step, Metrics]

_CHUNK = 1 << 20
_MARK = 64
_LOGGING_CALLS = {"wandb": "`wandb.log`", "mlflow": "`mlflow.log_metric`"}


class Readings:
    def __init__(
        self, command: Command, files: Mapping[str, str], rules: Rules, start: Step
    ) -> None:
        self._command = command
        self._files = files
        self._wanted = [name for name in (rules.metric, *rules.others, command.step_metric) if name]
        self._counter = StepCounter(rules.metric, command.step_metric, start, rules.others)
        self._tails = {path: _Tail(path) for path in files.values()}
        self._parsers = {path: self._parser(path) for path in (None, *self._tails)}
        self._streams: dict[int, LineSplitter] = {}
        self._is_stopped = False
        self._is_captured = False
        self._row_of_step: str | None = None

    @property
    def counts_steps(self) -> bool:
        """With no objective and no counter, any line with a number is taken for a step."""
        return bool(self._wanted)

    @property
    def complaint(self) -> str | None:
        """What is wrong with all that was read, if anything is."""
        return None if self._is_stopped else self._counter.complaint

    @property
    def advice(self) -> str:
        """How to give an objective that is missing, where printing it would not do."""
        if not self._is_captured:
            return ""
        calls = " or ".join(_LOGGING_CALLS[library] for library in self._command.capture)
        return f"Log it with {calls}, or name it in `metrics` to have it read from the output"

    def stop(self) -> None:
        self._is_stopped = True

    def from_output(self, stream: int, data: bytes) -> Iterator[Reading]:
        return self._read(self._streams.setdefault(stream, LineSplitter()).feed(data), None)

    def from_capture(self, logged: Logged) -> Iterator[Reading]:
        self._is_captured = True
        if self._is_stopped:
            return
        own = {name: v for name, v in logged.metrics.items() if name not in self._command.metrics}
        if logged.amends or (logged.row is not None and logged.row == self._row_of_step):
            reading = self._counter.amend(own)
        elif reading := self._counter.add(own):
            self._row_of_step = logged.row
        if reading:
            yield reading

    def from_files(self) -> Iterator[Reading]:
        for path, tail in self._tails.items():
            yield from self._read(tail.new_lines(), path)

    def rest(self) -> Iterator[Reading]:
        """What is left once the program has exited."""
        for splitter in self._streams.values():
            yield from self._read(splitter.finish(), None)
        for path, tail in self._tails.items():
            yield from self._read([*tail.new_lines(), *tail.splitter.finish()], path)
        if (reading := self._counter.finish()) and not self._is_stopped:
            yield reading

    def _parser(self, path: str | None) -> MetricParser:
        patterns = {
            name: source["regex"]
            for name, source in self._command.metrics.items()
            if "regex" in source and self._files.get(name) == path
        }
        return MetricParser(patterns, self._wanted)

    def _read(self, lines: Iterable[str], path: str | None) -> Iterator[Reading]:
        if self._is_stopped:
            return
        for line in lines:
            if not (metrics := self._parsers[path].parse(line)):
                continue
            # A metric is taken from one place, or a line that goes to two would count twice.
            own = {name: value for name, value in metrics.items() if self._is_from(name, path)}
            if reading := self._counter.add(own):
                yield reading

    def _is_from(self, name: str, path: str | None) -> bool:
        if self._is_captured and name not in self._command.metrics:
            return False
        is_objective = name in self._wanted and name != self._command.step_metric
        return self._files.get(name) == path if is_objective or name in self._files else True


class _Tail:
    """The lines that a file gains. What it held before the program started is another run's."""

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
        return _before(descriptor, self._offset) != self._mark

    def _remember(self, descriptor: int, offset: int) -> None:
        self._offset, self._mark = offset, _before(descriptor, offset)


def _before(descriptor: int, offset: int) -> bytes:
    return os.pread(descriptor, min(offset, _MARK), max(0, offset - _MARK))
