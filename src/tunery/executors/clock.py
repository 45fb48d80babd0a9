"""A monotonic clock that stands still while this process is suspended, as by Ctrl-Z.

A process can't catch SIGSTOP, and only its main thread can handle SIGCONT. So a thread looks at the
clock ten times a second, and a much longer gap between two looks is left out.
"""

import threading
import time

_TICK = 0.1
_MAX_GAP = 0.5


class AwakeClock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._look = time.monotonic(), 0.0
        """When it last looked, and the seconds left out by then."""
        self._closed = threading.Event()
        threading.Thread(target=self._tick, name="tunery-clock", daemon=True).start()

    def now(self) -> float:
        looked_at, left_out = self._look
        now = time.monotonic()
        return now - left_out if now - looked_at <= _MAX_GAP else self._look_again()

    def close(self) -> None:
        self._closed.set()

    def _tick(self) -> None:
        while not self._closed.wait(_TICK):
            self._look_again()

    def _look_again(self) -> float:
        with self._lock:
            (looked_at, left_out), now = self._look, time.monotonic()
            if (gap := now - looked_at) > _MAX_GAP:
                left_out += gap - _TICK
            self._look = now, left_out
            return now - left_out
