"""Finding and opening the sweeps that one dashboard shows.

It runs in `tunery dashboard` and `tunery report`.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tunery.model import layout
from tunery.model.errors import FolderError, InputError, nearest
from tunery.record.folder import has_record
from tunery.record.reader import RecordReader
from tunery.results.annotations import AnnotationFolder, Annotations
from tunery.results.opening import absolute_folder, is_sweep, open_sweep
from tunery.runtime.remote_steering import RemoteSteering
from tunery.web.page_analyses import Analyses
from tunery.web.page_cache import PageCache

_MAX_DEPTH = 6
_MAX_FOLDERS = 5000
"""The most folders that are searched for sweeps, besides those at the top."""
_MAX_FILES = 500
"""The search of a nested folder ends after this many files, since it seems to hold data."""
_SKIPPED = ("node_modules", "site-packages", "__pycache__")
_QUICK = 0.1
_WAIT_PER_SECOND = 20
"""A search that takes over `_QUICK` seconds is reused for this many times its length."""


class UnknownSweepError(InputError):
    """The dashboard shows no sweep of that name."""


class OpenSweep:
    """A sweep that is open: `source` reads it, `remote` steers it, and `cache` serves the page."""

    def __init__(self, name: str, location: str) -> None:
        self.name = name
        self.cache = PageCache()
        self.source = open_sweep(location, self.cache.observe)
        self.remote = RemoteSteering(self.source)
        self.analyses = Analyses(self.source)
        self._annotations: AnnotationFolder | None = None
        if self.source.trial_storage is None:
            with self.source.reading() as sweep_state:
                self._annotations = AnnotationFolder(self.source.folder, sweep_state.sweep)

    @property
    def is_mirror(self) -> bool:
        """True if the sweep is read from a temporary copy of its mirror."""
        return self._annotations is None

    def annotations(self) -> Annotations:
        """Return the sweep's stars and notes. A mirror has none."""
        return self._annotations.read() if self._annotations else Annotations("", [], {})

    def annotation_folder(self) -> AnnotationFolder:
        """Return where to write stars and notes. Raise `FolderError` for a mirror."""
        if self._annotations is None:
            raise FolderError(
                "stars and notes are kept in a sweep's own folder, and this is a launched sweep's "
                "copy in storage, which the dashboard only reads."
            )
        return self._annotations


class SweepRegistry:
    """The sweeps at one location, by name. It is thread-safe.

    `location` is a sweep's folder, a launch's URL, or a folder of sweeps.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = str(location) if "://" in str(location) else str(absolute_folder(location))
        self._is_single_sweep = is_sweep(self.location)
        self._sweeps: dict[str, _LazySweep] = {}
        self._found: dict[str, str] = {}
        self._search_due = 0.0

    def names(self) -> list[str]:
        """List the names of the sweeps that are there now."""
        return list(self._locations())

    def check(self) -> None:
        """Raise an error if there is no sweep to show. This reads as little as it can."""
        if has_record(folder := Path(self.location)):
            RecordReader(folder).first_opened()
        elif self._is_single_sweep:
            self.get()  # A mirror can be checked only by opening it.
        elif not self.names():
            open_sweep(folder)  # This raises the usual error for a folder that has no sweep.

    def get(self, name: str | None = None) -> OpenSweep:
        """Return the sweep with this name, or the only sweep if `name` is None.

        The name is only used as a key, and never as a path. So it can't lead to another folder.
        """
        locations = self._found
        if name not in locations or not has_record(Path(locations[name])):
            locations = self._locations(may_reuse=False)
        if name is None and len(locations) > 1:
            cause = (
                f"there are {len(locations)} sweeps here. Name one, as in ?sweep={min(locations)}."
            )
            raise InputError(cause)
        if name is None and not locations:
            raise UnknownSweepError(f"there is no sweep in {self.location} any more.")
        if name is None:
            [name] = locations
        if name not in locations:
            match = nearest(name[:200], locations)
            fix = f"Did you mean {match!r}?" if match else "GET /api/v1/sweeps lists them."
            raise UnknownSweepError(f"there is no sweep {name!r:.80} here. {fix}")
        return self._sweeps.setdefault(name, _LazySweep(name, locations[name])).get()

    def _locations(self, may_reuse: bool = True) -> dict[str, str]:
        """Map each sweep's name to its folder or URL."""
        if self._is_single_sweep or has_record(top := Path(self.location)):
            # What follows `?` may be a key.
            last = self.location.partition("?")[0] if "://" in self.location else self.location
            return {_as_text(last.rstrip("/").rpartition("/")[2]): self.location}
        began = time.monotonic()
        if began >= self._search_due or not may_reuse:
            folders = sorted(_sweeps_below(top))
            self._found = {_as_text(str(each.relative_to(top))): str(each) for each in folders}
            took = time.monotonic() - began
            # A small folder is searched every time, so that a new sweep shows at once.
            self._search_due = began + (_WAIT_PER_SECOND * took if took > _QUICK else 0)
        return self._found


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


def _sweeps_below(top: Path) -> Iterator[Path]:
    """Yield the sweeps' folders below `top`, the nearest first.

    A link counts if it leads to a sweep, but is not searched, since it may lead anywhere.
    """
    unsearched, searched = deque([(top, 0)]), 0
    while unsearched and searched < _MAX_FOLDERS:
        parent, depth = unsearched.popleft()
        searched += depth > 1
        for folder in _subfolders(parent, may_hold_data=depth > 0):
            if has_record(folder):
                yield folder
            elif depth + 1 < _MAX_DEPTH and _may_hold_sweeps(folder):
                # The usual place goes first, so that no amount of other folders can hide it.
                add = unsearched.appendleft if folder.name == layout.RUNS else unsearched.append
                add((folder, depth + 1))


def _subfolders(parent: Path, may_hold_data: bool) -> list[Path]:
    """List the folders in `parent`, or none if it can't be read."""
    folders, files = [], 0
    with suppress(OSError), os.scandir(parent) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.is_dir():
                    folders.append(Path(entry.path))
                elif (files := files + 1) > _MAX_FILES and may_hold_data:
                    break
    return folders


def _may_hold_sweeps(folder: Path) -> bool:
    return not (folder.name.startswith(".") or folder.name in _SKIPPED or os.path.islink(folder))


def _as_text(name: str) -> str:
    """Return a folder's name as valid text, with any bytes that are not UTF-8 escaped."""
    return os.fsencode(name).decode(errors="backslashreplace")
