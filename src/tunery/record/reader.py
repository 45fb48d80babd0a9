"""Reads a record, live or not, without changing it."""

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
    """It holds no connection between calls, so it never stands in a controller's way."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def replay(self, observe: Callable[[Fact], None]) -> None:
        """Calls `observe` with each fact."""
        with self._reading() as database, gc_paused():
            self._tell(enumerate(schema.select_after(database, 0), 1), observe)

    def skim(self, observe: Callable[[Fact], None], after: int) -> int:
        """As `replay`, but after that entry, and without the reports that an ending sums up.

        Returns the number of the last entry.
        """
        with self._reading() as database, gc_paused():
            self._tell(schema.skim_after(database, after), observe)
            return max(schema.select_last(database)[0], after)

    def _tell(self, entries: Iterable[tuple[int, Fact]], observe: Callable[[Fact], None]) -> None:
        for number, fact in entries:
            try:
                observe(fact)
            except (LookupError, AttributeError):
                raise damaged(self._folder, f"entry {number} fits no earlier one") from None

    def snapshot(self) -> list[bytes]:
        with self._reading() as database:
            return schema.select_snapshot(database)

    def first_opened(self) -> Opened | None:
        with self._reading() as database:
            return schema.select_first_opened(database)

    def last_opened(self) -> Opened | None:
        with self._reading() as database:
            return schema.select_last_opened(database)

    def reports(self, trial: int) -> list[Reported]:
        with self._reading() as database:
            return schema.select_reports(database, trial)

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        file, how = self._folder / layout.RECORD, "mode=ro"
        if (self._folder / layout.RECORD_COPY).exists() and is_locked(self._folder):
            # It never changes, so it needs none of the locks that its file system may lack.
            file, how = self._folder / layout.RECORD_COPY, "mode=ro&immutable=1"
        elif not has_byte_locks(self._folder):
            how = "mode=ro&immutable=1" if _is_whole(file) else ""
        try:
            with ExitStack() as stack:
                database = None
                if how:
                    with suppress(sqlite3.OperationalError):
                        database = _begin(f"{file.absolute().as_uri()}?{how}", stack)
                if database is None:
                    # After a crash, SQLite has to write in order to read. Let it do so to a copy.
                    database = _begin(_copy_of(self._folder, stack).as_uri(), stack)
                yield self._in_current_format(database, stack)
        except (sqlite3.Error, msgspec.DecodeError, ValueError) as error:
            raise damaged(self._folder, str(error)) from None
        except OSError as error:
            raise FolderError(f"can't read {file}: {error.strerror}.") from None

    def _in_current_format(
        self, database: sqlite3.Connection, stack: ExitStack
    ) -> sqlite3.Connection:
        if database.execute("PRAGMA application_id").fetchone()[0] != schema.APPLICATION_ID:
            raise damaged(self._folder, "it is not a Tunery record")
        if not (steps := migrations.steps_for(database, self._folder)):
            return database
        copy = stack.enter_context(closing(sqlite3.connect("")))  # A temporary one.
        database.backup(copy)
        migrations.migrate(copy, steps)
        return copy


def find_sweep(folder: Path, sweep: str) -> Path:
    """Where a sweep that ran in `folder` is now, since `fresh` may have set it aside."""
    for place in chain([folder], folder.glob(f"{layout.EARLIER}/*")):
        has_record = (place / layout.RECORD).exists()
        if has_record and (opened := RecordReader(place).first_opened()) and opened.sweep == sweep:
            return place
    raise FolderError(f"the sweep is no longer in {folder}. Use tn.load where it is now.")


def damaged(folder: Path, cause: str) -> FolderError:
    return FolderError(
        f"{folder / layout.RECORD} is damaged: {cause}. Nothing was changed. Restore it from a "
        "copy, or start anew with `fresh`, which sets the old files aside."
    )


def _begin(uri: str, stack: ExitStack) -> sqlite3.Connection:
    database = stack.enter_context(closing(sqlite3.connect(uri, uri=True, timeout=60)))
    database.execute("BEGIN")
    database.execute("SELECT count(*) FROM sqlite_master").fetchone()
    return database


def _is_whole(file: Path) -> bool:
    return not any(Path(f"{file}{suffix}").exists() for suffix in ("-wal", "-journal"))


def _copy_of(folder: Path, stack: ExitStack) -> Path:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tunery-")))
    for suffix in ("", "-wal", "-journal"):
        if not suffix or (folder / f"{layout.RECORD}{suffix}").exists():
            shutil.copyfile(folder / f"{layout.RECORD}{suffix}", scratch / f"copy{suffix}")
    return scratch / "copy"
