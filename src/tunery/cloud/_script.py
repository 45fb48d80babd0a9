"""Finding out about a script without running it: its sweeps, its framework and what it uses.

The launching process uses this to choose an image. The job uses it to set up distributed training.
"""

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
    """Parse the source, or raise an `InputError` that gives the line of its syntax error.

    `before_line` is the text between `name` and the line number in that error.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            # Some mistakes, such as a stray `return`, pass the parser.
            compile(source, name, "exec", dont_inherit=True)
            return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None)
        location = f"{name}{before_line}{line}" if line else name
        cause = str(getattr(error, "msg", error)).rstrip(".?")
        raise InputError(f"{location}: {cause}. Fix that, or every job would fail on it.") from None


def sweep_paths_in(tree: ast.Module) -> list[str | None]:
    """Return the `path` or `study_id` of each call that starts a sweep.

    It is None where it is not a literal.
    """
    full_names, paths = dict(imported_names(tree)), []
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        first, dot, rest = ast.unparse(call.func).partition(".")
        is_sweep = full_names.get(first, "") + dot + rest in _SWEEP_CALLS
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if (path := keywords.get("path" if is_sweep else "study_id")) or is_sweep:
            paths.append(_literal(path) if path else None)
    return paths


def framework_of(tree: ast.Module, folder: Path) -> str | None:
    """Return "jax", "torch", "tensorflow" or None, judging by the script's imports.

    The imports of its own modules in `folder` count too.
    """
    imported: set[str] = set()
    trees = [tree]
    while trees:
        for module in set(_imported_modules(trees.pop())) - imported:
            imported.add(module)
            path = folder.joinpath(*module.split("."))
            for file in (path.with_suffix(".py"), path / "__init__.py"):
                with suppress(OSError, InputError):
                    trees.append(parse_script(file.read_bytes(), file.name))
    packages = {module.partition(".")[0] for module in imported}
    return next((_FRAMEWORKS[name] for name in _FRAMEWORKS if name in packages), None)


def imported_names(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Yield each name that an absolute import binds, with the full name that it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            named = (alias for alias in node.names if alias.name != "*")
            yield from ((item.asname or item.name, f"{node.module}.{item.name}") for item in named)


def _literal(node: ast.expr) -> str | None:
    """Return the text of a string literal or of `Path("...")`, or None for anything else."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Call(func, [ast.Constant(str(text))]) if ast.unparse(func).endswith("Path"):
            return text
    return None


def _imported_modules(tree: ast.Module) -> Iterator[str]:
    """Yield the name of everything that the code imports and that could be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@dataclass(frozen=True)
class LibraryUsage:
    """The library names that a script and its local modules use."""

    names: frozenset[str]
    """Full names and their parents: `tf.keras.Model` gives `tensorflow.keras` and so on."""
    attributes: frozenset[str]
    """The names of the attributes that are used, on any object."""

    @classmethod
    def of(cls, script: Path) -> Self:
        """Read the script and the local modules that it imports."""
        sources = Sources(sys.path)
        sources.add_file(script, is_script=True)
        trees = list(filter(None, map(parse_quietly, sources.files.values())))
        return cls(
            frozenset(
                part for tree in trees for name in _used_names(tree) for part in _with_parents(name)
            ),
            frozenset(attribute for tree in trees for attribute in attributes_in(tree)),
        )

    def has(self, *patterns: str) -> bool:
        """Return True if any name matches any of the glob patterns."""
        return any(fnmatchcase(name, pattern) for name in self.names for pattern in patterns)

    @property
    def runs_trials(self) -> bool:
        return self.has("tunery.run", "tunery.start")


def _used_names(tree: ast.Module) -> Iterator[str]:
    """Yield the full name of everything that the code imports, or reaches through an import."""
    full_names, starred = dict(imported_names(tree)), []
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(str(module), [ast.alias("*")], 0):
                starred.append(module)
    yield from (*full_names.values(), *starred)
    for root, rest in filter(None, map(_dotted, ast.walk(tree))):
        if root in full_names:
            yield full_names[root] + rest
        else:
            yield from (f"{module}.{root}{rest}" for module in starred)


def _dotted(node: ast.AST) -> tuple[str, str] | None:
    """Split `a.b.c` into "a" and ".b.c". Return None if the node is no dotted name."""
    rest = ""
    while isinstance(node, ast.Attribute):
        rest, node = f".{node.attr}{rest}", node.value
    return (node.id, rest) if isinstance(node, ast.Name) else None


def _with_parents(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]
