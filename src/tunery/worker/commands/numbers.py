"""Reads a number in the forms that programs print. A number is read whole or not at all."""

import math
import re
from typing import NamedTuple

Number = float | int

_MAX_EXACT_DIGITS = 18  # What always fits in 64 bits.
_MAX_SHOWN = 40

# Such as tensor([, np.float32(, Decimal(' and TensorFlow's <tf.Tensor: shape=(), ..., numpy=
_OPENING = r"""
    (?: <tf\.Tensor:[^<>]{0,80}?numpy= )?+
    (?P<call> (?: [A-Za-z_][\w.]{0,40}\. )?
        (?: \w{0,20}(?:[Tt]ensor|[Aa]rray) | (?:b?float|u?int)\d* | Decimal | Some ) \( )?+
    (?P<brackets> [\[(]{0,4}+ ) (?: (?<=[\[(]) [ ]*+ )? (?P<quote> ["']?+ )
"""
_NUMBER = re.compile(
    rf"""
    {_OPENING}
    (?P<sign> [-+\u2212]?+ ) [$€£]?+
    (?: (?P<special> (?i: nan | infinity | inf ) | ∞ | 1\.\#(?:INF|QNAN|IND)0* ) (?:\(ind\))?+
      | (?P<digits>
            [1-9]\d{{0,2}}+ (?: (?:,\d{{3}})++ (?=\.\d) | (?:,\d{{3}}){{2,}}+
                              | (?:[_\u00a0\u2009\u202f]\d{{3}})++ ) (?:\.\d++)?+
          | \d++ (?:\.\d*+)?+ | \.\d++ )
        (?: (?: [eEdD] | [ ]?[x\u00d7*][ ]?10(?:\^|\*\*) ) (?P<exponent> [-+\u2212]?\d++ ) )?+ )
    """,
    re.VERBOSE,
)
_DENOMINATOR = re.compile(r"[ ]*+(?:/|of|out[ ]of)[ ]*+(\d++)(?![\w/]|[.,]\d)")
# What shows that the number is only a part of a longer value.
_GOES_ON = re.compile(
    r"""
      \w | [.,:'-]\d | [.-]\w                    # 5ms, 1.2.3, 0,5, 12:30, 2025-01-02
    | %?[ ]*+ (?: / | -++> | => | → ) [ ]*+ [-+]?\.?\d   # Two values.
    | [ ] (?: [kKMBG]\b(?![=:]|[ ]\w++[=:]) | [eE][-+]\d )
    | [ ]? [x\u00d7*\u00b7] [ ]?10
    """,
    re.VERBOSE,
)
_INEXACT = re.compile(r"[<~≈≤≥][ ]?-?\.?\d[\w.+-]{0,30}")
_THOUSANDS_AFTER_SPACE = re.compile(r"[ ]\d{3}(?![\w/:%])")
_SECOND_VALUE = re.compile(r"%?[ ]*+\([ ]*+([-+]?\d++\.\d++(?:e[-+]\d++)?)%?\)")
_PATH_OR_BAR = re.compile(r"[\w.=,+-]*?\.[A-Za-z]\w{0,11}(?![\w=])|/[A-Za-z]\w*+/|/[A-Za-z]{3}|%\|")
_LIST = re.compile(r"(?:,[ ]*+|[ ]++)(?:[-+]?\.?\d|nan|inf)")
_TOKEN = re.compile(r"\S*+(?:[ ]++[^\s=:]*+(?=\s|\Z)){0,2}")
BLANK_WORDS = "null|none|nil|n/?a|undefined|missing|nothing"
_BLANK = re.compile(rf"""(?i)["'<]?+(?:{BLANK_WORDS})(?!\w|[./-]\w|[ ]of\b)""")


class Value(NamedTuple):
    """A number, and how far it may be from the value that the program rounded to print it."""

    number: Number
    rounding: float = 0.0


class Unreadable(NamedTuple):
    """Text that begins as a number but may mean several things, such as `1,234`."""

    text: str


BLANK = Value(math.nan)
"""The value of a word such as `null`, `None` or `N/A`. Compare with it by `is`."""


def read_value(text: str, start: int = 0) -> Value | Unreadable | None:
    """Read the number at `start`, or a word that says that there is none."""
    return read_number(text, start) or (BLANK if _BLANK.match(text, start) else None)


def read_number(text: str, start: int = 0) -> Value | Unreadable | None:
    """Read the number at `start`. Return None for other things, such as words, lists and paths."""
    if not (match := _NUMBER.match(text, start)):
        bound = _INEXACT.match(text, start)
        return Unreadable(bound[0]) if bound else None
    end, value = match.end(), _value_of(match)
    if match["special"] and text[end : end + 1].isalnum():
        return None  # A word such as `info`.
    if _PATH_OR_BAR.match(text[end : end + 200]):
        return None
    if match["brackets"] and _LIST.match(text, end):
        return None
    if match["call"] or match["brackets"]:
        is_whole = text[end : end + 1] in (",", ")", "]", " ", "%", match["quote"])
    elif match["quote"]:
        is_whole = text.startswith((match["quote"], f"%{match['quote']}"), end)
    elif ratio := _ratio(value.number, text, end):
        return ratio
    else:
        is_whole = not _goes_on(value.number, text, end)
    if is_whole:
        return value
    shown = _TOKEN.match(text[start : start + _MAX_SHOWN])
    return Unreadable(shown[0].strip() if shown else "")


def to_number(text: str) -> Number:
    """Convert plain digits to an int where it is exact, or else to a float."""
    is_whole = text.lstrip("+-").isdecimal() and len(text) <= _MAX_EXACT_DIGITS
    return int(text) if is_whole else float(text)


def _value_of(match: re.Match[str]) -> Value:
    sign = "-" if match["sign"] in ("-", "\u2212") else ""
    if special := match["special"]:
        is_infinite = special == "∞" or "inf" in special.lower()
        return Value(float(f"{sign}inf") if is_infinite else math.nan)
    digits = re.sub(r"[^\d.]", "", match["digits"])
    exponent = f"e{match['exponent']}".replace("\u2212", "-") if match["exponent"] else ""
    decimals = len(digits.partition(".")[2])
    rounding = float(f"0.{'0' * decimals}5{exponent}") if decimals else 0.0
    return Value(to_number(f"{sign}{digits}{exponent}"), rounding)


def _ratio(numerator: Number, text: str, end: int) -> Value | None:
    """Read a count out of a total, such as `9800/10000`."""
    if isinstance(numerator, int) and (match := _DENOMINATOR.match(text, end)):
        total = to_number(match[1])
        if 0 <= numerator <= total and total:
            return Value(numerator / total)
    return None


def _goes_on(number: Number, text: str, end: int) -> bool:
    if _GOES_ON.match(text, end):
        return True
    if isinstance(number, int):
        return abs(number) < 1000 and bool(_THOUSANDS_AFTER_SPACE.match(text, end))
    # `0.5 (0.3)` is a batch's value and the average in some programs, and a mean and its
    # deviation in others. The same value as a percentage is no second value.
    second = _SECOND_VALUE.match(text, end)
    return bool(second and not _is_same(number, float(second[1])))


def _is_same(number: float, other: float) -> bool:
    return number == other or math.isclose(number * 100, other, rel_tol=0.01)
