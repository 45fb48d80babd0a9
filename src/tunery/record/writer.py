"""Appending facts to a sweep's record.

This runs in the controller, which must hold the folder's lock. `MirrorReader` also uses it, to
build a local copy of a mirrored record.
"""

import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from tunery.model import layout
from tunery.model.facts import Fact, Reported
from tunery.record import migrations, schema
from tunery.record.lock import LockHolder, has_byte_locks, is_on_network
from tunery.storage.syncing import sync

_COPY_INTERVAL = 2.0
"""The least seconds between two updates of the readers' copy."""
_COPY_SHARE_OF_TIME = 0.05
"""A large record is copied less often, so that copying takes at most this share of the time."""


class RecordWriter:
    """Writes the record in `folder`, creating or migrating it first if needed.

    Database errors are raised as `OSError`. When a commit returns, its facts are on the disk.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = str(folder / layout.RECORD)
        # WAL needs shared memory, which a network file system doesn't give. With a rollback
        # journal one open reader would block every commit, so readers get a copy.
        self._holder = LockHolder.read(folder)
        self._keeps_copy = bool(self._holder.beat) or is_on_network(folder)
        self._copy_due = 0.0
        self._copy_is_stale = False
        with _as_os_error():
            if not (folder / layout.RECORD).exists():
                _create(folder / layout.RECORD)
            self._database = _open(folder / layout.RECORD)
            mode = "DELETE" if self._keeps_copy else "WAL"
            self._database.executescript(
                f"PRAGMA journal_mode = {mode}; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON"
            )
            if steps := migrations.steps_for(self._database, folder):
                migrations.migrate(self._database, steps)
            self._last_number, self.last_commit = schema.select_last(self._database)
        if self._keeps_copy:
            self._write_copy()
        else:
            self._remove_copies()

    def commit(self, facts: Sequence[Fact]) -> None:
        """Store all of the facts durably, or none of them."""
        self.commit_all([facts])

    def commit_all(self, commits: Iterable[Sequence[Fact]]) -> None:
        """Store several commits in one transaction. Each commit still gets its own number."""
        number, commit = self._last_number, self.last_commit
        # Check first. Otherwise trials that failed because the folder is gone would be recorded
        # as failures.
        if not os.path.exists(self._file):
            raise OSError("its folder was moved or removed while it ran")
        if new_holder := self._new_holder():
            raise OSError(f"process {new_holder.pid} on {new_holder.host} has taken the sweep over")
        with _as_os_error(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            for facts in commits:
                schema.insert(self._database, number + 1, commit + 1, facts)
                number, commit = number + len(facts), commit + 1
        self._last_number, self.last_commit = number, commit
        self._copy_is_stale = self._keeps_copy

    def replay(self, observe: Callable[[Fact], None]) -> None:
        """Call `observe` with each committed fact. A reader might see only an older copy."""
        with _as_os_error():
            for fact in schema.select_after(self._database, 0):
                observe(fact)

    def update_snapshot(self, parts: Mapping[int, bytes]) -> None:
        with _as_os_error(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            schema.update_snapshot(self._database, parts)

    def maintain(self) -> float | None:
        """Update the readers' copy if that is due.

        Return the seconds until this should be called again, or None if the copy is up to date.
        """
        if not self._copy_is_stale:
            return None
        began = time.monotonic()
        if began < self._copy_due:
            return self._copy_due - began
        if not self._new_holder():
            self._write_copy()
        now = time.monotonic()
        self._copy_due = now + max(_COPY_INTERVAL, (now - began) / _COPY_SHARE_OF_TIME)
        self._copy_is_stale = False
        return None

    def close(self) -> None:
        """Close the record, and remove the readers' copy."""
        # Leave the record as one file, so that it can be opened in a read-only folder. A reader or
        # a full disk may prevent that, and nothing is lost if so.
        with suppress(sqlite3.Error):
            self._database.executescript("PRAGMA busy_timeout = 200; PRAGMA journal_mode = DELETE")
        self._database.close()
        with suppress(OSError):
            if not self._new_holder():
                self._remove_copies()

    def _new_holder(self) -> LockHolder | None:
        """Return the controller that has taken the lock over, or None if none has.

        That can happen when this controller stalls for so long that it seems dead.
        """
        if not self._holder.beat:
            return None
        holder = LockHolder.read(self._folder)
        return holder if holder.token not in ("", self._holder.token) else None

    def _write_copy(self) -> None:
        """Replace the readers' copy with a new copy of the record."""
        file, draft, previous = self._copy_paths()
        draft.unlink(missing_ok=True)
        with _as_os_error(), closing(sqlite3.connect(_uri_without_locks(draft), uri=True)) as copy:
            self._database.backup(copy)
        # Keep a link to the old copy. NFS removes a file that has no name left, even while a
        # reader on another node has it open.
        with suppress(OSError):
            previous.unlink(missing_ok=True)
            previous.hardlink_to(file)
        draft.replace(file)

    def _remove_copies(self) -> None:
        for file in self._copy_paths():
            file.unlink(missing_ok=True)

    def _copy_paths(self) -> list[Path]:
        """Return the paths of the readers' copy, of its draft and of the previous copy."""
        return [self._folder / f"{layout.RECORD_COPY}{end}" for end in ("", ".draft", ".previous")]


def _open(file: Path) -> sqlite3.Connection:
    connect = partial(sqlite3.connect, timeout=60, isolation_level=None, check_same_thread=False)
    if has_byte_locks(file.parent):
        return connect(file)
    database = connect(_uri_without_locks(file), uri=True)
    # A crash on another file system may have left a write-ahead log. Without locks, SQLite can
    # recover it only in exclusive mode.
    if Path(f"{file}-wal").exists():
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
    return database


def _uri_without_locks(file: Path) -> str:
    """Return a URI with which SQLite opens `file` without locking it."""
    return f"{file.absolute().as_uri()}?vfs=unix-none"


def _create(file: Path) -> None:
    """Create an empty record.

    It is written under another name first, so that a record without tables always means damage.
    """
    draft = file.with_name(f"{file.name}.draft")
    draft.unlink(missing_ok=True)
    with closing(sqlite3.connect(_uri_without_locks(draft), uri=True)) as database:
        script = f"{schema.TABLES} PRAGMA user_version = {migrations.current_format()};"
        database.executescript(f"PRAGMA journal_mode = OFF; BEGIN; {script} COMMIT;")
    draft.replace(file)
    for folder in (file.parent, file.parent.parent):
        with suppress(PermissionError):
            sync(folder)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise OSError(str(error)) from error


class MemoryRecord:
    """A record that keeps only the reports, in memory. Simulations use it."""

    def __init__(self) -> None:
        self._reports: defaultdict[int, list[Reported]] = defaultdict(list)

    def commit(self, facts: Sequence[Fact]) -> None:
        for fact in facts:
            if isinstance(fact, Reported):
                self._reports[fact.trial].append(fact)

    def maintain(self) -> None:
        pass

    def reports(self, trial: int) -> list[Reported]:
        return self._reports[trial]
