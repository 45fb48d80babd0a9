"""Waiting for a sweep: its progress on the screen, Ctrl-C, and what is raised at its end."""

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

_FRAME = 0.2
_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)


class _Watcher:
    def __init__(self, running: LiveSweep) -> None:
        self.received: list[signal.Signals] = []
        self._running = running
        running.is_watched = True
        tracker = ProgressTracker(
            running.location, running.ended_before, running.tried_before, running.scheduler
        )
        is_quiet = running.plan.options.quiet
        self._cell = None
        if is_in_notebook() and not is_quiet:
            from tunery.display.notebook import NotebookProgress

            self._cell = NotebookProgress(tracker, running.location)
        self._progress = open_progress(None if is_quiet or self._cell else tracker)

    def interrupt(self, number: int, *_: object) -> None:
        running = self._running
        self.received.append(signal.Signals(number))
        name = "Ctrl-C" if number == signal.SIGINT else self.received[-1].name
        if len(self.received) == 1:
            running.begin_shutdown(f"interrupted by {name}", "interrupted")
            again = "Interrupt the kernel" if is_in_notebook() else "Press Ctrl-C"
            running.notices.append(f"Saving the running trials. {again} again to end them now.")
        elif number == signal.SIGINT:
            running.begin_shutdown(f"interrupted by {name}", "interrupted", grace=0)

    def show(self) -> bool:
        """Draws a frame, and says whether more will follow."""
        running = self._running
        is_last = not running.is_live
        for notice in running.take_notices():
            self._progress.notice(notice)
        with running.reading() as sweep_state:
            self._progress.read(sweep_state, running.now)
            if self._cell:
                self._cell.read(sweep_state, running.now, is_last)
        (self._cell or self._progress).draw()
        return not is_last

    def close(self) -> None:
        self._progress.close()


def watch(running: LiveSweep) -> signal.Signals | None:
    """Shows progress until the sweep ends. Returns the signal that interrupted it, if one did."""
    watcher = _Watcher(running)
    with handling_signals(watcher.interrupt), closing(watcher):
        while True:
            try:
                if not watcher.show():
                    break
                with suppress(TimeoutError):
                    running.done.exception(_FRAME)
            except KeyboardInterrupt:
                watcher.interrupt(signal.SIGINT)  # From a handler of the user's own.
    running.done.result()
    return next(iter(watcher.received), None)


def wait_in_python(running: LiveSweep) -> None:
    interruption = watch(running)
    path = running.location
    if not interruption:
        raise_if_failed(running)
    if not (running.plan.options.quiet or is_in_notebook()):
        with running.reading() as sweep_state:
            advice = None if running.mirror else RerunAdvice.for_python(path)
            write(summary(sweep_state, path, False, advice, running.reports), sys.stderr)
    elif interruption:
        _say_how_to_go_on(running)
    else:
        # Or the first sign of it would be that `best` is None.
        with running.reading() as sweep_state:
            write(no_scores_lines(sweep_state), sys.stderr)
    if interruption == signal.SIGINT:
        raise _without_traceback(KeyboardInterrupt())
    if interruption:
        raise SystemExit(128 + interruption)


async def wait_in_loop(running: LiveSweep) -> None:
    """Cancelling it leaves the sweep running."""
    import asyncio

    done = asyncio.wrap_future(running.done)
    if is_in_notebook():
        with closing(_Watcher(running)) as watcher, _overhearing_sigint(watcher.interrupt):
            while watcher.show():
                try:
                    await asyncio.wait([done], timeout=_FRAME)
                except asyncio.CancelledError:
                    # A kernel that is interrupted cancels the cell, but the trials are saving.
                    if not watcher.received:
                        running.is_watched = False
                        raise
        if watcher.received:
            _say_how_to_go_on(running)
            raise asyncio.CancelledError
    await done
    raise_if_failed(running)


def _say_how_to_go_on(running: LiveSweep) -> None:
    if not running.mirror:
        print(f"Interrupted. To go on, run again with path={running.location!r}", file=sys.stderr)


@contextmanager
def _overhearing_sigint(listener: Callable[[int], None]) -> Iterator[None]:
    """The kernel's own handler is still called. It sets another for each cell, which stays."""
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


@contextmanager
def handling_signals(handler: "signal._HANDLER") -> Iterator[None]:
    """For the signals that would end the process, unless the program has its own use for them."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    taken = [n for n in numbers if is_main and signal.getsignal(n) in _DEFAULT_HANDLERS]
    before = {number: signal.signal(number, handler) for number in taken}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def _without_traceback(interrupt: KeyboardInterrupt) -> KeyboardInterrupt:
    """If it ends the program, the advice on how to go on stays the last thing on the screen."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if error is not interrupt:
            previous(kind, error, trace)

    sys.excepthook = hook
    return interrupt
