"""Finds the counters that a program prints, such as `epoch 3`, `step=200` and `[3/10]`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tunery.worker.commands.numbers import Number, to_number

FOLD = "fold"
EPOCH = "epoch"
INDEX = "#"
"""The name of a counter that has none, as in `[3/10]`."""
INNER_INDEX = "##"
"""The same, for the second of two, as in `[3][20/50]`."""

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
_NAME = re.compile("|".join(f"(?P<{name}>{each})" for name, each in _SPELLINGS.items()), re.I)
_COUNT = r"(?P<count> -1\b | [1-9]\d{0,2}(?:,\d{3})++(?![\d.]) | \d{1,18}+(?:\.\d{1,18}+)?+ )"
_TOTAL = r"(?: [ ]*+ (?:/|of) [ ]*+ (?P<total> \d{1,3}(?:,\d{3})++ | \d{1,18}+ ) )?+"
_NOT_AFTER = "".join(f"(?<!{word}[ ])" for word in ("best", "min", "max", "per", "every"))
_NAMED = re.compile(
    rf"""
    (?<![\w@-]) (?<!\w\.) (?<![\dsh]/) {_NOT_AFTER}
    (?P<name> {"|".join(_SPELLINGS.values())} )
    (?: \((?:train|val|test)\) )?+
    (?P<separator> ["']?+ [ ]*+ [:=\#|]?+ [ ]*+ ["'\[]?+ [ ]*+ ) {_COUNT} {_TOTAL}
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
    value: Number
    total: Number | None = None
    is_setting: bool = False
    """It is written as a program may print a setting, as in `epoch=3` or `from epoch 3`."""


Counters = dict[str, Count]


class Context:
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
    """Tell whether a line has a count such as `updates=0`, under a name that is no sure counter."""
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
