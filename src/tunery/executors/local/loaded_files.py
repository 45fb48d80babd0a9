"""Reads the observers' logs, and tells which of the user's files an attempt has loaded."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tunery.formats.digests import digest, is_data, is_for_secrets, is_own, name_of
from tunery.model import code, layout
from tunery.transport.messages import Setup
from tunery.worker.observer import _tunery_observer as observer
from tunery.worker.observer.starting import log_of

_KINDS = {observer.RUN: code.SCRIPT, observer.IMPORTED: code.MODULE}
_INTERVAL = 0.1
"""Seconds between two looks at the log of an attempt that reports often."""
_TICK = 0.01
"""Seconds by which a file's time may lag behind the clock."""


class _Entry(NamedTuple):
    event: str
    started: float
    modified: float
    path: str
    text: bytes


@dataclass(slots=True)
class _Reading:
    """How far one worker's log has been read."""

    offset: int = 0
    due: float = 0.0
    told: dict[str, str] = field(default_factory=dict)
    unread: set[str] = field(default_factory=set)
    """JSON files that the command names and no Python has opened. They may be its outputs."""


class LoadedFiles:
    def __init__(self, scratch: Path, setup: Setup) -> None:
        self._scratch = scratch
        self._directory = setup.directory
        outputs = (str(scratch), os.path.join(setup.rules.folder, layout.TRIALS))
        self._outputs = tuple(f"{form(f)}/" for f in outputs for form in (str, os.path.realpath))
        self._readings: dict[int, _Reading] = {}
        self._digests: dict[tuple[str, str, int], str | None] = {}
        self._written: set[str] = set()

    def take(self, worker: int, began: float, is_last: bool = False) -> dict[str, str]:
        """Returns the hashes that are new in a worker's log. `began` is when its attempt did."""
        now = time.monotonic()
        if (reading := self._readings.get(worker)) is None:
            reading = self._readings[worker] = _Reading()
        if now < reading.due and not is_last:
            return {}
        reading.due = 0.0 if is_last else now + _INTERVAL
        if not os.access(log := log_of(self._scratch, worker), os.F_OK):
            return {}
        began += time.time() - now - _TICK
        parts: dict[str, str] = {}
        for entry in _entries(log, reading):
            if not entry.path.startswith(self._outputs):
                parts |= self._parts_of(entry, reading, began)
        for path in reading.unread if is_last else ():
            if not os.path.exists(path) or os.path.getmtime(path) >= began:
                parts |= self._forget(path)
        reading.told |= parts
        return parts

    def remove(self, worker: int) -> None:
        """Removes the log of a worker that has exited."""
        if (reading := self._readings.pop(worker, None)) and reading.offset:
            with suppress(OSError):
                os.unlink(log_of(self._scratch, worker))

    def _parts_of(self, entry: _Entry, reading: _Reading, began: float) -> dict[str, str]:
        # What changed before the reading program began was made by an earlier part of the command.
        if entry.event == observer.WRITTEN or began <= entry.modified <= entry.started:
            return self._forget(entry.path)
        if entry.event != observer.NAMED:
            reading.unread.discard(entry.path)
        elif entry.path.endswith(".json"):
            reading.unread.add(entry.path)
        kind, name = _KINDS.get(entry.event, code.FILE), name_of(entry.path, self._directory)
        if entry.path in self._written or f"{kind}:{name}" in reading.told:
            return {}
        if (key := (kind, name, hash(entry.text))) not in self._digests:
            counts = is_own(entry.path, name) and not is_data(name, entry.text)
            counts = counts and not is_for_secrets(name, entry.text)
            self._digests[key] = digest(kind, name, entry.text) if counts else None
        return {f"{kind}:{name}": found} if (found := self._digests[key]) else {}

    def _forget(self, path: str) -> dict[str, str]:
        self._written.add(path)
        name = name_of(path, self._directory)
        kinds = code.FILE_KINDS if name.isprintable() else ()
        return {f"{kind}:{name}": code.WRITTEN for kind in kinds}


def _entries(log: str, reading: _Reading) -> Iterator[_Entry]:
    """Yields the whole entries that have not been read yet."""
    with suppress(OSError, ValueError), open(log, "rb") as file:
        file.seek(reading.offset)
        while (head := file.readline()).endswith(b"\n"):
            event, started, modified, path_size, text_size = head.decode().split()
            path, text = file.read(int(path_size)), file.read(int(text_size))
            if len(path) + len(text) < int(path_size) + int(text_size):
                return
            reading.offset = file.tell()
            yield _Entry(event, float(started), float(modified), os.fsdecode(path), text)
