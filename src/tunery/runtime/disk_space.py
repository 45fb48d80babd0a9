"""Frees the disk that checkpoints take: under the `size` in `keep`, and for `tunery clean`."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from tunery.analysis.outcomes import best_trials
from tunery.controller.ports import Record
from tunery.engine.engine import Engine
from tunery.engine.retention import Retention
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import FolderError, SweepError
from tunery.model.facts import Closed, Fact, Released
from tunery.model.spec import Keep, Spec
from tunery.model.trials import ENDED
from tunery.model.units import counted, format_size
from tunery.record.folder import check_writable, identity_of
from tunery.record.lock import FolderLock
from tunery.record.writer import RecordWriter
from tunery.results.folder_source import FolderSource
from tunery.runtime.resume import is_ahead, unrecorded_in
from tunery.storage import files
from tunery.storage.checkpoints import CheckpointFolders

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


class SizeLimit:
    """Measures ended trials' folders for the engine, and removes what it gives up.

    It stands between the controller and its record, so that nothing goes before its commit.
    """

    def __init__(
        self,
        record: Record,
        engine: Engine,
        folder: Path,
        storage: "Storage | None",
        notify: Callable[[str], None],
    ) -> None:
        self._record = record
        self._sweep_state = engine.sweep_state
        self._retention = engine.retention
        self._folder = folder
        self._storage = storage
        self._notify = notify
        self._others: dict[int, int] = {}
        self._others_size = 0
        self._unwanted: set[int] = set()
        self._has_warned = False
        self.maintain = record.maintain
        engine.retention.own = self

    @cached_property
    def _own(self) -> ScriptCheckpoints:
        """Is made once the controller has taken over, which settles the place in `storage`."""
        spec, depot = self._sweep_state.spec, None
        if self._storage and spec.storage:
            depot = self._storage.below(
                f"{spec.storage.name}/{layout.storage_prefix_of(self._sweep_state.sweep)}"
            )
        return ScriptCheckpoints(self._folder, spec, depot)

    def size_of(self, trial: int) -> int:
        others = self._own.size_of_other_files(trial)
        self._others_size += others - self._others.get(trial, 0)
        self._others[trial] = others
        return 0 if trial in self._unwanted else sum(self._own.sizes(trial).values())

    def discard(self, trial: int) -> None:
        self._unwanted.add(trial)

    def commit(self, facts: Sequence[Fact]) -> None:
        self._record.commit(facts)
        while self._unwanted:
            self._own.remove(self._unwanted.pop())
        limit, kept = self._sweep_state.spec.keep.size or 0, self._retention.size
        if not self._has_warned and (excess := excess_of(limit, kept, self._others_size)):
            self._has_warned = True
            self._notify(excess)
        if isinstance(facts[-1], Closed) and kept > limit:
            self._notify(
                f"The best trial's checkpoints alone take {format_size(kept)}, which is over the "
                f"`keep` size of {format_size(limit)}. They are kept all the same."
            )


def excess_of(limit: int, checkpoints: int, others: int) -> str | None:
    """Says so if files that are no checkpoints have a real share in a folder that is too large."""
    if checkpoints + others <= limit or others < limit / 10:
        return None
    return (
        f"The trials' folders exceed the `keep` size of {format_size(limit)}: other files than "
        f"checkpoints take {format_size(others)}, and Tunery never removes those. Have the trials "
        "write less, or name a script's own checkpoints with `checkpoints`."
    )


def clean(
    folder: Path, keep: Keep, unfinished: bool, notify: Callable[[str], None] = print
) -> tuple[int, int, int]:
    """Returns how many checkpoints were removed, their bytes, and how many are left."""
    source = FolderSource(folder, uses_snapshot=False)  # What deletes should not go by a cache.
    check_writable(folder)
    with ExitStack() as stack:
        stack.callback(FolderLock(folder).release)
        sweep_state = stack.enter_context(source.reading())
        known = {each.path: each.size for trial in sweep_state.trials for each in trial.held}
        unrecorded = unrecorded_in(folder, sweep_state)
        changes: list[Fact] = []
        for fact in _changes(sweep_state, keep, unfinished):
            fact.time = sweep_state.time
            sweep_state.apply(fact)
            changes.append(fact)
        # Before the commit, for which a full disk has no room. A controller copes with a lost one.
        checkpoints = CheckpointFolders(folder)
        unheld = set(checkpoints.stored()) - sweep_state.holders.keys()
        spared = set(unrecorded)
        unheld = {path for path in unheld if spared.isdisjoint((path, path.rsplit("/", 2)[0]))}
        sizes = {path: size_of(folder / path) for path in unheld}
        for path in unheld:
            checkpoints.remove(path)
        sizes |= _clean_own(ScriptCheckpoints(folder, sweep_state.spec), sweep_state, keep)
        try:
            if changes:
                with closing(RecordWriter(folder)) as record:
                    record.commit(changes)
        except OSError as error:
            raise FolderError(f"{folder} can't be written to: {error}.") from None
        stored = _clean_storage(sweep_state, folder, keep)
        sizes = {path: known.get(path, size) for path, size in stored.items()} | sizes
        if unrecorded:
            notify(
                f"The record doesn't know {counted(len(unrecorded), 'folder')}, such as "
                f"{folder / unrecorded[0]}. Delete those yourself if you don't need them."
            )
        if excess := _excess(sweep_state, folder):
            notify(excess)
        return len(sizes), sum(sizes.values()), len(sweep_state.holders)


def _clean_storage(sweep_state: SweepState, folder: Path, keep: Keep) -> dict[str, int]:
    """Not for a copy of the folder, whose record doesn't know what the original has saved since."""
    if (stored := sweep_state.spec.storage) is None or not stored.belongs_to(identity_of(folder)):
        return {}
    from tunery.storage.stored_checkpoints import stored_in, sweep_storage

    depot = sweep_storage(stored, sweep_state.sweep)
    try:
        if is_ahead(depot, sweep_state):
            return {}
        unheld = [path for path in stored_in(depot) if path not in sweep_state.holders]
        depot.remove(*unheld)
    except OSError as error:
        raise SweepError(f"the folder is clean, but {stored.url} is not: {error}") from None
    own = _clean_own(ScriptCheckpoints(folder, sweep_state.spec, depot), sweep_state, keep)
    return dict.fromkeys(unheld, 0) | own


def _changes(sweep_state: SweepState, keep: Keep, unfinished: bool) -> Iterator[Fact]:
    retention = Retention(sweep_state)
    for trial in sweep_state.trials:
        if unfinished and trial.held and trial.status not in ENDED and not trial.released:
            yield Released(trial.id)
        yield from retention.review(trial, keep)


def _clean_own(own: ScriptCheckpoints, sweep_state: SweepState, keep: Keep) -> dict[str, int]:
    """Removes what scripts have saved for trials that keep no checkpoint, and returns the sizes."""
    count = len(sweep_state.trials) if keep.best is None else keep.best
    best = (
        {trial.id for trial in best_trials(sweep_state.trials, sweep_state.spec, count)}
        if count
        else set()
    )
    removed: dict[str, int] = {}
    for trial in sweep_state.trials:
        is_over = trial.status in ENDED or trial.released
        if is_over and not trial.held and trial.id not in best and (sizes := own.sizes(trial.id)):
            own.remove(trial.id)
            removed |= {f"{layout.work_of(trial.id)}/{name}": size for name, size in sizes.items()}
    return removed


def _excess(sweep_state: SweepState, folder: Path) -> str | None:
    if (limit := sweep_state.spec.keep.size) is None:
        return None
    own, checkpoints, others = ScriptCheckpoints(folder, sweep_state.spec), 0, 0
    for trial in sweep_state.trials:
        checkpoints += sum(own.sizes(trial.id).values()) + sum(each.size for each in trial.held)
        others += own.size_of_other_files(trial.id)
    return excess_of(limit, checkpoints, others)
