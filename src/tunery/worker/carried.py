"""Gives the user's modules, which a trial imports anew, the values that the script set in them."""

import importlib
import pickle
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from tunery.model.errors import InputError
from tunery.worker.import_hooks import after_import
from tunery.worker.pinned import is_pinned

_MOST_TO_COMPARE = 1_000_000
_MISSING = object()


class Variable(NamedTuple):
    module: str
    path: tuple[Any, ...]
    """Its name, and then the attributes or keys that lead to it."""
    pickled: bytes | None
    """None if it can't be pickled."""
    kind: str
    is_assigned: bool
    """The script gave it a new object, and did not just change the one that it had."""
    may_be_cache: bool
    """A function set it, perhaps on first use, in which case a trial can do the same."""


def apply_variables(imported_before: list[str], variables: list[Variable]) -> None:
    """Sets the variables. Modules that the script imported earlier must not see their values."""
    if not variables:
        return
    for name in filter(is_pinned, imported_before):
        importlib.import_module(name)
    for variable in variables:
        after_import(variable.module, partial(_apply, variable))


def _apply(variable: Variable, module: ModuleType) -> None:
    holder: Any = module
    *steps, last = variable.path
    for step in steps:
        if (holder := _get(holder, step)) is _MISSING:
            return
    current = _get(holder, last)
    if variable.pickled is None:
        if variable.may_be_cache and (current is None or current is _MISSING):
            return
        name = ".".join(map(str, (variable.module, *variable.path)))
        raise InputError(
            f"the script has set `{name}` to a {variable.kind}, which can't be pickled and so "
            "can't be sent to a trial. Set it inside the function, or when its module is imported."
        )
    value = pickle.loads(variable.pickled)
    if len(variable.pickled) <= _MOST_TO_COMPARE and _are_alike(current, value):
        return
    if variable.is_assigned or not _change_in_place(current, value):
        if isinstance(holder, dict):
            holder[last] = value
        else:
            setattr(holder, last, value)


def _get(holder: Any, step: Any) -> Any:
    members = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
    return members.get(step, _MISSING)


def _are_alike(first: object, second: object) -> bool:
    with suppress(Exception):
        return bool(cloudpickle.dumps(first) == cloudpickle.dumps(second))
    return False


def _change_in_place(current: Any, value: Any) -> bool:
    """Changes the object itself where it can, since other modules may hold it too."""
    if type(current) is not type(value):
        return False
    if isinstance(current, dict | set):
        current.clear()
        current.update(value)
    elif isinstance(current, list):
        current[:] = value
    elif hasattr(current, "__array__"):
        if type(current).__name__ != "ndarray" or current.shape != value.shape:
            return False
        if not current.flags.writeable or current.dtype != value.dtype:
            return False
        current[...] = value
    elif hasattr(current, "setstate"):
        current.setstate(value.getstate())
    elif isinstance(getattr(current, "__dict__", None), dict):
        vars(current).clear()
        vars(current).update(vars(value))
    else:
        return False
    return True
