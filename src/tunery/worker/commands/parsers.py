"""Finds out how a Python script parses its arguments, without running it."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tunery.model.commands.spelling import Parser

_MAX_FILES = 200


def parser_of(words: Iterable[str], directory: Path) -> Parser:
    """Read the scripts and modules that a command names, and what they import from beside them."""
    pending = [file for word in words for file in _files_named(word, directory)]
    folders = [directory, *(file.parent for file in pending)]
    seen, flags, is_hydra = set(pending), dict[str, bool](), False
    while pending and len(seen) < _MAX_FILES:
        file = pending.pop()
        for node in _nodes_of(file):
            flags.update(_flags(node))
            is_hydra |= isinstance(node, ast.Attribute) and ast.unparse(node) == "hydra.main"
            for module in _imported(node):
                found = {each for at in (file.parent, *folders) for each in _files_of(module, at)}
                pending += found - seen
                seen |= found
    return Parser(frozenset(flags), frozenset(filter(flags.get, flags)), is_hydra)


def _files_named(word: str, directory: Path) -> list[Path]:
    with suppress(OSError, ValueError):
        if word.endswith(".py"):
            return [directory / word] if (directory / word).is_file() else []
        if word.replace(".", "_").isidentifier():
            return _files_of(word, directory) + _files_of(f"{word}.__main__", directory)
    return []


def _files_of(module: str, folder: Path) -> list[Path]:
    base = folder.joinpath(*module.split("."))
    return [file for file in (Path(f"{base}.py"), base / "__init__.py") if file.is_file()]


def _nodes_of(file: Path) -> Iterable[ast.AST]:
    with suppress(OSError, SyntaxError, ValueError):
        return ast.walk(ast.parse(file.read_bytes()))
    return ()


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        prefix = f"{node.module}." if node.module else ""
        return [*filter(None, [node.module]), *(prefix + alias.name for alias in node.names)]
    return []


def _flags(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Yield the flags of an `add_argument` call, each with whether its type is `bool`."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
        types = (keyword.value for keyword in node.keywords if keyword.arg == "type")
        is_bool = any(getattr(each, "id", "") == "bool" for each in types)
        yield from ((str(arg.value), is_bool) for arg in node.args if isinstance(arg, ast.Constant))
