"""Reads a piece of a trial's log, and never a file outside the sweep."""

import codecs
import os
import stat
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tunery.model.errors import FolderError
from tunery.results.folder_source import FolderSource

PIECE = 256 * 1024

_CONTINUATIONS = bytes(range(0x80, 0xC0))
_fetching = threading.Lock()


class LogChunk(NamedTuple):
    text: str = ""
    offset: int = 0
    next: int = 0
    size: int = 0


class ForeignLogError(FolderError):
    """What stands in a log's place is not a file of the sweep."""


def read_log(source: FolderSource, log: str, offset: int | None, may_grow: bool) -> LogChunk:
    """With no `offset`, the tail."""
    if "://" not in (address := source.address_of(log)):
        top = Path(os.path.commonpath([source.url, address]))
        return _read(top, Path(address).relative_to(top), offset, may_grow)
    with _fetching:
        # A log is fetched whole, so the copy serves until the reader nears its end.
        with suppress(OSError):
            if offset is not None and offset + PIECE < (source.folder / log).stat().st_size:
                return _read(source.folder, Path(log), offset, may_grow)
        source.fetch(log)
        return _read(source.folder, Path(log), offset, may_grow)


def _read(top: Path, log: Path, offset: int | None, may_grow: bool) -> LogChunk:
    try:
        with ExitStack() as cleanup:
            return _piece(_open_below(top, log, cleanup), offset, may_grow)
    except FileNotFoundError:
        return LogChunk()
    except OSError as error:
        raise FolderError(f"can't read {top / log}: {error.strerror}.") from None


def _open_below(top: Path, log: Path, cleanup: ExitStack) -> BinaryIO:
    """One step at a time, so that no link is followed, even one that is made meanwhile."""
    cleanup.callback(os.close, opened := os.open(top, os.O_RDONLY))
    for left, name in zip(range(len(log.parts), 0, -1), log.parts, strict=True):
        is_right = stat.S_ISDIR if left > 1 else stat.S_ISREG
        if name == os.pardir or not is_right(os.lstat(name, dir_fd=opened).st_mode):
            raise ForeignLogError(
                f"{log} is behind a link, or is no plain file, and only the sweep's own files are "
                "served. Read it with `tunery logs`."
            )
        opened = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=opened)
        cleanup.callback(os.close, opened)
    return cleanup.enter_context(open(opened, "rb", closefd=False))


def _piece(file: BinaryIO, offset: int | None, may_grow: bool) -> LogChunk:
    size = file.seek(0, os.SEEK_END)
    # A log shrinks when its middle is cut.
    start = file.seek(max(0, size - PIECE) if offset is None else min(offset, size))
    data = file.read(min(PIECE, size - start))
    if offset is None and start:
        whole = data[:3].lstrip(_CONTINUATIONS) + data[3:]
        start, data = start + len(data) - len(whole), whole
    # Half a character is left for the next piece.
    is_last = not may_grow and start + len(data) == size
    text, used = codecs.utf_8_decode(data, "replace", is_last)
    return LogChunk(text, start, start + used, size)
