"""Temporary folders that a killed process does not leave for good: the next one removes them."""

import fcntl
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from tunery.storage import files

_USERS, _FILES = "users.lock", "files"


class TemporaryFolder:
    """The processes of a machine that give the same `name` share it, until the last has left."""

    def __init__(self, name: str | None = None, parent: str | None = None) -> None:
        # Machines may share a temporary folder, and yet not see each other's locks.
        temporary = Path(parent or tempfile.gettempdir())
        owner = f"{os.getuid()} {socket.gethostname()}"
        prefix = f"tunery-{sha256(os.fsencode(owner)).hexdigest()[:8]}-"
        self.root = temporary / f"{prefix}{name or secrets.token_hex(6)}"
        self._use = _use(self.root)
        self._process = os.getpid()
        self._is_shared = name is not None
        self.path = self.root / _FILES
        self.path.mkdir(exist_ok=True)
        for root in temporary.glob(f"{prefix}*"):
            _remove_if_unused(root)

    def close(self) -> None:
        """A fork neither removes its parent's folder nor keeps it."""
        if os.getpid() == self._process:
            _lock(self._use, fcntl.LOCK_UN)
            os.close(self._use)
            if self._is_shared:
                _remove_if_unused(self.root)
            else:
                shutil.rmtree(self.root, ignore_errors=True)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    with closing(TemporaryFolder()) as folder:
        yield folder.path


def _use(root: Path) -> int:
    """Another process may be removing the folder just now."""
    while True:
        root.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            _check_owner(root)
            descriptor = os.open(root / _USERS, os.O_RDWR | os.O_CREAT, 0o600)
            _lock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:
                return descriptor
            os.close(descriptor)


def _lock(descriptor: int, how: int) -> None:
    """Where there are no locks, no other process can tell that a folder is unused, so it stays."""
    with suppress(OSError):
        fcntl.flock(descriptor, how)


def _remove_if_unused(root: Path) -> None:
    with suppress(OSError):
        _check_owner(root)
        with (root / _USERS).open("r+") as users:
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(users.fileno()).st_nlink:
                # The lock goes last, so that the next process finishes what this one can't.
                for name in set(os.listdir(root)) - {_USERS}:
                    files.remove(root / name)
                (root / _USERS).unlink()
                root.rmdir()


def _check_owner(root: Path) -> None:
    if root.lstat().st_uid != os.getuid():
        raise PermissionError(f"{root} belongs to another user")


# Workers listen on sockets in it, and a socket's path holds about 100 bytes.
_MAX_PARENT_LENGTH = 50


def make_scratch(cleanup: ExitStack) -> Path:
    """Makes one that the next run removes, should this process be killed with its template."""
    fits = len(tempfile.gettempdir()) <= _MAX_PARENT_LENGTH
    # With its lock, so that a template which removes it leaves nothing behind.
    return cleanup.enter_context(closing(TemporaryFolder(parent=None if fits else "/tmp"))).root
