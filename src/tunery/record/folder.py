"""The sweep's folder as a whole: whether it can be used, and setting an old sweep aside."""

import os
from itertools import count
from pathlib import Path

from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.record.reader import damaged

# The record goes first: without it, the next run knows to move the rest.
_PARTS = (*(layout.RECORD + suffix for suffix in ("", "-wal", "-shm", "-journal")), layout.TRIALS)
_MOVING = "moving"


def has_record(folder: Path) -> bool:
    return os.path.lexists(folder / layout.RECORD)


def identity_of(folder: Path) -> int:
    """A move within a file system keeps it, and a copy has another."""
    return (folder / layout.RECORD).stat().st_ino


def check_writable(folder: Path) -> None:
    """Without making anything, since other input may yet turn out to be wrong."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir():
        raise FolderError(f"{existing} is a file, not a folder. Give another `path`.")
    for path in (existing, *([folder / layout.RECORD] if has_record(folder) else [])):
        if not os.access(path, os.W_OK):
            raise FolderError(f"{path} can't be written to. Allow that, or give another `path`.")


def check_whole(folder: Path) -> None:
    """Trials without a record belong to a sweep that has lost it, or to the user."""
    if (folder / layout.EARLIER / _MOVING).exists():
        return
    if (folder / layout.TRIALS).exists() and not (folder / layout.LOCK).exists():
        raise FolderError(
            f"{folder} is no sweep, and has a `trials` of its own. Give another `path`."
        )
    if any((folder / part).exists() for part in _PARTS):
        raise damaged(folder, "it is missing, though the folder holds a sweep's other files")


def set_aside(folder: Path) -> Path | None:
    """Moves the sweep into a folder of its own under `earlier`, where it still opens."""
    parts = [part for part in _PARTS if os.path.lexists(folder / part)]
    moving = folder / layout.EARLIER / _MOVING
    if not parts and not moving.exists():
        return None
    moving.mkdir(parents=True, exist_ok=True)
    for part in parts:
        (folder / part).rename(moving / part)
    names = (moving.with_name(str(number)) for number in count(1))
    return moving.rename(next(name for name in names if not name.exists()))
