"""Reads numbers and counters, such as `Epoch 3/10`, in the forms that programs print.

The metric parser uses it. A number is read whole or not at all.
"""

import math
import re
from collections.abc import Mapping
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


class ParsedNumber(NamedTuple):
    """A number, and how far it may be from the value that the program rounded to print it."""

    number: Number
    rounding: float = 0.0


class Unreadable(NamedTuple):
    """Text that begins as a number but may mean several things, such as `1,234`."""

    text: str


BLANK = ParsedNumber(math.nan)
"""The value of a word such as `null`, `None` or `N/A`. Compare with it by `is`."""


def read_value(text: str, start: int = 0) -> ParsedNumber | Unreadable | None:
    """Read the number at `start`, or a word that says that there is none."""
    return read_number(text, start) or (BLANK if _BLANK.match(text, start) else None)


def read_number(text: str, start: int = 0) -> ParsedNumber | Unreadable | None:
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


def _value_of(match: re.Match[str]) -> ParsedNumber:
    sign = "-" if match["sign"] in ("-", "\u2212") else ""
    if special := match["special"]:
        is_infinite = special == "∞" or "inf" in special.lower()
        return ParsedNumber(float(f"{sign}inf") if is_infinite else math.nan)
    digits = re.sub(r"[^\d.]", "", match["digits"])
    exponent = f"e{match['exponent']}".replace("\u2212", "-") if match["exponent"] else ""
    decimals = len(digits.partition(".")[2])
    rounding = float(f"0.{'0' * decimals}5{exponent}") if decimals else 0.0
    return ParsedNumber(to_number(f"{sign}{digits}{exponent}"), rounding)


def _ratio(numerator: Number, text: str, end: int) -> ParsedNumber | None:
    """Read a count out of a total, such as `9800/10000`."""
    if isinstance(numerator, int) and (match := _DENOMINATOR.match(text, end)):
        total = to_number(match[1])
        if 0 <= numerator <= total and total:
            return ParsedNumber(numerator / total)
    return None


def _goes_on(number: Number, text: str, end: int) -> bool:
    """Return True if the text after `end` shows that the number is part of a longer value."""
    if _GOES_ON.match(text, end):
        return True
    if isinstance(number, int):
        return abs(number) < 1000 and bool(_THOUSANDS_AFTER_SPACE.match(text, end))
    # `0.5 (0.3)` is a batch's value and the average in some programs, and a mean and its
    # deviation in others. The same value as a percentage is no second value.
    second = _SECOND_VALUE.match(text, end)
    return bool(second and not _is_same(number, float(second[1])))


def _is_same(number: float, other: float) -> bool:
    """Return True if `other` is the same number, or the same as a percentage."""
    return number == other or math.isclose(number * 100, other, rel_tol=0.01)


FOLD = "fold"
EPOCH = "epoch"
INDEX = "#"
"""The name of a counter that has none, as in `[3/10]`."""
INNER_INDEX = "##"
"""The name of the second of two unnamed counters, as in `[3][20/50]`."""

EPOCHS = (EPOCH, "round", "generation", "episode", INDEX)
"""The counters that are printed after the work that they count, so that 0 is the first."""
STEPS = ("timestep", "frame", "global_step", "step", "update", "iter")
"""The counters of work done so far, so that 0 is before any training."""
BATCHES = ("batch", INNER_INDEX)

_SPELLINGS = {
    FOLD: "fold",
    EPOCH: "epoch|ep",
    "round": "round",
    "generation": "generation",
    "episode": "episode",
    "timestep": "(?:(?:num|total)[_ ])?time_?steps?|(?:total|env)[_ ]steps",
    "frame": "frames?",
    "global_step": "global[_ ]steps?",
    "step": "step",
    "update": "update|num_updates",
    "iter": "iteration|iter|itr|it",
    "batch": "batch(?:_idx)?",
}
_NAME = re.compile("|".join(f"(?P<{name}>{form})" for name, form in _SPELLINGS.items()), re.I)
_COUNT = r"(?P<count> -1\b | [1-9]\d{0,2}(?:,\d{3})++(?![\d.]) | \d{1,18}+(?:\.\d{1,18}+)?+ )"
_TOTAL = r"(?: [ ]*+ (?:/|of) [ ]*+ (?P<total> \d{1,3}(?:,\d{3})++ | \d{1,18}+ ) )?+"
_NOT_AFTER = "".join(f"(?<!{word}[ ])" for word in ("best", "min", "max", "per", "every"))
_NAMED = re.compile(
    rf"""
    (?<![\w@-]) (?<!\w\.) (?<![\dsh]/) {_NOT_AFTER}
    (?P<name> {"|".join(_SPELLINGS.values())} )
    (?: \((?:train|val|test)\) )?+
    (?P<separator> ["']?+ [ ]*+ [:=\#|]?+ [ ]*+ ["'\[]?+ [ ]*+ ) {_COUNT} {_TOTAL}
    (?: /-2\b )?+   # Lightning's last epoch, when only the steps are limited.
    (?! [\w%/] | [.-]\w | :\d )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# With another number, these may as well be a setting or the length of an episode.
_NO_WORK = re.compile(
    r"""
    (?<![\w@.-]) (?<!warmup[ ]) (?:(?:train|training|num|n|total)_)?+
    (?: steps? | iters? | iterations? | updates | batches | tokens | samples | examples )
    (?:[_ ]seen)?+ ["']?+ [ ]*+ [:=]?+ [ ]*+ 0 (?![\w.%-])
    """,
    re.VERBOSE | re.IGNORECASE,
)
_BRACKETED = re.compile(rf"\[ [ ]*+ {_COUNT} {_TOTAL} (?=\]|[ ]*+\(|,[ ]*+\d++\])", re.VERBOSE)
_AFTER_COMMA = re.compile(r",[ ]*+(\d{1,18})\]")
# `3/10 loss=` begins with a counter, and `3/10 images` doesn't.
_LEADING = re.compile(
    rf"[ ]*+ {_COUNT} {_TOTAL} (?: (?: : | [ ]*+\| ) (?=\s)"
    r" | (?(total) (?=\s++[\w/]++[=:]) | (?!) ) )",
    re.VERBOSE,
)
_PREPOSITIONS = (" from ", " at ", " for ", " to ", " until ")
_HAS_DIGIT = re.compile(r"\d")


class Count(NamedTuple):
    """The value of a counter, with its total if one is printed, as in `3/10`."""

    value: Number
    total: Number | None = None
    is_setting: bool = False
    """True if it is written as a setting might be, as in `epoch=3` or `from epoch 3`."""


Counters = dict[str, Count]


class CounterContext:
    """Remembers the counters of one stream, since a heading such as `Epoch 3` holds for a while."""

    def __init__(self) -> None:
        self._standing: Counters = {}
        self._latest: dict[str, Number] = {}

    def update(self, counters: Counters) -> Counters:
        """Take a line's counters, and return those that stood before it."""
        before = self._standing
        if INDEX in counters and EPOCH in before and INNER_INDEX not in counters:
            counters[INNER_INDEX] = counters.pop(INDEX)
        for name in counters.keys() - {INDEX, INNER_INDEX}:
            count = counters[name]
            is_heading = name in (FOLD, EPOCH) and not count.is_setting
            # Anything else shows that it is a counter by changing.
            if (
                is_heading
                or self._latest.setdefault(name, count.value) != count.value
                or name in before
            ):
                self._standing = self._standing | {name: count}
        return before


def shows_no_work(line: str) -> bool:
    """Return True if a line has a count such as `updates=0`, under a name that may be a counter."""
    return _NO_WORK.search(line) is not None


def counters_in(line: str) -> Counters:
    """Find the counters on a line, by their standard names."""
    if not _HAS_DIGIT.search(line):
        return {}
    counters: Counters = {}
    taken = set()
    for match in _NAMED.finditer(line):
        name = counter_named(match["name"])
        assert name is not None
        is_prose = line.endswith(_PREPOSITIONS, 0, match.start())
        is_setting = is_prose or (match["name"].islower() and bool(match["separator"].strip(" [#")))
        counters.setdefault(name, _count(match, is_setting and not match["total"]))
        taken.add(match.start("count"))
    indexes = []
    if leading := _LEADING.match(line):
        indexes.append(_count(leading))
    for match in _BRACKETED.finditer(line):
        before = line[match.start() - 1 : match.start()]
        # Without a total, a bracket elsewhere is more likely an index, a rank or a value.
        is_first = not line[: match.start()].strip() if match.start() < 9 else False
        if match.start("count") not in taken and (is_first or match["total"]) and before != "=":
            indexes.append(_count(match))
            if second := _AFTER_COMMA.match(line, match.end()):
                indexes.append(Count(int(second[1])))
    has_outer = any(name in counters for name in EPOCHS)
    counters.update(zip((INNER_INDEX,) if has_outer else (INDEX, INNER_INDEX), indexes))  # noqa: B905
    return counters


def counters_among(metrics: Mapping[str, Number]) -> Counters:
    """Find the counters among logged metrics, such as `epoch` or `trainer/global_step`."""
    named = ((counter_named(name.rpartition("/")[2]), value) for name, value in metrics.items())
    return {name: Count(value) for name, value in named if name and abs(value) < 2**63}


def counter_named(word: str) -> str | None:
    """Return the standard name of the counter that a word stands for, if it stands for one."""
    match = _NAME.fullmatch(word)
    return match.lastgroup if match else None


def _count(match: re.Match[str], is_setting: bool = False) -> Count:
    total = match["total"] and to_number(match["total"].replace(",", ""))
    return Count(to_number(match["count"].replace(",", "")), total or None, is_setting)
