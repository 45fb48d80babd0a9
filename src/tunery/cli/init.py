"""`tunery init`, which prints a sweep file from a script's own arguments."""

import sys
from argparse import Namespace

from tunery.cli.output import print_bytes
from tunery.display.text import printable, write
from tunery.model.errors import under
from tunery.model.units import parse_duration
from tunery.scaffold.draft import draft_sweep
from tunery.scaffold.layout import sweep_text


def init(arguments: Namespace) -> int:
    """Print the sweep file to stdout, and hints to stderr."""
    with under("--timeout"):
        timeout = parse_duration(arguments.timeout)
    draft = draft_sweep(arguments.script, arguments.passed_on, arguments.objectives, timeout)
    print_bytes(sweep_text(draft).encode(errors="replace"))
    write([printable(f"note: {note}") for note in draft.notes], sys.stderr)
    return 0
