"""Tells a misspelt key, which it would change the sweep to ignore, from one that means nothing."""

from collections.abc import Iterable
from difflib import SequenceMatcher

from tunery.model.errors import InputError, Key, nearest, unknown

# `filter` is this much like `filterStr`, and `description` is less like `distribution`.
_LEAST_LIKENESS = 0.75


def refuse_near_miss(name: str, absent: Iterable[str], key: Key) -> None:
    """`absent` are the keys that would count, and that the mapping at `key` lacks."""
    match = nearest(name, absent)
    if match and SequenceMatcher(None, name.lower(), match.lower()).ratio() >= _LEAST_LIKENESS:
        raise InputError(unknown("key", name, [match]), (*key, name))
