"""What the translators of other tools' sweep files share.

Each translator is a `Dialect`. It returns a `Translation`, which has the data of a native file and
a map back to the keys of the original.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Protocol

from tunery.model.errors import InputError, Key, nearest, unknown
from tunery.model.values import Json

# The threshold for a typo: `filter` is one for `filterStr`, but `description` is not one for
# `distribution`.
_MIN_SIMILARITY = 0.75

# Beyond about this exponent, a power of e doesn't fit in a float.
_MAX_EXPONENT = 700
_MAX_PLAUSIBLE_EXPONENT = math.log(1e9)


@dataclass
class Translation:
    """The result of translating another tool's file, which is called the source here.

    Attributes:
        data: What a native file would hold.
        origins: For a key of `data`, the key of the source that it came from. It also stands for
            the keys below it that have no entry of their own.
        warnings: What the user should know, each keyed as in the source. They are not raised.
        taken: The flags that `data` already holds, rewritten, and that must not override it.
    """

    data: dict[str, Json] = field(default_factory=dict)
    origins: dict[Key, Key] = field(default_factory=dict)
    warnings: list[InputError] = field(default_factory=list)
    taken: set[str] = field(default_factory=set)

    def put(self, name: str, value: Json, origin: Key) -> None:
        """Set a top-level key of the native data. `origin` is the source's key for it."""
        self.data[name] = value
        self.origins[name,] = origin

    def warn(self, message: str, key: Key = ()) -> None:
        """Add a warning about `key` in the source."""
        self.warnings.append(InputError(message, key))

    def origin(self, key: Key) -> Key:
        """Return the source's key for a native `key`, which is given without `group` levels."""
        while key and key not in self.origins:
            key = key[:-1]
        return self.origins.get(key, ())


def is_grid(search: object) -> bool:
    """Return whether a value of the `search` option, from a file or a flag, names grid search."""
    return str(search.get("name") if isinstance(search, Mapping) else search).lower() == "grid"


class Dialect(Protocol):
    """A module that reads one tool's files."""

    IS_YAML_1_1: bool
    """Whether `yes` is a boolean to that tool."""

    def recognises(self, data: Mapping[str, Json]) -> bool:
        """Return whether `data` looks like one of this tool's files."""

    def translate(self, data: Mapping[str, Json], flags: Mapping[str, Json]) -> Translation:
        """Translate a file's data. An `InputError` has its key as the source spells it.

        `flags` are the command line's, as native keys. They override the result later, so read them
        only where they change the meaning of something else. To rewrite one, such as `command`, put
        its new value into the translation's `data` and its name into `taken`.
        """


class Section(ABC):
    """A mapping in the source, whose keys may be in any letter case.

    Ask for names in lower case. Errors show them as the file spells them.
    """

    def __init__(self, data: Mapping[str, Json], key: Key) -> None:
        self.key = key
        self._data = data
        self._written: dict[str, str] = {}
        for name in data:
            if (first := self._written.setdefault(name.lower(), name)) != name:
                raise InputError(f"it is given as {first!r} too. Keep one.", (*key, name))

    def get(self, name: str) -> Json:
        return self._data.get(self._written.get(name, name))

    def key_of(self, name: str) -> Key:
        """Return the full key of `name`, as the file spells it."""
        return (*self.key, self._written.get(name, name))

    @abstractmethod
    def number(self, name: str, default: float | None = None) -> float:
        """Return the number under `name`. If `default` is None, the key is required.

        Each tool has its own rule for a number in quotes.
        """

    def positive(self, name: str, default: float | None = None) -> float:
        """Return the number under `name`, which must be above 0."""
        if (value := self.number(name, default)) <= 0:
            raise InputError(f"must be above 0, not {value}.", self.key_of(name))
        return value


def refuse_near_miss(name: str, absent: Iterable[str], key: Key) -> None:
    """Raise an error if the unknown key `name` looks like a typo for one of `absent`.

    `absent` has the meaningful keys that the mapping at `key` lacks.
    """
    match = nearest(name, absent)
    if match and SequenceMatcher(None, name.lower(), match.lower()).ratio() >= _MIN_SIMILARITY:
        raise InputError(unknown("key", name, [match]), (*key, name))


def powers(
    exponents: tuple[float, float],
    into: Translation,
    key: Key,
    *,
    subject: str,
    fix: str,
    base: float = math.e,
    sign: int = 1,
) -> list[float]:
    """Convert bounds that are given as exponents to the values' bounds, lowest first.

    Args:
        exponents: The bounds as the file gives them.
        into: Gets a warning if the bounds look like values, and not like exponents.
        key: The parameter's key in the source.
        subject: What messages call the bounds.
        fix: A sentence that says how to give the bounds as values.
        base: The base of the powers.
        sign: -1 negates the exponents, for an inverse distribution.
    """
    low, high = exponents
    scale, meaning = abs(math.log(base)), f"{subject} are exponents"
    if max(-low, high) * scale > _MAX_EXPONENT:
        raise InputError(f"{meaning}, and these are too large. {fix}", key)
    power = math.exp if base == math.e else float(base).__pow__
    ends = sorted(power(sign * each) for each in exponents)
    if (low > 0 and (high <= 1 or low < 0.01)) or high * scale > _MAX_PLAUSIBLE_EXPONENT:
        into.warn(f"{meaning}, so values run from {ends[0]:.6g} to {ends[1]:.6g}. {fix}", key)
    return ends
