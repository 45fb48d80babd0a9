"""Keeps the stars and the notes that people give to a sweep's trials.

They are small files beside the record, so writing them never involves the sweep's controller.
Trial 12's star is the empty file `annotations/SWEEP/12.star`, and its note is `12.txt` there.
"""

import fcntl
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tunery.model import layout
from tunery.model.code import short_hash
from tunery.model.errors import FolderError, InputError
from tunery.storage.files import draft_name, make_folders, remove
from tunery.storage.syncing import sync

ANNOTATIONS = "annotations"
MAX_NOTE_LENGTH = 10_000
_FILE_NAME = re.compile(r"([1-9][0-9]{0,9})\.(star|txt)")


class NoteConflictError(InputError):
    """Someone else has changed the note since it was read."""


class Annotations(NamedTuple):
    """The starred trials, and the notes by trial. `version` changes whenever either does."""

    version: str
    stars: list[int]
    notes: dict[int, str]


class AnnotationFolder:
    """The stars and notes of the sweep with the id `sweep`, which is in `folder`."""

    def __init__(self, folder: Path, sweep: str) -> None:
        # `fresh` leaves the annotations behind when it sets a sweep aside, so they go by its id.
        is_set_aside = folder.parent.name == layout.EARLIER and folder.name.isdigit()
        home = folder.parent.parent if is_set_aside else folder
        self._path = home / ANNOTATIONS / re.sub(r"\W", "_", layout.storage_prefix_of(sweep))
        self._known = Annotations("", [], {})
        self._lock = threading.Lock()

    def read(self) -> Annotations:
        """Return them all. The notes are read again only if a file has changed."""
        files = self._files()
        version = short_hash(repr(files).encode())
        if (known := self._known).version != version:
            stars = [trial for trial, kind, _ in files if kind == "star"]
            notes = {trial: self._note(trial) for trial, kind, _ in files if kind == "txt"}
            known = self._known = Annotations(version, stars, notes)
        return known

    def set_star(self, trial: int, is_starred: bool) -> None:
        """Give a trial a star, or take it away."""
        with self._writing():
            self._replace(f"{trial}.star", b"" if is_starred else None)

    def set_note(self, trial: int, text: str, previous: str) -> None:
        """Replace a trial's note, if that is still `previous`. An empty text removes it."""
        if len(text) > MAX_NOTE_LENGTH:
            raise InputError(f"a note may have {MAX_NOTE_LENGTH:,} characters. Shorten it.")
        with self._writing():
            if len(stored := self._note(trial, MAX_NOTE_LENGTH + 1)) > MAX_NOTE_LENGTH:
                raise InputError(
                    f"trial {trial}'s note is longer than the page shows, so saving would cut it. "
                    f"Edit {self._path / f'{trial}.txt'} instead."
                )
            if stored not in (previous, text):
                raise NoteConflictError(
                    f"trial {trial}'s note was changed elsewhere. Read it, and then save again."
                )
            self._replace(f"{trial}.txt", text.encode() if text else None)

    def _files(self) -> list[tuple[int, str, tuple[int, ...]]]:
        """List each file's trial, its kind, and numbers that change with its text."""
        files = []
        with suppress(OSError):
            for entry in [] if self._is_behind_link() else list(os.scandir(self._path)):
                with suppress(OSError):
                    if (name := _FILE_NAME.fullmatch(entry.name)) and not entry.is_symlink():
                        status = entry.stat()
                        stamp = status.st_ino, status.st_mtime_ns, status.st_size
                        files.append((int(name[1]), name[2], stamp))
        return sorted(files)

    def _note(self, trial: int, most: int = MAX_NOTE_LENGTH) -> str:
        with suppress(OSError):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            descriptor = os.open(self._path / f"{trial}.txt", flags)
            with open(descriptor, encoding="utf-8-sig", errors="replace") as file:
                return file.read(most)
        return ""

    def _is_behind_link(self) -> bool:
        """Return True if a link would lead to files outside the sweep, which must not be shown."""
        return self._path.is_symlink() or self._path.parent.is_symlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Keep other threads and processes from writing, and explain any failure."""
        try:
            if self._is_behind_link():
                raise FolderError(f"{self._path} is behind a link. Put a folder in its place.")
            make_folders(self._path, 0o777)
            with self._lock, (self._path / ".lock").open("a") as lock_file:
                with suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(lock_file, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise FolderError(
                f"stars and notes are kept in {self._path.parent}, which can't be written to "
                f"({error.strerror}). Allow that, or open a copy of the sweep."
            ) from None

    def _replace(self, name: str, data: bytes | None) -> None:
        """Write a file in one step, or remove it if `data` is None."""
        if data is None:
            (self._path / name).unlink(missing_ok=True)
        else:
            draft = self._path / draft_name()
            try:
                draft.write_bytes(data)
                sync(draft)
                draft.rename(self._path / name)
            finally:
                remove(draft)
        sync(self._path)
