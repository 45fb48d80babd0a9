"""Reads the rows that one metric file gains, whether the program appends to it or rewrites it."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from tunery.worker.commands.evaluations import OutputError
from tunery.worker.commands.files.events import EventSource, is_event_file
from tunery.worker.commands.files.formats import MetricSource, TextSource, table_source
from tunery.worker.commands.files.written import MARK_BYTES, EarlierContent, stamp_of
from tunery.worker.commands.metric_parser import MetricParser, MetricRow

CHUNK = 1 << 17
"""The bytes read at a time. A data file is given up after its first chunk."""
_FIRST_LINE = re.compile(rb"\s*(.+?)[\r\n]")


class FileTail:
    """Reads one file as it grows. What it held before this run is skipped.

    `parser` makes the parser for a file of plain text. Without it, such a file gives no rows. With
    `is_text`, every file is read as plain text. `began` is the time at which the run began.
    """

    def __init__(
        self,
        path: str,
        earlier: EarlierContent,
        began: float,
        parser: Callable[[], MetricParser] | None = None,
        is_text: bool = False,
    ) -> None:
        self.path = path
        self.source: MetricSource | None = None
        self.is_behind = False
        """True if the file has more than the last call has read."""
        self.is_plain_text = False
        """True once the file is known to be neither a table nor an event file."""
        self._earlier = earlier
        self._began = began
        self._parser = parser
        self._is_text = is_text
        self._stamp = earlier.stamp
        self.is_unread = True
        """True until the run is seen to have written to the file."""
        self._offset = earlier.size or 0
        self._mark = earlier.mark
        self._known: list[int] = []
        """A hash of each row that the table has held, in order."""
        self._matched = 0
        """How many of those rows have been read since the table was last rewritten."""

    def read(self, is_complete: bool = False) -> list[MetricRow]:
        """Return the new rows in the next chunk. `is_complete` says that the file is finished."""
        stamp, rows = stamp_of(self.path), []
        if stamp is None or (self.is_unread and stamp == self._earlier.stamp):
            self.is_behind = False
            return []
        try:
            if stamp != self._stamp or self.is_behind or is_complete:
                self._stamp = stamp
                with suppress(OSError), open(self.path, "rb") as file:
                    self.is_behind = False
                    rows = self._read_chunk(file, is_complete)
        except ValueError as error:
            raise OutputError(f"{self.path} can't be read, because {error}") from None
        if is_complete and self.source and not self.is_behind:
            rows += self._unknown(self.source.finish())
        now = time.monotonic()
        for row in rows:
            row.seen_at = now
        return rows

    def _read_chunk(self, file: BinaryIO, is_complete: bool) -> list[MetricRow]:
        rows = []
        mark, data = self._read_at(file, self._offset, CHUNK)
        is_rewritten = len(mark) < min(self._offset, MARK_BYTES) or self._mark not in (None, mark)
        if self.is_unread and self._offset:
            # A run that repeats exactly can write again just what was there.
            is_rewritten |= not data and not self._earlier.may_return
            if self._earlier.may_return or not is_rewritten:
                self._skip_earlier(file)
        self.is_unread = False
        if is_rewritten:
            # A table may be rewritten in the middle of a row that is still on its way.
            rows = self.source.finish() if isinstance(self.source, TextSource) else []
            self.source, self._offset, self._matched, self._mark = None, 0, 0, b""
            mark, data = self._read_at(file, 0, CHUNK)
        if self.source is None:
            self.source = self._source_for(data, is_complete or len(data) == CHUNK)
        if self.source is None:
            return rows
        self._offset, self._mark = self._offset + len(data), (mark + data)[-MARK_BYTES:]
        self.is_behind = len(data) == CHUNK
        return rows + self._unknown(self.source.feed(data))

    def _skip_earlier(self, file: BinaryIO) -> None:
        """Read the header and the rows of what the file held, so that they are known."""
        text = self._earlier.text or os.pread(file.fileno(), min(self._offset, CHUNK), 0)
        self.source = self._source_for(text, is_complete=True)
        if self.source and not isinstance(self.source, EventSource | TextSource):
            self._unknown(self.source.feed(text[: text.rfind(b"\n") + 1]))

    def _source_for(self, start: bytes, is_complete: bool) -> MetricSource | None:
        """Return a source for a file that begins with `start`, or None if there is none so far."""
        if is_event_file(self.path) and not self._is_text:
            return EventSource(self.path, self._began if self._earlier.size is None else 0.0)
        if not self._is_text:
            if not (first := _FIRST_LINE.match(start + b"\n" if is_complete else start)):
                return None
            # A log may mix JSON with other lines, and the parser of printed lines reads both.
            is_log = self._parser and self.path.endswith((".log", ".txt", ".out"))
            if not is_log and (table := table_source(self.path, first[1])):
                return table
        self.is_plain_text = True
        return TextSource(self._parser()) if self._parser else None

    def _unknown(self, rows: list[MetricRow]) -> list[MetricRow]:
        """Drop the rows that a rewritten table had before, such as under Lightning's old header."""
        if isinstance(self.source, TextSource | EventSource):
            return rows
        new = []
        for row in rows:
            # Few digits, because a program that reads its table back may change the last ones.
            key = hash(frozenset((name, f"{value:.10g}") for name, value in row.metrics.items()))
            if self._known[self._matched : self._matched + 1] != [key]:
                self._known[self._matched :] = [key]
                new.append(row)
            self._matched += 1
        return new

    @staticmethod
    def _read_at(file: BinaryIO, offset: int, size: int) -> tuple[bytes, bytes]:
        """Return the bytes just before `offset` and those after it, from one state of the file."""
        before = min(offset, MARK_BYTES)
        data = os.pread(file.fileno(), before + size, offset - before)
        return data[:before], data[before:]
