"""The messages that a launch's first job, the chief, leaves in `storage` for the other jobs.

They say that a sweep has begun or finished, or that the chief's script has exited. The other jobs
have no other way to know.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from tunery.model import layout
from tunery.model.launched_job import RANK, LaunchedJob, launched_job_in
from tunery.storage.location import Storage

_EXITED = "exited"

before_exit: list[Callable[[], None]] = []
"""Functions to call when the script ends.

Unlike `atexit` handlers, they run while the clouds' client libraries can still start threads.
"""
terminated = threading.Event()
"""An event that is set once the script has exited because of SIGTERM."""


class SweepBegun(msgspec.Struct):
    """The notice that the chief has started a sweep, which the other jobs may now join."""

    name: str
    """The name of the sweep's location in `storage`."""
    cpus: float | None = None
    """The CPUs that each machine should offer to get its share of the trials, or None for all."""
    added: int = 0
    """How many trials were added to the sweep before this launch."""


class SweepFinished(msgspec.Struct):
    """The notice that a sweep is over. `error` is empty unless the chief could not run it."""

    error: str = ""


T = TypeVar("T", SweepBegun, SweepFinished)


class JobNotices:
    """The notices about one sweep of a launch. `number` counts the script's sweeps from 1."""

    def __init__(self, launched_job: LaunchedJob, number: int) -> None:
        self._notice_storage = _notice_storage(launched_job)
        self._number = number

    def post(self, notice: SweepBegun | SweepFinished) -> None:
        """Write a notice. `SweepBegun` also clears the exit status of an earlier script."""
        self._notice_storage.write(self._name(type(notice)), msgspec.json.encode(notice))
        if isinstance(notice, SweepBegun):
            self._notice_storage.remove_files(_EXITED)

    def read(self, kind: type[T]) -> T | None:
        """Return the notice of this kind, or None if it has not been posted."""
        with suppress(FileNotFoundError):
            return msgspec.json.decode(self._notice_storage.read(self._name(kind)), type=kind)
        return None

    def exit_status(self) -> str | None:
        """Return the exit status of the chief's script, or None unless it has ended for good."""
        with suppress(FileNotFoundError):
            return self._notice_storage.read(_EXITED).decode()
        return None

    def _name(self, kind: type[SweepBegun | SweepFinished]) -> str:
        return f"{self._number}-{'begun' if kind is SweepBegun else 'finished'}"


def is_terminated() -> bool:
    """Return True if the script is exiting because of SIGTERM, so its job may be restarted."""
    error = sys.exception()
    is_leaving = isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM
    return is_leaving or terminated.is_set()


def announce_exit(status: int) -> None:
    """Run the `before_exit` functions, and in the chief, post the script's exit status.

    Call this only when the script has ended and will not be restarted.
    """
    while before_exit:
        before_exit.pop()()
    launched_job = launched_job_in(os.environ)
    if (
        launched_job
        and launched_job.count > 1
        and not launched_job.index
        and os.environ.get(RANK, "0") == "0"
    ):
        with suppress(OSError):
            _notice_storage(launched_job).write(_EXITED, str(status).encode())


def _notice_storage(launched_job: LaunchedJob) -> Storage:
    """Return the location in `storage` that holds the launch's notices."""
    return Storage(launched_job.storage).below(f"{layout.LAUNCHES}/{launched_job.launch}")
