"""Another tool's sweep file, as the data of a native one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Protocol

from tunery.model.errors import InputError, Key, nearest, unknown
from tunery.model.values import Json

# `filter` is this much like `filterStr`, and `description` is less like `distribution`.
_LEAST_LIKENESS = 0.75

# Further out than this, an exponential is no float.
_MOST_EXPONENT = 700
_MOST_LIKELY_EXPONENT = math.log(1e9)


@dataclass
class Translation:
    """What a dialect makes of a file.

    Attributes:
        data: What a native file would hold.
        origins: For a key of `data`, the key of the source that it came from. It also stands for
            the keys below it that have no entry of their own.
        warnings: What the user should know, each keyed as in the source. They are not raised.
        taken: The flags that `data` already holds, rewritten, and that must not overrule it.
    """

    data: dict[str, Json] = field(default_factory=dict)
    origins: dict[Key, Key] = field(default_factory=dict)
    warnings: list[InputError] = field(default_factory=list)
    taken: set[str] = field(default_factory=set)

    def put(self, name: str, value: Json, origin: Key) -> None:
        """Sets a top-level key of the native data."""
        self.data[name] = value
        self.origins[name,] = origin

    def warn(self, message: str, key: Key = ()) -> None:
        self.warnings.append(InputError(message, key))

    def origin(self, key: Key) -> Key:
        """The source's key for a native one, which has no `group` levels: `("space", "a", "b")`."""
        while key and key not in self.origins:
            key = key[:-1]
        return self.origins.get(key, ())


def is_grid(search: object) -> bool:
    """For a value of the `search` option, as a file or a flag gives it."""
    return str(search.get("name") if isinstance(search, Mapping) else search).lower() == "grid"


class Dialect(Protocol):
    """A module that reads one tool's files."""

    IS_YAML_1_1: bool
    """Whether `yes` is a boolean to that tool."""

    def recognises(self, data: Mapping[str, Json]) -> bool: ...

    def translate(self, data: Mapping[str, Json], flags: Mapping[str, Json]) -> Translation:
        """Raises `InputError`, keyed as in the source.

        `flags` are the command line's, as native keys. They overrule the result later, so they
        need to be read only where they change the meaning of something else. A dialect that
        rewrites one, such as `command`, puts its new value into `data` and names it in `taken`.
        """


class Section(ABC):
    """Names are asked for in lower case. Errors are keyed as the file spells them."""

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
        return (*self.key, self._written.get(name, name))

    @abstractmethod
    def number(self, name: str, default: float | None = None) -> float:
        """Each tool has its own way with a number in quotes."""

    def positive(self, name: str, default: float | None = None) -> float:
        if (value := self.number(name, default)) <= 0:
            raise InputError(f"must be above 0, not {value}.", self.key_of(name))
        return value


def refuse_near_miss(name: str, absent: Iterable[str], key: Key) -> None:
    """`absent` are the keys that would count, and that the mapping at `key` lacks."""
    match = nearest(name, absent)
    if match and SequenceMatcher(None, name.lower(), match.lower()).ratio() >= _LEAST_LIKENESS:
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
    """The values' bounds, in order. `mend` says how to have the bounds taken as values."""
    low, high = exponents
    scale, meaning = abs(math.log(base)), f"{subject} are exponents"
    if max(-low, high) * scale > _MOST_EXPONENT:
        raise InputError(f"{meaning}, and these are too large. {fix}", key)
    power = math.exp if base == math.e else float(base).__pow__
    ends = sorted(power(sign * each) for each in exponents)
    if (low > 0 and (high <= 1 or low < 0.01)) or high * scale > _MOST_LIKELY_EXPONENT:
        into.warn(f"{meaning}, so values run from {ends[0]:.6g} to {ends[1]:.6g}. {fix}", key)
    return ends
