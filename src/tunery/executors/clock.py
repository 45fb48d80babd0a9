"""A monotonic clock that stands still while this process is suspended, as by Ctrl-Z.

Executors use it for their deadlines, in the controller's process and in agents.

A process can't catch SIGSTOP, and only its main thread can handle SIGCONT. So a thread reads the
clock ten times a second, and a much longer gap between two readings is not counted.
"""

import threading
import time

_TICK = 0.1
_MAX_GAP = 0.5


class AwakeClock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_reading = time.monotonic(), 0.0
        """The time of the last reading, and the total seconds of suspension until then."""
        self._closed = threading.Event()
        threading.Thread(target=self._tick, name="tunery-clock", daemon=True).start()

    def now(self) -> float:
        """Return the monotonic time, less the seconds for which the process was suspended."""
        read_at, suspended = self._last_reading
        now = time.monotonic()
        return now - suspended if now - read_at <= _MAX_GAP else self._read_clock()

    def close(self) -> None:
        self._closed.set()

    def _tick(self) -> None:
        while not self._closed.wait(_TICK):
            self._read_clock()

    def _read_clock(self) -> float:
        """Read the clock, account for any suspension, and return the corrected time."""
        with self._lock:
            (read_at, suspended), now = self._last_reading, time.monotonic()
            if (gap := now - read_at) > _MAX_GAP:
                suspended += gap - _TICK
            self._last_reading = now, suspended
            return now - suspended
