"""Runs `tunery explain`, which says what a sweep found, and can write the sweep to run next."""

import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

from tunery.analysis import explanation
from tunery.cli.next_sweep import NextSweep
from tunery.cli.output import print_json
from tunery.display.text import printable, write
from tunery.model.errors import InputError
from tunery.results.opening import open_sweep


def explain(arguments: Namespace) -> int:
    """Run `tunery explain`."""
    source = open_sweep(arguments.folder)
    with source.reading() as sweep_state:
        found, spec = explanation.explain(sweep_state, source.reports), sweep_state.spec
        drawn = {name: each.varies for name, each in sweep_state.discovery.names.items()}
    lines, file = [], None
    if arguments.next is not None:
        following = NextSweep(source, spec, found, drawn)
        lines = ["Next sweep", *(f"  {line}" for line in following.changes)]
        if following.needs_python:
            lines += following.python_lines()
        else:
            file = _write(arguments.next, following)
            lines += [f"  To run it: tunery run {shlex.quote(arguments.next)}"]
        write([printable(f"warning: {note}") for note in following.notes], sys.stderr)
    elif found.changes:
        command = shlex.join(["tunery", "explain", source.location, "--next", "next.yaml"])
        lines = [f"To write a sweep with better ranges: {command}"]
    if arguments.json:
        print_json(found.as_json() | {"next_file": file and str(file)})
    else:
        write([str(found), *[""] * bool(lines), *map(printable, lines)], sys.stdout)
    return 0


def _write(name: str, following: NextSweep) -> Path:
    """Write the next sweep to a new file, and return its absolute path."""
    file = Path(os.path.abspath(os.path.expanduser(name)))
    if file.suffix.lower() not in (".yaml", ".yml"):
        raise InputError("the file will hold YAML. Give a name such as next.yaml.", ("--next",))
    text = following.text(file.stem)
    try:
        with file.open("x", encoding="utf-8", errors="surrogateescape") as opened:
            opened.write(text)
    except FileExistsError:
        raise InputError(f"{name} exists. Give another name, or remove it.", ("--next",)) from None
    except OSError as error:
        raise InputError(
            f"{name} can't be written: {error.strerror}. Name a file in a folder that exists and "
            "that you may write to.",
            ("--next",),
        ) from None
    return file
