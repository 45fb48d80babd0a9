"""Signals, as workers and the template need to see them."""

import _signal  # type: ignore[import-not-found]
import os
import signal
from collections.abc import Callable
from typing import Literal

from tunery.protocol.messages import Finished

# What people, batch systems and the kernel send from outside. Any other is the program's own fault.
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}

# What `signal.signal` wraps. The wrapper's enum look-ups make a new fork copy dozens of pages.
set_handler: Callable[[int, object], object] = _signal.signal


def death_by(number: int) -> Finished:
    kind: Literal["killed", "failed"] = "killed" if number in _FROM_OUTSIDE else "failed"
    try:
        return Finished(kind, f"killed by {signal.Signals(number).name}")
    except ValueError:
        return Finished(kind, f"killed by signal {number}")


class SignalPipe:
    """Becomes readable when a signal arrives that has a Python handler, whoever installed it."""

    def __init__(self, *caught: signal.Signals) -> None:
        self._read, self._write = os.pipe()
        os.set_blocking(self._read, False)
        os.set_blocking(self._write, False)
        signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        self._caught = caught
        for number in caught:
            set_handler(number, lambda *_: None)

    def fileno(self) -> int:
        return self._read

    def take(self) -> bytes:
        """The numbers of the signals since the last call."""
        try:
            return os.read(self._read, 256)
        except BlockingIOError:
            return b""

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in self._caught:
            is_interrupt = number == _signal.SIGINT
            set_handler(number, _signal.default_int_handler if is_interrupt else _signal.SIG_DFL)
        os.close(self._read)
        os.close(self._write)
