"""The most that a file may hold, so that no file can tie up the machine."""

import math
import re
import sys
from contextlib import suppress
from itertools import accumulate
from operator import indexOf

from tunery.formats.errors import LineError, excerpt

MAX_MEGABYTES = 10
MAX_BYTES = MAX_MEGABYTES * 2**20
MAX_DEPTH = 32
MAX_NODES = 1_000_000

# A parser gets to a fault anywhere in a text of this length within a second.
QUICKLY_PARSED = 50_000
_QUOTED = re.compile(r""""(?:[^"\\\n]++|\\.)*+"?|'(?<!\w')[^'\n]*+'?""")
_COMMENT = re.compile(r"(?:#(?<!\S#)|//(?<!\S//)).*")
_KEY_LINE = re.compile(r"\n[ -]*+[\w.-]++ ?[:=]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[{}]\n"))
_DEPTH_CHANGE = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1), ord("\n"): 0}


class LimitError(LineError):
    """The text holds too much, however well it is written."""


def too_large() -> LimitError:
    return LimitError(
        f"the file is larger than the limit of {MAX_MEGABYTES} MB. "
        "Check that it is the right one, and keep data in files of their own."
    )


def too_deep(line: int | None) -> LimitError:
    return LimitError(f"the nesting is deeper than the limit of {MAX_DEPTH}. Flatten it.", line)


def too_many_nodes(line: int | None) -> LimitError:
    return LimitError(
        f"there are more nodes than the limit of {MAX_NODES:,}, counting what any aliases stand "
        "for. Use ranges in place of long lists, and fewer aliases.",
        line,
    )


def refuse_at_a_glance(text: str, is_json: bool) -> None:
    """Refuses a long text that is plainly past a limit, which a parser needs a minute to find."""
    if len(text) <= QUICKLY_PARSED:
        return
    bare = _COMMENT.sub("", _QUOTED.sub("s", text))
    if _count_nodes(bare, is_json) > MAX_NODES:
        raise too_many_nodes(None)
    structure = bare.encode().translate(None, _NOT_STRUCTURE)
    with suppress(ValueError):
        at = indexOf(accumulate(map(_DEPTH_CHANGE.__getitem__, structure)), MAX_DEPTH + 1)
        raise too_deep(structure.count(b"\n", 0, at) + 1)


def _count_nodes(bare: str, is_json: bool) -> int:
    """In brackets, each item but the first follows a comma. Elsewhere it has a dash or a key."""
    count = bare.count
    nodes = count(",") + count("[") + count("{") - count("[]") - count("{}")
    if is_json:
        return nodes
    nodes += count("- ") + count("-\n")
    if nodes <= MAX_NODES < nodes + count("\n"):
        nodes += max(0, len(_KEY_LINE.findall(f"\n{bare}")) - count(",\n"))
    return nodes


def whole_number(written: str, line: int) -> int:
    if len(written) > sys.float_info.max_10_exp:
        raise _out_of_range(written, line)
    return int(written, 0)


def real_number(written: str, line: int) -> float:
    number = float(written)
    if math.isinf(number):
        raise _out_of_range(written, line)
    return number


def whole_characters(text: str, line: int) -> str:
    """`text` with each pair of escaped surrogates made into the character that it stands for."""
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
