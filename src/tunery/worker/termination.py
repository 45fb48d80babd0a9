"""SIGTERM in a function's worker. It is noticed even where the user's own handler takes it."""

import os
import signal
from collections.abc import Callable

from tunery.worker.signals import SignalPipe, set_handler


class Termination:
    def __init__(self) -> None:
        self._pipe = SignalPipe()
        self._defer: Callable[[], bool] = lambda: False
        self._has_come = False
        self._mask: set[int | signal.Signals] = set()
        set_handler(signal.SIGTERM, self._handle)
        # A child that is terminated at once would miss the signal, and we would take it as ours.
        os.register_at_fork(
            before=self._block, after_in_parent=self._unblock, after_in_child=self._leave_child
        )

    def watch(self, defer: Callable[[], bool]) -> None:
        """On the signal, the process dies unless `defer()` says that it will leave by itself."""
        self._defer, self._has_come = defer, False

    def has_come(self) -> bool:
        self._has_come |= signal.SIGTERM in self._pipe.take()
        return self._has_come

    def _handle(self, *_: object) -> None:
        self._has_come = True
        if not self._defer():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _block(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _leave_child(self) -> None:
        """In a child of the trial, such as a data loader, SIGTERM has its usual meaning."""
        signal.set_wakeup_fd(-1)
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._unblock()
