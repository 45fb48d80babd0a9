"""Finds and removes the checkpoints that a script has written in its trial's own folder."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from tunery.model import layout
from tunery.model.spec import Spec
from tunery.storage import trees


def own_checkpoints(sweep: Path, trial: int, spec: Spec) -> list[Path]:
    """Lists what the command's `checkpoints` glob matches, but nothing behind a link."""
    recipe = spec.target.recipe
    if not (pattern := recipe and recipe.command and recipe.command.get("checkpoints")):
        return []
    work = (sweep / layout.TRIALS).resolve() / Path(layout.work_of(trial)).relative_to(
        layout.TRIALS
    )
    matches = {path for path in work.glob(pattern) if path.parent.resolve() == path.parent}
    matches.discard(work)
    return sorted(path for path in matches if matches.isdisjoint(path.parents))


def remove_all(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # What is left is found again by the next run.
            trees.remove(path)


def size_of(path: Path) -> int:
    """Adds up the bytes of a file, or of the files in a folder, without following links."""
    with suppress(OSError):
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            return sum(size_of(path / name) for name in os.listdir(path))
        return status.st_size
    return 0


def size_of_other_files(sweep: Path, trial: int, own_size: int) -> int:
    """Adds up the bytes of a trial's files that are no checkpoints, such as its logs."""
    checkpoints = sweep / layout.checkpoints_of(trial)
    others = (path for path in checkpoints.parent.glob("*") if path != checkpoints)
    return max(sum(map(size_of, others)) - own_size, 0)
