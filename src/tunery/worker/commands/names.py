"""Compares the names of metrics, which scripts spell in many ways.

The parsers use `WantedNames` to tell whether a printed name is one that the sweep asks for.
"""

import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from tunery.worker.commands.numbers import ParsedNumber, Unreadable, counter_named

MAX_NAME = 200

NAME_START = r"(?<![\w/@-])(?<!\w\.)"
NAME = r"(?>[^\W\d]\w*(?:@[\d.]+:[\d.]+(?=[:=])|[./@-]\w+)*(?:\([\w%]{1,9}\))?)"
# These words always make another metric of a name: `val loss` is no more `loss` than `val_loss`
# is. The last is how LightGBM names a data set.
QUALIFIER = r"""
    (?i: train(?:ing)? | val(?:id(?:ation)?)?\.? | test(?:ing)? | eval(?:uation)? | dev
       | best | lowest | highest | min | max | per | \w++'s )
    (?i: [ ] (?: set | avg | average | mean | total ) )?
"""
# Any other word just before a wanted name is a part of it too, as in `KL loss`, except for these.
NO_PART_OF_A_NAME = re.compile(
    r"(?i)info|debug|warning|root|with|and|at|is|the|got|has|done|finished|ended|completed?"
    r"|results?|m?s|secs?|seconds|samples|batches|steps|epochs|iterations"
)
# These leave it the same measure, so the longer name will do where the plain one is never printed.
_SAME_MEASURE = re.compile(r"(?i)final|current|avg|average|mean|total|overall|epoch|running|model")
_QUALIFIER = re.compile(QUALIFIER, re.VERBOSE)
_SEPARATORS = re.compile(r"[\s_/.-]+")


class Pair(NamedTuple):
    """One name and value on a line."""

    name: str
    value: ParsedNumber | Unreadable
    start: int = 0
    """Where the name begins in the text that is outside of mappings."""
    stands_for: str = ""
    """The wanted name that this one may replace, as `Final loss` or `Loss` may `loss`."""
    spelling: str = ""
    """The part of the name that spells `stands_for`."""


class WantedNames:
    """Finds the names that a sweep asks for among printed ones, in any spelling.

    Counters, and the names in `exact`, are found only as they are written.
    """

    def __init__(self, names: Sequence[str], exact: Container[str] = ()) -> None:
        self._names = frozenset(names)
        spelled = [name for name in names if name not in exact and not is_counter(name)]
        self._by_key = {key: name for name in reversed(spelled) if (key := name_key(name))}
        forms = {name: re.escape(name) for name in names}
        for key, name in self._by_key.items():
            letters = r"(?:[ ]++|[_/.-][ ]?)?".join(map(re.escape, key))
            forms[name] += f"|(?i:{letters})"
        self.pattern = "|".join(forms[name] for name in sorted(names, key=len, reverse=True))
        """A regex for any of the names, or "" if there are none."""

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def spelled_by(self, printed: str) -> str | None:
        """Return the wanted name that a printed name is a spelling of, if there is one."""
        return printed if printed in self._names else self._by_key.get(name_key(printed))

    def pair(
        self, name: str, value: ParsedNumber | Unreadable, start: int = 0, word_before: str = ""
    ) -> Pair:
        """Return the pair for a printed name, with the wanted name that it may stand for."""
        if (wanted := self.spelled_by(name)) is None:
            return Pair(name, value, start)
        if not word_before:
            return Pair(name, value, start, *(() if name == wanted else (wanted, name)))
        # Nobody takes the word before a name such as `val_loss` for a part of it.
        is_prose = not name.replace(" ", "").isalnum() or _SAME_MEASURE.fullmatch(word_before)
        may_replace = is_prose and not is_qualifier(word_before)
        return Pair(f"{word_before} {name}", value, start, *((wanted, name) if may_replace else ()))


def name_key(name: str) -> str:
    """Return the form that names share if they are equal apart from case and separators.

    `val_loss`, `Val Loss`, `val/loss`, `val-loss` and `valLoss` all give `valloss`.
    """
    return _SEPARATORS.sub("", name).casefold()


def is_qualifier(word: str) -> bool:
    """Return True for a word such as `train` or `best`, which makes another metric of a name."""
    return _QUALIFIER.fullmatch(word) is not None


def is_counter(name: str) -> bool:
    """Return True if a metric's name ends in a counter's, as `global_step` and `epochs` do."""
    last_word = re.split(r"[\W_]", name)[-1]
    return bool(counter_named(last_word) or counter_named(last_word.removesuffix("s")))
