"""Finds a trial's checkpoint and own folder, which may be in the sweep's folder or in storage."""

import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import TuneryError
from tunery.record.reader import find_sweep

if TYPE_CHECKING:
    from tunery.storage.location import Storage


class TrialFiles:
    """The files of a sweep's trials. Downloads go to a temporary folder, never to the sweep's.

    Args:
        folder: The folder that the sweep ran in.
        sweep_state: The sweep's state. It is read only here.
        mirror: The trials' storage, if `folder` is a copy of a mirror.
    """

    def __init__(self, folder: Path, sweep_state: SweepState, mirror: "Storage | None") -> None:
        self.folder = find_sweep(folder, sweep_state.sweep)
        self._storage = mirror
        if mirror is None and (stored := sweep_state.spec.storage):
            from tunery.storage.stored_checkpoints import sweep_storage

            self._storage = sweep_storage(stored, sweep_state.sweep)

    def checkpoint(self, path: str, owner: object) -> Path | None:
        """Return a checkpoint's folder, or None if it is gone. A download lasts as `owner` does."""
        return here if (here := self.folder / path).is_dir() else self._download(path, owner)

    def work(self, trial: int, attempts: int, owner: object) -> Path | None:
        """Return a trial's own folder, or None if it has none. A download lasts as `owner` does."""
        here = self.folder / (path := layout.work_of(trial))
        # The folder here is out of date if a later attempt ran on another machine.
        is_current = True
        with suppress(OSError):
            is_current = (self.folder / layout.attempt_of(trial)).read_text() == str(attempts)
        if is_current and here.is_dir():
            return here
        return self._download(path, owner) or (here if here.is_dir() else None)

    def _download(self, path: str, owner: object) -> Path | None:
        if self._storage is None:
            return None
        from tunery.storage.temporary import TemporaryFolder

        scratch = TemporaryFolder()
        weakref.finalize(owner, scratch.close)
        copy = scratch.path / Path(path).name
        try:
            return copy if self._storage.download(path, copy) else None
        except OSError as error:
            raise TuneryError(f"{path} can't be fetched from storage: {error}") from None
