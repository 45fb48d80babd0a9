"""The most that a file may hold, so that no file can tie up the machine."""

import re

from tunery.formats.faults import LineError

MAX_MEGABYTES = 10
MAX_BYTES = MAX_MEGABYTES * 2**20
MAX_DEPTH = 32
MAX_NODES = 1_000_000

_QUOTED_OR_COMMENT = re.compile(r""""(?:[^"\\\n]++|\\.)*+"?|'[^'\n]*+'?|#.*""")
_ENTRY_LINE = re.compile(r"^ *+(?:- |[\w.-]++ ?[:=])", re.MULTILINE)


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


def refuse_crowded(text: str) -> None:
    """Refuses a text with plainly too many nodes, which a parser would need a minute to count."""
    if text.count(",") + text.count("\n") <= MAX_NODES:
        return
    bare = _QUOTED_OR_COMMENT.sub("", text)
    if bare.count(",") + len(_ENTRY_LINE.findall(bare)) > MAX_NODES:
        raise too_many_nodes(None)
