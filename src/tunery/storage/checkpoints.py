"""Writing, checking and removing the checkpoints in a sweep's folder.

A checkpoint is a folder that appears atomically and never changes. A worker writes it as a
`CheckpointDraft`. The controller lists and removes checkpoints through `CheckpointFolders`.
"""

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
        """Sync the draft and rename it. Return its path within the sweep, and its size in bytes."""
        size = sync_tree(self.folder)
        final = self.folder.with_name(f"step-{step:.10g}.{self._attempt}.{next(_serial)}")
        self.folder.rename(final)
        # The first checkpoint may have created its parent folders, which must be synced too.
        for folder in final.parents[: 4 if self._is_first else 1]:
            sync(folder)
        return final.relative_to(self._sweep).as_posix(), size

    def abandon(self) -> None:
        """Remove the draft without publishing it."""
        remove_folder(self.folder)


# A step can be saved twice in one attempt, so a serial number keeps the names unique.
_serial = count(1)


def draft_of(sweep: Path, trial: int, attempt: int, rank: int) -> Path:
    """Return the folder in which one replica of an attempt writes its draft."""
    name = f"draft-{attempt}-{rank}" if rank else f"draft-{attempt}"
    return sweep / layout.checkpoints_of(trial) / name


def is_draft(path: str) -> bool:
    return Path(path).name.lstrip(".").startswith("draft-")


def attempt_of(path: str) -> int:
    """Return the number of the attempt that published a checkpoint, or 0 for any other path."""
    found = re.search(r"/step-.*\.(\d+)\.\d+$", path)
    return int(found[1]) if found and is_checkpoint(path) else 0


def make_inside(sweep: Path, folder: Path) -> Path:
    """Create `folder` and its parents inside the sweep's folder, and return it.

    This never creates the sweep's folder itself. If that was deleted, a new one would have no
    record, and the next run would refuse it.
    """
    try:
        folder.mkdir(exist_ok=True)
    except FileNotFoundError:
        if folder.parent == sweep:
            raise
        make_inside(sweep, folder.parent)
        folder.mkdir(exist_ok=True)
    return folder


def damage_to(checkpoint: Path, size: int) -> str | None:
    """Describe the damage to a checkpoint, as in "is gone". Return None if none is found.

    `size` is the number of bytes that it had when it was published.
    """
    try:
        found = _size_of(checkpoint)
    except FileNotFoundError:
        return "is gone"
    except OSError:
        return None  # The error may be transient, and the checkpoint intact.
    return f"has only {found:,} of its {size:,} bytes" if found < size else None


def _size_of(folder: str | Path) -> int:
    with os.scandir(folder) as found:
        entries = list(found)
    below = (_size_of(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False))
    files = (entry for entry in entries if entry.is_file(follow_symlinks=False))
    return sum(below) + sum(file.stat().st_size for file in files)


def sync_tree(folder: Path) -> int:
    """Sync a folder and all its files to disk, and return its size in bytes.

    The targets of symbolic links are not counted, since they may change.
    """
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
        """Yield every checkpoint's path, including drafts and those missing from the record."""
        for trial in _list_folder(self._sweep / layout.TRIALS):
            parent = layout.checkpoints_of(trial)
            yield from (f"{parent}/{name}" for name in _list_folder(self._sweep / parent))

    def is_whole(self, path: str, size: int) -> bool:
        """Return True unless the checkpoint is missing or has fewer than `size` bytes."""
        return damage_to(self._sweep / path, size) is None

    def remove(self, path: str) -> None:
        """Remove a checkpoint. A path that is not a checkpoint's is ignored."""
        if is_checkpoint(path):
            remove_folder(self._sweep / path)


def is_checkpoint(path: str) -> bool:
    """Return True if `path` names an entry in a trial's checkpoints folder.

    A record can come from anywhere, so its paths must not be able to name any other folder.
    """
    parts = Path(path).parts
    return (
        len(parts) == 4 and ".." not in parts and path.startswith(layout.checkpoints_of(parts[1]))
    )


def _list_folder(folder: Path) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def remove_folder(folder: Path) -> None:
    """Remove as much of a folder as can be removed."""
    import shutil  # Its compression libraries would slow down each fork of the fork server.

    shutil.rmtree(folder, ignore_errors=True)
