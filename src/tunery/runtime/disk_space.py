"""Freeing the disk space that checkpoints take.

`SizeLimit` enforces the `size` of the `keep` option in a running sweep. `clean` is `tunery clean`.
"""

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
    """The checkpoints that a script saves by itself, which its `checkpoints` glob matches.

    They are in the trials' folders, either in the sweep's folder or in `remote`, its location in
    `storage`. Errors in reading or removing are ignored, since the next run finds the files again.
    """

    def __init__(self, sweep: Path, spec: Spec, remote: "Storage | None" = None) -> None:
        recipe = spec.target.recipe
        self._pattern: str = ((recipe and recipe.command) or {}).get("checkpoints", "")
        self._sweep = sweep
        self._remote = remote

    def sizes(self, trial: int) -> dict[str, int]:
        """Return the bytes of each checkpoint of a trial, by its path in the trial's folder."""
        local = {name: size_of(path) for name, path in self._local(trial).items()}
        stored: dict[str, int] = {}
        with suppress(OSError):
            for name, size in self._stored(trial).values():
                stored[name] = stored.get(name, 0) + size
        return local | stored

    def remove(self, trial: int) -> None:
        with suppress(OSError):
            for path in self._local(trial).values():
                files.remove(path)
            if self._remote and (stored := self._stored(trial)):
                self._remote.remove_within(layout.work_of(trial), stored)

    def size_of_other_files(self, trial: int) -> int:
        """Return the bytes in the trial's folder that belong to no checkpoint, such as logs."""
        copies = self._sweep / layout.checkpoints_of(trial)
        size = sum(size_of(path) for path in copies.parent.glob("*") if path != copies)
        return size - sum(map(size_of, self._local(trial).values()))

    def _local(self, trial: int) -> dict[str, Path]:
        """Return the trial's checkpoints in the sweep's folder, by their relative paths.

        Anything behind a symbolic link is skipped, since it is not the trial's to remove.
        """
        if not self._pattern:
            return {}
        trials = (self._sweep / layout.TRIALS).resolve()
        work = trials / Path(layout.work_of(trial)).relative_to(layout.TRIALS)
        found = {path for path in work.glob(self._pattern) if path.parent.resolve() == path.parent}
        found.discard(work)
        outermost = (path for path in found if found.isdisjoint(path.parents))
        return {path.relative_to(work).as_posix(): path for path in outermost}

    def _stored(self, trial: int) -> dict[str, tuple[str, int]]:
        """Map each checkpoint file and folder in `storage` to its checkpoint and its own size."""
        if not (self._pattern and self._remote):
            return {}
        contents = self._remote.contents(layout.work_of(trial))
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


class SizeLimit:
    """A `Record` wrapper that applies the `keep` size to the checkpoints that scripts save.

    The engine asks it for the sizes of ended trials, and tells it whose checkpoints to discard. It
    removes those only after the next commit, so that nothing is deleted before the record says so.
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
        self._other_sizes: dict[int, int] = {}
        self._others_size = 0
        self._unwanted: set[int] = set()
        self._has_warned = False
        self.maintain = record.maintain
        engine.retention.own = self

    @cached_property
    def _scripts(self) -> ScriptCheckpoints:
        """The scripts' checkpoints.

        This is lazy, since opening settles the location in `storage`.
        """
        spec, remote = self._sweep_state.spec, None
        if self._storage and spec.storage:
            remote = self._storage.below(
                f"{spec.storage.name}/{layout.storage_prefix_of(self._sweep_state.sweep)}"
            )
        return ScriptCheckpoints(self._folder, spec, remote)

    def size_of(self, trial: int) -> int:
        """Measure a trial's folder, and return the bytes of its script's checkpoints."""
        others = self._scripts.size_of_other_files(trial)
        self._others_size += others - self._other_sizes.get(trial, 0)
        self._other_sizes[trial] = others
        return 0 if trial in self._unwanted else sum(self._scripts.sizes(trial).values())

    def discard(self, trial: int) -> None:
        """Mark the checkpoints that a trial's script saved for removal after the next commit."""
        self._unwanted.add(trial)

    def commit(self, facts: Sequence[Fact]) -> None:
        self._record.commit(facts)
        while self._unwanted:
            self._scripts.remove(self._unwanted.pop())
        limit, kept = self._sweep_state.spec.keep.size or 0, self._retention.size
        if not self._has_warned and (excess := _excess_warning(limit, kept, self._others_size)):
            self._has_warned = True
            self._notify(excess)
        if isinstance(facts[-1], Closed) and kept > limit:
            self._notify(
                f"The best trial's checkpoints alone take {format_size(kept)}, which is over the "
                f"`keep` size of {format_size(limit)}. They are kept all the same."
            )


def clean(
    folder: Path, keep: Keep, unfinished: bool, notify: Callable[[str], None] = print
) -> tuple[int, int, int]:
    """Remove the checkpoints that `keep` does not cover, from a sweep that is not running.

    Args:
        folder: The sweep's folder.
        keep: Which checkpoints to keep.
        unfinished: If true, also give up the checkpoints that unfinished trials need to resume.
        notify: Shows a message to the user.

    Returns:
        The number of checkpoints removed, their size in bytes, and the number left.
    """
    source = FolderSource(folder, uses_snapshot=False)  # Don't trust a cache before deleting.
    check_writable(folder)
    with ExitStack() as stack:
        stack.callback(FolderLock(folder).release)
        sweep_state = stack.enter_context(source.reading())
        known = {held.path: held.size for trial in sweep_state.trials for held in trial.held}
        unrecorded = unrecorded_in(folder, sweep_state)
        changes: list[Fact] = []
        for fact in _cleaning_facts(sweep_state, keep, unfinished):
            fact.time = sweep_state.time
            sweep_state.apply(fact)
            changes.append(fact)
        # Remove before committing, since a full disk has no room for the commit.
        # If that then fails, the next controller copes with the missing checkpoints.
        checkpoints = CheckpointFolders(folder)
        unheld = set(checkpoints.stored()) - sweep_state.holders.keys()
        spared = set(unrecorded)
        unheld = {path for path in unheld if spared.isdisjoint((path, path.rsplit("/", 2)[0]))}
        sizes = {path: size_of(folder / path) for path in unheld}
        for path in unheld:
            checkpoints.remove(path)
        sizes |= _clean_script_checkpoints(
            ScriptCheckpoints(folder, sweep_state.spec), sweep_state, keep
        )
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
        if excess := _measure_excess(sweep_state, folder):
            notify(excess)
        return len(sizes), sum(sizes.values()), len(sweep_state.holders)


def size_of(path: Path) -> int:
    """Return the bytes of a file, or of all files in a folder, without following links."""
    with suppress(OSError):
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            return sum(size_of(path / name) for name in os.listdir(path))
        return status.st_size
    return 0


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """Match a path as `Path.glob` would. That method itself works only for files on a disk."""
    if pattern[:1] == ("**",):
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    if not (parts and pattern):
        return parts == pattern
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _excess_warning(limit: int, checkpoints: int, others: int) -> str | None:
    """Return a warning if the folders exceed `limit` and other files are a real part of that.

    Otherwise return None. All three arguments are in bytes.
    """
    if checkpoints + others <= limit or others < limit / 10:
        return None
    return (
        f"The trials' folders exceed the `keep` size of {format_size(limit)}: other files than "
        f"checkpoints take {format_size(others)}, and Tunery never removes those. Have the trials "
        "write less, or name a script's own checkpoints with `checkpoints`."
    )


def _clean_storage(sweep_state: SweepState, folder: Path, keep: Keep) -> dict[str, int]:
    """Remove the unneeded checkpoints from `storage`, and return their sizes, or 0 if unknown.

    A copied or restored folder removes none: its record doesn't know what the original saved since.
    """
    if (stored := sweep_state.spec.storage) is None or not stored.belongs_to(identity_of(folder)):
        return {}
    from tunery.storage.stored_checkpoints import stored_in, sweep_storage

    remote = sweep_storage(stored, sweep_state.sweep)
    try:
        if is_ahead(remote, sweep_state):
            return {}
        unheld = [path for path in stored_in(remote) if path not in sweep_state.holders]
        remote.remove(*unheld)
    except OSError as error:
        raise SweepError(f"the folder is clean, but {stored.url} is not: {error}") from None
    script_sizes = _clean_script_checkpoints(
        ScriptCheckpoints(folder, sweep_state.spec, remote), sweep_state, keep
    )
    return dict.fromkeys(unheld, 0) | script_sizes


def _cleaning_facts(sweep_state: SweepState, keep: Keep, unfinished: bool) -> Iterator[Fact]:
    """Yield the facts that give up checkpoints. The caller applies each before taking the next."""
    retention = Retention(sweep_state)
    for trial in sweep_state.trials:
        if unfinished and trial.held and trial.status not in ENDED and not trial.released:
            yield Released(trial.id)
        yield from retention.review(trial, keep)


def _clean_script_checkpoints(
    scripts: ScriptCheckpoints, sweep_state: SweepState, keep: Keep
) -> dict[str, int]:
    """Remove what scripts saved for trials that keep no checkpoint. Return the sizes by path."""
    count = len(sweep_state.trials) if keep.best is None else keep.best
    best = (
        {trial.id for trial in best_trials(sweep_state.trials, sweep_state.spec, count)}
        if count
        else set()
    )
    removed: dict[str, int] = {}
    for trial in sweep_state.trials:
        is_over = trial.status in ENDED or trial.released
        if (
            is_over
            and not trial.held
            and trial.id not in best
            and (sizes := scripts.sizes(trial.id))
        ):
            scripts.remove(trial.id)
            removed |= {f"{layout.work_of(trial.id)}/{name}": size for name, size in sizes.items()}
    return removed


def _measure_excess(sweep_state: SweepState, folder: Path) -> str | None:
    """Measure all trials' folders, and return the warning about other files, or None."""
    if (limit := sweep_state.spec.keep.size) is None:
        return None
    scripts, checkpoints, others = ScriptCheckpoints(folder, sweep_state.spec), 0, 0
    for trial in sweep_state.trials:
        checkpoints += sum(scripts.sizes(trial.id).values()) + sum(held.size for held in trial.held)
        others += scripts.size_of_other_files(trial.id)
    return _excess_warning(limit, checkpoints, others)
