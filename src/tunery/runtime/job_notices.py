"""What the chief tells the other jobs through `storage`. They have no other way to know."""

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
"""Unlike `atexit`'s, these run while the clouds' clients can still start threads."""
terminated = threading.Event()
"""Set once the script has exited as after SIGTERM."""


class SweepBegun(msgspec.Struct):
    name: str
    """Of the sweep's place in `storage`."""
    cpus: float | None = None
    """What each machine is to offer, so that it gets its share of the trials."""
    added: int = 0
    """How many trials were added to the sweep before this launch."""


class SweepFinished(msgspec.Struct):
    error: str = ""


T = TypeVar("T", SweepBegun, SweepFinished)


class JobNotices:
    """About the script's `number`th sweep."""

    def __init__(self, launched_job: LaunchedJob, number: int) -> None:
        self._board = _board(launched_job)
        self._number = number

    def post(self, notice: SweepBegun | SweepFinished) -> None:
        self._board.write(self._name(type(notice)), msgspec.json.encode(notice))
        if isinstance(notice, SweepBegun):
            self._board.remove_files(_EXITED)

    def read(self, kind: type[T]) -> T | None:
        with suppress(FileNotFoundError):
            return msgspec.json.decode(self._board.read(self._name(kind)), type=kind)
        return None

    def exit_status(self) -> str | None:
        """Of the chief's script, if that has ended for good."""
        with suppress(FileNotFoundError):
            return self._board.read(_EXITED).decode()
        return None

    def _name(self, kind: type[SweepBegun | SweepFinished]) -> str:
        return f"{self._number}-{'begun' if kind is SweepBegun else 'finished'}"


def is_terminated() -> bool:
    """Whether the script is on its way out as after SIGTERM, so that it may be started again."""
    error = sys.exception()
    is_leaving = isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM
    return is_leaving or terminated.is_set()


def announce_exit(status: int) -> None:
    """The script has ended, and will not be started again."""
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
            _board(launched_job).write(_EXITED, str(status).encode())


def _board(launched_job: LaunchedJob) -> Storage:
    return Storage(launched_job.storage).below(f"{layout.LAUNCHES}/{launched_job.launch}")
