"""Tracking and killing the processes that a trial starts, so that none outlives it.

It runs in the local executor, the fork server, workers and job supervisors. The functions that rely
on `prctl` do nothing outside Linux.
"""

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
    """Become the parent of any descendant whose own parent exits, even after it calls `setsid`."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent exits."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def die_with_parent_and_kill_descendants() -> None:
    """Like `die_with_parent`, but kill all descendants first, as nobody else may be left to do so.

    Use this only in a process that runs none of the user's code, which could block the signal
    handler.
    """

    def on_parent_death(*_: object) -> None:
        try:
            kill_other_children(spared=())
        finally:
            signal.raise_signal(signal.SIGKILL)

    if _prctl:
        # A signal that no person or batch system sends.
        signal.signal(signal.SIGRTMAX, on_parent_death)
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGRTMAX), 0, 0, 0)


def has_children() -> bool:
    """Return True if this process may have children.

    After `adopt_orphans`, that covers all descendants. Where adopting is not supported, orphans
    can't be ruled out, so the answer is always True.
    """
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return _prctl is None
    return True


def kill_group(leader: int) -> None:
    """Kill a process group, unless it is gone or may not be signalled."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_other_children(spared: Container[int]) -> None:
    """Kill all children whose pids are not in `spared`, and wait until they are gone.

    Their own children are killed in turn, as this process adopts them.
    """
    while pids := [pid for pid in _children() if pid not in spared]:
        for pid in pids:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:
                return
        for pid in pids:
            os.waitpid(pid, 0)


def kill_marked(variable: str, value: str) -> None:
    """Kill every process that was started with `variable=value` in its environment."""
    import psutil

    killed: set[psutil.Process] = set()
    while True:  # Repeat, since a process may start another just before it dies.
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
