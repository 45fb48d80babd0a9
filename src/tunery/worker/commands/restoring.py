"""Prepares `{trial.dir}` for a script with `on_resume`, which looks there for its checkpoint.

The folder may be new, or hold saves that were never recorded. Afterwards the script finds the
recorded checkpoint as its latest, or an empty folder if the trial starts over.
"""

import fcntl
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from tunery.model.errors import InputError
from tunery.model.values import Json
from tunery.storage.files import remove

SAVED_IN = "saved_in"
"""The key in a checkpoint's memo for the subfolder of `{trial.dir}` that it was saved in."""


def put_back(saved: Path, memo: Json, work: Path, pattern: str) -> None:
    """Copy a recorded checkpoint to where the script saved it, and remove any later ones.

    `work` is the trial's `{trial.dir}`, and `pattern` is the command's `checkpoints` glob.
    """
    subfolder = PurePath((memo or {}).get(SAVED_IN, ""))
    if subfolder.is_absolute() or ".." in subfolder.parts:  # The record may be untrusted.
        raise InputError(f"its checkpoint is recorded as saved in {subfolder}, outside its folder")
    place = work / subfolder / saved.name
    remove(place)
    place.parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if saved.is_dir() else shutil.copy2)(saved, place)
    name, time = _name_order(place), modified_time(place)
    for other in _matches(work, pattern):
        # A script picks its latest by name or by time. It may still need one that is earlier in
        # both, such as that of its best model.
        is_earlier = _name_order(other) < name and modified_time(other) < time
        if not (is_earlier or other.is_relative_to(place) or place.is_relative_to(other)):
            remove(other)


def start_over(work: Path, pattern: str, aside: Path) -> None:
    """Empty the folder. Its checkpoints are removed, and any other files are moved to `aside`."""
    for match in _matches(work, pattern):
        remove(match)
    if any(work.iterdir()):
        remove(aside)
        work.rename(aside)
        work.mkdir()


@contextmanager
def first_replica(lock: Path, attempt: int) -> Iterator[bool]:
    """Yield True for one of the replicas that share a folder. The others wait until it is done."""
    with lock.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        yield file.read() != str(attempt)
        file.truncate(0)
        file.write(str(attempt))


def modified_time(match: Path) -> float:
    """Return the latest modification time of a file or within a folder, or 0 if it is gone."""
    with suppress(FileNotFoundError):
        return max(path.stat().st_mtime for path in (match, *match.rglob("*")))
    return 0.0


def _matches(work: Path, pattern: str) -> list[Path]:
    """Return the glob's matches, except those behind a link, which are not the trial's own."""
    real = work.resolve()
    found = (path for path in work.glob(pattern) if path != work)
    return [path for path in found if path.parent.resolve().is_relative_to(real)]


def _name_order(path: Path) -> list[str]:
    """Return a sort key under which `checkpoint-9` comes before `checkpoint-10`."""
    return [part.zfill(30) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]
