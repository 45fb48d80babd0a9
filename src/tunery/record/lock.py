"""Locking a sweep's folder, so that it has only one controller, on any kind of file system.

The controller takes the lock, and any process may test it with `is_locked`. The operating system
drops the lock when the processes that hold it die.

A network file system may have no `flock`, or one that works only within a node. There, the holder
also writes a heartbeat to the lock file. Another controller takes over only once that has stopped.

`is_on_network` and `has_byte_locks` tell how far a folder's locks can be trusted. The record's
writer and reader ask too, since SQLite depends on those locks.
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
"""The error numbers with which a file system says that it doesn't support locks."""

_LOCAL_FILE_SYSTEMS = frozenset(
    {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs", "reiserfs", "nilfs2"}
    | {"apfs", "hfs", "ufs", "vfat", "exfat", "msdos", "ntfs", "ntfs3", "fuseblk", "lxfs", "wslfs"}
    | {"tmpfs", "ramfs", "rootfs", "overlay", "aufs", "ecryptfs"}
)
"""The types whose locks and shared memory can be trusted. Any other may be on a network."""


def file_system_of(folder: Path) -> str | None:
    """Return the type of the file system that holds `folder`, or None if no mount is listed."""
    import psutil

    folder = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    # Of two mounts in one place, the later hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost.fstype if innermost else None


def is_on_network(folder: Path) -> bool:
    """Return True if `folder` is on a file system that is not known to be local."""
    return (kind := file_system_of(folder)) is not None and kind not in _LOCAL_FILE_SYSTEMS


def has_byte_locks(folder: Path) -> bool:
    """Return True if the folder's file system supports byte-range locks.

    SQLite uses this kind of lock. Where they are not supported, it waits for them in vain.
    """
    try:
        # Test the lock file, since closing the record would drop this process's locks on it.
        with (folder / layout.LOCK).open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno not in NO_LOCKS
    return True


_LOCK_FILE_SIZE = 400
"""The lock file is padded to this many bytes, so that each write covers the previous one."""

_held: dict[Path, int] = {}
"""The descriptor of each lock file that this process has locked, by its resolved folder."""


class LockHolder(NamedTuple):
    """The contents of the lock file, which say who holds the lock."""

    pid: str = ""
    host: str = ""
    token: str = ""
    """A random value, which is new each time the lock is taken."""
    beat: int = 0
    """The last heartbeat, in Unix milliseconds. 0 if none are written, or after a release."""

    @classmethod
    def read(cls, folder: Path) -> "LockHolder":
        """Read the folder's lock file. If there is none, return a holder with empty fields."""
        words = _read_lock_file(folder).decode(errors="replace").split()
        pid, host, token, beat = [*words, "", "", "", ""][:4]
        return cls(pid, host, token, int(beat) if beat.isdecimal() else 0)

    def write(self, descriptor: int) -> None:
        os.pwrite(descriptor, " ".join(map(str, self)).encode().ljust(_LOCK_FILE_SIZE), 0)

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def age(self) -> float:
        """The seconds since the last heartbeat."""
        return time.time() - self.beat / 1000

    @property
    def has_died(self) -> bool:
        """True if the holder is known to be dead. That can be known only on its own machine."""
        if not self.is_local or not self.pid.isdecimal():
            return False
        import psutil

        try:
            return psutil.Process(int(self.pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


def _read_lock_file(folder: Path) -> bytes:
    """Return the lock file's bytes, or none if it is missing or its holder keeps others out."""
    # Open the file each time, since only that makes NFS ask the server.
    with suppress(FileNotFoundError), (folder / layout.LOCK).open("rb") as file:
        with suppress(PermissionError):
            return os.pread(file.fileno(), _LOCK_FILE_SIZE, 0)
        # On CIFS, a locked file can be read only through the descriptor that has the lock.
        if (descriptor := _held.get(folder.resolve())) is not None:
            return os.pread(descriptor, _LOCK_FILE_SIZE, 0)
    return b""


# A reader takes the lock for an instant, to see if the sweep is live. The workers of a controller
# that was killed keep it until they are gone, and NFS keeps a dead node's lock for 90 s.
_WAIT_FOR_READER = 0.3
_WAIT_FOR_WORKERS = 60.0
_WAIT_FOR_SERVER = 120.0
_HEARTBEAT_INTERVAL = 2.0
_HEARTBEAT_TIMEOUT = 30.0
"""Seconds without a heartbeat after which the holder is considered dead."""


class FolderLock:
    """The lock on a sweep's folder, which is held from creation until `release`.

    Creating it raises `FolderError` if another controller is running the sweep.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._resolved = folder.resolve()
        self._own = LockHolder(str(os.getpid()), socket.gethostname(), os.urandom(4).hex())
        self._released = threading.Event()
        self._heartbeat_thread: threading.Thread | None = None
        self.descriptor = os.open(folder / layout.LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._has_flock = self._take_flock()
            _held.setdefault(self._resolved, self.descriptor)
            if not self._has_flock or is_on_network(folder):
                self._start_heartbeats()
        except BaseException:
            self._close()
            raise
        # While the folder is locked, readers prefer the record's copy. A copy left by a crash is
        # out of date, and the new holder must not recover from it.
        try:
            (folder / layout.RECORD_COPY).unlink(missing_ok=True)
        except OSError:
            self.release()
            raise

    def sign(self) -> None:
        """Write this process's id and host to the lock file, so others can see who holds it."""
        if self._heartbeat_thread is None:
            self._own.write(self.descriptor)

    def release(self) -> None:
        """Stop the heartbeat and unlock the folder."""
        if self._heartbeat_thread:
            self._released.set()
            self._heartbeat_thread.join()
            with suppress(OSError):
                if self._is_ours():
                    self._write_holder(beat=0)
        # Unlike closing the file, this also unlocks it for processes forked from this one.
        with suppress(OSError):
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        self._close()

    def _close(self) -> None:
        if _held.get(self._resolved) == self.descriptor:
            del _held[self._resolved]
        os.close(self.descriptor)

    def _take_flock(self) -> bool:
        """Wait for `flock` and take it. Return False if the file system has no `flock`."""
        began = time.monotonic()
        while (is_taken := _try_lock(self.descriptor, fcntl.LOCK_EX)) is False:
            holder = LockHolder.read(self._folder)
            if holder.beat and not holder.is_local:
                self._wait_for_holder(holder)
                timeout = _WAIT_FOR_SERVER
            else:
                timeout = _WAIT_FOR_WORKERS if holder.has_died else _WAIT_FOR_READER
            if time.monotonic() - began > timeout:
                raise self._in_use_error(holder)
            time.sleep(0.01)
        return bool(is_taken)

    def _start_heartbeats(self) -> None:
        """Claim the folder by writing heartbeats, for file systems where `flock` is not enough."""
        holder = LockHolder.read(self._folder)
        if _may_hold_without_flock(holder, self._has_flock):
            self._wait_for_holder(holder)
        self._write_heartbeat()
        # If two processes write at once, the later wins. `RecordWriter` rechecks at each commit.
        time.sleep(_HEARTBEAT_INTERVAL / 10)
        if not self._is_ours():
            raise self._in_use_error(LockHolder.read(self._folder))
        self._heartbeat_thread = threading.Thread(
            target=self._heartbeat_loop, name="tunery-lock", daemon=True
        )
        self._heartbeat_thread.start()

    def _wait_for_holder(self, holder: LockHolder) -> None:
        """Wait until `holder` releases the lock or times out. Raise if it is still alive.

        Even a heartbeat that seems old is watched for a while, since the machines' clocks may
        differ.
        """
        wait = min(
            max(_HEARTBEAT_TIMEOUT - holder.age, 2 * _HEARTBEAT_INTERVAL), _HEARTBEAT_TIMEOUT
        )
        deadline = time.monotonic() + wait
        while time.monotonic() < deadline:
            time.sleep(_HEARTBEAT_INTERVAL / 10)
            if not (latest := LockHolder.read(self._folder)).beat:
                return
            if latest != holder:
                raise self._in_use_error(latest)

    def _heartbeat_loop(self) -> None:
        while not self._released.wait(_HEARTBEAT_INTERVAL):
            with suppress(OSError):
                if not self._is_ours():
                    return
                self._write_heartbeat()

    def _is_ours(self) -> bool:
        return LockHolder.read(self._folder).token == self._own.token

    def _write_heartbeat(self) -> None:
        self._write_holder(beat=time.time_ns() // 1_000_000)

    def _write_holder(self, beat: int) -> None:
        self._own._replace(beat=beat).write(self.descriptor)
        os.fsync(self.descriptor)

    def _in_use_error(self, holder: LockHolder) -> FolderError:
        who = f"process {holder.pid} on {holder.host}" if holder.pid else "another process"
        return FolderError(
            f"{self._folder} is in use: {who} is already running this sweep. "
            "Wait for it, end it, or use another `path`."
        )


def is_locked(folder: Path) -> bool:
    """Return True if the folder is locked by a controller, or by workers that outlived one."""
    with suppress(OSError), (folder / layout.LOCK).open("rb") as file:
        if (is_free := _try_lock(file.fileno(), fcntl.LOCK_SH)) is False:
            return True
        holder = LockHolder.read(folder)
        return (
            _may_hold_without_flock(holder, has_flock=bool(is_free))
            and holder.age < _HEARTBEAT_TIMEOUT
        )
    return False


def _may_hold_without_flock(holder: LockHolder, has_flock: bool) -> bool:
    """Return True if `holder` may still hold the lock, although `flock` found no conflict."""
    return bool(holder.beat) and not (holder.is_local and (has_flock or holder.has_died))


def _try_lock(descriptor: int, kind: int) -> bool | None:
    """Try `flock` without waiting. Return whether it worked, or None if it is not supported."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        return None
    return True
