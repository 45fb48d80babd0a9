"""What the readers of all formats share: line numbers, error messages and size limits."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tunery.model.errors import InputError, Key

# Messages quote lines of the file, so anything that looks like a storage key is hidden in them.
_LIKE_A_KEY = re.compile(r"[A-Za-z0-9+/]{40,}=*")
MAX_MEGABYTES = 10
MAX_BYTES = MAX_MEGABYTES * 2**20
MAX_DEPTH = 32
MAX_NODES = 1_000_000

_QUOTED = re.compile(r""""(?:[^"\\\n]++|\\.)*+"?|'(?<!\w')[^'\n]*+'?""")
_COMMENT = re.compile(r"(?:#(?<!\S#)|//(?<!\S//)).*")
_KEY_LINE = re.compile(r"\n[ -]*+[\w.-]++ ?[:=]")

Lines = dict[Key, int]
"""The line on which each key of a file is written."""


class LineError(InputError):
    """An error in a text, from a parser that doesn't know the file's name.

    `line` counts from 1. It is None if the error concerns the whole text.
    """

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def file_and_line(path: Path, line: int | None) -> str:
    return f"{path}:{line}" if line else str(path)


@contextmanager
def in_file(path: Path) -> Iterator[None]:
    """Turn a `LineError` from the block into an `InputError` that names the file and the line."""
    try:
        yield
    except LineError as error:
        raise InputError(f"{file_and_line(path, error.line)}: {error}") from None


def line_at(text: str, offset: int) -> int:
    """Return the number of the line that holds `offset`, counting from 1."""
    return text.count("\n", 0, offset) + 1


def line_around(text: str, offset: int, reach: int = 200) -> str:
    """Return the line that holds `offset`, cut to `reach` characters on each side."""
    before, after = text[max(offset - reach, 0) : offset], text[offset : offset + reach]
    return before.rpartition("\n")[2] + after.partition("\n")[0]


def excerpt(text: str, width: int = 60) -> str:
    """Quote the start of `text` for a message, with any storage key hidden."""
    first, _, rest = _LIKE_A_KEY.sub("[hidden]", text).strip().partition("\n")
    return f"`{first[:width]}...`" if rest or len(first) > width else f"`{first}`"


def syntax_error(format_name: str, problem: str, text: str, offset: int) -> LineError:
    """Return an error with a parser's own words for the `problem` at `offset`, and that line."""
    problem = _LIKE_A_KEY.sub("[hidden]", problem)[:200]
    return LineError(
        f"this is not valid {format_name}: {problem}. Check {excerpt(line_around(text, offset))}.",
        line_at(text, offset),
    )


def duplicate_key(name: str, line: int, first_line: int) -> LineError:
    return LineError(
        f"duplicate key {excerpt(name)}, first given on line {first_line}. "
        "Remove or rename one of the two.",
        line,
    )


def too_large() -> LineError:
    return LineError(
        f"the file is larger than the limit of {MAX_MEGABYTES} MB. "
        "Check that it is the right one, and keep data in files of their own."
    )


def too_deep(line: int | None) -> LineError:
    return LineError(f"the nesting is deeper than the limit of {MAX_DEPTH}. Flatten it.", line)


def too_many_nodes(line: int | None) -> LineError:
    return LineError(
        f"there are more nodes than the limit of {MAX_NODES:,}, counting what any aliases stand "
        "for. Use ranges in place of long lists, and fewer aliases.",
        line,
    )


def check_node_count(text: str, is_json: bool) -> None:
    """Refuse a text that spells out too many nodes. A parser would need a minute to count them."""
    if len(text) <= MAX_NODES:
        return
    # In brackets, each item but the first follows a comma. Elsewhere it has a dash or a key.
    bare = _COMMENT.sub("", _QUOTED.sub("s", text))
    count = bare.count
    nodes = count(",") + count("[") + count("{") - count("[]") - count("{}")
    if not is_json:
        nodes += count("- ") + count("-\n")
        nodes += max(0, len(_KEY_LINE.findall(f"\n{bare}")) - count(",\n"))
    if nodes > MAX_NODES:
        raise too_many_nodes(None)


def whole_number(written: str, line: int) -> int:
    """Parse an integer, and refuse one that is too large."""
    if len(written) > sys.float_info.max_10_exp:
        raise _out_of_range(written, line)
    return int(written, 0)


def real_number(written: str, line: int) -> float:
    """Parse a float, and refuse one that overflows."""
    number = float(written)
    if math.isinf(number):
        raise _out_of_range(written, line)
    return number


def whole_characters(text: str, line: int) -> str:
    """Join each pair of escaped surrogates in `text` into one character. Refuse a lone one."""
    if text.isascii():
        return text
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise LineError(
            "a `\\u` escape gives only half of a character. Type the character itself.", line
        ) from None


def _out_of_range(written: str, line: int) -> LineError:
    return LineError(
        f"{excerpt(written)} is too large for a number. If it is text, put it in quotes.", line
    )


@dataclass
class _Bracket:
    """A list or a mapping that is still open."""

    key: Key
    is_list: bool
    length: int = 0


class Outline:
    """Finds the line of each key in a JSON or TOML text, whose parsers don't report lines.

    A reader passes it the text's tokens in order. It refuses duplicate keys and exceeded limits.
    """

    def __init__(self) -> None:
        self.lines: Lines = {}
        self._table: Key = ()
        self._named: Key = ()
        self._brackets: list[_Bracket] = []

    @property
    def in_brackets(self) -> bool:
        return bool(self._brackets)

    def table(self, key: Key, line: int) -> None:
        """Begin a TOML table. The names that follow outside brackets belong to `key`."""
        self._table = key
        self._record_line(key, line)

    def name(self, parts: Key, line: int) -> None:
        """Take a key, which has several `parts` if it is dotted."""
        self._named = (self._brackets[-1].key if self._brackets else self._table) + parts
        if self._named in self.lines:
            raise duplicate_key(".".join(map(str, parts)), line, self.lines[self._named])
        self._record_line(self._named, line)

    def value(self, token: str, line: int) -> None:
        """Take a scalar, or a bracket that opens or closes a list or a mapping."""
        if token in ("]", "}"):
            del self._brackets[-1:]
            return
        key = self._named
        if self._brackets and (bracket := self._brackets[-1]).is_list:
            key = (*bracket.key, bracket.length)
            bracket.length += 1
            self._record_line(key, line)
        if token in ("[", "{"):
            if len(key) >= MAX_DEPTH:
                raise too_deep(line)
            self._brackets.append(_Bracket(key, is_list=token == "["))

    def _record_line(self, key: Key, line: int) -> None:
        if len(key) > MAX_DEPTH:
            raise too_deep(line)
        while key and key not in self.lines:
            self.lines[key] = line
            key = key[:-1]
        if len(self.lines) > MAX_NODES:
            raise too_many_nodes(line)


def blank_out(text: str) -> str:
    """Return white space that takes up the same lines and columns as `text`."""
    return "\n".join(" " * len(line) for line in text.split("\n"))
