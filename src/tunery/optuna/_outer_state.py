"""Finds the variables outside an objective that it changes. In a worker, those changes are lost."""

import dis
from collections import deque
from functools import partial
from types import FunctionType, MethodType

from tunery.targets.introspection import closure_of, globals_of, instructions, is_user_defined

_CONTAINERS = (list, dict, set, deque)
_CHANGING_METHODS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "remove"}
)


def changed_variables(objective: object) -> list[str]:
    """Return the names of what the objective assigns to or adds to, as its own code shows."""
    bound: tuple[object, ...] = ()
    while isinstance(objective, partial):
        bound, objective = (*objective.args, *bound), objective.func
    if not isinstance(objective, FunctionType | MethodType) and callable(objective):
        objective = objective.__call__
    if isinstance(objective, MethodType):
        bound, objective = (objective.__self__, *bound), objective.__func__
    found: dict[str, None] = {}
    _scan(objective, bound, found, set())
    return list(found)


def _scan(
    function: object, bound: tuple[object, ...], found: dict[str, None], seen: set[object]
) -> None:
    """Add what a function changes to `found`, and follow the user's functions that it names."""
    if not isinstance(function, FunctionType) or function in seen or not is_user_defined(function):
        return
    seen.add(function)
    closure = closure_of(function)
    outer = globals_of(function) | closure
    outer |= dict(zip(function.__code__.co_varnames, bound, strict=False))
    code = [op for op in instructions(function.__code__) if op.opname != "EXTENDED_ARG"]
    for index, op in enumerate(code):
        name = op.argval[-1] if isinstance(op.argval, tuple) and "FAST" in op.opname else op.argval
        if op.opname == "STORE_GLOBAL" or (op.opname == "STORE_DEREF" and name in closure):
            found[name] = None
        elif op.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")) and name in outer:
            if changed := _change(name, outer[name], code[index + 1 : index + 6]):
                found[changed] = None
            _scan(outer[name], (), found, seen)


def _change(name: str, value: object, following: list[dis.Instruction]) -> str | None:
    """Return the name of what the instructions after the load of a variable change, if any."""
    for at, op in enumerate(following):
        is_member = op.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if isinstance(value, _CONTAINERS):
            # The key is a constant, a variable, or an attribute such as `trial.number`.
            rest = [later.opname for later in following[at + 1 :] if later.opname != "LOAD_ATTR"]
            is_stored = op.opname.startswith("LOAD") and rest[:1] == ["STORE_SUBSCR"]
            return name if is_stored or (is_member and op.argval in _CHANGING_METHODS) else None
        if not is_user_defined(type(value)):
            return None
        # An augmented assignment copies the object before it reads the attribute.
        if op.opname == "STORE_ATTR" or (op.opname == "COPY" and following[at + 1 :]):
            return f"{name}.{(following[at + 1] if op.opname == 'COPY' else op).argval}"
        if not is_member:
            return None
        name, value = f"{name}.{op.argval}", getattr(value, "__dict__", {}).get(op.argval)
    return None
