"""The checkpoints of a sweep that has `storage`. Each is there, in the sweep's folder, or both."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from tunery.model import layout
from tunery.model.errors import TuneryError
from tunery.model.spec import Stored
from tunery.storage.checkpoints import CheckpointFolders, is_checkpoint
from tunery.storage.location import Storage
from tunery.storage.temporary import temporary_folder


def sweep_storage(stored: Stored, sweep: str) -> Storage:
    """By what the record knows, so any credentials have to be in the environment."""
    return Storage(stored.url).below(f"{stored.name}/{layout.storage_prefix_of(sweep)}")


def stored_in(depot: Storage) -> list[str]:
    paths = (f"{layout.TRIALS}/{path}" for path in depot.folders(layout.TRIALS, depth=3))
    return list(filter(is_checkpoint, paths))


@contextmanager
def temporary_copy(stored: Stored, sweep: str, path: str) -> Iterator[Path]:
    """A copy of a checkpoint that is only in `storage`, for as long as the block runs."""
    with temporary_folder() as scratch:
        copy = Path(scratch, "checkpoint")
        try:
            is_there = is_checkpoint(path) and sweep_storage(stored, sweep).download(path, copy)
        except OSError as error:
            raise TuneryError(f"{path} is in {stored.url}, which can't be read: {error}") from None
        if not is_there:
            raise TuneryError(f"{path} is neither in the sweep's folder nor in {stored.url}.")
        yield copy


class StoredCheckpoints:
    def __init__(self, sweep: Path, storage: Storage) -> None:
        self._sweep = sweep
        self._here = CheckpointFolders(sweep)
        self._storage = storage
        self._remover = ThreadPoolExecutor(1, thread_name_prefix="tunery-remover")

    def stored(self) -> Iterator[str]:
        yield from self._here.stored()
        yield from stored_in(self._storage)

    def is_whole(self, path: str, size: int) -> bool:
        return self._here.is_whole(path, size)

    def remove(self, path: str) -> None:
        self._here.remove(path)
        if is_checkpoint(path):
            # One that can't be removed now is found again by the next controller.
            with suppress(RuntimeError):
                self._remover.submit(self._storage.remove, path)

    def gather(self, paths: Iterable[str]) -> None:
        """Brings these into the sweep's folder."""
        for path in filter(is_checkpoint, paths):
            if not (self._sweep / path).exists():
                self._storage.download(path, self._sweep / path)

    def close(self) -> None:
        self._remover.shutdown()
