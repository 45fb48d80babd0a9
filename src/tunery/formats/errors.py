"""Faults in a text, and how they come to name their file and line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunery.model.errors import InputError

# A line that can't be parsed may be the one with a storage key.
_LIKE_A_KEY = re.compile(r"[A-Za-z0-9+/]{40,}=*")


class LineError(InputError):
    """A fault at a line, counted from 1, of a text whose file the parser doesn't know."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def place(path: Path, line: int | None) -> str:
    return f"{path}:{line}" if line else str(path)


@contextmanager
def in_file(path: Path) -> Iterator[None]:
    """Starts the message of a `LineError` raised in the block with the file and the line."""
    try:
        yield
    except LineError as error:
        raise InputError(f"{place(path, error.line)}: {error}") from None


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def line_around(text: str, offset: int, reach: int = 200) -> str:
    """The line that holds `offset`, or the nearby part of a very long one."""
    before, after = text[max(offset - reach, 0) : offset], text[offset : offset + reach]
    return before.rpartition("\n")[2] + after.partition("\n")[0]


def excerpt(text: str, width: int = 60) -> str:
    """The start of `text`, set off so that it can stand in a message."""
    first, _, rest = _LIKE_A_KEY.sub("[hidden]", text).strip().partition("\n")
    return f"`{first[:width]}...`" if rest or len(first) > width else f"`{first}`"


def duplicate_key(name: str, line: int, first_line: int) -> LineError:
    return LineError(
        f"duplicate key {excerpt(name)}, first given on line {first_line}. "
        "Remove or rename one of the two.",
        line,
    )
