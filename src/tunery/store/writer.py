"""Appends facts to the record. Only the holder of the folder's lock may."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tunery.model import layout
from tunery.model.facts import Fact
from tunery.store import schema
from tunery.store.mounts import is_on_network

_COPY_INTERVAL = 2.0
_COPY_SHARE_OF_TIME = 0.05


class RecordWriter:
    """Its errors are `OSError`s. A commit that returns is on the disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = str(folder / layout.RECORD)
        # WAL needs shared memory, which a network file system doesn't give. With a rollback
        # journal one open reader would block every commit, so readers get a copy.
        self._publishes = is_on_network(folder)
        self._copy_due = 0.0
        self._copy_is_stale = False
        with _as_os_error():
            if not (folder / layout.RECORD).exists():
                _create(folder / layout.RECORD)
            self._database = sqlite3.connect(
                folder / layout.RECORD, timeout=60, isolation_level=None, check_same_thread=False
            )
            mode = "DELETE" if self._publishes else "WAL"
            self._database.executescript(
                f"PRAGMA journal_mode = {mode}; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON"
            )
            self._last_number, self.last_commit = schema.select_last(self._database)
        (folder / layout.RECORD_COPY).unlink(missing_ok=True)

    def commit(self, facts: Sequence[Fact]) -> None:
        with _as_os_error(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            schema.insert(self._database, self._last_number + 1, self.last_commit + 1, facts)
        if not os.path.exists(self._file):
            raise OSError("its folder was moved or removed while it ran")
        self._last_number += len(facts)
        self.last_commit += 1
        self._copy_is_stale = self._publishes

    def tend(self) -> float | None:
        """Publishes the readers' copy if that is due. Returns when to call again, in seconds."""
        if not self._copy_is_stale:
            return None
        began = time.monotonic()
        if began < self._copy_due:
            return self._copy_due - began
        draft = self._folder / f"{layout.RECORD_COPY}.draft"
        draft.unlink(missing_ok=True)
        with _as_os_error(), closing(sqlite3.connect(draft)) as copy:
            self._database.backup(copy)
        draft.replace(self._folder / layout.RECORD_COPY)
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
            (self._folder / layout.RECORD_COPY).unlink(missing_ok=True)


def _create(file: Path) -> None:
    """Under another name first, so that a record without tables always means damage."""
    draft = file.with_name(f"{file.name}.draft")
    draft.unlink(missing_ok=True)
    with closing(sqlite3.connect(draft)) as database:
        database.executescript(f"PRAGMA journal_mode = OFF; BEGIN; {schema.TABLES} COMMIT;")
    draft.replace(file)
    for folder in (file.parent, file.parent.parent):
        with suppress(PermissionError):
            descriptor = os.open(folder, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise OSError(str(error)) from error
