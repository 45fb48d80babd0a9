"""`tunery convert`, which prints any sweep file and its flags as one native YAML file."""

import sys
from argparse import Namespace

from tunery.cli.output import print_bytes
from tunery.cli.sweep_file import open_sweep_file
from tunery.command.command import Command
from tunery.display.text import printable, write
from tunery.formats.export import merged_settings, without_secrets
from tunery.formats.yaml_writer import write_sweep
from tunery.runtime.plan import Plan
from tunery.targets.commands import check_command


def convert(arguments: Namespace) -> int:
    """Run `tunery convert`: check a sweep file, and print it in the native format."""
    with open_sweep_file(arguments) as source:
        file = source.interpreted()
        space = Plan(file.space, file.options, file.directory).space
        secrets = set()
        if isinstance(file.target, Command):
            secrets = check_command(file.target, space, file.options).secrets
    data = merged_settings(source.data, source.flags, source.path.absolute().parent)
    # `command: null` marks a file whose command must be given with `--command`.
    shown, notes = without_secrets(data if file.target else {"command": None, **data}, secrets)
    write([printable(f"warning: {note}") for note in notes], sys.stderr)
    text = "".join(f"# {printable(note)}\n" for note in notes) + write_sweep(shown)
    print_bytes(text.encode())
    return 0
