"""Committed facts that wait to be told. Past a few megabytes, they wait on the disk."""

import os
import tempfile
import threading
from collections.abc import Sequence

import msgspec

from tunery.model.facts import Fact
from tunery.record.schema import from_json, to_json

_MOST_IN_MEMORY = 4 << 20
_COMMIT: "msgspec.json.Decoder[list[Fact]]" = msgspec.json.Decoder(list[Fact])


class Backlog:
    """One thread puts, and never waits for the other, which takes."""

    def __init__(self) -> None:
        self.error: OSError | None = None
        """Why it closed early."""
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        self._changed = threading.Condition()
        self._waiting = 0
        self._next_at = 0
        self._is_closed = False

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def put(self, commit: Sequence[Fact]) -> None:
        line = f"{to_json(commit)}\n".encode()
        with self._changed:
            if self._is_closed:
                return
            try:
                self._file.seek(0, os.SEEK_END)
                self._file.write(line)
                self._file.flush()
                self._waiting += 1
            except OSError as error:
                self.error, self._is_closed = error, True
            self._changed.notify()

    def take(self) -> list[Fact] | None:
        """Waits for the next commit. None means that there will be no more."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            try:
                if not self._waiting:
                    self._file.close()
                    return None
                line = self._read()
            except OSError as error:
                self.error, self._is_closed = error, True
                return None
        commit: list[Fact] = from_json(line, _COMMIT)
        return commit

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _read(self) -> bytes:
        self._file.seek(self._next_at)
        line = self._file.readline()
        self._next_at += len(line)
        self._waiting -= 1
        if not self._waiting:
            self._next_at = 0
            self._file.truncate(0)
        return line
