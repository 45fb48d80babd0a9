"""Keeps hold of every process that a trial starts, so that none outlives it."""

import ctypes
import os
import signal
import sys
from collections.abc import Container
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def adopt_orphans() -> None:
    """From now on, descendants that lose their parent become ours, even from another session."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def die_with_parent_and_kill_descendants() -> None:
    """As `die_with_parent`, but our descendants die first: nobody else may be left to kill them.

    Only for a process that runs none of the user's code, which could keep a handler from running.
    """

    def leave(*_: object) -> None:
        try:
            kill_other_children(spared=())
        finally:
            signal.raise_signal(signal.SIGKILL)

    if _prctl:
        # A signal that no person or batch system sends.
        signal.signal(signal.SIGRTMAX, leave)
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGRTMAX), 0, 0, 0)


def has_children() -> bool:
    """Any descendant counts, after `adopt_orphans`. Where that does nothing, there may be some."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return _prctl is None
    return True


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_other_children(spared: Container[int]) -> None:
    """Kills our other children, and theirs as they fall to us, and waits until they are gone."""
    while strays := [pid for pid in _children() if pid not in spared]:
        for pid in strays:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:
                return
        for pid in strays:
            os.waitpid(pid, 0)


def kill_marked(variable: str, value: str) -> None:
    """Kills every process that was started with this in its environment."""
    import psutil

    killed: set[psutil.Process] = set()
    while True:  # One may start another just before it dies.
        count = len(killed)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(variable) == value:
                    process.kill()
                    killed.add(process)
        if len(killed) == count:
            return


def _children() -> list[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as listing:
            return [int(pid) for pid in listing.read().split()]
    except FileNotFoundError:
        import psutil

        return [child.pid for child in psutil.Process().children()]
