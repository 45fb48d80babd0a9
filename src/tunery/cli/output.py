"""Results for other programs: strict JSON, and CSV that is safe in a spreadsheet."""

import csv
import io
import json
import sys
from collections.abc import Sequence

import msgspec

from tunery.model.values import Json

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def print_json(value: object) -> None:
    """NaN and infinity become null."""
    _print(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")


def print_csv(rows: Sequence[dict[str, Json]], first_columns: Sequence[str]) -> None:
    names = dict.fromkeys([*first_columns, *(name for row in rows for name in row)])
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(names)
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    _print(text.getvalue().encode(errors="replace"))


def _print(data: bytes) -> None:
    """As UTF-8, whatever the locale."""
    sys.stdout.buffer.write(data)
    sys.stdout.flush()


def _cell(value: Json) -> Json:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
