"""Who may add to a mirror: the controller with the highest claim, which is its segments' epoch.

Buckets have no locks. A new controller claims first and reads the record after, and the old one
writes first and looks at the claims after. So whatever the old one acts on, the new one has read.
"""

import random
import re
import secrets
import threading
import time
from contextlib import suppress

import msgspec

from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.storage.location import Storage

_BEAT = 5.0
_SILENCE = 45.0
"""Seconds without a beat after which the holder is taken for dead."""
_NAME = re.compile(r"\d{6,}-\w+")


class _Heartbeat(msgspec.Struct):
    owner: str
    time: float
    """0 once it is given up."""

    @property
    def is_recent(self) -> bool:
        return time.time() - self.time < _SILENCE


class Claim:
    """It takes over at once from the same `owner`, which has been started again."""

    def __init__(self, home: Storage, owner: str) -> None:
        self._claims = home.below(layout.CLAIMS)
        self._owner = owner
        self._released = threading.Event()
        self._outwait_others(home)
        while not self._try():
            time.sleep(random.random())
        self._heart = threading.Thread(target=self._keep_beating, name="tunery-claim", daemon=True)
        self._heart.start()

    def is_held(self) -> bool:
        return all(name == self._name or _epoch(name) < self.epoch for name in _names(self._claims))

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with suppress(OSError):
            self._write(0)

    def _outwait_others(self, home: Storage) -> None:
        first = latest = _latest(self._claims)
        deadline = time.monotonic() + _SILENCE
        while latest and latest.owner != self._owner and latest.is_recent:
            if latest != first:
                raise FolderError(
                    f"{home.shown} is in use: launch {latest.owner} is running this sweep. Wait "
                    "for it, cancel it with `tunery jobs`, or give the sweep another `path`."
                )
            if time.monotonic() > deadline:
                return  # Its clock was ahead.
            time.sleep(_BEAT / 10)
            latest = _latest(self._claims)

    def _try(self) -> bool:
        """False if another claimed at the same moment."""
        self.epoch = max(map(_epoch, _names(self._claims)), default=0) + 1
        self._name = f"{self.epoch:06}-{secrets.token_hex(4)}"
        self._write(time.time())
        return self.is_held()

    def _keep_beating(self) -> None:
        while not self._released.wait(_BEAT):
            with suppress(OSError):
                self._write(time.time())

    def _write(self, beat: float) -> None:
        self._claims.write(self._name, msgspec.json.encode(_Heartbeat(self._owner, beat)))


def is_claimed(home: Storage) -> bool:
    latest = _latest(home.below(layout.CLAIMS))
    return latest is not None and latest.is_recent


def _latest(claims: Storage) -> _Heartbeat | None:
    for name in _names(claims)[-1:]:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(claims.read(name), type=_Heartbeat)
    return None


def _names(claims: Storage) -> list[str]:
    return sorted(filter(_NAME.fullmatch, claims.names()), key=_epoch)


def _epoch(name: str) -> int:
    return int(name.partition("-")[0])
