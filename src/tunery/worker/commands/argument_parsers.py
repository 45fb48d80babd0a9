"""Finds out how a Python script parses its arguments, without running it.

A command's values are then written in the form that the script's parser accepts.
"""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

from tunery.command.arguments import ScriptOption, ScriptParser

_MAX_FILES = 200
_PLAIN_TYPES = ("str", "int", "float", "bool")


def parser_of(words: Iterable[str], directory: Path) -> ScriptParser:
    """Read the scripts and modules that a command names, and what they import from beside them."""
    options, is_hydra = dict[str, ScriptOption](), False
    names_with_defaults = set()
    for nodes in _scripts(words, directory):
        for node in nodes:
            for flag, option in _options(node):
                # Of a flag that two parsers define in their own ways, nothing more is known.
                options[flag] = option if options.get(flag, option) == option else ScriptOption()
            if _is_call_of(node, "set_defaults"):
                names_with_defaults |= {
                    keyword.arg
                    for keyword in node.keywords
                    if ast.unparse(keyword.value) != "False"
                }
            is_hydra |= isinstance(node, ast.Attribute) and ast.unparse(node) == "hydra.main"
    for flag, option in options.items():
        if names_with_defaults & {None, flag.lstrip("-").replace("-", "_")}:
            options[flag] = replace(option, is_unset_by_default=False)
    return ScriptParser(options, is_hydra)


def text_defaults(words: Iterable[str], directory: Path) -> Iterator[tuple[str, str]]:
    """Yield each flag, global variable and class field of a script whose default is a text."""
    for nodes in _scripts(words, directory):
        for node in nodes:
            if _is_call_of(node, "add_argument") or _is_call_of(node, "option"):
                flags = [flag for flag in map(_text_of, node.args) if flag.startswith("-")]
                values = [_text_of(word.value) for word in node.keywords if word.arg == "default"]
                if flags and any(values):
                    yield max(flags, key=len), values[0]
            for line in node.body if isinstance(node, ast.Module | ast.ClassDef) else ():
                if isinstance(line, ast.Assign | ast.AnnAssign) and (text := _text_of(line.value)):
                    name = ast.unparse(
                        line.targets[0] if isinstance(line, ast.Assign) else line.target
                    )
                    if name.isidentifier() and name.islower():
                        yield name, text


def source_nodes(words: Iterable[str], directory: Path) -> list[ast.AST]:
    """Return the syntax nodes of the scripts that the words name, and of their local imports."""
    return [node for nodes in _scripts(words, directory) for node in nodes]


def _text_of(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _scripts(words: Iterable[str], directory: Path) -> Iterator[list[ast.AST]]:
    """Yield the syntax nodes of each script that a command names, and of the modules beside it."""
    pending = [file for word in words for file in _files_named(word, directory)]
    folders = [directory, *(file.parent for file in pending)]
    seen = set(pending)
    while pending and len(seen) < _MAX_FILES:
        file = pending.pop()
        nodes = list(_nodes_of(file))
        yield nodes
        for module in (module for node in nodes for module in _imported(node)):
            found = {path for root in (file.parent, *folders) for path in _files_of(module, root)}
            pending += found - seen
            seen |= found


def _files_named(word: str, directory: Path) -> list[Path]:
    """Return the Python files that a command's word names, as a path or as a module."""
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


def _is_call_of(node: ast.AST, method: str) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") == method


def _options(node: ast.AST) -> list[tuple[str, ScriptOption]]:
    """Return the flags of an `add_argument` call, each with what the call says of it."""
    if not _is_call_of(node, "add_argument"):
        return []
    keywords = {keyword.arg: ast.unparse(keyword.value).strip("'") for keyword in node.keywords}
    action, kind = keywords.get("action", "").rpartition(".")[2], keywords.get("type", "str")
    nargs = keywords.get("nargs", "")
    unset = "False" if action == "store_true" else "None"
    option = ScriptOption(
        type=kind if kind in _PLAIN_TYPES and None not in keywords else "",
        action="" if action == "store" else action,
        takes_several=nargs in ("+", "*") or nargs.isdigit(),
        is_unset_by_default=keywords.get("default", unset) == unset
        and not keywords.keys() & {"required", "choices", None},
    )
    flags = (str(arg.value) for arg in node.args if isinstance(arg, ast.Constant))
    return [(flag, option) for flag in flags if flag.startswith("-")]
