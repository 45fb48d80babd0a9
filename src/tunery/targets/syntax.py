"""Finds the syntax of a function that is already compiled."""

import __future__

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType

from tunery.model.syntax import fields_of, parse_quietly, spelled

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def spelled_body(code: CodeType) -> str | None:
    """None without a source that compiles to this function: a file may have been edited since."""
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    bare = _without_lines(code)
    for tree, compiled in _compiled(source, flags):
        if compiled.co_name == code.co_name and _without_lines(compiled) == bare:
            # Lambdas that share a line can't be told apart, so they all count.
            found = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS))
            same = (node for node in found if _first_line(node) == compiled.co_firstlineno)
            return "".join(spelled(fields_of(node).get("body", [])) for node in same)
    return None


def _compiled(source: str, flags: int) -> Iterator[tuple[ast.Module, CodeType]]:
    """Whole, as a script is, and then statement by statement, as a notebook's cell is."""
    if (tree := _parsed(source)) is not None:
        for unit in (tree, *(ast.Module([statement], []) for statement in tree.body)):
            yield from ((unit, code) for code in _functions_in(unit, flags))


_parsed = functools.lru_cache(maxsize=8)(parse_quietly)


@functools.lru_cache(maxsize=8)
def _functions_in(unit: ast.Module, flags: int) -> list[CodeType]:
    found = []
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, RecursionError):
        found.append(compile(unit, "", "exec", flags, dont_inherit=True))
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found[1:]


def _without_lines(code: CodeType) -> CodeType:
    constants = (_without_lines(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=tuple(constants))


def _first_line(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> int:
    return min(each.lineno for each in (function, *getattr(function, "decorator_list", ())))
