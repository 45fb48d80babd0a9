"""Converts the values of a choice between what the user gave and what the record holds.

The record holds JSON. So a tuple is recorded as a list, and an object as a text that names it.
`values.revive` puts the given value back.
"""

import ast
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

from tunery.model.errors import InputError
from tunery.model.user_values import MAX_DEPTH, native, plain, short_repr
from tunery.model.values import Json, object_key, revive

_LONGEST_LABEL = 200
_BY_NAME = "@"
"""Begins a literal that is the `module:name` of a class or a function."""


def as_given(value: object, check: Callable[[object], None] | None = None, depth: int = 0) -> Json:
    """Return a copy of a value as a trial gets it. `check` is called with each part.

    Lists, tuples and dicts are copied. A numpy scalar becomes Python's, and a path becomes text.
    """
    if depth > MAX_DEPTH:
        raise InputError(f"the value is nested more than {MAX_DEPTH} deep. Make it flatter.")
    if type(value) is list or type(value) is tuple or type(value) is range:
        items = [as_given(item, check, depth + 1) for item in value]
        return tuple(items) if type(value) is tuple else items
    if type(value) is dict:
        return {native(key): as_given(item, check, depth + 1) for key, item in value.items()}
    if check:
        check(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return native(value) if getattr(value, "ndim", None) == 0 else value


def recorded(value: object) -> Json:
    """Return one value as the record holds it."""
    return _as_json(value, _label_of, 0)


def recorded_choices(values: Iterable[object]) -> list[Json]:
    """Return a choice's values as the record holds them.

    Different objects that have the same name, such as two lambdas, are numbered in order.
    """
    namesakes: dict[str, list[object]] = {}

    def numbered(value: object) -> str:
        others = namesakes.setdefault(label := _label_of(value), [])
        index = next((at for at, other in enumerate(others) if is_same(other, value)), len(others))
        others[index : index + 1] = [value]
        return f"{label} #{index + 1}" if index else label

    return [_as_json(value, numbered, 0) for value in values]


def _as_json(value: object, label: Callable[[object], str], depth: int) -> Json:
    if depth > MAX_DEPTH:
        raise InputError(f"the value is nested more than {MAX_DEPTH} deep. Make it flatter.")
    value = native(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(float(value))
    if value is None or isinstance(value, int | float | str | os.PathLike):
        return plain(value)
    if isinstance(value, list | tuple | range):
        return [_as_json(item, label, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_as_json(item, label, depth + 1) for item in value), key=repr)
    if isinstance(value, Mapping):
        return {
            str(_as_json(key, label, depth + 1)): _as_json(item, label, depth + 1)
            for key, item in value.items()
        }
    return label(value)


def _label_of(value: object) -> str:
    """Return the text that stands for an object, which is the same in every process."""
    if path := _path_of(value):
        return path
    text = " ".join(repr(value).split())
    return text if len(text) <= _LONGEST_LABEL and " at 0x" not in text else type(value).__name__


def _path_of(value: object) -> str | None:
    """Return the text `module:name` for a class or a function, and None for anything else."""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    if not callable(value) or not isinstance(name, str):
        return None
    return f"{getattr(value, '__module__', None) or type(value).__module__}:{name}"


def is_same(one: Json, other: Json) -> bool:
    """Return True if two values are equal, and of the same type in every part."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    is_comparable = isinstance(one, int | float | str | bytes | set) or _path_of(one)
    return bool(is_comparable and one == other)


class Objects:
    """The values in a space that JSON can't hold, by the keys that `revive` looks for."""

    def __init__(self) -> None:
        self.by_key: dict[str, object] = {}

    def record(self, name: str, values: Iterable[object]) -> list[Json]:
        """Return a parameter's values as JSON, and remember those that are something else."""
        values = list(values)
        forms = recorded_choices(values)
        for value, form in zip(values, forms, strict=True):
            if not is_same(value, form):
                as_given(value, self._remember)
                if not is_same(revive({name: form}, self.by_key)[name], value):
                    self.by_key[object_key(name, form)] = value
        return forms

    def _remember(self, part: object) -> None:
        """Keep a class or a function under its own name, so that any parameter may name it."""
        if path := _path_of(part):
            self.by_key.setdefault(path, part)


def literal_of(value: object) -> str | None:
    """Return a text from which a reader can rebuild a value that JSON would change, or None."""
    if is_same(value, recorded(value)):
        return None
    if path := _path_of(value):
        return _BY_NAME + path
    return repr(value) if is_literal(value) else None


def is_literal(value: object) -> bool:
    """Return True if a value can be rebuilt from its `repr`, as a tuple of numbers can."""
    return is_same(_evaluated(repr(value)), value)


def from_literals(literals: Mapping[str, str]) -> dict[str, object]:
    """Return the values of those literals that can be rebuilt, by the same keys. No code runs."""
    values = {
        key: _named(text[1:]) if text.startswith(_BY_NAME) else _evaluated(text)
        for key, text in literals.items()
    }
    return {key: value for key, value in values.items() if value is not None}


def parse_literal(text: object) -> object:
    """Return the value that Python text such as "(64, 32)" stands for. No code runs."""
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if isinstance(text, str):
            return ast.literal_eval(_Infinity().visit(ast.parse(text.strip(), mode="eval")))
    raise InputError(
        f'{short_repr(text)} is not a Python literal. Write one in quotes, such as "(64, 32)".'
    )


class _Infinity(ast.NodeTransformer):
    """Reads the name `inf`, which `repr` gives for an infinite float, as that float."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(math.inf) if node.id == "inf" else node


@lru_cache(maxsize=4096)
def _evaluated(text: str) -> object:
    try:
        return parse_literal(text)
    except InputError:
        return None


def _named(path: str) -> object:
    """Return the class or the function `module:name`, if this process has loaded it already."""
    module, _, name = path.partition(":")
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if _path_of(found) == path else None
