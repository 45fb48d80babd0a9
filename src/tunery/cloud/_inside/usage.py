"""What a script and the user's modules use of libraries, found by reading them."""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from tunery.cloud._script import imported_names
from tunery.model.syntax import parse_quietly
from tunery.targets.sources import Sources, attributes_in


@dataclass(frozen=True)
class Usage:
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
            frozenset(part for tree in trees for name in _names(tree) for part in _lineage(name)),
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


def _lineage(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]
