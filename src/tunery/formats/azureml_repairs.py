"""Edits to an Azure ML trial's script, without which it would run amiss and not say so."""

import re

from tunery.command.shell import assignments, program_of, script_place, simple_commands
from tunery.model.errors import InputError

_NEW_IMPORT_PATH = re.compile(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)")


def join_flag_lines(script: str) -> str:
    """YAML's `>` keeps the break before a line that is indented further, which ends a command."""
    commands = simple_commands(script)
    if "case" in map(program_of, commands):  # Its patterns may begin with `-`.
        return script
    ends = {words[-1].end for words in commands}
    for first, *_ in reversed(commands):
        before = script[: first.start].rstrip()
        if script[first.start] != "-" or "\n" not in script[len(before) : first.start]:
            continue
        if len(before) not in ends:
            raise InputError(
                "a line that starts with `-` would run as a command of its own. Put it straight "
                "after the command that it belongs to, with no comment between."
            )
        script = f"{before} {script[first.start :]}"
    return script


def keep_import_path(script: str) -> str:
    """MLflow's calls are captured through PYTHONPATH, so what it holds must stay."""
    found = []
    for words in simple_commands(script):
        found += [_NEW_IMPORT_PATH.match(script, word.start) for word in assignments(words)]
        argv = [word for word in words if word.role in ("program", "argument")]
        if place := script_place([word.text for word in argv]):
            found += _NEW_IMPORT_PATH.finditer(script, argv[place].start, argv[place].end)
    for end in sorted({match.end() for match in found if match}, reverse=True):
        script = f'{script[:end]}"$PYTHONPATH":{script[end:]}'
    return script
