"""The sweeps that one dashboard shows."""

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
    """An open sweep."""

    def __init__(self, name: str, place: str) -> None:
        self.name = name
        self.digest = PageCache()
        self.source = open_sweep(place, self.digest.observe)
        self.remote = RemoteSteering(self.source)


class SweepRegistry:
    """`place` is a sweep, a launch's URL, or a folder of sweeps. Any thread may call."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        self._place = str(place) if "://" in str(place) else str(absolute_folder(place))
        self._is_one = is_sweep(self._place)
        self._slots: dict[str, _Slot] = {}

    def names(self) -> list[str]:
        return list(self._places())

    def check(self) -> None:
        """Raises unless there is something to show. It reads no more than it must."""
        if has_record(folder := Path(self._place)):
            RecordReader(folder).first_opened()
        elif self._is_one:
            self.get()
        elif not self.names():
            open_sweep(folder)

    def get(self, name: str | None = None) -> OpenSweep:
        """A name is only ever looked up, so it can't lead to another folder."""
        places = self._places()
        if name is None and len(places) > 1:
            cause = f"there are {len(places)} sweeps here. Name one, as in ?sweep={min(places)}."
            raise InputError(cause)
        if name is None and not places:
            raise UnknownSweepError(f"there is no sweep in {self._place} any more.")
        if name is None:
            [name] = places
        if name not in places:
            match = nearest(name[:200], places)
            fix = f"Did you mean {match!r}?" if match else "GET /api/v1/sweeps lists them."
            raise UnknownSweepError(f"there is no sweep {name!r:.80} here. {fix}")
        return self._slots.setdefault(name, _Slot(name, places[name])).shown()

    def _places(self) -> dict[str, str]:
        if self._is_one or has_record(top := Path(self._place)):
            # What follows `?` may be a key.
            last = self._place.partition("?")[0] if "://" in self._place else self._place
            return {_as_text(last.rstrip("/").rpartition("/")[2]): self._place}
        folders = [*_sweeps_in(top), *_sweeps_in(top / layout.RUNS)]
        return {_as_text(str(folder.relative_to(top))): str(folder) for folder in folders}


class _Slot:
    """Opens a sweep on first use, and again when another has taken its folder, as under `fresh`."""

    def __init__(self, name: str, place: str) -> None:
        self._name = name
        self._place = place
        self._shown: OpenSweep | None = None
        self._stamp: tuple[int, int] | None = None
        self._lock = threading.Lock()

    def shown(self) -> OpenSweep:
        with self._lock:
            stamp = _stamp_of(self._place)
            if self._shown is None or (stamp != self._stamp and not _is_there(self._shown)):
                self._shown = OpenSweep(self._name, self._place)
            self._stamp = stamp
            return self._shown


def _stamp_of(place: str) -> tuple[int, int] | None:
    """It changes with the record's file, and with each controller."""
    with suppress(OSError):
        record, signed = os.stat(f"{place}/{layout.RECORD}").st_ino, 0
        with suppress(OSError):
            signed = os.stat(f"{place}/{layout.LOCK}").st_mtime_ns
        return record, signed
    return None


def _is_there(shown: OpenSweep) -> bool:
    with suppress(FolderError), shown.source.reading() as sweep_state:
        opened = RecordReader(shown.source.folder).first_opened()
        return opened is not None and opened.sweep == sweep_state.sweep
    return False


def _sweeps_in(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(filter(has_record, folder.iterdir()))
    return []


def _as_text(name: str) -> str:
    """A folder's name may be bytes that are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")
