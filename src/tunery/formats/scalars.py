"""Numbers and text that a parser would let through, but that nothing could use."""

import math
import sys

from tunery.formats.faults import LineError, excerpt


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
