"""Finds the files that one run of a program writes, and the other trials that write them too.

Three things show that a file is the trial's own: the observer saw one of its Python processes open
the file, one of its processes holds the file open for writing, or the file is in `{trial.dir}`.
TensorFlow's event files also have the id of their process in their names.
"""

import fcntl
import os
import re
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tunery.worker.commands.files.output_flags import fix_for_sharing
from tunery.worker.observer._tunery_observer import APPENDED, FOLDER, REPLACED, WriteLog

MARK_BYTES = 64
"""The bytes before a file's read offset that are compared, to notice a rewrite."""
_MAX_IN_FOLDER = 500
_MAX_FOLDERS = 200
_INTERVAL = 0.2
"""The least number of seconds between two searches for files that the observer can't see."""
_IDLE_INTERVAL = 2.0
"""The same, while no metric is looked for in files."""
_IDLE_SHARE = 50
"""The pause after a search is at least so many times the CPU time that it took."""
_MAX_PAUSE = 5.0

Stamp = tuple[int, int]
"""A file's modification time in nanoseconds, and its size."""


@dataclass(frozen=True)
class EarlierContent:
    """What a file held before this run wrote to it."""

    stamp: Stamp | None = None
    """While the file has this stamp, the run has not written to it yet."""
    size: int | None = 0
    """The number of bytes to skip, or None if that is not known."""
    text: bytes = b""
    """The first of those bytes, if the file is a table."""
    mark: bytes | None = None
    """The last of those bytes, if they are known. They show whether the file has been rewritten."""
    may_return: bool = False
    """True if the program may write the earlier rows again, when it rewrites the file."""

    @classmethod
    def of(cls, path: str) -> "EarlierContent":
        """Return what a file holds now."""
        with suppress(OSError), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            file.seek(max(0, status.st_size - MARK_BYTES))
            return cls(
                (status.st_mtime_ns, status.st_size), status.st_size, mark=file.read(MARK_BYTES)
            )
        return cls()


class Claim(NamedTuple):
    """Says that a run of some trial writes a file."""

    trial: int
    began: int
    """When the run began, in nanoseconds."""
    log: str
    seen: int | None
    """If the run only saw the file change, and may not be its writer, the time of that change."""


class WrittenFiles:
    """The files that one run of a program writes, by their real paths.

    `shared` is a folder for the logs and claims of all trials that see it. `work` is the
    trial's own folder.
    """

    def __init__(self, shared: Path, trial: int, work: Path) -> None:
        self.files: dict[str, EarlierContent] = {}
        self.replaced: set[str] = set()
        """The files that the run has started anew, and not only added to."""
        self.folders: set[str] = set()
        """The folders that the run has made, or has made sure of."""
        self.trial = trial
        self.began = time.time_ns()
        self.is_wanted = True
        """False once no metric is looked for in files."""
        shared.mkdir(exist_ok=True)
        self._shared = shared
        self.argv: Sequence[str] = ()
        """The command, for telling which of its flags names a folder."""
        self.work = os.path.realpath(work)
        self._descriptor, path = tempfile.mkstemp(".log", f"{trial}-{self.began}-", shared)
        # The lock shows that this run is live. Where there are no locks, the log's time does.
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self.log = WriteLog(path)
        self._offset = 0
        self._pids: set[int] = set()
        self._searched_at, self._pause = time.monotonic(), 0.0
        self._in_work = {file: EarlierContent.of(file) for file in _files_under(self.work)}

    def close(self) -> None:
        """Record the end of the run, as the time of its log."""
        os.ftruncate(self._descriptor, 0)
        os.utime(self._descriptor, ns=(time.time_ns(),) * 2)
        os.close(self._descriptor)

    def update(self, is_last: bool = False) -> None:
        """Add the files that are new."""
        interval = max(self._pause, _INTERVAL if self.is_wanted else _IDLE_INTERVAL)
        if not is_last and time.monotonic() < self._searched_at + interval:
            self._read_log()
            return
        os.utime(self._descriptor, ns=(time.time_ns(),) * 2)
        began = time.process_time()
        held = [] if is_last else list(self._held_open())
        in_work = list(_files_under(self.work)) if self.is_wanted else []
        self._read_log()  # It comes after the searches, since it knows more of a file than they do.
        for path, flags in held:
            if path not in self.files and not self.is_in_work(path):
                self._add_held(path, flags)
        for path in in_work:
            earlier = self._in_work.get(path, EarlierContent())
            if path not in self.files and stamp_of(path) != earlier.stamp:
                self.files[path] = earlier
        if is_last and self.is_wanted:
            self._add_by_process_id()
        self._searched_at = time.monotonic()
        self._pause = min((time.process_time() - began) * _IDLE_SHARE, _MAX_PAUSE)

    def is_in_work(self, path: str) -> bool:
        return path.startswith(self.work + os.sep)

    def as_pattern(self, path: str) -> str:
        """Return a path as the user would write it in `metrics`.

        A folder with a number in its name is likely to have another name in the next trial.
        """
        if path == self.work or self.is_in_work(path):
            return "{trial.dir}" + path[len(self.work) :]
        folders = r"[^/]*\d[^/]*" if os.path.isdir(path) else r"[^/]*\d[^/]*(?=/)"
        return re.sub(folders, "*", shown_path(path))

    def fix_for_sharing(self, path: str) -> str:
        """Return how to give each trial its own copy of a file."""
        return fix_for_sharing(self.argv, path)

    def claims(self, path: str) -> list[Claim]:
        """Return the claims that all runs have made on a file."""
        claims = []
        with suppress(OSError):
            for line in Path(self.log.claims_of(path)).read_text().split("\n")[:-1]:
                log, _, seen = line.partition(" ")
                trial, began, _ = log.split("-", 2)
                claims.append(Claim(int(trial), int(began), log, int(seen) if seen else None))
        return claims

    def has_ended_before(self, claim: Claim, moment: int) -> bool:
        """Return True if the run that made a claim was over at a time in nanoseconds."""
        with suppress(OSError), open(self._shared / claim.log, "rb") as log:
            try:
                fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                if isinstance(error, BlockingIOError):
                    return False
            return os.fstat(log.fileno()).st_mtime_ns < moment
        return False

    def is_shared(self, path: str) -> bool:
        """Return True if another trial that has run at the same time as this one writes a file."""
        claims = [] if self.is_in_work(path) else self.claims(path)
        others = (claim for claim in claims if claim.trial != self.trial and claim.seen is None)
        return not all(self.has_ended_before(claim, self.began) for claim in others)

    def recall(self, topic: str) -> str:
        """Return what some trial has told the others about a topic, or ""."""
        with suppress(OSError):
            return os.readlink(self._shared / topic)
        return ""

    def tell(self, topic: str, text: str) -> bool:
        """Leave a text for the other trials. Return False if one of them has done so first."""
        with suppress(OSError):
            os.symlink(text, self._shared / topic)  # A link is made in one atomic step.
            return True
        return False

    def _read_log(self) -> None:
        if os.fstat(self._descriptor).st_size == self._offset:
            return
        with suppress(OSError, ValueError), open(self.log.path, "rb") as log:
            log.seek(self._offset)
            while (head := log.readline()).endswith(b"\n"):
                event, *numbers = head.decode().split()
                modified, size, path_size, text_size = map(int, numbers)
                path, text = log.read(path_size), log.read(text_size)
                if len(path) + len(text) < path_size + text_size:
                    return
                self._offset = log.tell()
                self._add_logged(event, os.fsdecode(path), (modified, size), text)

    def _add_logged(self, event: str, path: str, stamp: Stamp, text: bytes) -> None:
        if event == FOLDER:
            self.folders.add(path)
            return
        if event == REPLACED:
            self.replaced.add(path)
        if text and len(text) == stamp[1]:
            earlier = EarlierContent(stamp, stamp[1], text, text[-MARK_BYTES:], may_return=True)
        elif event == APPENDED:
            earlier = EarlierContent(stamp, stamp[1], text, may_return=True)
        else:  # Of a large table that was read first, any part may be written back.
            earlier = EarlierContent(stamp, None if text else 0)
        self.files.setdefault(path, earlier)

    def _held_open(self) -> Iterator[tuple[str, int]]:
        """Yield the files that the run's processes have open for writing, with their flags."""
        import psutil

        for process in psutil.Process().children(recursive=True):
            self._pids.add(process.pid)
            with suppress(psutil.Error, OSError):
                for file in process.open_files():
                    flags = getattr(file, "flags", 0)  # Only Linux tells them.
                    if flags & (os.O_WRONLY | os.O_RDWR):
                        yield file.path, flags

    def _add_by_process_id(self) -> None:
        """Add the event files near the working folder that were open too briefly to be seen."""
        marks = [f".{socket.gethostname()}.{pid}." for pid in self._pids]
        for path in _files_under(os.getcwd(), skips_hidden=True) if marks else ():
            name = os.path.basename(path)
            if "tfevents" in name and any(mark in name for mark in marks):
                # With no known size, the events from before this run are skipped by their times.
                self.files.setdefault(path, EarlierContent(size=None))

    def _add_held(self, path: str, flags: int) -> None:
        self.log.claim(path)
        if flags & (os.O_APPEND | os.O_RDWR):
            is_empty = (stamp_of(path) or (0, 0))[1] == 0
            self.files[path] = EarlierContent(size=0 if is_empty else None)
        else:
            self.files[path] = EarlierContent()
            self.replaced.add(path)


def stamp_of(path: str) -> Stamp | None:
    """Return a file's stamp, or None if it doesn't exist."""
    with suppress(OSError):
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size
    return None


def shown_path(path: str) -> str:
    """Return a path for a message, relative to the working folder if it is within that."""
    relative = os.path.relpath(path)
    return path if relative.startswith(os.pardir) else relative


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    """Return the first entries of a folder. One with more than those holds data."""
    with suppress(OSError), os.scandir(folder) as entries:
        return list(islice(entries, _MAX_IN_FOLDER))
    return []


def _files_under(top: str, skips_hidden: bool = False) -> Iterator[str]:
    """Yield the files in a folder and its subfolders, the nearest first, up to a limit."""
    folders = [top]
    for folder in islice(folders, _MAX_FOLDERS):
        for entry in entries_of(folder):
            if skips_hidden and entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)
            elif entry.is_file(follow_symlinks=False):
                yield entry.path
