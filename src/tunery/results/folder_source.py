"""A sweep as its folder tells it. Another process may be running it."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from tunery.display.text import short_path
from tunery.engine.snapshot import state_from_snapshot
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.model.facts import Fact, Reported
from tunery.record.folder import check_whole, has_record
from tunery.record.lock import is_locked
from tunery.record.reader import RecordReader, find_sweep

_FIX = "Give the `path` that it was run with. If it was just launched, see `tunery jobs`."

Observer = Callable[[Fact, SweepState], None]
"""It is told of each fact that the ledger has just taken in, under the reader's lock.

Reports of trials that have ended may be left out. If the record is replaced, it gets a new ledger.
"""


class FolderSource:
    def __init__(
        self, folder: Path, observe: Observer | None = None, uses_snapshot: bool = True
    ) -> None:
        if not has_record(folder):
            check_whole(folder)
            raise FolderError(_no_sweep(folder))
        self.folder = folder
        self.objects: Mapping[str, object] = {}
        self.is_live = False
        self._read_at: int | None = None
        self._observe = observe
        self._sweep_state, self._last = SweepState(), 0
        if (
            uses_snapshot
            and not observe
            and (sweep_state := state_from_snapshot(RecordReader(folder).snapshot()))
        ):
            self._sweep_state, self._last = sweep_state, sweep_state.size
        self._lock = threading.RLock()
        self._catch_up()
        if not self._sweep_state.size:
            raise FolderError(f"the sweep in {folder} has not begun. Run it first.")

    @property
    def location(self) -> str:
        """As the user would name it."""
        return short_path(self.folder)

    @property
    def url(self) -> str:
        """Where its controller looks for requests. It may hold a key."""
        return str(self.folder)

    def refresh(self) -> None:
        with self._lock:
            self._catch_up()

    def address_of(self, path: str) -> str:
        """Where a log or a checkpoint is kept."""
        return str(self.folder / path)

    def fetch(self, path: str) -> None:
        """Sees to it that a log or a checkpoint is in the folder, where that is only a copy."""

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
        return RecordReader(self._home()).reports(trial)

    def _catch_up(self) -> None:
        # In this order, so that a sweep which ends in between is not taken to have crashed.
        home = self._home()
        self.is_live, self._read_at = is_locked(home), self._changed_at()
        self._last = RecordReader(home).skim(self._take, after=self._last)

    def _take(self, fact: Fact) -> None:
        self._sweep_state.apply(fact)
        if self._observe:
            self._observe(fact, self._sweep_state)

    def _start_over(self) -> None:
        self._sweep_state, self._last = SweepState(), 0

    def _home(self) -> Path:
        return (
            find_sweep(self.folder, self._sweep_state.sweep)
            if self._sweep_state.size
            else self.folder
        )

    def _changed_at(self) -> int | None:
        """Each controller signs the lock."""
        with suppress(OSError):
            return (self.folder / layout.LOCK).stat().st_mtime_ns
        return None


def _no_sweep(folder: Path) -> str:
    if folder.is_file():
        return f"{folder} is a file. Give the sweep's folder, which `tunery run` prints."
    near = folder if folder.is_dir() else folder.parent
    records = [*near.glob(f"*/{layout.RECORD}"), *near.glob(f"{layout.RUNS}/*/{layout.RECORD}")]
    if sweeps := sorted(str(record.parent) for record in records):
        return f"there is no sweep in {folder}. Did you mean {' or '.join(sweeps[-3:])}?"
    return f"there is no sweep in {folder}. {_FIX}"
