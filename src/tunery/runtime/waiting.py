"""Waiting for a `LiveSweep`: showing its progress, handling Ctrl-C, and raising at its end.

This runs in the caller's thread, for `Sweep.wait`, `await sweep` and `tunery run`.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from types import FrameType, TracebackType

from tunery.display.progress import is_in_notebook, open_progress
from tunery.display.summary import RerunAdvice, no_scores_lines, summary
from tunery.display.text import write
from tunery.display.tracker import ProgressTracker
from tunery.results.status import raise_if_failed
from tunery.runtime.live_sweep import LiveSweep

_FRAME_SECONDS = 0.2
"""Seconds between updates of the progress display."""
_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)


def watch(live: LiveSweep) -> signal.Signals | None:
    """Show progress until the sweep ends. Return the signal that interrupted it, or None."""
    watcher = _Watcher(live)
    with handling_signals(watcher.interrupt), closing(watcher):
        while True:
            try:
                if not watcher.show():
                    break
                with suppress(TimeoutError):
                    live.done.exception(_FRAME_SECONDS)
            except KeyboardInterrupt:
                watcher.interrupt(signal.SIGINT)  # The user's own SIGINT handler raised it.
    live.done.result()
    return next(iter(watcher.received), None)


def wait_in_python(live: LiveSweep) -> None:
    """Implement `Sweep.wait`: show progress and a summary, and raise on a failure or a signal."""
    interruption = watch(live)
    path = live.location
    if not interruption:
        raise_if_failed(live)
    if not (live.plan.options.quiet or is_in_notebook()):
        with live.reading() as sweep_state:
            advice = None if live.mirror else RerunAdvice.for_python(path)
            write(summary(sweep_state, path, False, advice, live.reports), sys.stderr)
    elif interruption:
        _say_how_to_resume(live)
    else:
        # Say if no trial has a score. Otherwise the first sign would be that `best` is None.
        with live.reading() as sweep_state:
            write(no_scores_lines(sweep_state), sys.stderr)
    if interruption == signal.SIGINT:
        raise _without_traceback(KeyboardInterrupt())
    if interruption:
        raise SystemExit(128 + interruption)


async def wait_in_loop(live: LiveSweep) -> None:
    """Implement `await sweep`, with progress in a notebook. Cancelling leaves the sweep running."""
    import asyncio

    done = asyncio.wrap_future(live.done)
    if is_in_notebook():
        with closing(_Watcher(live)) as watcher, _observing_sigint(watcher.interrupt):
            while watcher.show():
                try:
                    await asyncio.wait([done], timeout=_FRAME_SECONDS)
                except asyncio.CancelledError:
                    # A kernel that is interrupted cancels the cell, but the trials are saving.
                    if not watcher.received:
                        live.is_watched = False
                        raise
        if watcher.received:
            _say_how_to_resume(live)
            raise asyncio.CancelledError
    await done
    raise_if_failed(live)


@contextmanager
def handling_signals(handler: "signal._HANDLER") -> Iterator[None]:
    """Install `handler` for SIGINT, SIGTERM and SIGHUP, for the length of a `with` block.

    A signal that the program handles itself is left alone, and so are all outside the main thread.
    """
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    taken = [n for n in numbers if is_main and signal.getsignal(n) in _DEFAULT_HANDLERS]
    before = {number: signal.signal(number, handler) for number in taken}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


class _Watcher:
    """The progress display and the signal handler for one wait. `received` lists the signals."""

    def __init__(self, live: LiveSweep) -> None:
        self.received: list[signal.Signals] = []
        self._live = live
        live.is_watched = True
        tracker = ProgressTracker(
            live.location, live.ended_before, live.tried_before, live.scheduler
        )
        is_quiet = live.plan.options.quiet
        self._cell = None
        if is_in_notebook() and not is_quiet:
            from tunery.display.notebook import NotebookProgress

            self._cell = NotebookProgress(tracker, live.location)
        self._progress = open_progress(None if is_quiet or self._cell else tracker)

    def interrupt(self, number: int, *_: object) -> None:
        """Handle a signal. The first lets trials save, and a further Ctrl-C ends them at once."""
        live = self._live
        self.received.append(signal.Signals(number))
        name = "Ctrl-C" if number == signal.SIGINT else self.received[-1].name
        if len(self.received) == 1:
            live.begin_shutdown(f"interrupted by {name}", "interrupted")
            again = "Interrupt the kernel" if is_in_notebook() else "Press Ctrl-C"
            live.notices.append(f"Saving the running trials. {again} again to end them now.")
        elif number == signal.SIGINT:
            live.begin_shutdown(f"interrupted by {name}", "interrupted", grace=0)

    def show(self) -> bool:
        """Update the display.

        Return False if the sweep has ended, so that this was the last update.
        """
        live = self._live
        is_last = not live.is_live
        for notice in live.take_notices():
            self._progress.notice(notice)
        with live.reading() as sweep_state:
            self._progress.read(sweep_state, live.now)
            if self._cell:
                self._cell.read(sweep_state, live.now, is_last)
        (self._cell or self._progress).draw()
        return not is_last

    def close(self) -> None:
        self._progress.close()


def _say_how_to_resume(live: LiveSweep) -> None:
    if not live.mirror:
        print(f"Interrupted. To go on, run again with path={live.location!r}", file=sys.stderr)


@contextmanager
def _observing_sigint(listener: Callable[[int], None]) -> Iterator[None]:
    """Call `listener` on SIGINT, and then the notebook kernel's own handler.

    The kernel installs a handler for each cell. If it has replaced this one, its handler is kept.
    """
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return

    def handler(number: int, frame: FrameType | None) -> None:
        listener(number)
        previous(number, frame)

    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handler:
            signal.signal(signal.SIGINT, previous)


def _without_traceback(interrupt: KeyboardInterrupt) -> KeyboardInterrupt:
    """Return `interrupt`, and arrange that no traceback is printed if it ends the program.

    That way, the advice on how to resume stays the last thing on the screen.
    """
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if error is not interrupt:
            previous(kind, error, trace)

    sys.excepthook = hook
    return interrupt
