"""Limits the time that a trial spends on crash checkpoints and on copies of its state."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_MIN_INTERVAL = 1.0
"""The least seconds between two crash checkpoints."""
_SHARE_OF_TIME = 0.02
"""The share of a trial's time that saving may take. Copying may take as much again."""
_FREE_COPYING = 0.05
"""Seconds of copying that any trial can afford."""
_MUCH_COPYING = 5.0
"""Seconds of copying below which the user is never warned."""


class SafetyTimer:
    """Spaces checkpoints so that writing them takes a bounded share of the trial's time."""

    def __init__(self, began: float | None = None) -> None:
        self._due = (began or time.monotonic()) + _MIN_INTERVAL

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Time the block as a save."""
        began = time.monotonic()
        yield
        self.note_save(time.monotonic() - began)

    def note_save(self, seconds: float) -> None:
        """Schedule the next checkpoint, given how long the last one took."""
        self._due = time.monotonic() + max(_MIN_INTERVAL, seconds / _SHARE_OF_TIME)


class CopyBudget:
    """Counts the time that a trial spends on copies of its state."""

    def __init__(self, began: float) -> None:
        self._began = began
        self._spent = 0.0

    def spend(self, seconds: float) -> None:
        self._spent += seconds

    @property
    def has_room(self) -> bool:
        """True if the trial can afford a copy that is only a precaution."""
        return self._spent < _FREE_COPYING + _SHARE_OF_TIME * (time.monotonic() - self._began)

    @property
    def is_far_exceeded(self) -> bool:
        """True if copying has taken so long that the user should be warned."""
        return self._spent > max(_MUCH_COPYING, (time.monotonic() - self._began) / 4)
