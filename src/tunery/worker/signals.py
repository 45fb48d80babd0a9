"""Signals, as workers and the template need to see them."""

import os
import signal
from contextlib import suppress
from typing import Literal

from tunery.protocol.messages import Finished

# What people, batch systems and the kernel send from outside. Any other is the program's own fault.
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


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
            signal.signal(number, lambda *_: None)

    def fileno(self) -> int:
        return self._read

    def take(self) -> bytes:
        """The numbers of the signals since the last call."""
        with suppress(BlockingIOError):
            return os.read(self._read, 1 << 16)
        return b""

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in self._caught:
            default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, default)
        os.close(self._read)
        os.close(self._write)
