"""Decides when each end of a mailbox polls and writes.

A bucket charges for each request, so both ends slow down while the controller has nothing to say.
Each delay is a small share of the time since its last message. Short trials therefore get quick
answers, and long ones cost few requests. A folder costs nothing, and is always polled quickly.
"""

import math
import threading
import time
from typing import NamedTuple

from tunery.storage.location import Storage

HEARTBEATS = 12
"""The number of a listener's heartbeats in one `patience` period."""

# These are shares of the time since the controller's last message.
_FIRST_PAUSE_SHARE = 0.01
_PAUSE_SHARE = 0.1
_BATCH_GAP_SHARE = 0.05

_UNLIMITED_PAUSE = 2.0
"""A pause of up to this many seconds is allowed soon after the controller's last message."""


class _Limits(NamedTuple):
    """The timing of one end. Times are in seconds."""

    shortest_pause: float
    longest_first_pause: float
    """The limit on the pause that follows traffic."""
    longest_pause: float
    growth: float
    longest_batch_gap: float
    heartbeats: int
    """The number of a host's heartbeats in one `patience` period."""


_FOLDER = _Limits(0.005, 0.005, 0.25, 1.3, 0.0, HEARTBEATS)
_BUCKET_HOST = _Limits(0.05, 2.0, 30.0, 2.0, 10.0, 3)
# One listing serves all hosts, so the listener can afford to stay quick.
_BUCKET_LISTENER = _Limits(0.05, 0.5, 2.0, 1.7, 0.0, 3)


def default_patience(storage: Storage) -> float:
    """Return the seconds of silence after which a connection through `storage` is lost."""
    return 120.0 if storage.is_folder else 300.0


class PollTimer:
    """Times the polls and the writes of one end. Only the polling thread may call `wait`."""

    def __init__(self, storage: Storage, patience: float, is_listener: bool) -> None:
        bucket = _BUCKET_LISTENER if is_listener else _BUCKET_HOST
        self._limits = _FOLDER if storage.is_folder else bucket
        self._patience = patience
        self.heartbeat_interval = patience / self._limits.heartbeats
        self._pause = self._limits.shortest_pause
        self._ordered_at = self._poll_at = time.monotonic()
        self._woken = threading.Event()

    @property
    def is_poll_due(self) -> bool:
        return time.monotonic() >= self._poll_at

    @property
    def batch_gap(self) -> float:
        """The seconds to leave between two small batches."""
        return min(self._quiet * _BATCH_GAP_SHARE, self._limits.longest_batch_gap)

    def longest_pause(self, quiet: float) -> float:
        """Return the limit on a pause, `quiet` seconds after the controller's last message."""
        allowed = max(_UNLIMITED_PAUSE, quiet * _PAUSE_SHARE)
        return min(allowed, self._limits.longest_pause, self._patience / 10)

    def note_traffic(self, is_from_controller: bool) -> None:
        """Poll again soon, since frames are often answered."""
        now, limits = time.monotonic(), self._limits
        if is_from_controller:
            self._ordered_at = now
        first = min(self._quiet * _FIRST_PAUSE_SHARE, limits.longest_first_pause)
        self._pause = max(first, limits.shortest_pause)
        self._poll_at = min(self._poll_at, now + self._pause)

    def note_poll(self) -> None:
        """Schedule the next poll, after a longer pause than the last."""
        self._pause = min(self._pause * self._limits.growth, self.longest_pause(self._quiet))
        self._poll_at = time.monotonic() + self._pause

    def wake(self) -> None:
        """End the current wait early, because there is something to write."""
        self._woken.set()

    def wait(self, until: float = math.inf) -> None:
        """Sleep until the next poll is due, or until the time `until` if that is sooner."""
        time.sleep(self._limits.shortest_pause)  # Frames that are sent meanwhile share one batch.
        if self._woken.wait(max(min(self._poll_at, until) - time.monotonic(), 0)):
            self._woken.clear()

    @property
    def _quiet(self) -> float:
        return time.monotonic() - self._ordered_at
