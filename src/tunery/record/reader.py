"""Reading a sweep's record without changing it, even while the sweep runs.

This runs in any process that loads a sweep, and in the controller when it resumes one.
"""

import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path

import msgspec

from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.model.facts import Fact, Opened, Reported
from tunery.model.gc_pause import gc_paused
from tunery.record import migrations, schema
from tunery.record.lock import has_byte_locks, is_locked


class RecordReader:
    """Reads the record in `folder`. Its methods raise `FolderError` if that fails.

    It keeps no connection open between calls, so it never blocks a controller.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def replay(self, observe: Callable[[Fact], None]) -> None:
        """Call `observe` with each fact, in order."""
        with self._reading() as database, gc_paused():
            self._feed(enumerate(schema.select_after(database, 0), 1), observe)

    def skim(self, observe: Callable[[Fact], None], after: int) -> int:
        """Call `observe` with the facts after entry number `after`. Return the last entry's number.

        Unlike `replay`, this may skip the reports of ended trials, whose `Ended` fact sums them up.
        """
        with self._reading() as database, gc_paused():
            self._feed(schema.skim_after(database, after), observe)
            return max(schema.select_last(database)[0], after)

    def _feed(self, entries: Iterable[tuple[int, Fact]], observe: Callable[[Fact], None]) -> None:
        for number, fact in entries:
            try:
                observe(fact)
            except (LookupError, AttributeError):
                raise damaged(
                    self._folder, f"entry {number} doesn't match the earlier entries"
                ) from None

    def snapshot(self) -> list[bytes]:
        """Return the parts of the stored snapshot, or an empty list if there is none."""
        with self._reading() as database:
            return schema.select_snapshot(database)

    def first_opened(self) -> Opened | None:
        """Return the fact that began the sweep's first run, or None if there is none."""
        with self._reading() as database:
            return schema.select_first_opened(database)

    def last_opened(self) -> Opened | None:
        """Return the fact that began the sweep's latest run, or None if there is none."""
        with self._reading() as database:
            return schema.select_last_opened(database)

    def reports(self, trial: int) -> list[Reported]:
        with self._reading() as database:
            return schema.select_reports(database, trial)

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        """Open the record, or a copy of it, in a read transaction and in the current format."""
        file, uri_options = self._folder / layout.RECORD, "mode=ro"
        if (self._folder / layout.RECORD_COPY).exists() and is_locked(self._folder):
            # The copy never changes, so it needs none of the locks that its file system may lack.
            file, uri_options = self._folder / layout.RECORD_COPY, "mode=ro&immutable=1"
        elif not has_byte_locks(self._folder):
            uri_options = "mode=ro&immutable=1" if _has_no_journal(file) else ""
        try:
            with ExitStack() as stack:
                database = None
                if uri_options:
                    with suppress(sqlite3.OperationalError):
                        database = _begin_reading(
                            f"{file.absolute().as_uri()}?{uri_options}", stack
                        )
                if database is None:
                    # After a crash, SQLite has to write in order to read. Let it do so to a copy.
                    database = _begin_reading(_copy_of(self._folder, stack).as_uri(), stack)
                yield self._in_current_format(database, stack)
        except (sqlite3.Error, msgspec.DecodeError, ValueError) as error:
            raise damaged(self._folder, str(error)) from None
        except OSError as error:
            raise FolderError(f"can't read {file}: {error.strerror}.") from None

    def _in_current_format(
        self, database: sqlite3.Connection, stack: ExitStack
    ) -> sqlite3.Connection:
        """Return `database`, or a migrated copy of it if its format is older."""
        if database.execute("PRAGMA application_id").fetchone()[0] != schema.APPLICATION_ID:
            raise damaged(self._folder, "it is not a Tunery record")
        if not (steps := migrations.steps_for(database, self._folder)):
            return database
        copy = stack.enter_context(closing(sqlite3.connect("")))  # "" is a temporary database.
        database.backup(copy)
        migrations.migrate(copy, steps)
        return copy


def find_sweep(folder: Path, sweep: str) -> Path:
    """Return the current folder of the sweep with the id `sweep`, which ran in `folder`.

    A later run with `fresh` may have moved it under `earlier`.
    """
    for place in chain([folder], folder.glob(f"{layout.EARLIER}/*")):
        has_record = (place / layout.RECORD).exists()
        if has_record and (opened := RecordReader(place).first_opened()) and opened.sweep == sweep:
            return place
    raise FolderError(f"the sweep is no longer in {folder}. Call tn.load on its new folder.")


def damaged(folder: Path, cause: str) -> FolderError:
    """Return the error for a record that is damaged."""
    return FolderError(
        f"{folder / layout.RECORD} is damaged: {cause}. Nothing was changed. Restore it from a "
        "copy, or start again with `fresh`, which sets the old files aside."
    )


def _begin_reading(uri: str, stack: ExitStack) -> sqlite3.Connection:
    database = stack.enter_context(closing(sqlite3.connect(uri, uri=True, timeout=60)))
    database.execute("BEGIN")
    database.execute("SELECT count(*) FROM sqlite_master").fetchone()
    return database


def _has_no_journal(file: Path) -> bool:
    """Return True if no write-ahead log or journal lies beside the database `file`."""
    return not any(Path(f"{file}{suffix}").exists() for suffix in ("-wal", "-journal"))


def _copy_of(folder: Path, stack: ExitStack) -> Path:
    """Copy the record and its journals to a temporary folder, and return the copy's path."""
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tunery-")))
    for suffix in ("", "-wal", "-journal"):
        if not suffix or (folder / f"{layout.RECORD}{suffix}").exists():
            shutil.copyfile(folder / f"{layout.RECORD}{suffix}", scratch / f"copy{suffix}")
    return scratch / "copy"
