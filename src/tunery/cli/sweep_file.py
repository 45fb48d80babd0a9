"""Reads the sweep file that a command names, in whichever dialect it is."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tunery.cli.arguments import flag_of, settings_from
from tunery.display.text import printable, write
from tunery.formats.dialects import translate
from tunery.formats.document import Document, read_document
from tunery.formats.errors import file_and_line
from tunery.formats.native import SweepFile, as_written, parse_sweep_file
from tunery.formats.translation import Translation
from tunery.model.errors import FolderError, InputError
from tunery.model.values import Json


@dataclass(frozen=True)
class NativeSource:
    """A file's data in the native form, and the flags that overrule it."""

    path: Path
    data: dict[str, Json]
    flags: dict[str, Json]
    is_translated: bool

    def interpreted(self) -> SweepFile:
        may_lack_target = self.is_translated or "command" in self.data
        return parse_sweep_file(self.data, self.path, self.flags, needs_target=not may_lack_target)


@contextmanager
def open_sweep_file(arguments: Namespace) -> Iterator[NativeSource]:
    """An error in the block names the flag or the line that it came from."""
    flags = settings_from(arguments)
    with _flags_alone(flags) if arguments.file is None else _file(arguments.file, flags) as source:
        yield source


@contextmanager
def _flags_alone(flags: dict[str, Json]) -> Iterator[NativeSource]:
    try:
        yield NativeSource(Path("sweep"), {}, flags, is_translated=False)
    except InputError as error:
        _blame_flag(error, flags)
        raise


@contextmanager
def _file(name: str, flags: dict[str, Json]) -> Iterator[NativeSource]:
    document = read_document(path := Path(name))
    for doubt in document.warnings:
        write([printable(f"warning: {file_and_line(path, doubt.line)}: {doubt}")], sys.stderr)
    with document.locating():
        translation = translate(document, flags)
    if translation is None:
        source = NativeSource(path, document.data, flags, is_translated=False)
    else:
        _warn(translation, document)
        others = {name: value for name, value in flags.items() if name not in translation.taken}
        source = NativeSource(path, translation.data, others, is_translated=True)
    try:
        yield source
    except InputError as error:
        if not _blame_flag(error, flags) and not isinstance(error, FolderError):
            key = error.key
            error.key = translation.origin(key) if translation else as_written(key, document.data)
            with document.locating():
                raise
        raise


def _blame_flag(error: InputError, flags: dict[str, Json]) -> bool:
    if is_to_blame := bool(error.key) and error.key[0] in flags:
        error.key = (flag_of(str(error.key[0])), *error.key[1:])
    return is_to_blame


def _warn(translation: Translation, document: Document) -> None:
    for warning in translation.warnings:
        where = file_and_line(document.path, document.line(warning.key))
        write([printable(f"warning: {where}: {warning}")], sys.stderr)
