"""One controller for each folder. The system drops the lock when its holders die.

A network file system may have no `flock`, or one that holds only within a node. There the holder
also keeps signing the lock file, and another takes over only once that has stopped.
"""

import errno
import fcntl
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tunery.model import layout
from tunery.model.errors import FolderError

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
"""How a file system says that it has none."""

_NETWORK = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "smb",
    "9p",
    "afs",
    "panfs",
    "glusterfs",
    "wekafs",
    "virtiofs",
    "fuse.",
    "fhgfs",
    "pvfs2",
    "orangefs",
    "gfs2",
    "ocfs2",
    "dvs",
    "vboxsf",
)


def is_on_network(folder: Path) -> bool:
    import psutil

    folder = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    # Of two mounts in one place, the later hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(_NETWORK)


def has_byte_locks(folder: Path) -> bool:
    """They are the kind that SQLite takes. Where there are none, it waits for them in vain."""
    try:
        # Not the record itself: closing that would drop the locks that this process has on it.
        with (folder / layout.LOCK).open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno not in NO_LOCKS
    return True


_SIZE = 400


class LockHolder(NamedTuple):
    pid: str = ""
    host: str = ""
    token: str = ""
    """Tells one taking of the lock from another."""
    beat: int = 0
    """When the holder last signed, in milliseconds. 0 where it signs only once, or has let go."""

    @classmethod
    def read(cls, folder: Path) -> "LockHolder":
        # Opened each time, since only that makes NFS ask the server.
        try:
            with (folder / layout.LOCK).open("rb") as file:
                words = file.read(_SIZE).decode(errors="replace").split()
        except FileNotFoundError:
            return cls()
        pid, host, token, beat = [*words, "", "", "", ""][:4]
        return cls(pid, host, token, int(beat) if beat.isdecimal() else 0)

    def write(self, descriptor: int) -> None:
        os.pwrite(descriptor, " ".join(map(str, self)).encode().ljust(_SIZE), 0)

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def age(self) -> float:
        return time.time() - self.beat / 1000

    @property
    def has_died(self) -> bool:
        """It is known only of a process on this machine."""
        if not self.is_local or not self.pid.isdecimal():
            return False
        import psutil

        try:
            return psutil.Process(int(self.pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


# A reader takes the lock for an instant, to see if the sweep is live. The workers of a controller
# that was killed keep it until they are gone, and NFS keeps that of a dead node for 90 s.
_WAIT_FOR_READER = 0.3
_WAIT_FOR_WORKERS = 60.0
_WAIT_FOR_SERVER = 120.0
_BEAT = 2.0
_SILENCE = 30.0
"""Seconds without a signature after which the holder is taken for dead."""


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own = LockHolder(str(os.getpid()), socket.gethostname(), os.urandom(4).hex())
        self._released = threading.Event()
        self._heart: threading.Thread | None = None
        self.descriptor = os.open(folder / layout.LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._has_flock = self._take()
            if not self._has_flock or is_on_network(folder):
                self._claim()
        except BaseException:
            os.close(self.descriptor)
            raise
        # While the folder is locked, readers prefer the copy. One that a crash has left is behind
        # the record, and the new holder must not recover from it.
        try:
            (folder / layout.RECORD_COPY).unlink(missing_ok=True)
        except OSError:
            self.release()
            raise

    def sign(self) -> None:
        """Tells those who find the folder locked who has it."""
        if self._heart is None:
            self._own.write(self.descriptor)

    def release(self) -> None:
        if self._heart:
            self._released.set()
            self._heart.join()
            with suppress(OSError):
                if self._is_ours():
                    self._publish(beat=0)
        # Unlike closing, this also holds for processes that were forked from this one.
        with suppress(OSError):
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        os.close(self.descriptor)

    def _take(self) -> bool:
        """Returns whether the file system has `flock`."""
        began = time.monotonic()
        while (is_taken := _try_lock(self.descriptor, fcntl.LOCK_EX)) is False:
            holder = LockHolder.read(self._folder)
            if holder.beat and not holder.is_local:
                self._outwait(holder)
                patience = _WAIT_FOR_SERVER
            else:
                patience = _WAIT_FOR_WORKERS if holder.has_died else _WAIT_FOR_READER
            if time.monotonic() - began > patience:
                raise self._in_use(holder)
            time.sleep(0.01)
        return bool(is_taken)

    def _claim(self) -> None:
        holder = LockHolder.read(self._folder)
        if _may_hold_unseen(holder, self._has_flock):
            self._outwait(holder)
        self._beat()
        # Of two that sign at once, the later wins. The record's writer checks again at each commit.
        time.sleep(_BEAT / 10)
        if not self._is_ours():
            raise self._in_use(LockHolder.read(self._folder))
        self._heart = threading.Thread(target=self._keep_signing, name="tunery-lock", daemon=True)
        self._heart.start()

    def _outwait(self, holder: LockHolder) -> None:
        """Raises if it signs again. It is watched even if it seems old, since clocks may differ."""
        wait = min(max(_SILENCE - holder.age, 2 * _BEAT), _SILENCE)
        deadline = time.monotonic() + wait
        while time.monotonic() < deadline:
            time.sleep(_BEAT / 10)
            if not (latest := LockHolder.read(self._folder)).beat:
                return
            if latest != holder:
                raise self._in_use(latest)

    def _keep_signing(self) -> None:
        while not self._released.wait(_BEAT):
            with suppress(OSError):
                if not self._is_ours():
                    return
                self._beat()

    def _is_ours(self) -> bool:
        return LockHolder.read(self._folder).token == self._own.token

    def _beat(self) -> None:
        self._publish(beat=time.time_ns() // 1_000_000)

    def _publish(self, beat: int) -> None:
        self._own._replace(beat=beat).write(self.descriptor)
        os.fsync(self.descriptor)

    def _in_use(self, holder: LockHolder) -> FolderError:
        who = f"process {holder.pid} on {holder.host}" if holder.pid else "another process"
        return FolderError(
            f"{self._folder} is in use: {who} is already running this sweep. "
            "Wait for it, end it, or use another `path`."
        )


def is_locked(folder: Path) -> bool:
    with suppress(OSError), (folder / layout.LOCK).open("rb") as file:
        if (is_free := _try_lock(file.fileno(), fcntl.LOCK_SH)) is False:
            return True
        holder = LockHolder.read(folder)
        return _may_hold_unseen(holder, has_flock=bool(is_free)) and holder.age < _SILENCE
    return False


def _may_hold_unseen(holder: LockHolder, has_flock: bool) -> bool:
    """Whether it may be alive although `flock` has raised no objection."""
    return bool(holder.beat) and not (holder.is_local and (has_flock or holder.has_died))


def _try_lock(descriptor: int, kind: int) -> bool | None:
    """None where the file system has no `flock`."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        return None
    return True
