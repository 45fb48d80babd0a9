"""How a script computes its global variables."""

import ast
import functools
import inspect
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tunery.model.syntax import parse_quietly
from tunery.targets.settings import is_about_the_sweep

Assignments = dict[str, list[ast.expr]]

# Methods that tell of something, such as the number of trials, and leave their object as it was.
_OUTPUTS = frozenset({"debug", "info", "warning", "error", "log", "print", "write"})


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
            names += [other for other in _names_in(step) if other not in names]
    return steps, origins


def _names_in(code: ast.expr) -> list[str]:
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
