"""Describes a value in plain data that is the same in every process. Data is left out."""

import functools
import math
import os
import re
from argparse import Namespace
from collections import deque
from collections.abc import Mapping, Sequence, Set
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from itertools import takewhile
from operator import attrgetter, itemgetter, methodcaller
from pathlib import PurePath
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

from tunery.model.secrets import Redactor, is_secret, secrets_in
from tunery.targets.prepared import without_homes
from tunery.targets.references import is_own
from tunery.targets.settings import is_about_the_sweep, settings_of

_NUMBERS = (bool, int, float, complex, Decimal, Fraction)
_SHOWN_BY_REPR = (range, slice, timedelta, itemgetter, attrgetter, methodcaller)
_CONFIG_LIBRARIES = ("omegaconf", "configparser", "ml_collections")
_OPTIONS = frozenset(
    {"workers", "timeout", "budget", "space", "sweep", "executor", "resources", "keep", "quiet"}
    | {"on_change", "fresh", "retry_failed"}
)
# Anything larger is data.
_MOST_ITEMS, _MOST_IN_ALL, _MOST_IN_ARRAY, _MOST_DEPTH = 1000, 10_000, 16, 12


class Description:
    def __init__(self, homes: Sequence[str], mentioned: Set[str], arrays: bool = False) -> None:
        """`mentioned` holds the names and strings in the code that reads the value.

        With `arrays`, a short array of round numbers counts, as one that was typed in.
        """
        self._arrays = arrays
        self.is_whole = True
        """False once a part of the value has been left out, or is a library's object."""
        self._homes = homes
        self._mentioned = mentioned
        self._hide = Redactor(secrets_in(os.environ)).known
        self._above: list[int] = []
        self._count = 0

    def of(self, value: Any, name: object = "") -> object:
        """Describes the value of the variable, attribute or key `name`."""
        if value is None or isinstance(value, _NUMBERS):
            return str(value)
        if isinstance(value, str | PurePath):
            text = self._hide(without_homes(str(value), self._homes))
            return None if os.path.isabs(text) or is_secret(str(name)) else [text]
        self._count += 1
        is_too_much = self._count > _MOST_IN_ALL or len(self._above) > _MOST_DEPTH
        if is_too_much or id(value) in self._above:
            self.is_whole = False
            return None
        self._above.append(id(value))
        try:
            return self._of_object(value)
        except Exception:  # A proxy may raise when it is merely looked at.
            self.is_whole = False
            return None
        finally:
            self._above.pop()

    def _of_object(self, value: Any) -> object:
        kind = type(value)
        library = kind.__module__.partition(".")[0]
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, _SHOWN_BY_REPR) or kind.__name__.lower().endswith("dtype"):
            return str(value)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, functools.partial):
            return self.of([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return value.__name__, self.of(value.__self__)
        if isinstance(value, ModuleType) or (callable(value) and hasattr(value, "__name__")):
            return self._of_definition(value)
        if (entries := entries_of(value)) is not None and len(entries) <= _MOST_ITEMS:
            return self._of_entries(entries, is_arguments=isinstance(value, Namespace))
        return self._of_other(value, library)

    def _of_other(self, value: Any, library: str) -> object:
        if isinstance(value, list | tuple | deque | set | frozenset) or library == "omegaconf":
            if len(value) <= _MOST_ITEMS:
                items = [self.of(item) for item in value]
                return sorted(items, key=ascii) if isinstance(value, Set) else items
        elif library in ("numpy", "torch") and hasattr(value, "tolist"):
            if value.shape == () or (self._arrays and _looks_typed(value)):
                return self.of(value.tolist())
        elif hasattr(value, "__dict__") and not is_data(value):
            self.is_whole = False
            # A PyTorch module keeps its layers apart from its settings.
            return type(value).__name__, self.of([settings_of(value), vars(value).get("_modules")])
        self.is_whole = False
        return None

    def _of_definition(self, value: Any) -> object:
        if isinstance(value, ModuleType):
            return _public(value.__name__)
        module = getattr(value, "__module__", None)
        if is_own(value):
            return module, value.__name__
        # Some versions of NumPy give their functions no module.
        module = type(value).__module__ if type(value).__name__ == "ufunc" else module
        return _public(str(module)), value.__name__

    def _of_entries(self, entries: Mapping[Any, Any], is_arguments: bool) -> object:
        keys = [key for key in entries if key in self._mentioned or not is_option(key)]
        if is_arguments:
            reads_all = not self._mentioned.isdisjoint(("vars", "__dict__"))
            keys = [k for k in keys if (reads_all or k in self._mentioned) and not is_option(k)]
        return sorted(((self.of(key), self.of(entries[key], key)) for key in keys), key=ascii)


def entries_of(value: Any) -> Mapping[Any, Any] | None:
    """Returns the entries of a dict or a config, or the attributes of the user's own object."""
    kind = type(value)
    is_config = kind.__module__.partition(".")[0] in _CONFIG_LIBRARIES and hasattr(kind, "keys")
    if is_config and hasattr(kind, "items_ex"):
        # OmegaConf's interpolations stay as they were written, since some give the time.
        return dict(value.items_ex(resolve=False))
    if isinstance(value, dict) or is_config:
        return value  # type: ignore[no-any-return]
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if is_own(kind) and not isinstance(value, list | tuple | set):
        slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
        # What begins with an underscore is mostly a base class's own state.
        attributes = slots | getattr(value, "__dict__", {})
        return {k: v for k, v in attributes.items() if k[0] != "_" or k == "_modules"}
    return None


def is_data(value: object) -> bool:
    is_long = isinstance(value, list | tuple | dict | set) and len(value) > _MOST_ITEMS
    return is_long or hasattr(type(value), "__array__")


def is_option(name: object) -> bool:
    """Says whether a name looks like that of an option of `tn.run`."""
    return isinstance(name, str) and (is_about_the_sweep(name.lower()) or name.lower() in _OPTIONS)


def _looks_typed(array: Any) -> bool:
    if not 0 < math.prod(array.shape) <= _MOST_IN_ARRAY:
        return False
    return all(math.isclose(x, round(x, 3), rel_tol=1e-7) for x in array.reshape(-1).tolist())


def _public(module: str) -> str:
    """Returns a module's name without its private parts, which libraries rename freely."""
    first, *rest = module.split(".")
    return ".".join([first.lstrip("_"), *takewhile(lambda part: part[:1] != "_", rest)])
