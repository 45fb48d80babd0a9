"""A monotonic clock that stands still while this process is suspended, as by Ctrl-Z.

A process can't catch SIGSTOP, and only its main thread can handle SIGCONT. So a thread looks at the
clock ten times a second, and a much longer gap between two looks is left out.
"""

import threading
import time

_TICK = 0.1
_LONGEST_GAP = 0.5


class AwakeClock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read_at = time.monotonic()
        self._left_out = 0.0
        self._closed = threading.Event()
        threading.Thread(target=self._tick, name="tunery-clock", daemon=True).start()

    def now(self) -> float:
        with self._lock:
            now = time.monotonic()
            if (gap := now - self._read_at) > _LONGEST_GAP:
                self._left_out += gap - _TICK
            self._read_at = now
            return now - self._left_out

    def close(self) -> None:
        self._closed.set()

    def _tick(self) -> None:
        while not self._closed.wait(_TICK):
            self.now()
