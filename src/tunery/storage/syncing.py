"""Flushing a file or a folder to disk, in any process whose writes must survive a crash."""

import errno
import os
import stat


def sync(path: str | os.PathLike[str]) -> int:
    """Wait until a file, or a folder's list of names, is on disk. Return its size in bytes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems can't sync a folder.
            is_unsupported = error.errno in (errno.EINVAL, errno.EOPNOTSUPP)
            if not (is_unsupported and stat.S_ISDIR(status.st_mode)):
                raise
        return status.st_size
    finally:
        os.close(descriptor)
