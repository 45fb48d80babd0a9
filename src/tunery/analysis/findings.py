"""Defines `Finding`, one statement of an explanation, and helps to word it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tunery.model.units import format_number
from tunery.model.user_values import plain
from tunery.model.values import Json

Topic = Literal["gain", "parameters", "bounds", "noise", "failures", "early_stopping", "budget"]


@dataclass(frozen=True)
class Finding:
    """One thing that a sweep shows, or is too small to show.

    Attributes:
        topic: The question that it answers, such as `bounds`.
        kind: The answer in a word or two, such as `move_bound`. `unknown` means that there is too
            little evidence.
        text: The answer in sentences.
        numbers: The names and figures behind the text.
    """

    topic: Topic
    kind: str
    text: str
    numbers: dict[str, Json] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The figures often come from numpy, whose numbers can't be written as JSON.
        self.numbers.update(plain(self.numbers))


def roughly(number: float) -> str:
    """Format a number with two significant digits, and without a needless exponent."""
    return format_number(float(f"{number:.2g}"))


def listed(words: Sequence[str], joiner: str = "and", most: int = 8) -> str:
    """Return words as in "a, b and c". Those past the first `most` are only counted."""
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} others"]
    return f"{', '.join(words[:-1])} {joiner} {words[-1]}" if words[1:] else words[0]
