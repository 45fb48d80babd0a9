"""Formats users' values and names as text that is safe in a terminal, and lays out tables."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO
from unicodedata import east_asian_width

from tunery.model.facts import Status
from tunery.model.units import format_number
from tunery.model.values import Json

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_ESCAPE_START = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STATUS_ORDER: tuple[Status, ...] = (
    "completed",
    "stopped",
    "failed",
    "running",
    "paused",
    "pending",
)


def printable(text: str, multiline: bool = False) -> str:
    """Escape control characters, so that they can't steer the terminal.

    With `multiline`, newlines and tabs are kept.
    """
    return (_ESCAPE_START if multiline else _CONTROL).sub(lambda m: repr(m[0])[1:-1], text)


def exact_value(value: Json) -> str:
    """Format a value in full: a string as it is, and anything else as JSON."""
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def short_value(value: Json, width: int = 32) -> str:
    """Format a value in at most `width` columns. A float is rounded."""
    text = format_number(value) if isinstance(value, float) else exact_value(value)
    if isinstance(value, float) and value.is_integer() and text.lstrip("-").isdecimal():
        text += ".0"  # 1 and 1.0 may be different choices.
    return clipped(text, width)


def cells_of(values: Mapping[str, Json], names: Iterable[str], width: int = 32) -> list[str]:
    """Format a config as a table's row. An inactive parameter's cell is empty."""
    return [short_value(values[name], width) if name in values else "" for name in names]


def score_text(score: float | None) -> str:
    return "-" if score is None else f"{score:.5g}"


def format_pairs(values: dict[str, Json]) -> str:
    """Format values by name, such as "lr=0.1 layers=2"."""
    return " ".join(f"{printable(name)}={short_value(value)}" for name, value in values.items())


def format_counts(counts: Counter[Status]) -> str:
    """Format the number of trials by status, such as "3 completed, 1 failed"."""
    parts = [f"{counts[status]:,} {status}" for status in _STATUS_ORDER if counts[status]]
    return ", ".join(parts) or "no trials yet"


def format_table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Return a line for each row, with the columns aligned on the left."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(_padded, row, widths)).rstrip() for row in rows]


def clipped(text: str, width: int) -> str:
    """Shorten text to at most `width` columns, with "..." where it was cut."""
    if _width(text) <= width:
        return text
    text = text[: width - 3]
    while _width(text) > width - 3:
        text = text[:-1]
    return f"{text}..."


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def _width(text: str) -> int:
    """Return the columns that text takes in a terminal. A wide character takes two."""
    return len(text) if text.isascii() else sum(1 + (east_asian_width(c) in "WF") for c in text)


def short_path(path: Path | str) -> str:
    """Return a path relative to the working directory if it is inside it, or else unchanged."""
    if "://" in str(path):
        return str(path)
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


def write(lines: Sequence[str], stream: TextIO) -> None:
    """Write and flush lines. Characters that the stream can't encode are escaped."""
    text = "".join(f"{line}\n" for line in lines)
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, errors="backslashreplace").decode(encoding))
    stream.flush()
