"""Reading a chunk of a trial's log, without ever reading a file outside the sweep.

It runs in `tunery dashboard` and `tunery report`.
"""

import codecs
import os
import stat
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tunery.model.errors import FolderError
from tunery.results.folder_source import FolderSource

CHUNK_BYTES = 256 * 1024
"""The most bytes that one read returns."""

_CONTINUATIONS = bytes(range(0x80, 0xC0))
"""The bytes that continue a UTF-8 character."""
_fetch_lock = threading.Lock()


class LogChunk(NamedTuple):
    """A log's text from byte `offset` up to byte `next`. `size` is that of the whole log."""

    text: str = ""
    offset: int = 0
    next: int = 0
    size: int = 0


class ForeignFileError(FolderError):
    """A path to be served leads through a link, or to something that is not a regular file."""


def read_log(source: FolderSource, log: str, offset: int | None, may_grow: bool) -> LogChunk:
    """Read up to `CHUNK_BYTES` of a log. A missing log counts as empty.

    Args:
        source: The sweep.
        log: The log's path within the sweep.
        offset: The byte to start at, or None for the tail.
        may_grow: True if the log is still being written, so its last character may be incomplete.
    """
    if "://" not in (address := source.address_of(log)):
        top = Path(os.path.commonpath([source.url, address]))
        return _read(top, Path(address).relative_to(top), offset, may_grow)
    with _fetch_lock:
        # A remote log is downloaded whole, so reuse the copy until the reader nears its end.
        with suppress(OSError):
            if offset is not None and offset + CHUNK_BYTES < (source.folder / log).stat().st_size:
                return _read(source.folder, Path(log), offset, may_grow)
        source.fetch(log)
        return _read(source.folder, Path(log), offset, may_grow)


def _read(top: Path, log: Path, offset: int | None, may_grow: bool) -> LogChunk:
    try:
        with ExitStack() as cleanup:
            return _read_chunk(_open_below(top, log, cleanup), offset, may_grow)
    except FileNotFoundError:
        return LogChunk()
    except OSError as error:
        raise FolderError(f"can't read {top / log}: {error.strerror}.") from None


def _open_below(top: Path, log: Path, cleanup: ExitStack) -> BinaryIO:
    """Open the regular file `top/log`, without following any link below `top`.

    This opens one path component at a time, so even a link that is created meanwhile is not
    followed.
    """
    cleanup.callback(os.close, descriptor := os.open(top, os.O_RDONLY))
    for left, name in zip(range(len(log.parts), 0, -1), log.parts, strict=True):
        is_expected_type = stat.S_ISDIR if left > 1 else stat.S_ISREG
        if name == os.pardir or not is_expected_type(os.lstat(name, dir_fd=descriptor).st_mode):
            raise ForeignFileError(
                f"{log} is behind a link, or is not a regular file. Only the sweep's own files are "
                "served. Read it with `tunery logs`."
            )
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
        cleanup.callback(os.close, descriptor)
    return cleanup.enter_context(open(descriptor, "rb", closefd=False))


def _read_chunk(file: BinaryIO, offset: int | None, may_grow: bool) -> LogChunk:
    """Read one chunk from an open log, in whole characters."""
    size = file.seek(0, os.SEEK_END)
    # A log shrinks when its middle is cut.
    start = file.seek(max(0, size - CHUNK_BYTES) if offset is None else min(offset, size))
    data = file.read(min(CHUNK_BYTES, size - start))
    if offset is None and start:
        whole = data[:3].lstrip(_CONTINUATIONS) + data[3:]
        start, data = start + len(data) - len(whole), whole
    # An incomplete last character is left for the next chunk.
    is_last = not may_grow and start + len(data) == size
    text, used = codecs.utf_8_decode(data, "replace", is_last)
    return LogChunk(text, start, start + used, size)
