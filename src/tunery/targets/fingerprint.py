"""A hash of the code that a callable runs, for one that is defined in a script or a notebook.

The file as a whole won't do: it also holds the call to `tn.run`, whose `trials` may be raised.
"""

import ast
import dis
import functools
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tunery.targets.sources import Sources, parse_quietly
from tunery.worker.libraries import is_library

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
# Anything longer is data.
_MOST_ITEMS = 1000
_NOT_CODE = frozenset({"__doc__", "__module__", "__firstlineno__", "__slotnames__"})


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
        elif id(obj) not in self._seen or type(obj) is tuple:
            self._seen[id(obj)] = obj
            for part in self._parts(obj):
                self._visit(part, with_values or isinstance(obj, FunctionType | type | CodeType))

    def _parts(self, obj: Any) -> Iterator[object]:
        if isinstance(obj, ModuleType):
            self._is_importable(obj)
        elif isinstance(obj, FunctionType | type):
            yield from self._definition(obj)
        elif isinstance(obj, CodeType):
            yield from (obj.co_code, obj.co_names, obj.co_consts)
        elif isinstance(obj, functools.partial):
            yield from (obj.func, obj.args, obj.keywords)
        elif isinstance(obj, MethodType):
            yield from (obj.__func__, obj.__self__)
        elif isinstance(obj, staticmethod | classmethod | property):
            yield obj.fget if isinstance(obj, property) else obj.__func__
        elif type(obj) in (list, tuple, dict, set, frozenset):
            yield from _items(obj)
        else:
            yield type(obj)
            with suppress(TypeError):
                yield vars(obj).get("__wrapped__") if _is_from_library(type(obj)) else vars(obj)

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
        yield from (obj.__code__, obj.__defaults__, obj.__kwdefaults__)
        for cell in obj.__closure__ or ():
            with suppress(ValueError):
                yield cell.cell_contents
        self._visit_globals(obj)

    def _visit_globals(self, function: FunctionType) -> None:
        instructions = list(_instructions(function.__code__))
        assignments = _assignments(function.__globals__.get("__file__"))
        has_used_environment = False
        for instruction in instructions:
            name = instruction.argval
            has_used_environment |= name == "environ"
            if instruction.opname == "IMPORT_NAME" and name:
                self._sources.add_module(name)
                self._sources.sets_environment_first |= has_used_environment
            elif (
                instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__
            ):
                # Where a script computes a value, from its arguments say, the code is what counts.
                self._feed(*_definition_of(name, assignments))
                self._visit(function.__globals__[name], with_values=name not in assignments)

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


def _is_from_library(obj: FunctionType | type) -> bool:
    module = sys.modules.get(obj.__module__)
    file = getattr(module, "__file__", None)
    if isinstance(obj, FunctionType) and obj.__closure__:
        return False  # A decorator's wrapper, which holds the user's function.
    return is_library(file) if file else obj.__module__ in sys.builtin_module_names


def _items(container: Any) -> list[object]:
    if len(container) > _MOST_ITEMS:
        return []
    if isinstance(container, set | frozenset):
        return sorted((item for item in container if type(item) in _SCALARS), key=repr)
    return list(container.items() if isinstance(container, dict) else container)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _assignments(file: str | None) -> dict[str, list[ast.expr]]:
    """What each name is assigned at the top level of a script."""
    with suppress(OSError, TypeError):
        return _assignments_in(Path(file).read_bytes())  # type: ignore[arg-type]
    return {}


@functools.lru_cache(maxsize=8)
def _assignments_in(source: bytes) -> dict[str, list[ast.expr]]:
    found = defaultdict(list)
    pending: list[ast.AST] = [parse_quietly(source) or ast.Pass()]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in _names_in(target):
                    found[name].append(node.value)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    return dict(found)


def _definition_of(name: str, assignments: dict[str, list[ast.expr]]) -> Iterator[str]:
    """The expressions that lead to a name's value."""
    names = [name]
    for current in names:
        for value in assignments.get(current, ()):
            yield ast.unparse(value)
            names += [other for other in _names_in(value) if other not in names]


def _names_in(node: ast.AST) -> list[str]:
    return list(dict.fromkeys(part.id for part in ast.walk(node) if isinstance(part, ast.Name)))
