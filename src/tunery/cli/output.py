"""Writing results for other programs: strict JSON, CSV that is safe in a spreadsheet, and files."""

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

# Matches where a spreadsheet could see the start of a formula. That includes after a semicolon,
# which separates cells in many locales, and after a tab, which can be set to.
_BEFORE_FORMULA = re.compile(
    r'\A(?=[\t\r\n])|(?:\A|(?<=[;\t]))(?=[ "]*+[=+@\uff1d\uff0b\uff20\uff0d-])'
)

_SQLITE_HEADER = b"SQLite format 3\0"
_SWEEP_FILES = (layout.RECORD_COPY, layout.LOCK, layout.TOKEN, layout.TRIALS, layout.EARLIER)


def print_json(value: object) -> None:
    """Print `value` as strict JSON, in which NaN and infinity become null."""
    print_bytes(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")


def print_csv(columns: Mapping[str, Sequence[Json]]) -> None:
    """Print a table as CSV. `columns` maps each heading to that column's values."""
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    print_bytes("".join(map(_csv_line, rows)).encode(errors="replace"))


def _csv_line(row: Sequence[Json]) -> str:
    """Format one row as a line of CSV."""
    text = io.StringIO()
    # This terminator makes the writer quote a lone carriage return, which would start a new row.
    csv.writer(text, lineterminator="\r\n").writerow(map(_csv_cell, row))
    return text.getvalue().removesuffix("\r\n") + "\n"


def print_bytes(data: bytes) -> None:
    """Write bytes to stdout, so that the output is UTF-8 in any locale."""
    sys.stdout.buffer.write(data)
    sys.stdout.flush()


def _csv_cell(value: Json) -> Json:
    """Return a value for a CSV cell, with an apostrophe before any possible formula."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return _BEFORE_FORMULA.sub("'", value) if isinstance(value, str) else value


def write_file(name: str, data: bytes) -> None:
    """Write the file that `-o` names. Refuse to overwrite a database or a sweep's own files."""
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
        return opened.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def _belongs_to_a_sweep(file: Path) -> bool:
    """Return whether `file` is one that Tunery keeps in a sweep's folder."""
    from tunery.record.folder import has_record  # Only the commands that take -o need this.

    # The prefix also matches SQLite's journals, which are named after the record.
    return file.name.startswith(layout.RECORD) or any(
        path.name in _SWEEP_FILES and has_record(path.parent) for path in (file, *file.parents)
    )
