"""The checkpoints of a sweep that has the `storage` option.

Each checkpoint is in storage, in the sweep's folder, or in both. The controller manages them
through `StoredCheckpoints`. A process that reads results uses `temporary_copy`.
"""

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
    """Return the storage that holds the files of the sweep whose id is `sweep`.

    The URL comes from the record, so any credentials must be in the environment.
    """
    return Storage(stored.url).below(f"{stored.name}/{layout.storage_prefix_of(sweep)}")


def stored_in(storage: Storage) -> list[str]:
    """List the paths of the checkpoints in a sweep's storage."""
    paths = (f"{layout.TRIALS}/{path}" for path in storage.folders(layout.TRIALS, depth=3))
    return list(filter(is_checkpoint, paths))


@contextmanager
def temporary_copy(stored: Stored, sweep: str, path: str) -> Iterator[Path]:
    """Download a checkpoint that is only in storage, and yield the copy until the block ends."""
    with temporary_folder() as scratch:
        copy = Path(scratch, "checkpoint")
        try:
            exists = is_checkpoint(path) and sweep_storage(stored, sweep).download(path, copy)
        except OSError as error:
            raise TuneryError(f"{path} is in {stored.url}, which can't be read: {error}") from None
        if not exists:
            raise TuneryError(f"{path} is neither in the sweep's folder nor in {stored.url}.")
        yield copy


class StoredCheckpoints:
    """Like `CheckpointFolders`, but for the sweep's folder and its storage together."""

    def __init__(self, sweep: Path, storage: Storage) -> None:
        self._sweep = sweep
        self._local = CheckpointFolders(sweep)
        self._storage = storage
        self._remover = ThreadPoolExecutor(1, thread_name_prefix="tunery-remover")

    def stored(self) -> Iterator[str]:
        """Yield every checkpoint's path. One that is in both places comes twice."""
        yield from self._local.stored()
        yield from stored_in(self._storage)

    def is_whole(self, path: str, size: int) -> bool:
        """Return True if the copy in the sweep's folder is intact. Storage is not checked."""
        return self._local.is_whole(path, size)

    def remove(self, path: str) -> None:
        """Remove a checkpoint from the sweep's folder now, and from storage in the background."""
        self._local.remove(path)
        if is_checkpoint(path):
            # If the checkpoint can't be removed now, the next controller will find it again.
            with suppress(RuntimeError):
                self._remover.submit(self._storage.remove, path)

    def gather(self, paths: Iterable[str]) -> None:
        """Download those of the checkpoints that are not yet in the sweep's folder."""
        for path in filter(is_checkpoint, paths):
            if not (self._sweep / path).exists():
                self._storage.download(path, self._sweep / path)

    def close(self) -> None:
        """Wait for the background removals to finish."""
        self._remover.shutdown()
