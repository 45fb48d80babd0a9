"""What can be told of a script without running it."""

import ast
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from tunery.model.code import parse_quietly
from tunery.model.errors import InputError
from tunery.targets.sources import Sources, attributes_in

_SWEEP_CALLS = ("tunery.run", "tunery.start", "tunery.Oracle")
# In order of certainty. Keras runs on any of the three, and by default on TensorFlow.
_FRAMEWORKS = {
    **dict.fromkeys(("jax", "flax"), "jax"),
    **dict.fromkeys(("torch", "torchvision", "lightning", "pytorch_lightning"), "torch"),
    **dict.fromkeys(("tensorflow", "tf_keras", "keras", "keras_tuner"), "tensorflow"),
}


def parse_script(source: bytes | str, name: str, before_line: str = ":") -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            # Some mistakes, such as a stray `return`, pass the parser.
            compile(source, name, "exec", dont_inherit=True)
            return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None)
        place = f"{name}{before_line}{line}" if line else name
        cause = str(getattr(error, "msg", error)).rstrip(".?")
        raise InputError(f"{place}: {cause}. Mend that, or every job would fail on it.") from None


def sweep_paths_in(tree: ast.Module) -> list[str | None]:
    """For each call that starts a sweep, its `path` or `study_id` if that is written out."""
    meanings, paths = dict(imported_names(tree)), []
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        first, dot, rest = ast.unparse(call.func).partition(".")
        is_sweep = meanings.get(first, "") + dot + rest in _SWEEP_CALLS
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        if (path := given.get("path" if is_sweep else "study_id")) or is_sweep:
            paths.append(_literal(path) if path else None)
    return paths


def framework_of(tree: ast.Module, folder: Path) -> str | None:
    """By what it imports, and what its modules in `folder` do."""
    imported: set[str] = set()
    trees = [tree]
    while trees:
        for module in set(_modules(trees.pop())) - imported:
            imported.add(module)
            place = folder.joinpath(*module.split("."))
            for file in (place.with_suffix(".py"), place / "__init__.py"):
                with suppress(OSError, InputError):
                    trees.append(parse_script(file.read_bytes(), file.name))
    packages = {module.partition(".")[0] for module in imported}
    return next((_FRAMEWORKS[name] for name in _FRAMEWORKS if name in packages), None)


def imported_names(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Each name that an absolute import binds, with what it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            named = (alias for alias in node.names if alias.name != "*")
            yield from ((each.asname or each.name, f"{node.module}.{each.name}") for each in named)


def _literal(node: ast.expr) -> str | None:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Call(func, [ast.Constant(str(text))]) if ast.unparse(func).endswith("Path"):
            return text
    return None


def _modules(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@dataclass(frozen=True)
class LibraryUsage:
    names: frozenset[str]
    """In full, so that `tf.keras.Model` gives `tensorflow.keras.Model` and its two parents."""
    attributes: frozenset[str]
    """Of any object."""

    @classmethod
    def of(cls, script: Path) -> Self:
        sources = Sources(sys.path)
        sources.add_file(script, is_script=True)
        trees = list(filter(None, map(parse_quietly, sources.files.values())))
        return cls(
            frozenset(
                part for tree in trees for name in _names(tree) for part in _with_parents(name)
            ),
            frozenset(attribute for tree in trees for attribute in attributes_in(tree)),
        )

    def has(self, *patterns: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in self.names for pattern in patterns)

    @property
    def runs_trials(self) -> bool:
        return self.has("tunery.run", "tunery.start")


def _names(tree: ast.Module) -> Iterator[str]:
    meanings, starred = dict(imported_names(tree)), []
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(str(module), [ast.alias("*")], 0):
                starred.append(module)
    yield from (*meanings.values(), *starred)
    for root, rest in filter(None, map(_dotted, ast.walk(tree))):
        if root in meanings:
            yield meanings[root] + rest
        else:
            yield from (f"{module}.{root}{rest}" for module in starred)


def _dotted(node: ast.AST) -> tuple[str, str] | None:
    """`a.b.c` as "a" and ".b.c"."""
    rest = ""
    while isinstance(node, ast.Attribute):
        rest, node = f".{node.attr}{rest}", node.value
    return (node.id, rest) if isinstance(node, ast.Name) else None


def _with_parents(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]
