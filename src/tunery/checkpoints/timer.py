"""When a running trial should save in case of a crash."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_LEAST_INTERVAL = 1.0
_SHARE_OF_TIME = 0.02


class SafetyTimer:
    """Spaces checkpoints so that writing them takes a bounded share of the trial's time."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _LEAST_INTERVAL

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        now = time.monotonic()
        self._due = now + max(_LEAST_INTERVAL, (now - began) / _SHARE_OF_TIME)
