"""Finds the variables of the user's modules that the running script may have changed.

A trial imports those modules anew. Sending it all their variables would be wrong, since some
depend on the machine, as `device` and `rank` do. So this reads the bytecode that the script has
run, and that of the user's functions which it names, and follows their names to live objects.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, IntEnum
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from tunery.targets.introspection import closure_of
from tunery.worker.libraries import is_library
from tunery.worker.loops import is_user_frame, loops_around

VariablePath = tuple[str, ...]
"""A module's name, a variable's, and for a class an attribute's."""

_UNKNOWN: Any = object()
_IMMUTABLE = (bool, int, float, complex, str, bytes, type(None), frozenset, range, Enum)
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")


class VariableUse(IntEnum):
    NAMED = 1
    """It was read or passed on, so it may have been changed."""
    CHANGED = 2
    ASSIGNED_BY_FUNCTION = 3
    ASSIGNED = 4


def user_modules() -> dict[str, ModuleType]:
    main = sys.modules["__main__"]
    return {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and module is not main
        and isinstance(file := vars(module).get("__file__"), str)
        and file.endswith(".py")
        and not is_library(file)
    }


class ScriptChanges:
    def __init__(self, target: object, modules: Mapping[str, ModuleType]) -> None:
        self._uses: dict[VariablePath, VariableUse] = {}
        self._imports: list[str] = []
        self._imports_before: dict[bool, int] = {}
        """How many imports came before the first use, and before the first that surely changes."""
        self._modules = modules
        self._paths_by_id: dict[int, list[VariablePath]] = {}
        for name, module in modules.items():
            for key, value in vars(module).items():
                if _is_data(key, value) and not isinstance(value, _IMMUTABLE):
                    self._paths_by_id.setdefault(id(value), []).append((name, key))

        frames = _script_frames()
        while isinstance(target, functools.partial):
            target = target.func
        self._read = {frame.f_code for frame in frames} | {getattr(target, "__code__", None)}
        main = vars(sys.modules["__main__"])
        for cell in _earlier_cells(main):
            self._scan(cell, main, {}, VariableUse.ASSIGNED)
        for frame in frames:
            end = max([frame.f_lasti, *(loop.end for loop in loops_around(frame))])
            self._scan(frame.f_code, frame.f_globals, frame.f_locals, VariableUse.ASSIGNED, end)

    def variables(self) -> Iterator[tuple[VariablePath, object, VariableUse]]:
        """Yields each variable that may have changed, with its value now."""
        for path, use in self._uses.items():
            value: Any = self._modules[path[0]]
            for name in path[1:]:
                value = getattr(value, "__dict__", {}).get(name, _UNKNOWN)
            if value is not _UNKNOWN:
                yield path, value, use

    @property
    def imported_before(self) -> list[str]:
        """Returns the modules that the script imported before it changed anything."""
        return self._imports[: self._imports_before.get(True, self._imports_before.get(False, 0))]

    def _note(self, path: VariablePath, use: VariableUse) -> None:
        self._uses[path] = max(use, self._uses.get(path, use))
        self._imports_before.setdefault(use > VariableUse.NAMED, len(self._imports))

    def _scan(
        self,
        code: CodeType,
        variables: dict[str, Any],
        local: Mapping[str, Any],
        assigning: VariableUse,
        end: int = sys.maxsize,
    ) -> None:
        home = variables.get("__name__", "")
        operations = [
            each
            for each in dis.get_instructions(code)
            if each.offset <= end and each.opname != "EXTENDED_ARG"
        ]
        changing_lines = {_line(each) for each in operations if _changes_in_place(each)}
        value = imported = augmented = _UNKNOWN
        for at, each in enumerate(operations):
            kind, name, owner, value = each.opname, each.argval, value, _UNKNOWN
            if kind.startswith(_LOADS):
                name = name[-1] if isinstance(name, tuple) else name
                value = local.get(name, variables.get(name, self._modules.get(name, _UNKNOWN)))
                if name == "globals" and home in self._modules:
                    self._note_all(self._modules[home])
            elif kind == "IMPORT_NAME":
                imported = self._note_import(name, operations[at - 1].argval or (), assigning)
            elif kind in ("LOAD_ATTR", "LOAD_METHOD"):
                value = self._member(owner, name)
            elif kind == "IMPORT_FROM" and assigning is VariableUse.ASSIGNED_BY_FUNCTION:
                value = self._member(imported, name)
                local = {**local, name: value}
            elif kind in ("COPY", "SWAP"):  # As around the sum in `settings.N += 1`.
                value = augmented = owner if kind == "COPY" else augmented
            elif kind == "STORE_ATTR" and (path := self._path_of(owner)):
                self._note((*path, name), assigning)
            elif kind == "STORE_GLOBAL" and home in self._modules:
                self._note((home, name), VariableUse.ASSIGNED_BY_FUNCTION)
            elif isinstance(name, CodeType) and name.co_name.endswith("comp>"):
                self._scan(name, variables, local, assigning)
            if value is not _UNKNOWN and at + 1 < len(operations):
                self._use(value, operations[at + 1], _line(each) in changing_lines)

    def _use(self, value: Any, following: dis.Instruction, is_changed: bool) -> None:
        has_member = following.opname.endswith(("_ATTR", "_METHOD"))
        is_passed_on = not (has_member or following.opname.startswith(("STORE_", "COPY")))
        if self._path_of(value) and (is_passed_on or following.argval == "__dict__"):
            self._note_all(value)  # As in `setattr(settings, name, value)`.
        if isinstance(value, type):
            self._follow(inspect.getattr_static(value, "__init__"))
        self._follow(value)
        is_changed |= has_member and not hasattr(type(value), "__array__")
        for path in self._paths_by_id.get(id(value), ()):
            self._note(path, VariableUse.CHANGED if is_changed else VariableUse.NAMED)

    def _member(self, owner: Any, name: str) -> Any:
        if owner is _UNKNOWN:
            return _UNKNOWN
        member = inspect.getattr_static(owner, name, _UNKNOWN)
        kind = owner if isinstance(owner, type) else type(owner)
        if (path := self._path_of(kind)) and name in vars(kind):
            if isinstance(member, classmethod):
                self._note_all(kind)
            elif _is_data(name, member) and not isinstance(member, _IMMUTABLE):
                self._note((*path, name), VariableUse.CHANGED)
        return member

    def _follow(self, function: object) -> None:
        if isinstance(function, MethodType | classmethod | staticmethod):
            function = function.__func__
        elif isinstance(function, functools._lru_cache_wrapper):
            function = function.__wrapped__
        if not isinstance(function, FunctionType) or function.__code__ in self._read:
            return
        self._read.add(code := function.__code__)
        self._follow(vars(function).get("__wrapped__"))
        if not (is_library(code.co_filename) or code.co_filename.startswith("<frozen ")):
            closure = closure_of(function)
            self._scan(code, function.__globals__, closure, VariableUse.ASSIGNED_BY_FUNCTION)
            # A decorator with arguments does its work in an inner function.
            for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
                self._scan(inner, function.__globals__, closure, VariableUse.ASSIGNED_BY_FUNCTION)

    def _note_import(self, name: str, members: Iterable[str], assigning: VariableUse) -> Any:
        for each in (name, *(f"{name}.{member}" for member in members)):
            if (
                assigning is VariableUse.ASSIGNED
                and each in self._modules
                and each not in self._imports
            ):
                self._imports.append(each)
                self._note_overrides(self._modules[each])
        return self._modules.get(name, _UNKNOWN)

    def _note_overrides(self, module: ModuleType) -> None:
        """Notes what importing a module assigns in others, since a trial may not import it."""
        with suppress(AttributeError, ImportError, OSError, SyntaxError):
            owner = None
            for each in dis.get_instructions(module.__loader__.get_code(module.__name__)):  # type: ignore[union-attr]
                if each.opname == "STORE_ATTR" and (path := self._path_of(owner)):
                    self._note((*path, each.argval), VariableUse.ASSIGNED_BY_FUNCTION)
                owner = vars(module).get(each.argval) if each.opname == "LOAD_NAME" else None
                if isinstance(owner, type) and owner.__module__ == module.__name__:
                    owner = None

    def _note_all(self, owner: ModuleType | type) -> None:
        if (path := self._path_of(owner)) and not isinstance(owner, type(Enum)):
            for name, value in vars(owner).items():
                if _is_data(name, value):
                    self._note((*path, name), VariableUse.NAMED)

    def _path_of(self, owner: object) -> VariablePath | None:
        """Returns where one of the user's modules or classes is."""
        if type(owner) is ModuleType and owner.__name__ in self._modules:
            return (owner.__name__,)
        if not isinstance(owner, type) or not (module := self._modules.get(owner.__module__)):
            return None
        is_named = vars(module).get(owner.__name__) is owner
        return (module.__name__, owner.__name__) if is_named else None


def _is_data(name: str, value: object) -> bool:
    is_code = isinstance(value, ModuleType | type) or hasattr(type(value), "__get__")
    return not (is_code or name.startswith(("__", "_abc_")))


def _line(operation: dis.Instruction) -> int | None:
    return operation.positions.lineno if operation.positions else None


def _changes_in_place(operation: dis.Instruction) -> bool:
    if operation.opname == "BINARY_OP":
        return operation.argrepr.endswith("=")
    return operation.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "STORE_ATTR")


def _script_frames() -> list[FrameType]:
    """Returns the user's frames on the way to this call, the outermost first."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    return [frame for frame in reversed(frames) if is_user_frame(frame)]


def _earlier_cells(main: Mapping[str, Any]) -> Iterator[CodeType]:
    """Yields the cells that IPython has run, without the one that is running."""
    cells = main.get("_ih")
    for source in cells[:-1] if isinstance(cells, list) else ():
        with suppress(SyntaxError, ValueError):
            yield compile(source, "<cell>", "exec", dont_inherit=True)
