"""Results for other programs: strict JSON, and CSV that is safe in a spreadsheet."""

import csv
import io
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from tunery.model import layout
from tunery.model.errors import InputError
from tunery.model.values import Json

# In many locales a spreadsheet also starts a cell after a semicolon, or is set to after a tab.
_BEFORE_FORMULA = re.compile(
    r'\A(?=[\t\r\n])|(?:\A|(?<=[;\t]))(?=[ "]*+[=+@\uff1d\uff0b\uff20\uff0d-])'
)

_SQLITE = b"SQLite format 3\0"
_OWN = (layout.RECORD_COPY, layout.LOCK, layout.TOKEN, layout.TRIALS, layout.EARLIER)


def print_json(value: object) -> None:
    """NaN and infinity become null."""
    print_bytes(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")


def print_csv(columns: Mapping[str, Sequence[Json]]) -> None:
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    print_bytes("".join(map(_line, rows)).encode(errors="replace"))


def _line(row: Sequence[Json]) -> str:
    text = io.StringIO()
    # With this ending it quotes a lone carriage return too, which would otherwise start a row.
    csv.writer(text, lineterminator="\r\n").writerow(map(_cell, row))
    return text.getvalue().removesuffix("\r\n") + "\n"


def print_bytes(data: bytes) -> None:
    """So that the text is UTF-8, whatever the locale."""
    sys.stdout.buffer.write(data)
    sys.stdout.flush()


def _cell(value: Json) -> Json:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return _BEFORE_FORMULA.sub("'", value) if isinstance(value, str) else value


def write_file(name: str, data: bytes) -> None:
    file = Path(os.path.expanduser(name))
    try:
        if _is_database(file) or _belongs_to_a_sweep(Path(os.path.realpath(file))):
            raise InputError(
                f"{name} is a database, or one of a sweep's own files. Give another name.", ("-o",)
            )
        file.write_bytes(data)
    except OSError as error:
        raise InputError(
            f"{name} can't be written: {error.strerror}. Name a file in a folder that exists and "
            "that you may write to.",
            ("-o",),
        ) from None


def _is_database(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return opened.read(len(_SQLITE)) == _SQLITE


def _belongs_to_a_sweep(file: Path) -> bool:
    """SQLite's journals are named after the record."""
    from tunery.record.folder import has_record  # Only the commands that take -o need this.

    return file.name.startswith(layout.RECORD) or any(
        path.name in _OWN and has_record(path.parent) for path in (file, *file.parents)
    )
