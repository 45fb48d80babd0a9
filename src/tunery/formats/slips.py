"""Slips of typing and pasting that people make in every format."""

import re
from collections.abc import Iterator

from tunery.formats.faults import LineError, excerpt, line_at

CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e"
ODD_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u2060\u3000\ufeff]")
_LOOKALIKES = {"\u2212": "-", "\u2013": "-", "\uff1a": ":", "\uff0c": ",", "\uff1d": "="}

_NUMBER_LIST = re.compile(r"\[[-+\d\s.,;eE_]++\]")
_COMMA_NUMBER = re.compile(r"[-+]?(?P<whole>0|[1-9]\d*+),(?P<fraction>\d++)(?:[eE][-+]?\d++)?")
_COMMA_NUMBER_VALUE = re.compile(rf"[:=]\s*+(?P<number>{_COMMA_NUMBER.pattern})")
_LARGE_NUMBER = re.compile(r"[1-9]\d{4,}")
_SPACED_SEPARATOR = re.compile(r",\s|;")


def curly_quotes(text: str) -> str:
    return f'{excerpt(text)} has curly (smart) quotes. Type straight ones (") in their place.'


def odd_space(character: str) -> str:
    return (
        f"the line holds a non-breaking or invisible space (U+{ord(character):04X}). "
        "Type a plain space in its place."
    )


def decimal_comma(number: str) -> str:
    return (
        f"{excerpt(number)} looks like a number with a decimal comma or a thousands separator. "
        "Write numbers as 0.5 or 1000."
    )


def explain(line: str) -> str | None:
    """The slip that most likely made a parser give up on this line, if it shows one."""
    if space := ODD_SPACE.search(line):
        return odd_space(space[0])
    if re.search(rf"(?:^|[:=,\[{{])\s*[{CURLY_QUOTES}]", line):
        return curly_quotes(line)
    for lookalike, meant in _LOOKALIKES.items():
        if lookalike in line:
            return f"`{lookalike}` (U+{ord(lookalike):04X}) is not `{meant}`. Type it again."
    if value := _COMMA_NUMBER_VALUE.search(line):
        return decimal_comma(value["number"])
    return None


def is_comma_number(text: str) -> bool:
    """Tell whether `text` may be one number, as 0,5 may, and is not surely two, as 64,64 is."""
    number = _COMMA_NUMBER.fullmatch(text)
    return number is not None and number["whole"] == "0"


def doubt_commas(text: str, first_line: int = 1) -> Iterator[LineError]:
    """Point out the first list such as [0,1, 0,5] in a text without strings or comments."""
    for found in _NUMBER_LIST.finditer(text):
        if number := _comma_number_among(found[0][1:-1]):
            yield LineError(
                f"{decimal_comma(number)} If these are two items, put a space after the comma.",
                first_line - 1 + line_at(text, text.index(number, found.start())),
            )
            return


def _comma_number_among(items: str) -> str | None:
    groups = [group.strip() for group in _SPACED_SEPARATOR.split(items) if group.strip()]
    pairs = [pair for group in groups if (pair := _COMMA_NUMBER.fullmatch(group))]
    # Only the spacing tells [0,1, 0,5] from four numbers, and nothing tells [0,1] from two.
    spacing_tells = len(groups) > 1 and all(group.count(",") <= 1 for group in groups)
    # In [0,250000, 500000] a space is missing: nobody means a quarter there.
    are_large = all(_LARGE_NUMBER.fullmatch(group.removeprefix("0,")) for group in groups)
    for pair in pairs:
        if spacing_tells and pair["whole"] == "0" and not are_large:
            return pair[0]
    return None


def padded_comma_number(text: str) -> str | None:
    """Find a number such as 0,001 or 1,000 in a number or a list of numbers.

    It can't be two numbers, since none is written with a leading zero.
    """
    is_numbers = _COMMA_NUMBER.fullmatch(text) or _NUMBER_LIST.fullmatch(text)
    found = is_numbers and re.search(r"(?<![\d.])(?:0|[1-9]\d*+),0\d++", text)
    return found[0] if found else None
