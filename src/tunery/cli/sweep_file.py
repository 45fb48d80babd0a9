"""Reading the sweep file and the flags of `run`, `plan` and `convert`.

A file in another tool's format is translated first. Errors are made to name the flag or the line
that caused them.
"""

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
    """A sweep file's data in the native format, and the flags that override it."""

    path: Path
    data: dict[str, Json]
    flags: dict[str, Json]
    is_translated: bool

    def interpreted(self) -> SweepFile:
        """Parse the data and the flags into a target, a space and options."""
        may_lack_target = self.is_translated or "command" in self.data
        return parse_sweep_file(self.data, self.path, self.flags, needs_target=not may_lack_target)


@contextmanager
def open_sweep_file(arguments: Namespace) -> Iterator[NativeSource]:
    """Read the sweep that the command line describes, as a file, flags or one line.

    An `InputError` raised in the block names the flag or the line that it came from.
    """
    flags = settings_from(arguments)
    if arguments.passed_on:
        opened = _open_line(arguments.passed_on, flags, arguments.name)
    elif arguments.file is None:
        opened = _open_flags(flags)
    else:
        opened = _open_file(arguments.file, flags)
    with opened as source:
        yield source


@contextmanager
def _open_line(words: list[str], flags: dict[str, Json], command: str) -> Iterator[NativeSource]:
    """Yield the sweep of a command with `tune:` values. `command` is Tunery's, such as `run`."""
    from tunery.cli.one_line import folder_for, read_line  # A sweep file need not wait for it.

    line = read_line(words, flags, needs_parameters=command != "check")
    data = {"command": line.command, "space": line.space, "max_steps": "auto"}
    if isinstance(flags.get("space"), dict):
        data["space"] = line.space | flags.pop("space")
    # The folder of a converted file follows from that file's name.
    if command != "convert" and "path" not in flags:
        data["path"] = folder_for(data, flags)
    try:
        yield NativeSource(Path("sweep"), data, flags, is_translated=False)
    except InputError as error:
        if error.key[:1] == ("space",) and error.key[1:] and error.key[1] in line.written:
            error.key = (line.written[str(error.key[1])],)
        _point_at_flag(error, flags)
        raise


@contextmanager
def _open_flags(flags: dict[str, Json]) -> Iterator[NativeSource]:
    """Yield a source that has flags but no file."""
    try:
        yield NativeSource(Path("sweep"), {}, flags, is_translated=False)
    except InputError as error:
        _point_at_flag(error, flags)
        raise


@contextmanager
def _open_file(name: str, flags: dict[str, Json]) -> Iterator[NativeSource]:
    """Read and translate the file `name`, print its warnings, and yield it with the flags."""
    document = read_document(path := Path(name))
    for warning in document.warnings:
        write([printable(f"warning: {file_and_line(path, warning.line)}: {warning}")], sys.stderr)
    with document.locating():
        translation = translate(document, flags)
    if translation is None:
        source = NativeSource(path, document.data, flags, is_translated=False)
    else:
        _print_warnings(translation, document)
        others = {name: value for name, value in flags.items() if name not in translation.taken}
        source = NativeSource(path, translation.data, others, is_translated=True)
    try:
        yield source
    except InputError as error:
        if not _point_at_flag(error, flags) and not isinstance(error, FolderError):
            key = error.key
            error.key = translation.origin(key) if translation else as_written(key, document.data)
            with document.locating():
                raise
        raise


def _point_at_flag(error: InputError, flags: dict[str, Json]) -> bool:
    """If a flag caused `error`, make the error name that flag and return True."""
    if is_from_flag := bool(error.key) and error.key[0] in flags:
        error.key = (flag_of(str(error.key[0])), *error.key[1:])
    return is_from_flag


def _print_warnings(translation: Translation, document: Document) -> None:
    """Print a translation's warnings, each with its line in the original file."""
    for warning in translation.warnings:
        where = file_and_line(document.path, document.line(warning.key))
        write([printable(f"warning: {where}: {warning}")], sys.stderr)
