"""A sweep as its mirror in `storage` tells it, through a copy of its folder."""

import math
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from tunery.display.text import short_path
from tunery.engine.status import has_ended
from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.record.mirror import MirrorReader, fetch_log, is_claimed
from tunery.results.folder_source import FolderSource, Observer
from tunery.storage.checkpoints import is_checkpoint
from tunery.storage.location import Storage
from tunery.storage.temporary import TemporaryFolder


class MirrorSource(FolderSource):
    def __init__(
        self,
        home: Storage,
        objects: Mapping[str, object] | None = None,
        observe: Observer | None = None,
    ) -> None:
        with _readable(home):
            self._mirror = home = _followed(home)
        scratch = TemporaryFolder()
        weakref.finalize(self, scratch.close)
        folder = scratch.path / "sweep"
        self._reader = MirrorReader(home, folder)
        self._interval = 0.0 if home.is_folder else 1.0
        self._pulled_at = -math.inf
        self._was_claimed = False
        if not self._pull():
            raise FolderError(
                f"there is no sweep at {home.shown}. Give the launch's `sweep_url`. If its first "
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
        return f"{self._depot.shown}/{path}"

    def fetch(self, path: str) -> None:
        with _readable(self._mirror):
            if is_checkpoint(path) and not (self.folder / path).exists():
                self._depot.download(path, self.folder / path)
            elif path.endswith(".txt"):
                fetch_log(self._depot, self.folder, path)

    @property
    def _depot(self) -> Storage:
        return _above_earlier(self._mirror).below(layout.storage_prefix_of(self._sweep_state.sweep))

    def _catch_up(self) -> None:
        rewinds = self._reader.rewinds
        if time.monotonic() - self._pulled_at >= self._interval:
            self._pull()
        if self._reader.rewinds != rewinds:
            self._start_over()
        super()._catch_up()
        self.is_live = self._was_claimed and not self._sweep_state.closed

    def _changed_at(self) -> int | None:
        """Only a look can tell, and one that has ended is not looked at again."""
        return None if has_ended(self._sweep_state) else time.monotonic_ns()

    def _pull(self) -> bool:
        with _readable(self._mirror):
            # In this order, so that a sweep which ends in between is not taken to have crashed.
            self._was_claimed = is_claimed(self._mirror)
            has_record = self._reader.pull()
        self._pulled_at = time.monotonic()
        return has_record


def _followed(home: Storage) -> Storage:
    """A launch may have been given a name before its script chose one."""
    if not home.names(layout.SEGMENTS):
        with suppress(FileNotFoundError):
            return home.above().below(home.read(layout.POINTER).decode(errors="replace"))
    return home


def _above_earlier(home: Storage) -> Storage:
    *_, parent, name = home.shown.split("/")
    return home.above().above() if parent == layout.EARLIER and name.isdigit() else home


@contextmanager
def _readable(home: Storage) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FolderError(f"can't read the sweep at {home.shown}: {error}.") from None
