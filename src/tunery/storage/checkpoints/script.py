"""Finds and removes the checkpoints that a script has written in its trial's own folder."""

import os
import stat
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from tunery.model import layout
from tunery.model.spec import Spec
from tunery.storage import files

if TYPE_CHECKING:
    from tunery.storage.location import Storage


class ScriptCheckpoints:
    """They are what the command's `checkpoints` glob matches, in the sweep's folder or `depot`.

    What can't be read or removed now is found again by the next run.
    """

    def __init__(self, sweep: Path, spec: Spec, depot: "Storage | None" = None) -> None:
        recipe = spec.target.recipe
        self._pattern: str = ((recipe and recipe.command) or {}).get("checkpoints", "")
        self._sweep = sweep
        self._depot = depot

    def sizes(self, trial: int) -> dict[str, int]:
        """Returns the bytes of each, by its path in the trial's folder."""
        here = {name: size_of(path) for name, path in self._here(trial).items()}
        stored: dict[str, int] = {}
        with suppress(OSError):
            for name, size in self._stored(trial).values():
                stored[name] = stored.get(name, 0) + size
        return here | stored

    def remove(self, trial: int) -> None:
        with suppress(OSError):
            for path in self._here(trial).values():
                files.remove(path)
            if self._depot and (stored := self._stored(trial)):
                self._depot.remove_within(layout.work_of(trial), stored)

    def size_of_other_files(self, trial: int) -> int:
        """Adds up the bytes in the trial's folder that are of no checkpoint, such as its logs."""
        copies = self._sweep / layout.checkpoints_of(trial)
        size = sum(size_of(path) for path in copies.parent.glob("*") if path != copies)
        return size - sum(map(size_of, self._here(trial).values()))

    def _here(self, trial: int) -> dict[str, Path]:
        """Passes over what is behind a link, since that is not the trial's to remove."""
        if not self._pattern:
            return {}
        trials = (self._sweep / layout.TRIALS).resolve()
        work = trials / Path(layout.work_of(trial)).relative_to(layout.TRIALS)
        found = {path for path in work.glob(self._pattern) if path.parent.resolve() == path.parent}
        found.discard(work)
        outermost = (path for path in found if found.isdisjoint(path.parents))
        return {path.relative_to(work).as_posix(): path for path in outermost}

    def _stored(self, trial: int) -> dict[str, tuple[str, int]]:
        """Maps each file and folder of a checkpoint in `depot` to that checkpoint and its size."""
        if not (self._pattern and self._depot):
            return {}
        contents = self._depot.contents(layout.work_of(trial))
        sizes = dict.fromkeys(contents.folders, 0) | {f.path: f.size for f in contents.files}
        pattern, found = PurePosixPath(self._pattern).parts, {}
        needs_folder = self._pattern.endswith(("/", "**"))
        for path, size in sizes.items():
            parts = tuple(path.split("/"))
            for start in (parts[:length] for length in range(1, len(parts) + 1)):
                is_folder = len(start) < len(parts) or path in contents.folders
                if _matches(start, pattern) and (is_folder or not needs_folder):
                    found[path] = "/".join(start), size
                    break
        return found


def size_of(path: Path) -> int:
    """Adds up the bytes of a file, or of the files in a folder, without following links."""
    with suppress(OSError):
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            return sum(size_of(path / name) for name in os.listdir(path))
        return status.st_size
    return 0


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """Matches a path as `Path.glob` would, which needs the files to be on a disk."""
    if pattern[:1] == ("**",):
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    if not (parts and pattern):
        return parts == pattern
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
