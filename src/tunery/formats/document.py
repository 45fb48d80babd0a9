"""A YAML, JSON or TOML file as plain data that knows which line each part came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from tunery.formats.errors import LineError, in_file, place
from tunery.formats.json_reader import doubts_in_json, load_json
from tunery.formats.outline import Lines
from tunery.formats.source import Format, Source
from tunery.formats.toml_reader import doubts_in_toml, load_toml
from tunery.formats.typos import doubts_in
from tunery.formats.yaml_nodes import Node
from tunery.formats.yaml_reader import parse_yaml
from tunery.model.errors import InputError, Key
from tunery.model.values import Json

_MOST_DOUBTS = 5


@dataclass(frozen=True)
class Document:
    path: Path
    data: dict[str, Json]
    _lines: Lines = field(repr=False)
    yaml_tree: Node | None = field(default=None, repr=False)
    doubts: list[LineError] = field(default_factory=list, repr=False)
    """What is valid, and is read as it is written, but may be a typing mistake."""

    def line(self, key: Key) -> int | None:
        """The line of the deepest part of `key` that the file has."""
        while key and key not in self._lines:
            key = key[:-1]
        return self._lines.get(key)

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Starts the message of an `InputError` raised in the block with its file, line and key."""
        try:
            yield
        except InputError as error:
            error.message = f"{place(self.path, self.line(error.key))}: {error}"
            error.args, error.key = (error.message,), ()
            raise


def read_document(path: Path) -> Document:
    """Reads a file of settings, or raises an `InputError` with its file, line, cause and mend."""
    with in_file(path):
        source = Source.read(path)
        if source.format is Format.YAML:
            data, lines, tree = parse_yaml(source.text)
            doubts = list(islice(doubts_in(tree, source.text), _MOST_DOUBTS)) if tree else []
        elif source.format is Format.JSON:
            (data, lines), tree, doubts = load_json(source.text), None, doubts_in_json(source.text)
        else:
            (data, lines), tree, doubts = load_toml(source.text), None, doubts_in_toml(source.text)
        return Document(path, source.require_settings(data), lines, tree, doubts)
