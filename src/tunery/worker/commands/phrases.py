"""Finds the metrics that are printed as a name, a space and a number, such as `val loss 1.23`.

Prose has that form too, so a number counts only where the text around it shows that it is a value.
"""

import math
import re
from collections.abc import Iterator

from tunery.worker.commands.names import (
    MAX_NAME,
    NAME,
    NAME_START,
    NO_PART_OF_A_NAME,
    Pair,
    WantedNames,
    is_counter,
    is_qualifier,
)
from tunery.worker.commands.numbers import BLANK, BLANK_WORDS, ParsedNumber, Unreadable, read_value

_MAX_WORDS = 3
"""The most words in the name of a metric that the sweep does not ask for."""

_NO_WORD = rf"(?i:nan|inf|infinity|{BLANK_WORDS})\b|[\w.]{{0,40}}(?:[Tt]ensor|[Aa]rray|float\d*)\("
_WORD = rf"(?!{_NO_WORD}){NAME}(?:'s|(?<=[Vv]al)\.)?"
# The space after the words is optional, so that no run of words is searched twice.
_PHRASE = re.compile(rf"{NAME_START}(?P<words>{_WORD}(?:[ ]++{_WORD})*+)(?P<space>[ \t]*+)")
_COMMENT = re.compile(r"(?:\A|(?<=\s))#[ ](?!\d)")
_VALUE = re.compile(r"[^\s,;|│)\]]*+")
_FIELD_END = r"\.?+[ ]*+(?:\Z|[,;|│)\]\t])|[ ][ -][ ]*+[^\W\d]"
_NEXT_PAIR = r"[ ](?!times\b)[^\W\d][\w/@.-]*+(?:[ ][^\W\d][\w/@.-]*+)?[ :=]++-?\d"
_ENDS_A_VALUE = re.compile(f"{_FIELD_END}|{_NEXT_PAIR}")
_IS_NO_VALUE = re.compile(
    r"""(?ix)
      [ \t]++ [-+]?\.?\d [\d.e+-]*+ (?=\s*+\Z|\s++[-+]?\.?\d)   # A row of numbers.
    | [ ] (?: times\b | (?: epochs? | steps? | iterations? | batches | points | percent
                          | seconds | minutes ) \b (?! [ :=]*+ [\d\[] ) )
    """
)
# Such as `0.6 val loss 0.93 val acc`, where each number belongs to the name after it.
_VALUES_FIRST = re.compile(
    r"""(?x)
    (?: \A[ ]*+ | (?<=[,;|\]])[ ]*+ | (?<=\d):?+[ ]++ )
    (?: -?\d++\.\d++%?+ (?: [ ][^\W\d][\w/-]*+ ){1,3}+ [ ]*+ ){2,20}+ (?=\Z|[,;|])
    """
)
_PREPOSITION = re.compile(r"(?i)to|from|of|in|on|by|for|was|than|took|after|over|under|about|or")


class PhraseReader:
    """Reads `name number` from lines of text."""

    def __init__(self, wanted: WantedNames) -> None:
        self._wanted = wanted
        self._read: set[str] = set()
        """The spellings of wanted names that have had a number in this form."""

    def pairs(self, text: str, is_progress: bool) -> list[Pair]:
        """Return the pairs in a text. `is_progress` says that it has a counter or a wanted name.

        Any other text may be a setting or a remark, so only names such as `val acc` are read in it.
        """
        wanted, others = [], []
        for words, start, end in _phrases(_COMMENT.split(text, 1)[0]):
            if is_counter(words[-1]) or not (value := read_value(text, end)):
                continue
            if pair := self._wanted_pair(words, value, start):
                is_plain = len(words) == len(pair.name.split()) == len(self._core(pair).split())
                if self._is_value(pair, text, end, is_plain, is_progress):
                    wanted.append(_unless_values_first(pair, text, start))
            elif (name := _name_of(words)) and _is_fraction(value, text, end):
                others.append(Pair(name, value, start))
        if not (is_progress or wanted):
            return [pair for pair in others if is_qualifier(re.split("[ _/]", pair.name)[0])]
        return [*wanted, *others]

    def _wanted_pair(
        self, words: list[str], value: ParsedNumber | Unreadable, start: int
    ) -> Pair | None:
        """Return the pair for words that end in a wanted name, or None if they name another."""
        for first in range(len(words)):
            name = " ".join(words[first:])
            if self._wanted.spelled_by(name) is None:
                continue
            before = _after_last_filler(words[:first])
            if any(map(is_qualifier, before[-2:])):
                return None
            word = before[-1] if before else ""
            pair = self._wanted.pair(name, value, start + len(" ".join(words[:first])), word)
            return pair if pair.stands_for or not word else None
        return None

    def _is_value(
        self, pair: Pair, text: str, start: int, is_plain: bool, is_progress: bool
    ) -> bool:
        """Return True if what follows a wanted name at `start` is its value.

        `is_plain` says that no other word comes before the name.
        """
        token = _token(text, start)
        end = start + len(token)
        is_known, has_ended = self._core(pair) in self._read, bool(_ENDS_A_VALUE.match(text, end))
        if pair.value is BLANK:
            return is_known and has_ended
        if isinstance(pair.value, Unreadable):
            return is_known and "." in token.rstrip(".")
        # A whole number is often a count, as in `loss 3 times`, so it needs more evidence.
        is_likely = (is_plain or is_progress or is_known) if has_ended else is_progress and is_known
        is_value = _is_fraction(pair.value, text, start) or (
            is_likely and "/" not in token and not _IS_NO_VALUE.match(text, end)
        )
        if is_value:
            self._read.add(self._core(pair))
        return is_value

    @staticmethod
    def _core(pair: Pair) -> str:
        return pair.spelling or pair.name


def _phrases(text: str) -> Iterator[tuple[list[str], int, int]]:
    """Yield each run of words that has a space after it, its start, and the end of that space."""
    for match in _PHRASE.finditer(text):
        if match["space"] and len(match["words"]) <= MAX_NAME:
            words = match["words"].split()
            # In `model=resnet loss 0.3`, the first word is a value.
            is_value = text.endswith("=", 0, match.start()) and len(words) > 1
            yield words[is_value and not is_qualifier(words[0]) :], match.start(), match.end()


def _unless_values_first(pair: Pair, text: str, start: int) -> Pair:
    """Make a pair unreadable if its name, at `start`, may belong to the number before it."""
    for match in _VALUES_FIRST.finditer(text, max(0, start - MAX_NAME), start + 2 * MAX_NAME):
        if match.start() < start < match.end():
            return pair._replace(value=Unreadable(match[0].strip(": ")))
    return pair


def _after_last_filler(words: list[str]) -> list[str]:
    """Return the words after the last one that can't be part of a name, such as `with`."""
    fillers = [index for index, word in enumerate(words) if NO_PART_OF_A_NAME.fullmatch(word)]
    return words[fillers[-1] + 1 :] if fillers else words


def _name_of(words: list[str]) -> str:
    """Return the name that some words give a metric, or "" if they are prose."""
    words = _after_last_filler(words)
    is_prose = len(words) > _MAX_WORDS or any(map(_PREPOSITION.fullmatch, words))
    return "" if is_prose else " ".join(words)


def _is_fraction(value: ParsedNumber | Unreadable, text: str, start: int) -> bool:
    """Return True if the value at `start` is a measurement, as opposed to a count or a word."""
    if isinstance(value, Unreadable) or value is BLANK:
        return False
    token = _token(text, start)
    end = start + len(token)
    if not math.isfinite(value.number):
        return bool(_ENDS_A_VALUE.match(text, end))
    if re.search(r"[\[(<]", token):  # An array or a tensor.
        return isinstance(value.number, float)
    is_decimal = bool(re.search(r"\.\d|\d[eE]", token))
    return (is_decimal or token.endswith("%")) and not _IS_NO_VALUE.match(text, end)


def _token(text: str, start: int) -> str:
    match = _VALUE.match(text, start, start + MAX_NAME)
    return match[0] if match else ""
