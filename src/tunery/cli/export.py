"""Runs `tunery export`, which writes one trial to a folder that stands without its sweep."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from tunery.display.text import format_table, printable, short_path, write
from tunery.results.export import write_export
from tunery.results.export_record import result_rows
from tunery.results.opening import absolute_folder, open_sweep


def export(arguments: Namespace) -> int:
    """Run `tunery export`: write the folder, and say what it holds."""
    source = open_sweep(arguments.folder)
    folder, record = write_export(source, absolute_folder(arguments.output), arguments.trial)
    names = [name + "/" * Path(folder, name).is_dir() for name in sorted(os.listdir(folder))]
    rows = [*result_rows(record), ["contents", printable(" ".join(names))]]
    title = f"Exported trial {record['trial']} to {printable(short_path(folder))}"
    write([title, *format_table(rows, "  ")], sys.stdout)
    write(list(map(printable, record["remarks"])), sys.stderr)
    return 0
