"""One controller for each folder. The system drops the lock when its holders die."""

import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tunery.model import layout
from tunery.model.errors import FolderError

# A reader takes the lock for an instant, to see if the sweep is live. The workers of a controller
# that was killed keep it until they are gone.
_WAIT_FOR_READER = 0.3
_WAIT_FOR_WORKERS = 60.0


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self.descriptor = os.open(folder / layout.LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._take(folder)
        except BaseException:
            os.close(self.descriptor)
            raise

    def sign(self) -> None:
        """Tells those who find the folder locked who has it."""
        os.pwrite(self.descriptor, f"{os.getpid()} {socket.gethostname()}".ljust(300).encode(), 0)

    def release(self) -> None:
        # Unlike closing, this also holds for processes that were forked from this one.
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        os.close(self.descriptor)

    def _take(self, folder: Path) -> None:
        began = time.monotonic()
        while not _try_lock(self.descriptor, fcntl.LOCK_EX):
            pid, _, host = os.pread(self.descriptor, 300, 0).decode(errors="replace").partition(" ")
            patience = _WAIT_FOR_WORKERS if _has_died(pid, host.strip()) else _WAIT_FOR_READER
            if time.monotonic() - began > patience:
                holder = f"process {pid} on {host.strip()}" if pid else "another process"
                raise FolderError(
                    f"{folder} is in use: {holder} is already running this sweep. "
                    "Wait for it, end it, or use another `path`."
                )
            time.sleep(0.01)


def is_locked(folder: Path) -> bool:
    with suppress(OSError), (folder / layout.LOCK).open("rb") as file:
        return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _has_died(pid: str, host: str) -> bool:
    if host != socket.gethostname() or not pid.isdigit():
        return False
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
