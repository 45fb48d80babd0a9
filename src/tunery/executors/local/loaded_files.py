"""Finding out which of the user's files an attempt has loaded, so that their hashes are recorded.

This runs in the local executor's process. It reads the logs that the observer, an audit hook in
`worker/observer`, writes in each Python process of a trial.
"""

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
_READ_INTERVAL = 0.1
"""The least seconds between two reads of a log, for an attempt that reports often."""
_MTIME_LAG = 0.01
"""Seconds by which a file's modification time may lag behind the clock."""


class _Entry(NamedTuple):
    """One entry of an observer's log, which says that a program used or wrote a file."""

    event: str
    started: float
    modified: float
    path: str
    text: bytes


@dataclass(slots=True)
class _LogState:
    """How far one worker's log has been read."""

    offset: int = 0
    due: float = 0.0
    reported: dict[str, str] = field(default_factory=dict)
    """The hashes that `take` has already returned for this worker."""
    unread: set[str] = field(default_factory=set)
    """JSON files that the command names, but no Python process has opened. They may be outputs."""


class LoadedFiles:
    """Reads the observer's log of each worker, and hashes the user's files that it lists."""

    def __init__(self, scratch: Path, setup: Setup) -> None:
        self._scratch = scratch
        self._directory = setup.directory
        outputs = (str(scratch), os.path.join(setup.rules.folder, layout.TRIALS))
        self._outputs = tuple(f"{form(f)}/" for f in outputs for form in (str, os.path.realpath))
        self._log_states: dict[int, _LogState] = {}
        self._digests: dict[tuple[str, str, int], str | None] = {}
        self._written: set[str] = set()

    def take(self, worker: int, began: float, is_last: bool = False) -> dict[str, str]:
        """Return the hashes that are new in a worker's log, keyed by "kind:name".

        Args:
            worker: The worker's process id.
            began: When its attempt began, by `time.monotonic`.
            is_last: True if the attempt has ended. The log is then read even if no read is due.
        """
        now = time.monotonic()
        if (state := self._log_states.get(worker)) is None:
            state = self._log_states[worker] = _LogState()
        if now < state.due and not is_last:
            return {}
        state.due = 0.0 if is_last else now + _READ_INTERVAL
        if not os.access(log := log_of(self._scratch, worker), os.F_OK):
            return {}
        began += time.time() - now - _MTIME_LAG
        hashes: dict[str, str] = {}
        for entry in _entries(log, state):
            if not entry.path.startswith(self._outputs):
                hashes |= self._hashes_of(entry, state, began)
        for path in state.unread if is_last else ():
            if not os.path.exists(path) or os.path.getmtime(path) >= began:
                hashes |= self._mark_as_output(path)
        state.reported |= hashes
        return hashes

    def remove(self, worker: int) -> None:
        """Remove the log of a worker that has exited. `worker` is its process id."""
        if (state := self._log_states.pop(worker, None)) and state.offset:
            with suppress(OSError):
                os.unlink(log_of(self._scratch, worker))

    def _hashes_of(self, entry: _Entry, state: _LogState, began: float) -> dict[str, str]:
        """Return the hash that `entry` adds, or nothing if the file is known or doesn't count."""
        # If a file changed during the attempt, but before the program that reads it began, an
        # earlier part of the command wrote it.
        if entry.event == observer.WRITTEN or began <= entry.modified <= entry.started:
            return self._mark_as_output(entry.path)
        if entry.event != observer.NAMED:
            state.unread.discard(entry.path)
        elif entry.path.endswith(".json"):
            state.unread.add(entry.path)
        kind, name = _KINDS.get(entry.event, code.FILE), name_of(entry.path, self._directory)
        if entry.path in self._written or f"{kind}:{name}" in state.reported:
            return {}
        if (key := (kind, name, hash(entry.text))) not in self._digests:
            counts = is_own(entry.path, name) and not is_data(name, entry.text)
            counts = counts and not is_for_secrets(name, entry.text)
            self._digests[key] = digest(kind, name, entry.text) if counts else None
        return {f"{kind}:{name}": found} if (found := self._digests[key]) else {}

    def _mark_as_output(self, path: str) -> dict[str, str]:
        """Mark a file as a trial's output. Return the entries that withdraw its hashes."""
        self._written.add(path)
        name = name_of(path, self._directory)
        kinds = code.FILE_KINDS if name.isprintable() else ()
        return {f"{kind}:{name}": code.WRITTEN for kind in kinds}


def _entries(log: str, state: _LogState) -> Iterator[_Entry]:
    """Yield the complete entries of `log` that have not been read yet."""
    with suppress(OSError, ValueError), open(log, "rb") as file:
        file.seek(state.offset)
        while (head := file.readline()).endswith(b"\n"):
            event, started, modified, path_size, text_size = head.decode().split()
            path, text = file.read(int(path_size)), file.read(int(text_size))
            if len(path) + len(text) < int(path_size) + int(text_size):
                return
            state.offset = file.tell()
            yield _Entry(event, float(started), float(modified), os.fsdecode(path), text)
