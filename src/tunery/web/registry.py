"""Finding and opening the sweeps that one dashboard shows.

It runs in `tunery dashboard` and `tunery report`.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

from tunery.model import layout
from tunery.model.errors import FolderError, InputError, nearest
from tunery.record.folder import has_record
from tunery.record.reader import RecordReader
from tunery.results.opening import absolute_folder, is_sweep, open_sweep
from tunery.runtime.remote_steering import RemoteSteering
from tunery.web.page_cache import PageCache


class UnknownSweepError(InputError):
    """The dashboard shows no sweep of that name."""


class OpenSweep:
    """A sweep that is open: `source` reads it, `remote` steers it, and `cache` serves the page."""

    def __init__(self, name: str, location: str) -> None:
        self.name = name
        self.cache = PageCache()
        self.source = open_sweep(location, self.cache.observe)
        self.remote = RemoteSteering(self.source)


class SweepRegistry:
    """The sweeps at one location, by name. It is thread-safe.

    `location` is a sweep's folder, a launch's URL, or a folder of sweeps.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._location = str(location) if "://" in str(location) else str(absolute_folder(location))
        self._is_single_sweep = is_sweep(self._location)
        self._sweeps: dict[str, _LazySweep] = {}

    def names(self) -> list[str]:
        """List the names of the sweeps that are there now."""
        return list(self._locations())

    def check(self) -> None:
        """Raise an error if there is no sweep to show. This reads as little as it can."""
        if has_record(folder := Path(self._location)):
            RecordReader(folder).first_opened()
        elif self._is_single_sweep:
            self.get()  # A mirror can be checked only by opening it.
        elif not self.names():
            open_sweep(folder)  # This raises the usual error for a folder that has no sweep.

    def get(self, name: str | None = None) -> OpenSweep:
        """Return the sweep with this name, or the only sweep if `name` is None.

        The name is only used as a key, and never as a path. So it can't lead to another folder.
        """
        locations = self._locations()
        if name is None and len(locations) > 1:
            cause = (
                f"there are {len(locations)} sweeps here. Name one, as in ?sweep={min(locations)}."
            )
            raise InputError(cause)
        if name is None and not locations:
            raise UnknownSweepError(f"there is no sweep in {self._location} any more.")
        if name is None:
            [name] = locations
        if name not in locations:
            match = nearest(name[:200], locations)
            fix = f"Did you mean {match!r}?" if match else "GET /api/v1/sweeps lists them."
            raise UnknownSweepError(f"there is no sweep {name!r:.80} here. {fix}")
        return self._sweeps.setdefault(name, _LazySweep(name, locations[name])).get()

    def _locations(self) -> dict[str, str]:
        """Map each sweep's name to its folder or URL."""
        if self._is_single_sweep or has_record(top := Path(self._location)):
            # What follows `?` may be a key.
            last = self._location.partition("?")[0] if "://" in self._location else self._location
            return {_as_text(last.rstrip("/").rpartition("/")[2]): self._location}
        folders = [*_sweeps_in(top), *_sweeps_in(top / layout.RUNS)]
        return {_as_text(str(folder.relative_to(top))): str(folder) for folder in folders}


class _LazySweep:
    """Opens a sweep on first use, and again if a new sweep takes its folder, as with `fresh`."""

    def __init__(self, name: str, location: str) -> None:
        self._name = name
        self._location = location
        self._sweep: OpenSweep | None = None
        self._stamp: tuple[int, int] | None = None
        self._lock = threading.Lock()

    def get(self) -> OpenSweep:
        with self._lock:
            stamp = _stamp_of(self._location)
            if self._sweep is None or (stamp != self._stamp and not _is_same_sweep(self._sweep)):
                self._sweep = OpenSweep(self._name, self._location)
            self._stamp = stamp
            return self._sweep


def _stamp_of(location: str) -> tuple[int, int] | None:
    """Return a value that changes with the record's file, and with each new controller.

    Return None if there is no local record.
    """
    with suppress(OSError):
        record, locked_at = os.stat(f"{location}/{layout.RECORD}").st_ino, 0
        with suppress(OSError):
            locked_at = os.stat(f"{location}/{layout.LOCK}").st_mtime_ns
        return record, locked_at
    return None


def _is_same_sweep(sweep: OpenSweep) -> bool:
    """Return True if the open sweep's folder still holds that same sweep."""
    with suppress(FolderError), sweep.source.reading() as sweep_state:
        opened = RecordReader(sweep.source.folder).first_opened()
        return opened is not None and opened.sweep == sweep_state.sweep
    return False


def _sweeps_in(folder: Path) -> list[Path]:
    """List the sweeps' folders that are directly in `folder`, or none if it can't be read."""
    with suppress(OSError):
        return sorted(filter(has_record, folder.iterdir()))
    return []


def _as_text(name: str) -> str:
    """Return a folder's name as valid text, with any bytes that are not UTF-8 escaped."""
    return os.fsencode(name).decode(errors="backslashreplace")
