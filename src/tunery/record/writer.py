"""Appends facts to the record. Only the holder of the folder's lock may."""

import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from tunery.model import layout
from tunery.model.facts import Fact, Reported
from tunery.record import migrations, schema
from tunery.record.lock import LockHolder, has_byte_locks, is_on_network
from tunery.storage.syncing import sync

_COPY_INTERVAL = 2.0
_COPY_SHARE_OF_TIME = 0.05


class RecordWriter:
    """Its errors are `OSError`s. A commit that returns is on the disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = str(folder / layout.RECORD)
        # WAL needs shared memory, which a network file system doesn't give. With a rollback
        # journal one open reader would block every commit, so readers get a copy.
        self._holder = LockHolder.read(folder)
        self._publishes = bool(self._holder.beat) or is_on_network(folder)
        self._copy_due = 0.0
        self._copy_is_stale = False
        with _as_os_error():
            if not (folder / layout.RECORD).exists():
                _create(folder / layout.RECORD)
            self._database = _open(folder / layout.RECORD)
            mode = "DELETE" if self._publishes else "WAL"
            self._database.executescript(
                f"PRAGMA journal_mode = {mode}; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON"
            )
            if steps := migrations.steps_for(self._database, folder):
                migrations.migrate(self._database, steps)
            self._last_number, self.last_commit = schema.select_last(self._database)
        if self._publishes:
            self._publish()
        else:
            self._remove_copies()

    def commit(self, facts: Sequence[Fact]) -> None:
        self.commit_all([facts])

    def commit_all(self, commits: Iterable[Sequence[Fact]]) -> None:
        """They keep their own numbers, and share one sync."""
        number, commit = self._last_number, self.last_commit
        # Before, or trials that failed for want of the folder would be on record as failures.
        if not os.path.exists(self._file):
            raise OSError("its folder was moved or removed while it ran")
        if usurper := self._usurper():
            raise OSError(f"process {usurper.pid} on {usurper.host} has taken the sweep over")
        with _as_os_error(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            for facts in commits:
                schema.insert(self._database, number + 1, commit + 1, facts)
                number, commit = number + len(facts), commit + 1
        self._last_number, self.last_commit = number, commit
        self._copy_is_stale = self._publishes

    def update_snapshot(self, parts: Mapping[int, bytes]) -> None:
        with _as_os_error(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            schema.update_snapshot(self._database, parts)

    def maintain(self) -> float | None:
        """Publishes the readers' copy if that is due. Returns when to call again, in seconds."""
        if not self._copy_is_stale:
            return None
        began = time.monotonic()
        if began < self._copy_due:
            return self._copy_due - began
        if not self._usurper():
            self._publish()
        now = time.monotonic()
        self._copy_due = now + max(_COPY_INTERVAL, (now - began) / _COPY_SHARE_OF_TIME)
        self._copy_is_stale = False
        return None

    def close(self) -> None:
        # At rest the record is one file, which opens in a read-only folder. A reader or a full
        # disk may prevent that, and nothing is lost if so.
        with suppress(sqlite3.Error):
            self._database.executescript("PRAGMA busy_timeout = 200; PRAGMA journal_mode = DELETE")
        self._database.close()
        with suppress(OSError):
            if not self._usurper():
                self._remove_copies()

    def _usurper(self) -> LockHolder | None:
        """A controller that stood still for long may have been taken for dead by another."""
        if not self._holder.beat:
            return None
        holder = LockHolder.read(self._folder)
        return holder if holder.token not in ("", self._holder.token) else None

    def _publish(self) -> None:
        file, draft, previous = self._copies()
        draft.unlink(missing_ok=True)
        with _as_os_error(), closing(sqlite3.connect(_without_locks(draft), uri=True)) as copy:
            self._database.backup(copy)
        # NFS takes a file from under a reader on another node once it has no name left.
        with suppress(OSError):
            previous.unlink(missing_ok=True)
            previous.hardlink_to(file)
        draft.replace(file)

    def _remove_copies(self) -> None:
        for file in self._copies():
            file.unlink(missing_ok=True)

    def _copies(self) -> list[Path]:
        return [self._folder / f"{layout.RECORD_COPY}{end}" for end in ("", ".draft", ".previous")]


def _open(file: Path) -> sqlite3.Connection:
    connect = partial(sqlite3.connect, timeout=60, isolation_level=None, check_same_thread=False)
    if has_byte_locks(file.parent):
        return connect(file)
    database = connect(_without_locks(file), uri=True)
    # Only so can a write-ahead log be recovered, which a crash on another file system has left.
    if Path(f"{file}-wal").exists():
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
    return database


def _without_locks(file: Path) -> str:
    return f"{file.absolute().as_uri()}?vfs=unix-none"


def _create(file: Path) -> None:
    """Under another name first, so that a record without tables always means damage."""
    draft = file.with_name(f"{file.name}.draft")
    draft.unlink(missing_ok=True)
    with closing(sqlite3.connect(_without_locks(draft), uri=True)) as database:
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
