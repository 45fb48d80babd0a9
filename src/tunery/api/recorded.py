"""A sweep as its folder tells it. Another process may be running it."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tunery.core.ledger import Ledger
from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.model.facts import Reported
from tunery.store.folder import check_whole, has_record
from tunery.store.lock import is_locked
from tunery.store.reader import RecordReader


class Recorded:
    def __init__(self, folder: Path) -> None:
        if not has_record(folder):
            check_whole(folder)
            raise FolderError(_no_sweep(folder))
        self.folder = folder
        self.objects: Mapping[str, object] = {}
        self.is_live = False
        self._reader = RecordReader(folder)
        self._ledger = Ledger()
        self._lock = threading.RLock()
        self._catch_up()
        if not self._ledger.size:
            raise FolderError(f"the sweep in {folder} has not begun. Run it first.")

    @property
    def now(self) -> float:
        return self._ledger.time

    @contextmanager
    def reading(self) -> Iterator[Ledger]:
        with self._lock:
            if self.is_live:
                self._catch_up()
            yield self._ledger

    def reports(self, trial: int) -> list[Reported]:
        return self._reader.reports(trial)

    def _catch_up(self) -> None:
        # In this order, so that a sweep which ends in between is not taken to have crashed.
        self.is_live = is_locked(self.folder)
        self._reader.replay(self._ledger.apply, after=self._ledger.size)


def _no_sweep(folder: Path) -> str:
    if folder.is_file():
        return f"{folder} is a file. Give the sweep's folder, which `tunery run` prints."
    near = folder if folder.is_dir() else folder.parent
    records = [*near.glob(f"*/{layout.RECORD}"), *near.glob(f"{layout.RUNS}/*/{layout.RECORD}")]
    if sweeps := sorted(str(record.parent) for record in records):
        return f"there is no sweep in {folder}. Did you mean {' or '.join(sweeps[-3:])}?"
    return f"there is no sweep in {folder}. Give the `path` that it was run with."
