"""Loads a function from the script that ran a sweep, without running that script's main block."""

import ast
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from types import ModuleType

_IMMUTABLE = (int, float, complex, str, bytes, frozenset, PurePath, type(None))
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class MainScript:
    """A script whose main block is guarded by `if __name__ == "__main__":`."""

    def __init__(self, file: Path) -> None:
        self._file = file
        body = ast.parse(file.read_bytes(), str(file)).body
        self._guarded = [
            n for n in body if isinstance(n, ast.If) and "__name__" in _names([n.test])
        ]
        self._rest = [node for node in body if node not in self._guarded]
        self._definitions = {n.name: n for n in self._rest if isinstance(n, _Definition)}

    def load(self) -> ModuleType:
        """Run the rest of the script as the main module, which it was when the sweep ran."""
        module = sys.modules["__main__"] = ModuleType("__main__")
        module.__file__, sys.argv = str(self._file), [str(self._file)]
        exec(compile(ast.Module(self._rest, []), self._file, "exec"), vars(module))
        return module

    def changed_by_main_block(self, function: str, values: Mapping[str, object]) -> str | None:
        """Return a name that the function reads and the main block may change, or None.

        Without that block, such a function would not be the one that the sweep ran. `values` are
        the variables of the loaded script.
        """
        parts = self._reachable([self._definitions[function]], without="")
        used = {name for part in parts for name in _names([part]) - _locals_of(part)}
        called = self._reachable(self._guarded, without=function)
        changed = {*_bound(self._guarded)}
        for node in (node for part in called for node in ast.walk(part)):
            if isinstance(node, ast.Global):
                changed.update(node.names)
            elif isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is not ast.Load:
                changed.update(_names([node.value]))
            elif isinstance(node, ast.Name) and _can_be_mutated(values.get(node.id)):
                changed.add(node.id)
        return min(changed & used, default=None)

    def _reachable(self, start: Iterable[ast.AST], without: str) -> list[ast.AST]:
        """Return `start`, and the script's functions and classes that it leads to by name."""
        found = list(start)
        for node in found:
            named = (self._definitions.get(name) for name in sorted(_names([node]) - {without}))
            found += [each for each in named if each and each not in found]
        return found


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _bound(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the names that some code assigns, defines or imports."""
    for node in (each for part in nodes for each in ast.walk(part)):
        if isinstance(node, ast.Name) and type(node.ctx) is not ast.Load:
            yield node.id
        elif isinstance(node, _Definition):
            yield node.name
        elif isinstance(node, ast.alias):
            yield (node.asname or node.name).partition(".")[0]


def _locals_of(definition: ast.AST) -> set[str]:
    if not isinstance(definition, ast.FunctionDef):
        return set()
    nodes = list(ast.walk(definition))
    shared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return {*_bound(definition.body), *(n.arg for n in nodes if isinstance(n, ast.arg))} - shared


def _can_be_mutated(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_be_mutated, value))
    is_code = isinstance(value, type | ModuleType) or hasattr(value, "__code__")
    return not (is_code or isinstance(value, _IMMUTABLE))
