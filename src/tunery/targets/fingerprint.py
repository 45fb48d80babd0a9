"""A hash of the code that a callable runs, for one that is defined in a script or a notebook.

The file as a whole won't do: it also holds the call to `tn.run`, whose `trials` may be raised.
"""

import dis
import functools
import sys
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tunery.targets.assignments import assignments_in, derivation
from tunery.targets.references import (
    Definition,
    closure_of,
    definitions_in,
    globals_of,
    instructions,
)
from tunery.targets.sources import Sources
from tunery.worker.libraries import is_library

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
# Anything longer is data.
_MOST_ITEMS = 1000
_NOT_CODE = frozenset({"__doc__", "__file__", "__module__", "__firstlineno__", "__slotnames__"})


class Fingerprint:
    """Follows what the callable refers to, and adds the modules that it meets to `sources`."""

    def __init__(self, target: object, sources: Sources) -> None:
        self.unimportable: set[ModuleType] = set()
        """Modules of the user's that a worker could not import, and so must get by value."""
        self._sources = sources
        self._hash = sha256()
        self._seen: dict[int, object] = {}
        self._visit(target)

    def digest(self) -> bytes:
        return self._hash.digest()

    def _feed(self, *parts: object) -> None:
        self._hash.update(ascii(parts).encode())

    def _visit(self, obj: Any, with_values: bool = True) -> None:
        if type(obj) in _SCALARS:
            if with_values:
                self._feed(obj)
        elif id(obj) not in self._seen or type(obj) in (tuple, frozenset, CodeType):
            self._seen[id(obj)] = obj
            for part in self._parts(obj):
                self._visit(part, with_values or isinstance(obj, FunctionType | type | CodeType))

    def _parts(self, obj: Any) -> Iterator[object]:
        if isinstance(obj, ModuleType):
            self._is_importable(obj)
        elif isinstance(obj, FunctionType | type):
            yield from self._definition(obj)
        elif isinstance(obj, CodeType):
            yield from _operations(obj)
        elif (wrapped := _wrapped_by(obj)) is not None:
            yield from wrapped
        elif type(obj) in (list, tuple, dict) and len(obj) <= _MOST_ITEMS:
            yield from obj.items() if isinstance(obj, dict) else obj
        elif type(obj) in (set, frozenset) and len(obj) <= _MOST_ITEMS:
            yield from sorted((item for item in obj if type(item) in _SCALARS), key=repr)
            yield from _own_code_in(obj)
        else:
            yield type(obj)
            if hasattr(obj, "__dict__") and not _is_from_library(type(obj)):
                yield vars(obj)
            else:
                yield from _own_code_in(obj)

    def _definition(self, obj: FunctionType | type) -> Iterator[object]:
        yield obj.__qualname__
        module = sys.modules.get(obj.__module__)
        is_named = "<" not in obj.__qualname__ or _is_from_library(obj)
        if module and is_named and self._is_importable(module):
            return
        if isinstance(obj, type):
            yield obj.__bases__
            yield [value for name, value in vars(obj).items() if name not in _NOT_CODE]
            return
        yield from (obj.__code__, obj.__defaults__, obj.__kwdefaults__, *closure_of(obj).values())
        self._visit_globals(obj)
        self._visit_imports(obj)

    def _visit_globals(self, function: FunctionType) -> None:
        assignments = assignments_in(function.__globals__.get("__file__"))
        for name, value in globals_of(function).items():
            if name not in _NOT_CODE:
                # Where a script computes a value, from its arguments say, the code is what counts.
                self._feed(*derivation(name, assignments))
                self._visit(value, with_values=name not in assignments)

    def _visit_imports(self, function: FunctionType) -> None:
        """The modules that a function imports, or reaches as attributes of their packages."""
        variables = globals_of(function) | closure_of(function)
        imported, reached, has_used_environment = "", None, False
        for instruction in instructions(function.__code__):
            kind, name = instruction.opname, instruction.argval
            has_used_environment |= instruction.opcode in dis.hasname and name == "environ"
            if kind == "IMPORT_NAME" and (imported := name):
                self._sources.add_module(imported)
                self._sources.sets_environment_first |= has_used_environment
            elif kind == "IMPORT_FROM" and imported:
                self._sources.add_module(f"{imported}.{name}")
            elif kind in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
                reached = variables.get(name)
            elif kind in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(reached, ModuleType):
                reached = vars(reached).get(name)
                if isinstance(reached, ModuleType):
                    self._visit(reached)

    def _is_importable(self, module: ModuleType) -> bool:
        name, file = module.__name__, getattr(module, "__file__", None)
        if name == "__main__":
            return False
        if file and file.endswith(".py") and not is_library(file):
            found = self._sources.locate(name)
            if found is None or found.resolve() != Path(file).resolve():
                self.unimportable.add(module)
                return False
        self._sources.add_module(name)
        return True


def _operations(code: CodeType) -> Iterator[object]:
    """Constants go by value, not by index: a docstring is one more, which nothing loads."""
    for instruction in dis.get_instructions(code):
        yield instruction.opname
        if instruction.opcode in dis.hasconst:
            yield code.co_consts[instruction.arg or 0]
        else:
            yield instruction.argval if instruction.opcode in dis.hasname else instruction.arg


def _own_code_in(data: object) -> list[Definition]:
    """Data doesn't count, but a layer or a transformer of the user's inside it does."""
    found = definitions_in(data)
    own = [obj for obj in found if isinstance(obj, ModuleType) or not _is_from_library(obj)]
    return sorted(own, key=lambda obj: obj.__name__)


def _wrapped_by(obj: object) -> tuple[object, ...] | None:
    if isinstance(obj, functools.partial):
        return obj.func, obj.args, obj.keywords
    if isinstance(obj, MethodType):
        return obj.__func__, obj.__self__
    if isinstance(obj, property):
        return obj.fget, obj.fset
    if isinstance(obj, functools.cached_property):
        return (obj.func,)
    if isinstance(obj, staticmethod | classmethod):
        return (obj.__func__,)
    if callable(obj) and (wrapped := getattr(obj, "__dict__", {}).get("__wrapped__")):
        return type(obj), wrapped
    return None


def _is_from_library(obj: FunctionType | type) -> bool:
    module = sys.modules.get(obj.__module__)
    file = getattr(module, "__file__", None)
    if isinstance(obj, FunctionType) and obj.__closure__:
        return False  # A decorator's wrapper, which holds the user's function.
    return is_library(file) if file else obj.__module__ in sys.builtin_module_names
