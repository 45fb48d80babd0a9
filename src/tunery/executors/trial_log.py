"""The log of a trial's output, which has its secrets redacted and its size capped.

The local executor writes it from a worker's output, and the remote one from what agents forward.
"""

import os
from pathlib import Path
from typing import BinaryIO

from tunery.model.secrets import Redactor
from tunery.storage.checkpoints import make_inside

CAP = 100_000_000
"""The largest size of a trial's log, in bytes."""
_CUT_MARKER = b"\n[tunery: output is left out here, to keep this log small]\n"
_TAIL_BYTES = 4000


class TrialLog:
    """A trial's output, with secrets redacted.

    If `path` is None, only the end of the output is kept, in memory. When the file would exceed
    `cap` bytes, its middle is cut out.
    """

    def __init__(self, path: str | None, redactor: Redactor, cap: int = CAP) -> None:
        self._path = path
        self._redactor = redactor
        self._cap = cap
        self._file: BinaryIO | None = None
        self._held_back = b""
        """Output that is not written yet, because it may be the start of a secret."""
        self._tail = b""

    @property
    def end(self) -> str:
        """The last few thousand bytes of the output, as text."""
        rest, _ = self._redactor.stream(self._held_back, is_last=True)
        return (self._tail + rest).decode(errors="replace")

    def write(self, data: bytes) -> None:
        safe, self._held_back = self._redactor.stream(self._held_back + data)
        self._append(safe)

    def close(self) -> None:
        try:
            if self._held_back:
                self._append(self._redactor.stream(self._held_back, is_last=True)[0])
            self._held_back = b""
        finally:
            if self._file:
                self._file.close()

    def _append(self, data: bytes) -> None:
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        if not data or self._path is None:
            return
        file = self._file = self._file or _open_at_end(Path(self._path))
        if file.tell() + len(data) > self._cap:
            self._cut_middle(file)
        file.write(data)
        file.flush()

    def _cut_middle(self, file: BinaryIO) -> None:
        kept = self._cap // 10
        file.seek(-kept, os.SEEK_END)
        tail = file.read()
        file.seek(kept)
        file.write(_CUT_MARKER + tail)
        file.truncate()


def _open_at_end(path: Path) -> BinaryIO:
    make_inside(path.parents[2], path.parent)
    path.touch()
    file = path.open("r+b")
    file.seek(0, os.SEEK_END)
    return file
