"""Finds the files of a sweep that its record doesn't know, so that none is deleted or reused.

A record that was restored from an older copy has them, and so may one whose controller was killed.
"""

import os
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.facts import Discarded, Fact, Opened
from tunery.record.reader import RecordReader
from tunery.storage.checkpoints.folders import CheckpointFolders, attempt_of, is_draft

if TYPE_CHECKING:
    from tunery.storage.location import Storage


def unrecorded_in(folder: Path, sweep_state: SweepState) -> list[str]:
    """Lists the folders of trials that never ran, and checkpoints that were never given up."""
    trials = folder / layout.TRIALS
    unknown = set(_never_run(os.listdir(trials) if trials.is_dir() else (), sweep_state))
    checkpoints = {
        path
        for path in CheckpointFolders(folder).stored()
        if not (path in sweep_state.holders or is_draft(path) or Path(path).parts[1] in unknown)
    }
    if checkpoints:
        checkpoints -= _given_up(folder)
    return sorted([*(f"{layout.TRIALS}/{name}" for name in unknown), *checkpoints])


def move_aside(folder: Path, paths: list[str]) -> Path:
    """Moves those paths to a new folder in the sweep's, and returns that."""
    places = (folder / layout.UNRECORDED / str(number) for number in count(1))
    place = next(place for place in places if not place.exists())
    for path in paths:
        (place / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / path, place / path)
    return place


def is_ahead(depot: "Storage", sweep_state: SweepState) -> bool:
    """Tells whether `storage` has files of attempts that the record never began."""
    for path in depot.folders(layout.TRIALS, depth=3) + depot.folders(layout.TRIALS, depth=1):
        trial = path.partition("/")[0]
        if _never_run([trial], sweep_state):
            return True
        attempt = attempt_of(f"{layout.TRIALS}/{path}")
        if trial.isdecimal() and attempt > sweep_state.trial(int(trial)).attempts:
            return True
    return False


def _never_run(names: Iterable[str], sweep_state: SweepState) -> list[str]:
    def has_run(trial: int) -> bool:
        return 0 < trial <= len(sweep_state.trials) and sweep_state.trial(trial).attempts > 0

    return [name for name in names if name.isdecimal() and not has_run(int(name))]


def _given_up(folder: Path) -> set[str]:
    """Returns the checkpoints that a controller meant to remove, and not those that it missed."""
    paths: set[str] = set()
    opened_at = 0.0

    def observe(fact: Fact) -> None:
        nonlocal opened_at
        if isinstance(fact, Opened):
            opened_at = fact.time
        elif isinstance(fact, Discarded) and fact.time > opened_at:
            paths.add(fact.path)

    RecordReader(folder).skim(observe, after=0)
    return paths
