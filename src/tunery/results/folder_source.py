"""Reading a sweep from the record in its folder, while another process may be running it.

This is the source behind `tn.load`, the commands that show results, and the dashboard.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tunery.display.text import short_path
from tunery.engine.snapshot import state_from_snapshot
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.model.facts import Fact, Reported
from tunery.record.folder import check_whole, has_record
from tunery.record.lock import is_locked
from tunery.record.reader import RecordReader, find_sweep

if TYPE_CHECKING:
    from tunery.storage.location import Storage

_FIX = "Give the `path` that it was run with. If it was just launched, see `tunery jobs`."

Observer = Callable[[Fact, SweepState], None]
"""A function that is called with each fact, just after the fact was applied to the state.

It is called under the source's lock. Reports of trials that have ended may be left out. If the
record is replaced, the function gets a new state.
"""


class FolderSource:
    """A `SweepSource` that replays the record in a folder, and keeps up with new commits.

    Args:
        folder: The sweep's folder.
        observe: A function to call with each fact.
        uses_snapshot: If true, start from the record's snapshot and replay only the later facts. An
            observer needs all the facts, so there is no snapshot with one.
    """

    def __init__(
        self, folder: Path, observe: Observer | None = None, uses_snapshot: bool = True
    ) -> None:
        if not has_record(folder):
            check_whole(folder)
            raise FolderError(_no_sweep_message(folder))
        self.folder = folder
        self.objects: Mapping[str, object] = {}
        self.is_live = False
        self._read_at: int | None = None
        self._observe = observe
        self._sweep_state, self._last_commit = SweepState(), 0
        if (
            uses_snapshot
            and not observe
            and (sweep_state := state_from_snapshot(RecordReader(folder).snapshot()))
        ):
            self._sweep_state, self._last_commit = sweep_state, sweep_state.size
        self._lock = threading.RLock()
        self._catch_up()
        if not self._sweep_state.size:
            raise FolderError(f"the sweep in {folder} has not begun. Run it first.")

    @property
    def location(self) -> str:
        """The sweep's path or URL, in the short form for messages."""
        return short_path(self.folder)

    @property
    def url(self) -> str:
        """The path or URL where the controller looks for steering requests. It may hold a key."""
        return str(self.folder)

    @property
    def trial_storage(self) -> "Storage | None":
        """Where a mirror has the trials' checkpoints and logs. A folder has them itself."""
        return None

    def refresh(self) -> None:
        """Read any new commits now."""
        with self._lock:
            self._catch_up()

    def address_of(self, path: str) -> str:
        """Return the full path or URL of a log or a checkpoint, given its path in the sweep."""
        return str(self.folder / path)

    def fetch(self, path: str) -> None:
        """Make sure that a log or a checkpoint is in the folder. Only a mirror has work to do."""

    @property
    def now(self) -> float:
        return self._sweep_state.time

    @contextmanager
    def reading(self) -> Iterator[SweepState]:
        with self._lock:
            if self.is_live or self._changed_at() not in (None, self._read_at):
                self._catch_up()
            yield self._sweep_state

    def reports(self, trial: int) -> list[Reported]:
        return RecordReader(self._current_folder()).reports(trial)

    def _catch_up(self) -> None:
        """Update `is_live`, and apply the commits that are new since the last call."""
        # Check the lock first. Otherwise a sweep that ends in between would seem to have crashed.
        folder = self._current_folder()
        self.is_live, self._read_at = is_locked(folder), self._changed_at()
        self._last_commit = RecordReader(folder).skim(self._apply, after=self._last_commit)

    def _apply(self, fact: Fact) -> None:
        self._sweep_state.apply(fact)
        if self._observe:
            self._observe(fact, self._sweep_state)

    def _start_over(self) -> None:
        self._sweep_state, self._last_commit = SweepState(), 0

    def _current_folder(self) -> Path:
        """Return the folder that holds this sweep now. A `fresh` run may have set it aside."""
        return (
            find_sweep(self.folder, self._sweep_state.sweep)
            if self._sweep_state.size
            else self.folder
        )

    def _changed_at(self) -> int | None:
        """Return a value that changes whenever a controller starts, or None if there is none.

        It is the time of the lock file, which each controller writes to.
        """
        with suppress(OSError):
            return (self.folder / layout.LOCK).stat().st_mtime_ns
        return None


def _no_sweep_message(folder: Path) -> str:
    """Return the error message for a folder with no sweep. It suggests sweeps that are nearby."""
    if folder.is_file():
        return f"{folder} is a file. Give the sweep's folder, which `tunery run` prints."
    near = folder if folder.is_dir() else folder.parent
    records = [*near.glob(f"*/{layout.RECORD}"), *near.glob(f"{layout.RUNS}/*/{layout.RECORD}")]
    if sweeps := sorted(str(record.parent) for record in records):
        return f"there is no sweep in {folder}. Did you mean {' or '.join(sweeps[-3:])}?"
    return f"there is no sweep in {folder}. {_FIX}"
