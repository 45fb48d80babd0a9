"""Reads a study from an Optuna database or journal, for `tunery import optuna`.

Optuna's storages write when they are opened: they create files, tables and locks. So a SQLite file
is read through a copy, a journal through a backend that can't write, and a server is checked first.
"""

import json
import logging
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import optuna
import sqlalchemy
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import BaseJournalBackend

from tunery.model.errors import InputError, unknown
from tunery.model.secrets import MASK
from tunery.storage.temporary import TemporaryFolder

_SQLITE_HEADER = b"SQLite format 3\0"
_WAL_FLAG = 18
"""The offset of the byte in SQLite's header that is 2 if the database has a write-ahead log."""
_PICKLE_START = b"\x80"
_URL = re.compile(r"[\w+]+:/")
_PASSWORD = re.compile(r":/+[^:/]*:(.+)@", re.DOTALL)
_SECRET_OPTION = re.compile(r"(?:pass\w*|pwd|token|secret)=([^&;]+)", re.IGNORECASE)


def shown_source(source: str) -> str:
    """Return the source without what could be a secret: a URL's login and its options."""
    if not _URL.match(source):
        return source
    scheme, _, rest = source.partition(":")
    if scheme.startswith("sqlite"):
        return f"{scheme}:{rest.partition('?')[0]}"
    rest = _SECRET_OPTION.sub("", rest)
    return f"{scheme}://{rest.rpartition('@')[2].lstrip('/').partition('?')[0]}"


@contextmanager
def opened_study(source: str, name: str | None) -> Iterator[optuna.Study]:
    """Open the study called `name`, or the only one. Raise `InputError` if it can't be read."""
    with ExitStack() as cleanup:
        cleanup.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)  # Optuna and its migrations log each step.
        try:
            storage = _open(source, cleanup)
            name = _choose(optuna.get_all_study_names(storage), name, shown_source(source))
            study = optuna.load_study(study_name=name, storage=storage)
            study.get_trials(deepcopy=False)  # This meets any damage, and fills Optuna's cache.
        except InputError:
            raise
        except Exception as error:
            cause = _without_secrets(_cause_of(error), source)
            raise InputError(f"{shown_source(source)} can't be read: {cause}.") from None
        yield study


def _cause_of(error: BaseException) -> str:
    """Return the first line of the innermost error, which names what is really wrong."""
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError):
        return f"its driver, the Python module {error.name}, is not installed. Install it"
    text = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
    return text.rstrip(".") or type(error).__name__


def _without_secrets(text: str, source: str) -> str:
    secrets = [*_PASSWORD.findall(source), *_SECRET_OPTION.findall(source)]
    # A driver takes what follows an unescaped `@` in a password for the host, and quotes that.
    parts = [part for secret in secrets for part in re.split("[@/:?]", secret) if part]
    for secret in (*secrets, *map(unquote, secrets), *parts):
        text = text.replace(secret, MASK)
    return text


def _choose(names: list[str], name: str | None, shown: str) -> str:
    if not names:
        raise InputError(f"{shown} holds no study. Give the storage that your program wrote to.")
    if name is None and len(names) > 1:
        raise InputError(
            f"{shown} holds {len(names)} studies. Name one with --study: {', '.join(names)}."
        )
    if name is not None and name not in names:
        raise InputError(unknown("study", name, names))
    return names[0] if name is None else name


def _open(source: str, cleanup: ExitStack) -> BaseStorage:
    if not _URL.match(source):
        return _open_file(Path(os.path.expanduser(source)), cleanup)
    if source.startswith("redis"):
        raise InputError(
            "Optuna unpickles what it reads from Redis, so that is not imported. Copy the study "
            "to a SQLite file with `optuna.copy_study`, and import the file."
        )
    url = sqlalchemy.make_url(source)
    if url.get_backend_name() == "sqlite":
        return _open_file(Path((url.database or "").removeprefix("file:")), cleanup)
    _check_tables(source, shown_source(source), ("studies", "version_info", "alembic_version"))
    storage = RDBStorage(source, skip_table_creation=True)
    cleanup.callback(storage.engine.dispose)
    return storage


def _check_tables(url: str, shown: str, tables: tuple[str, ...]) -> None:
    """Raise `InputError` unless each table has a row. Optuna would fill in an empty one."""
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        for table in tables:
            query = sqlalchemy.select(sqlalchemy.func.count()).select_from(sqlalchemy.table(table))
            if not (sqlalchemy.inspect(connection).has_table(table) and connection.scalar(query)):
                _choose([], None, shown)


def _open_file(file: Path, cleanup: ExitStack) -> BaseStorage:
    if not file.is_file():
        what = "is a folder" if file.is_dir() else "doesn't exist"
        raise InputError(f"{file} {what}. Give a SQLite file, a journal file or a storage URL.")
    with file.open("rb") as opened:
        header = opened.read(_WAL_FLAG + 1)
    if header.startswith(_PICKLE_START):
        raise InputError(
            f"{file} is a pickle, and loading it could run any code. If you trust it, load it "
            "yourself, and add its trials to a study of `tunery.optuna` with `add_trials`."
        )
    if not header.startswith(_SQLITE_HEADER):
        return JournalStorage(_ReadOnlyJournal(file))
    copy = cleanup.enter_context(closing(TemporaryFolder())).path / "study.db"
    _copy_database(file.resolve(), copy, has_log=header[_WAL_FLAG:] == b"\2")
    _check_tables(url := f"sqlite:///{copy}", str(file), ("studies",))
    storage = RDBStorage(url, skip_compatibility_check=True, skip_table_creation=True)
    cleanup.callback(storage.engine.dispose)
    if storage.get_current_version() != storage.get_head_version():
        if storage.get_current_version() not in storage.get_all_versions():
            raise InputError(f"a newer Optuna wrote {file}. Run `pip install -U optuna`.")
        storage.upgrade()
    return storage


def _copy_database(file: Path, copy: Path, has_log: bool) -> None:
    """Copy a SQLite database that may be in use, or that a crash left in mid-write."""
    # Even a reader creates files beside a database that has a write-ahead log.
    if not has_log:
        with (
            suppress(sqlite3.OperationalError),  # A reader can't roll an unfinished write back.
            closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as original,
            closing(sqlite3.connect(copy)) as duplicate,
        ):
            original.backup(duplicate)
            return
    for suffix in ("", "-wal", "-journal"):
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{file}{suffix}", f"{copy}{suffix}")


class _ReadOnlyJournal(BaseJournalBackend):
    """The entries of a journal file, as they were when it was opened."""

    def __init__(self, file: Path) -> None:
        self._entries: list[dict[str, Any]] = []
        with file.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if entry := _journal_entry(line):
                    self._entries.append(entry)
                elif line.strip() and not self._entries:
                    raise InputError(
                        f"{file} is neither a SQLite database nor an Optuna journal. Give the "
                        "storage that your program wrote to."
                    )
                # A last line without its end is still being written, or its writer was killed.
                elif line.strip() and line.endswith("\n"):
                    raise InputError(
                        f"line {number} of {file} is not an entry of an Optuna journal. Mend "
                        "that line in a copy of the file, and import the copy."
                    )

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._entries[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        raise PermissionError("the journal is open only for reading")


def _journal_entry(line: str) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and "op_code" in entry else None
