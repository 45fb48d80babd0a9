"""A checkpoint is a folder that appears whole or not at all, and never changes."""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from tunery.model import layout
from tunery.storage.syncing import sync

Save = Callable[[Path], object]
"""A function that writes a checkpoint into the folder that it is given."""

CANNOT_WRITE = "could not write a checkpoint"


class CheckpointDraft:
    """A folder to fill, which becomes a checkpoint when it is published."""

    def __init__(self, sweep: Path, trial: int, attempt: int, rank: int = 0) -> None:
        self._sweep = sweep
        self._attempt = attempt
        self.folder = draft_of(sweep, trial, attempt, rank)
        self._is_first = not self.folder.parent.exists()
        make_inside(sweep, self.folder)

    def publish(self, step: float) -> tuple[str, int]:
        """Returns the checkpoint's path in the sweep's folder, and its size."""
        size = sync_tree(self.folder)
        final = self.folder.with_name(f"step-{step:.10g}.{self._attempt}.{next(_serial)}")
        self.folder.rename(final)
        for folder in final.parents[: 4 if self._is_first else 1]:
            sync(folder)
        return final.relative_to(self._sweep).as_posix(), size

    def abandon(self) -> None:
        remove_folder(self.folder)


# A step can be saved twice in one attempt, and a name is never used again.
_serial = count(1)


def draft_of(sweep: Path, trial: int, attempt: int, rank: int) -> Path:
    name = f"draft-{attempt}-{rank}" if rank else f"draft-{attempt}"
    return sweep / layout.checkpoints_of(trial) / name


def is_draft(path: str) -> bool:
    return Path(path).name.lstrip(".").startswith("draft-")


def attempt_of(path: str) -> int:
    """Returns the number of the attempt that published a checkpoint, and 0 for any other path."""
    found = re.search(r"/step-.*\.(\d+)\.\d+$", path)
    return int(found[1]) if found and is_checkpoint(path) else 0


def make_inside(sweep: Path, folder: Path) -> Path:
    """Never the sweep's own folder: if that has gone, one with no record would be refused."""
    try:
        folder.mkdir(exist_ok=True)
    except FileNotFoundError:
        if folder.parent == sweep:
            raise
        make_inside(sweep, folder.parent)
        folder.mkdir(exist_ok=True)
    return folder


def damage_to(checkpoint: Path, size: int) -> str | None:
    """What has befallen it since it was published with that size, if anything has."""
    try:
        found = _size_of(checkpoint)
    except FileNotFoundError:
        return "is gone"
    except OSError:
        return None  # It may be whole, behind a fault that passes.
    return f"has only {found:,} of its {size:,} bytes" if found < size else None


def _size_of(folder: str | Path) -> int:
    with os.scandir(folder) as found:
        entries = list(found)
    below = (_size_of(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False))
    files = (entry for entry in entries if entry.is_file(follow_symlinks=False))
    return sum(below) + sum(file.stat().st_size for file in files)


def sync_tree(folder: Path) -> int:
    """Returns its size, without what links lead to, which may change."""
    size = 0
    for parent, _, names in os.walk(folder):
        paths = (os.path.join(parent, name) for name in names)
        size += sum(sync(path) for path in paths if stat.S_ISREG(os.lstat(path).st_mode))
        sync(parent)
    return size


class CheckpointFolders:
    """The checkpoints in a sweep's folder, as the controller sees them."""

    def __init__(self, sweep: Path) -> None:
        self._sweep = sweep

    def stored(self) -> Iterator[str]:
        """All that are there, with drafts and those that the record never heard of."""
        for trial in _entries(self._sweep / layout.TRIALS):
            parent = layout.checkpoints_of(trial)
            yield from (f"{parent}/{name}" for name in _entries(self._sweep / parent))

    def is_whole(self, path: str, size: int) -> bool:
        return damage_to(self._sweep / path, size) is None

    def remove(self, path: str) -> None:
        if is_checkpoint(path):
            remove_folder(self._sweep / path)


def is_checkpoint(path: str) -> bool:
    """A record can come from anywhere, and must not be able to name a folder outside."""
    parts = Path(path).parts
    return (
        len(parts) == 4 and ".." not in parts and path.startswith(layout.checkpoints_of(parts[1]))
    )


def _entries(folder: Path) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def remove_folder(folder: Path) -> None:
    """Remove as much of a folder as can be removed."""
    import shutil  # Its compression libraries would make each fork of the template slower.

    shutil.rmtree(folder, ignore_errors=True)
