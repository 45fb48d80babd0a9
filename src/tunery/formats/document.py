"""Reading a YAML, JSON or TOML file as plain data, with the line of each key for error messages."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice
from pathlib import Path

from tunery.formats.errors import (
    MAX_BYTES,
    LineError,
    Lines,
    check_node_count,
    excerpt,
    file_and_line,
    in_file,
    line_at,
    too_large,
)
from tunery.formats.json_reader import load_json, warnings_in_json
from tunery.formats.toml_reader import load_toml, warnings_in_toml
from tunery.formats.typos import warnings_in
from tunery.formats.yaml_nodes import Node
from tunery.formats.yaml_reader import parse_yaml
from tunery.model.errors import InputError, Key, nearest
from tunery.model.values import Json

_PREAMBLE = re.compile(r"(?:\s++|#.*+)*+")
# How a text begins in JSON and in TOML. These decide the format if the suffix doesn't.
_JSON = re.compile(r'/[/*]|\{\s*["}/]')
_TOML = re.compile(r"""\[\[?[\w.\-"' ]+\]|[\w.\-"' \t]+=""")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_MAX_WARNINGS = 5


class Format(StrEnum):
    YAML = "yaml"
    JSON = "json"
    TOML = "toml"


_BY_SUFFIX = {
    ".yaml": Format.YAML,
    ".yml": Format.YAML,
    ".json": Format.JSON,
    ".jsonc": Format.JSON,
    ".toml": Format.TOML,
}


_EXAMPLES = {
    Format.YAML: "`name: value`, one to a line",
    Format.JSON: '`{"name": value}`',
    Format.TOML: "`name = value`, one to a line",
}


@dataclass(frozen=True)
class SourceText:
    """A file's decoded text and its format."""

    text: str
    format: Format

    @classmethod
    def read(cls, path: Path) -> "SourceText":
        """Read a file. Its suffix decides the format, or else its first line of content does."""
        text, suffix = read_text(path), path.suffix.lower()
        _, opening = _first_content(text)
        if suffix in (".py", ".ipynb"):
            raise LineError(
                "this is a Python script, not a YAML, JSON or TOML file. To tune a script, write "
                f"a sweep file that names it, as in `command: python {path.stem}.py --lr {{lr}}`."
            )
        kind = _BY_SUFFIX.get(suffix) or _format_of(opening)
        check_node_count(text, is_json=kind is Format.JSON)
        return cls(text, kind)

    def require_settings(self, data: Json) -> dict[str, Json]:
        """Return `data`, which was parsed from this text. Raise an error if it is not a mapping."""
        fix = f"Write settings as {_EXAMPLES[self.format]}."
        line, opening = _first_content(self.text)
        if data is None or not opening:
            raise LineError(f"the file is empty. {fix}")
        if isinstance(data, dict):
            return data
        found = "a list" if isinstance(data, list) else f"just {excerpt(opening)}"
        raise LineError(f"the file holds {found}, not a mapping of settings. {fix}", line)


def _first_content(text: str) -> tuple[int, str]:
    """Skip blank lines and comments. Return the next line's number, and the text from there."""
    start = _PREAMBLE.sub("", text, count=1)
    return line_at(text, len(text) - len(start)), start[:200]


def _format_of(opening: str) -> Format:
    if _JSON.match(opening):
        return Format.JSON
    return Format.TOML if _TOML.match(opening) else Format.YAML


def read_text(path: Path) -> str:
    """Return the file's text, with no byte-order mark and with a line feed ending each line."""
    content = _read_bytes(path)
    if len(content) > MAX_BYTES:
        raise too_large()
    text = _decode(content)
    if control := _CONTROL.search(text):
        raise LineError(
            f"the line holds the control character U+{ord(control[0]):04X}. "
            "Remove it, and save the file as UTF-8.",
            line_at(text, control.start()),
        )
    return text


def _read_bytes(path: Path) -> bytes:
    """Read at most one byte more than the limit, and explain any failure."""
    try:
        # Open without blocking, or a pipe that nobody writes to would wait forever.
        with open(path, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            return file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise LineError(f"there is no such file. {_suggest_file(path)}") from None
    except IsADirectoryError:
        raise LineError("this is a folder. Name a YAML, JSON or TOML file.") from None
    except OSError as error:
        raise LineError(
            f"the file can't be read ({error.strerror}). Check its path and its permissions."
        ) from None
    except ValueError:
        raise LineError("no file can have this name. Check the path.") from None


def _suggest_file(path: Path) -> str:
    """Return advice for a missing file, naming a similar one if there is one."""
    try:
        match = nearest(path.name, sorted(set(os.listdir(path.parent)) - {path.name}))
    except OSError:
        return f"Check the path: there is no folder {path.parent} to look in."
    return f"Did you mean {path.with_name(match)}?" if match else "Check the path."


def _decode(content: bytes) -> str:
    """Decode UTF-8 or UTF-16. For other bytes, raise an error that names their line."""
    try:
        return _normalize(content.decode(json.detect_encoding(content)))
    except UnicodeDecodeError as error:
        before = _normalize(error.object[: error.start].decode(error.encoding))
        raise LineError(
            "this line is not UTF-8 or UTF-16 text. Save the file as UTF-8.",
            line_at(before, len(before)),
        ) from None


def _normalize(text: str) -> str:
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@dataclass(frozen=True)
class Document:
    """A parsed file of settings. `yaml_tree` is None unless the file is YAML."""

    path: Path
    data: dict[str, Json]
    _lines: Lines = field(repr=False)
    yaml_tree: Node | None = field(default=None, repr=False)
    warnings: list[LineError] = field(default_factory=list, repr=False)
    """Possible typos. They are valid, and are read as they are written."""

    def line(self, key: Key) -> int | None:
        """Return the line of the deepest part of `key` that the file has, or else None."""
        while key and key not in self._lines:
            key = key[:-1]
        return self._lines.get(key)

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Add the file, line and key to the message of an `InputError` raised in the block."""
        try:
            yield
        except InputError as error:
            error.message = f"{file_and_line(self.path, self.line(error.key))}: {error}"
            error.args, error.key = (error.message,), ()
            raise


def read_document(path: Path) -> Document:
    """Read a file of settings. An `InputError` names the file, the line, the cause and the fix."""
    with in_file(path):
        source = SourceText.read(path)
        if source.format is Format.YAML:
            data, lines, tree = parse_yaml(source.text)
            warnings = list(islice(warnings_in(tree, source.text), _MAX_WARNINGS)) if tree else []
        elif source.format is Format.JSON:
            data, lines = load_json(source.text)
            tree, warnings = None, warnings_in_json(source.text)
        else:
            data, lines = load_toml(source.text)
            tree, warnings = None, warnings_in_toml(source.text)
        return Document(path, source.require_settings(data), lines, tree, warnings)
