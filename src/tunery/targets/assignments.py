"""How a script computes its global variables."""

import ast
import functools
import inspect
import math
import textwrap
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from tunery.model.syntax import is_main_guard, parse_quietly
from tunery.targets.references import globals_of, is_own
from tunery.targets.settings import is_about_the_sweep

Assignments = dict[str, list[ast.expr]]

# Methods that tell of something, such as the number of trials, and leave their object as it was.
_OUTPUTS = frozenset({"debug", "info", "warning", "error", "log", "print", "write"})
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Change(NamedTuple):
    name: str
    code: ast.expr
    line: int
    """It may have happened once the script is past this line."""
    is_call: bool = False


def assignments_in(variables: Mapping[str, Any]) -> Assignments:
    """What the top level of a script has so far assigned to each name, or called on it."""
    found: Assignments = defaultdict(list)
    if file := variables.get("__file__"):  # A notebook has none.
        reached = _line_reached(variables)
        with suppress(OSError):
            for change in _parse(Path(file).read_bytes()):
                # A call on a name that was never assigned is a module's, such as `tn.run`.
                if change.line < reached and (change.name in found or not change.is_call):
                    found[change.name].append(change.code)
    return dict(found)


def influences_in(variables: Mapping[str, Any]) -> Assignments:
    """Returns what else at a script's top level has borne on each variable.

    That is the conditions and loops around its assignments, and the calls of the user's functions
    that change it. A statement that is still running holds the call to `tn.run`, and is left out.
    """
    found: Assignments = defaultdict(list)
    reached = _line_reached(variables)

    def visit(node: ast.AST) -> None:
        if isinstance(node, _DEFINITIONS) or getattr(node, "lineno", 0) >= reached:
            return
        if isinstance(node, ast.stmt) and (node.end_lineno or 0) < reached:
            for name in _changed_by_call(node, variables):
                found[name].append(node.value)  # type: ignore[attr-defined]
            if heads := _heads_of(node):
                for name in dict.fromkeys(_changed_within(node, variables)):
                    found[name] += heads
        for child in ast.iter_child_nodes(node):
            visit(child)

    with suppress(OSError):
        if file := variables.get("__file__"):
            visit(parse_quietly(Path(file).read_bytes()) or ast.Pass())
    return dict(found)


def _heads_of(node: ast.stmt) -> list[ast.expr]:
    """Returns the expressions that decide whether, how often or on what a block runs."""
    match node:
        case ast.If() | ast.While() if not is_main_guard(node):
            return [node.test]
        case ast.For():
            return [node.iter]
        case ast.With():
            return [item.context_expr for item in node.items]
        case ast.Match():
            return [node.subject]
    return []


def _changed_within(block: ast.stmt, variables: Mapping[str, Any]) -> Iterator[str]:
    for change in _changes_in(block, loop=None):
        if not (change.is_call and isinstance(variables.get(change.name), ModuleType)):
            yield change.name
    for node in ast.walk(block):
        yield from _changed_by_call(node, variables)


def _changed_by_call(node: ast.AST, variables: Mapping[str, Any]) -> list[str]:
    """Returns the variables that a statement changes by calling a function of the user's."""
    if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
        return []
    first, *rest = ast.unparse(call.func).split(".")
    function = variables.get(first)
    for name in rest:
        function = vars(function).get(name) if isinstance(function, ModuleType) else None
    if not (isinstance(function, FunctionType) and is_own(function)):
        return []
    changed = _changed_by_function(function, set())
    given = dict(zip(function.__code__.co_varnames, call.args, strict=False))
    given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    names = [name for key in given if key in changed for name in _changed_by(given[key])]
    if function.__globals__ is variables:
        names += sorted(changed.intersection(variables).difference(function.__code__.co_varnames))
    return [name for name in names if not isinstance(variables.get(name), ModuleType)]


def _changed_by_function(function: FunctionType, seen: set[FunctionType]) -> set[str]:
    """Returns the names that a function changes, and the globals that those it calls do."""
    seen.add(function)
    changed: set[str] = set()
    with suppress(OSError):
        tree = parse_quietly(textwrap.dedent(inspect.getsource(function)))
        for statement in getattr(tree.body[0], "body", ()) if tree else ():
            changed |= {change.name for change in _changes_in(statement, loop=None)}
    for other in globals_of(function).values():
        is_sibling = isinstance(other, FunctionType) and other.__globals__ is function.__globals__
        if isinstance(other, FunctionType) and is_sibling and other not in seen:
            changed |= _changed_by_function(other, seen).difference(other.__code__.co_varnames)
    return changed


def derivation(
    name: str, assignments: Assignments, is_given: Callable[[str], bool]
) -> tuple[list[ast.expr], list[str]]:
    """The expressions that lead to a name's value, and the names that they start from."""
    names, steps, origins = [name], [], []
    for current in names:
        if current not in assignments or is_given(current):
            origins.append(current)
            continue
        for step in assignments[current]:
            steps.append(step)
            names += [other for other in names_in(step) if other not in names]
    return steps, origins


def names_in(code: ast.expr) -> list[str]:
    """Without a comprehension's own variables."""
    nodes = [node for node in ast.walk(code) if isinstance(node, ast.Name)]
    bound = {node.id for node in nodes if isinstance(node.ctx, ast.Store)}
    return list(dict.fromkeys(node.id for node in nodes if node.id not in bound))


def _line_reached(variables: Mapping[str, Any]) -> float:
    """What follows the call to `tn.run`, such as a last fit with the best config, has not run."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals is variables and frame.f_code.co_name == "<module>":
            return line
    return math.inf


@functools.lru_cache(maxsize=8)
def _parse(source: bytes) -> list[_Change]:
    return list(_changes_in(parse_quietly(source) or ast.Pass(), loop=None))


def _changes_in(node: ast.AST, loop: int | None) -> Iterator[_Change]:
    """`loop` is the first line of the outermost loop around the node."""
    match node:
        case ast.Assign() | ast.AnnAssign() | ast.AugAssign() if node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in _changed_by(target):
                    yield _Change(name, node.value, loop or node.end_lineno or node.lineno)
        case ast.Expr(ast.Call(ast.Attribute(owner, method)) as call):
            if method not in _OUTPUTS and not _declares_option_of_the_sweep(call):
                for name in _changed_by(owner):
                    yield _Change(name, call, loop or node.end_lineno or node.lineno, is_call=True)
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            pass
        case _:
            if isinstance(node, ast.For | ast.While):
                loop = loop or node.lineno
            for child in ast.iter_child_nodes(node):
                yield from _changes_in(child, loop)


def _declares_option_of_the_sweep(call: ast.Call) -> bool:
    flags = (arg.value for arg in call.args if isinstance(arg, ast.Constant))
    return any(str(flag).startswith("--") and is_about_the_sweep(str(flag)[2:]) for flag in flags)


def _changed_by(target: ast.expr) -> Iterator[str]:
    match target:
        case ast.Name(id=name):
            yield name
        case ast.Subscript(value=whole) | ast.Attribute(value=whole) | ast.Starred(value=whole):
            yield from _changed_by(whole)
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            for part in parts:
                yield from _changed_by(part)
