"""Reading a launched sweep from the mirror of its record in `storage`.

`tn.load` uses this for a URL, and so does every job of a launch but the first.
"""

import math
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from tunery.display.text import short_path
from tunery.engine.status import has_ended
from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.record.mirror import MirrorReader, is_claimed
from tunery.record.mirror_logs import fetch_log
from tunery.results.folder_source import FolderSource, Observer
from tunery.storage.checkpoints import is_checkpoint
from tunery.storage.location import Storage
from tunery.storage.temporary import TemporaryFolder
from tunery.targets.provenance import PROVENANCE


class MirrorSource(FolderSource):
    """A `FolderSource` over a temporary local copy of a mirror, which it keeps up to date.

    Logs and checkpoints are downloaded only when they are asked for.
    """

    def __init__(
        self,
        mirror: Storage,
        objects: Mapping[str, object] | None = None,
        observe: Observer | None = None,
    ) -> None:
        with _explaining_read_errors(mirror):
            self._mirror = mirror = _follow_pointer(mirror)
        scratch = TemporaryFolder()
        weakref.finalize(self, scratch.close)
        folder = scratch.path / "sweep"
        self._reader = MirrorReader(mirror, folder)
        self._interval = 0.0 if mirror.is_folder else 1.0
        self._pulled_at = -math.inf
        self._was_claimed = False
        if not self._pull():
            raise FolderError(
                f"there is no sweep at {mirror.shown}. Give the launch's `sweep_url`. If its first "
                "job has yet to start, `tunery jobs` says why."
            )
        super().__init__(folder, observe)
        self.objects = objects or {}

    @property
    def location(self) -> str:
        return short_path(self._mirror.shown)

    @property
    def url(self) -> str:
        return self._mirror.url

    def refresh(self) -> None:
        with self._lock:
            self._pulled_at = -math.inf
            self._catch_up()

    def address_of(self, path: str) -> str:
        return f"{self.trial_storage.shown}/{path}"

    def fetch(self, path: str) -> None:
        with _explaining_read_errors(self._mirror):
            if is_checkpoint(path) and not (self.folder / path).exists():
                self.trial_storage.download(path, self.folder / path)
            elif path.endswith(".txt"):
                fetch_log(self.trial_storage, self.folder, path)
            elif path.startswith(f"{PROVENANCE}/"):
                with suppress(FileNotFoundError):
                    Storage(self.folder).write(path, _original_location(self._mirror).read(path))

    @property
    def trial_storage(self) -> Storage:
        """The storage location of the sweep's checkpoints and logs."""
        return _original_location(self._mirror).below(
            layout.storage_prefix_of(self._sweep_state.sweep)
        )

    def _catch_up(self) -> None:
        rewinds = self._reader.rewinds
        if time.monotonic() - self._pulled_at >= self._interval:
            self._pull()
        if self._reader.rewinds != rewinds:
            self._start_over()
        super()._catch_up()
        self.is_live = self._was_claimed and not self._sweep_state.closed

    def _changed_at(self) -> int | None:
        """Return a new value on each call, since only a download shows if a mirror has changed.

        Return None once the sweep has ended, so that it is not downloaded again.
        """
        return None if has_ended(self._sweep_state) else time.monotonic_ns()

    def _pull(self) -> bool:
        """Download the new commits. Return False if the mirror has no record yet."""
        with _explaining_read_errors(self._mirror):
            # Check the claim first. Otherwise a sweep that ends in between would seem crashed.
            self._was_claimed = is_claimed(self._mirror)
            has_record = self._reader.pull()
        self._pulled_at = time.monotonic()
        return has_record


def _follow_pointer(mirror: Storage) -> Storage:
    """Return the location that `mirror` points to, or `mirror` itself if it is no pointer.

    A launch may have announced a URL before its script chose the sweep's name.
    """
    if not mirror.names(layout.SEGMENTS):
        with suppress(FileNotFoundError):
            return mirror.above().below(mirror.read(layout.POINTER).decode(errors="replace"))
    return mirror


def _original_location(mirror: Storage) -> Storage:
    """Return where a sweep was before it was set aside, since its checkpoints stay there."""
    *_, parent, name = mirror.shown.split("/")
    return mirror.above().above() if parent == layout.EARLIER and name.isdigit() else mirror


@contextmanager
def _explaining_read_errors(mirror: Storage) -> Iterator[None]:
    """Turn an `OSError` into a `FolderError` that names the mirror."""
    try:
        yield
    except OSError as error:
        raise FolderError(f"can't read the sweep at {mirror.shown}: {error}.") from None
