"""Pickles a function for the workers. What the user's script defines goes by value."""

import functools
import io
import linecache
import marshal
import math
import os
import pickle
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from tunery.model.errors import InputError
from tunery.storage.checkpoints.state import name_of_generator
from tunery.targets.introspection import closure_of, globals_of
from tunery.targets.script_changes import ScriptChanges, VariableUse, user_modules
from tunery.worker.libraries import is_library
from tunery.worker.loading import FunctionReference, ScriptState, rebuild_cached, rebuild_code
from tunery.worker.script_state import Variable, read_library_settings
from tunery.worker.sharing import Shared, write_shared

_Cached = functools._lru_cache_wrapper
_MAX_NAMED_BYTES = 20_000_000
"""Bytes. A larger variable that the script has only read or passed on is taken for data."""
_MAX_DEPTH = 5


class _TooLargeError(Exception):
    pass


class _LimitedFile(io.BytesIO):
    def __init__(self, most: float) -> None:
        self._most = most

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most:
            raise _TooLargeError
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, scratch: Path | None, parent: "_Pickler | None" = None
    ) -> None:
        super().__init__(file, protocol=5)
        self._scratch = scratch
        self._shared_files: dict[int, tuple[Any, ...]] = parent._shared_files if parent else {}
        self.definitions: dict[str, object] = parent.definitions if parent else {}

    def dump_separately(self, obj: object, most: float) -> bytes:
        """Pickles an object that a worker will load by itself, later."""
        file = _LimitedFile(most)
        _Pickler(file, self._scratch, self).dump(obj)
        return file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Shared) and self._scratch:
            if id(obj) not in self._shared_files:
                file = self._scratch / f"shared-{len(self._shared_files) + 1}.pkl"
                self._shared_files[id(obj)] = write_shared(obj, file)
            return self._shared_files[id(obj)]
        if isinstance(obj, type | FunctionType | _Cached) and obj.__module__ == "__main__":
            self._define(obj.__qualname__, obj)
        return _reduce(obj) or super().reducer_override(obj)

    def _define(self, name: str, obj: object) -> None:
        # A decorator's wrapper and the function inside it have one name.
        is_current = vars(sys.modules["__main__"]).get(name) is obj
        if name.isidentifier() and (is_current or name not in self.definitions):
            self.definitions[name] = obj


def _reduce(obj: Any) -> tuple[Any, ...] | None:
    """For what cloudpickle can't send, or sends in a form that would not do."""
    if isinstance(obj, CodeType):
        # It would drop the file's name, which tracebacks and inspect.getsource need.
        cell = [] if os.path.isfile(obj.co_filename) else linecache.getlines(obj.co_filename)
        return rebuild_code, (marshal.dumps(obj), cell)
    if isinstance(obj, _Cached) and (obj.__module__ == "__main__" or "<" in obj.__reduce__()):
        return rebuild_cached, (obj.__wrapped__, obj.cache_parameters())
    if type(obj) is functools.cached_property:
        return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
    if name := name_of_generator(obj):
        # With a copy, as `from random import random` would give, all trials would draw alike.
        return pkgutil.resolve_name, (name,)
    return None


def serialize_function(
    target: object, objects: Mapping[str, object], by_value: Iterable[ModuleType], scratch: Path
) -> bytes:
    """Returns what `worker.loading.load` takes. Shared data is written to `scratch`."""
    by_value = list(by_value)
    file = io.BytesIO()
    pickler = _Pickler(file, scratch)
    with ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for module in (module for module in by_value if module.__name__ not in registered):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickler.dump((target, dict(objects)))
        except OSError:
            raise
        except Exception as error:
            raise InputError(_explain((target, *objects.values()), error)) from None
        script_state = _script_state(target, by_value, pickler)
        pickler.dump(dict(pickler.definitions))
    return pickle.dumps(script_state, protocol=5) + file.getvalue()


def _script_state(target: object, by_value: list[ModuleType], pickler: _Pickler) -> ScriptState:
    # The arguments of `tunery run` or of a notebook's kernel are not meant for a named target.
    script = getattr(sys.modules["__main__"], "__file__", "")
    is_script = script.endswith(".py") and not is_library(script)
    has_arguments = (
        is_script or sys.argv[:1] in (["-c"], ["-"]) or not isinstance(target, FunctionReference)
    )
    argv = list(sys.argv) if has_arguments else None
    modules = {name: each for name, each in user_modules().items() if each not in by_value}
    if not modules:
        return ScriptState(argv, read_library_settings(), [], [])
    changes = ScriptChanges(target, modules)
    variables = [
        variable
        for path, value, use in changes.variables()
        for variable in _pickled_variables(path, value, use, pickler)
    ]
    return ScriptState(argv, read_library_settings(), changes.imported_before, variables)


def _pickled_variables(
    path: tuple[Any, ...], value: object, use: VariableUse, pickler: _Pickler
) -> list[Variable]:
    """Pickles a module's variable, or else those of its parts that can be pickled."""
    is_assigned, pickled = use >= VariableUse.ASSIGNED_BY_FUNCTION, None
    try:
        pickled = pickler.dump_separately(
            value, _MAX_NAMED_BYTES if use is VariableUse.NAMED else math.inf
        )
    except OSError:
        raise
    except Exception:
        if not is_assigned:
            members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            is_own = isinstance(value, dict | SimpleNamespace | Namespace) or not is_library(
                getattr(sys.modules.get(type(value).__module__), "__file__", None) or os.__file__
            )
            return [
                variable
                for key, part in (members.items() if is_own and len(path) < _MAX_DEPTH else ())
                if isinstance(key, str | int)
                for variable in _pickled_variables((*path, key), part, use, pickler)
            ]
    may_be_cache = use is VariableUse.ASSIGNED_BY_FUNCTION
    return [Variable(path[0], path[1:], pickled, type(value).__name__, is_assigned, may_be_cache)]


def _explain(roots: Iterable[object], error: Exception) -> str:
    culprit = next((root for root in roots if not _pickles(root)), None)
    name, seen = "", {id(culprit)}
    while True:
        parts = ((step, part) for step, part in _parts(culprit) if id(part) not in seen)
        step, part = next(((s, part) for s, part in parts if not _pickles(part)), ("", None))
        if not step:
            break
        # A function's own variable is the nearest thing that the user can find by name.
        name = name + step if step[0] in ".[" else step
        culprit = part
        seen.add(id(part))
    holder = f"the variable `{name.lstrip('.')}`" if name else "it"
    return (
        f"the function can't be sent to a worker: {holder} is a {type(culprit).__name__}, which "
        f"can't be pickled ({error}). Create it inside the function."
    )


def _parts(obj: Any) -> Iterator[tuple[str, object]]:
    if isinstance(obj, FunctionType):
        yield from (closure_of(obj) | globals_of(obj) | (obj.__kwdefaults__ or {})).items()
        parameters = obj.__code__.co_varnames[: obj.__code__.co_argcount]
        yield from zip(reversed(parameters), reversed(obj.__defaults__ or ()), strict=False)
    elif isinstance(obj, functools.partial):
        yield from {"func": obj.func, "args": obj.args, **obj.keywords}.items()
    elif isinstance(obj, MethodType):
        yield from (("self", obj.__self__), (obj.__name__, obj.__func__))
    elif isinstance(obj, dict | list | tuple):
        items = obj.items() if isinstance(obj, dict) else enumerate(obj)
        yield from ((f"[{key!r}]", item) for key, item in items)
    elif isinstance(obj, type):
        own = vars(obj).items()
        yield from ((f".{key}", part) for key, part in own if key[:2] != "__" or callable(part))
    elif hasattr(obj, "__dict__"):
        yield from ((f".{name}", value) for name, value in vars(obj).items())
        yield type(obj).__name__, type(obj)


def _pickles(obj: object) -> bool:
    try:
        _Pickler(io.BytesIO(), None).dump(obj)
    except Exception:
        return False
    return True
