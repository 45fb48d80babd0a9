"""Temporary folders that are removed even if their process is killed.

Any of Tunery's processes may make one. Each process that uses a folder holds a shared lock on it.
Whenever a folder is made, the earlier folders that nobody has locked are removed.
"""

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

_LOCK_FILE, _FILES_FOLDER = "users.lock", "files"


class TemporaryFolder:
    """A temporary folder. Put files in `path`. Its parent, `root`, also holds the lock file.

    Args:
        name: Processes on one machine that give the same name share the folder, until the last of
            them closes it. With None, the folder is not shared.
        parent: Where to create the folder. None means the system's temporary directory.
    """

    def __init__(self, name: str | None = None, parent: str | None = None) -> None:
        # Machines may share a temporary directory without seeing each other's locks. So the
        # prefix depends on the user and the host, and only folders with it are cleaned up.
        temporary = Path(parent or tempfile.gettempdir())
        owner = f"{os.getuid()} {socket.gethostname()}"
        prefix = f"tunery-{sha256(os.fsencode(owner)).hexdigest()[:8]}-"
        self.root = temporary / f"{prefix}{name or secrets.token_hex(6)}"
        self._lock_descriptor = _create_and_lock(self.root)
        self._pid = os.getpid()
        self._is_shared = name is not None
        self.path = self.root / _FILES_FOLDER
        self.path.mkdir(exist_ok=True)
        for root in temporary.glob(f"{prefix}*"):
            _remove_if_unused(root)

    def close(self) -> None:
        """Release the folder, and remove it unless another process shares it.

        A forked child neither removes its parent's folder nor keeps it alive.
        """
        if os.getpid() == self._pid:
            _lock(self._lock_descriptor, fcntl.LOCK_UN)
            os.close(self._lock_descriptor)
            if self._is_shared:
                _remove_if_unused(self.root)
            else:
                shutil.rmtree(self.root, ignore_errors=True)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a new temporary folder, and remove it when the block ends."""
    with closing(TemporaryFolder()) as folder:
        yield folder.path


def _create_and_lock(root: Path) -> int:
    """Create the folder if needed, take a shared lock on it, and return the lock's descriptor.

    This loops because another process may be removing the folder at the same moment.
    """
    while True:
        root.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            _check_owner(root)
            descriptor = os.open(root / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
            _lock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:
                return descriptor
            os.close(descriptor)


def _lock(descriptor: int, how: int) -> None:
    """Apply `flock`, and ignore a file system that has no locks.

    There, no other process can tell that a folder is unused, so none removes it.
    """
    with suppress(OSError):
        fcntl.flock(descriptor, how)


def _remove_if_unused(root: Path) -> None:
    """Remove a temporary folder if it is this user's and no process has it locked."""
    with suppress(OSError):
        _check_owner(root)
        with (root / _LOCK_FILE).open("r+") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock_file.fileno()).st_nlink:
                # Remove the lock file last, so that the next process can finish if this one fails.
                for name in set(os.listdir(root)) - {_LOCK_FILE}:
                    files.remove(root / name)
                (root / _LOCK_FILE).unlink()
                root.rmdir()


def _check_owner(root: Path) -> None:
    if root.lstat().st_uid != os.getuid():
        raise PermissionError(f"{root} belongs to another user")


# Workers listen on sockets in it, and a socket's path holds about 100 bytes.
_MAX_PARENT_LENGTH = 50


def make_scratch(cleanup: ExitStack) -> Path:
    """Make a scratch folder for an executor, which `cleanup` removes.

    If this process and its fork server are both killed, the next run removes the folder.
    """
    fits = len(tempfile.gettempdir()) <= _MAX_PARENT_LENGTH
    # Return `root`, with the lock file, so that a fork server that removes it leaves nothing.
    return cleanup.enter_context(closing(TemporaryFolder(parent=None if fits else "/tmp"))).root
