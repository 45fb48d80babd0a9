"""A trial's log: made only when the trial prints, with its head and tail kept within a cap."""

import os
from pathlib import Path
from typing import BinaryIO

from tunery.model.secrets import Redactor
from tunery.storage.checkpoints.folders import make_inside

CAP = 100_000_000
_GAP = b"\n[tunery: output is left out here, to keep this log small]\n"
_REMEMBERED = 4000


class TrialLog:
    """With no path, it only remembers the end of the output."""

    def __init__(self, path: str | None, redactor: Redactor, cap: int = CAP) -> None:
        self._path = path
        self._redactor = redactor
        self._cap = cap
        self._file: BinaryIO | None = None
        self._held_back = b""
        self._end = b""

    @property
    def end(self) -> str:
        rest, _ = self._redactor.stream(self._held_back, is_last=True)
        return (self._end + rest).decode(errors="replace")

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
        self._end = (self._end + data[-_REMEMBERED:])[-_REMEMBERED:]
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
        file.write(_GAP + tail)
        file.truncate()


def _open_at_end(path: Path) -> BinaryIO:
    make_inside(path.parents[2], path.parent)
    path.touch()
    file = path.open("r+b")
    file.seek(0, os.SEEK_END)
    return file
