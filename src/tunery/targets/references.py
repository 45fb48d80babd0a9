"""What code and objects refer to, found without running the code."""

import dis
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from tunery.worker.libraries import is_library

Definition = FunctionType | type | ModuleType


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions, classes and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def globals_of(function: FunctionType) -> dict[str, object]:
    names = (
        instruction.argval
        for instruction in instructions(function.__code__)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def attributes_of(function: FunctionType) -> set[str]:
    """The names of those that it reads, of whatever object."""
    loads = ("LOAD_ATTR", "LOAD_METHOD")
    return {each.argval for each in instructions(function.__code__) if each.opname in loads}


def words_of(function: FunctionType) -> set[str]:
    """Returns the names and strings in a function's code."""
    codes = (*dis.hasname, *dis.hasconst)
    found = (each.argval for each in instructions(function.__code__) if each.opcode in codes)
    return {word for word in found if isinstance(word, str)}


def keys_read(function: FunctionType, name: str) -> set[object] | None:
    """Returns the keys and attributes that a function reads of a global, or None for all of it."""
    keys: set[object] = set()
    code = [each for each in instructions(function.__code__) if each.opname != "EXTENDED_ARG"]
    for load, first, second in zip(code, code[1:], [*code[2:], code[0]], strict=False):
        if load.opname not in ("LOAD_GLOBAL", "LOAD_NAME") or load.argval != name:
            continue
        is_attribute = first.opname in ("LOAD_ATTR", "LOAD_METHOD")
        is_subscript = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
        if first.opname == "LOAD_CONST" and is_subscript:
            keys.add(first.argval)
        elif is_attribute and first.argval == "get" and second.opname == "LOAD_CONST":
            keys.add(second.argval)
        elif is_attribute and not hasattr(type(function.__globals__[name]), first.argval):
            keys.add(first.argval)
        else:
            return None
    return keys


def is_own(obj: object) -> bool:
    """Says whether an object is a function, a class or a module of the user's."""
    if isinstance(obj, FunctionType):
        variables = obj.__globals__
    elif isinstance(obj, type) and obj.__module__ in sys.modules:
        variables = vars(sys.modules[obj.__module__])
    elif isinstance(obj, ModuleType):
        variables = vars(obj)
    else:
        return False
    file = variables.get("__file__")
    return not is_library(file) if file else variables.get("__name__", "__main__") == "__main__"


def closure_of(function: FunctionType) -> dict[str, object]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has not been assigned yet.
            variables[name] = cell.cell_contents
    return variables


def definitions_in(data: object) -> list[Definition]:
    """The functions, classes and modules that travel with an object when it is pickled."""
    found: list[Definition] = []

    class Finder(pickle.Pickler):
        dispatch_table = cloudpickle.Pickler.dispatch_table

        def reducer_override(self, obj: Any) -> Any:
            if obj is tuple:
                return NotImplemented
            if isinstance(obj, Definition):
                found.append(obj)
            elif not hasattr(type(obj), "__array__"):
                return NotImplemented
            return tuple, ()  # A stand-in, so that the pickler looks no further.

    # What can't be pickled is explained when the function is shipped.
    with suppress(Exception):
        Finder(SimpleNamespace(write=lambda _: None), protocol=5).dump(data)
    return found
