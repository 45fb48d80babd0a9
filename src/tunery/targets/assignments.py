"""How a script computes its global variables."""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tunery.targets.sources import parse_quietly

Assignments = dict[str, list[ast.expr]]


def assignments_in(file: str | None) -> Assignments:
    """What each name is assigned at the top level of a script. A notebook has no file."""
    if file:
        with suppress(OSError):
            return _parse(Path(file).read_bytes())
    return {}


def derivation(name: str, assignments: Assignments) -> Iterator[str]:
    """The expressions that lead to a name's value."""
    names = [name]
    for current in names:
        for value in assignments.get(current, ()):
            yield ast.unparse(value)
            used = (node.id for node in ast.walk(value) if isinstance(node, ast.Name))
            names += [other for other in dict.fromkeys(used) if other not in names]


@functools.lru_cache(maxsize=8)
def _parse(source: bytes) -> Assignments:
    found = defaultdict(list)
    pending: list[ast.AST] = [parse_quietly(source) or ast.Pass()]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in _changed_by(target):
                    found[name].append(node.value)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    return dict(found)


def _changed_by(target: ast.expr) -> Iterator[str]:
    match target:
        case ast.Name(id=name):
            yield name
        case ast.Subscript(value=whole) | ast.Attribute(value=whole) | ast.Starred(value=whole):
            yield from _changed_by(whole)
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            for part in parts:
                yield from _changed_by(part)
