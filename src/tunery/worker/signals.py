"""Signal handling for workers and the fork server."""

import _signal  # type: ignore[import-not-found]
import os
import signal
from collections.abc import Callable
from typing import Literal

from tunery.transport.messages import Finished

# What people, batch systems and the kernel send from outside. Any other is the program's own fault.
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}

# What `signal.signal` wraps. The wrapper's enum look-ups make a new fork copy dozens of pages.
set_handler: Callable[[int, object], object] = _signal.signal


def killed_by(number: int) -> Finished:
    """Return the outcome of an attempt that a signal ended: `killed` from outside, or `failed`."""
    kind: Literal["killed", "failed"] = "killed" if number in _FROM_OUTSIDE else "failed"
    try:
        return Finished(kind, f"killed by {signal.Signals(number).name}")
    except ValueError:
        return Finished(kind, f"killed by signal {number}")


class SignalPipe:
    """A pipe that becomes readable when any signal with a Python handler arrives.

    The `caught` signals get a handler that does nothing, until `close`.
    """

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
        """Return the numbers of the signals that have arrived since the last call."""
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


class SigtermHandler:
    """Lets a trial put off SIGTERM until it has saved."""

    def __init__(self) -> None:
        self._pipe = SignalPipe()
        self._defer: Callable[[], bool] = lambda: False
        self._was_received = False
        self._mask: set[int | signal.Signals] = set()
        set_handler(signal.SIGTERM, self._handle)
        # A child that is terminated at once would miss the signal, and we would take it as ours.
        os.register_at_fork(
            before=self._block, after_in_parent=self._unblock, after_in_child=self._reset_in_child
        )

    def watch(self, defer: Callable[[], bool]) -> None:
        """Start watching anew. On SIGTERM the process dies, unless `defer()` returns True."""
        self._defer, self._was_received = defer, False

    def was_received(self) -> bool:
        """Return True if SIGTERM has arrived, even if the user's own handler took it."""
        self._was_received |= signal.SIGTERM in self._pipe.take()
        return self._was_received

    def _handle(self, *_: object) -> None:
        self._was_received = True
        if not self._defer():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _block(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _reset_in_child(self) -> None:
        """Give SIGTERM its usual meaning in a child of the trial, such as a data loader."""
        signal.set_wakeup_fd(-1)
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._unblock()
