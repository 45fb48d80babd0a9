"""`tunery convert`."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path

from tunery.cli.output import print_bytes
from tunery.cli.sweep_file import NativeSource, open_sweep_file
from tunery.command.command import Command
from tunery.display.text import printable, write
from tunery.formats.native import COMMAND_KEYS, without_overridden
from tunery.formats.yaml_writer import write_sweep
from tunery.model.options import GOALS
from tunery.model.secrets import MASK, Redactor, is_secret, secrets_in
from tunery.model.values import Json
from tunery.runtime.plan import Plan
from tunery.targets.commands import check_command

_FIRST = ("function", *COMMAND_KEYS, "space")
# A parameter such as `pad_token` has the name of a secret, but not the looks.
_KEY_LIKE = re.compile(r"(?=.*\d)[\w+/=.~-]{16,}")
# A placeholder or a shell variable only says where a secret is.
_REFERENCE = re.compile(r"\$?\{[\w.-]+\}|\$[A-Z_][A-Z0-9_]*")


def convert(arguments: Namespace) -> int:
    with open_sweep_file(arguments) as source:
        file = source.interpreted()
        space = Plan(file.space, file.options, file.directory).space
        secrets = set()
        if isinstance(file.target, Command):
            secrets = check_command(file.target, space, file.options).secrets
    data = _settings(source, file.directory)
    # Null says that the command is to come from a flag.
    shown, notes = _without_secrets(data if file.target else {"command": None, **data}, secrets)
    write([printable(f"warning: {note}") for note in notes], sys.stderr)
    text = "".join(f"# {printable(note)}\n" for note in notes) + write_sweep(shown)
    print_bytes(text.encode())
    return 0


def _settings(source: NativeSource, directory: Path) -> dict[str, Json]:
    flags = dict(source.flags)
    for key in flags.keys() & {"path", "warm_start"}:
        flags[key] = _seen_from(directory, flags[key])
    for key in flags.keys() & {*GOALS, "warm_start"}:
        flags[key] = flags[key] if flags[key][1:] else flags[key][0]
    if isinstance(scheduler := flags.get("scheduler"), dict) and "schedule" in scheduler:
        flags["scheduler"] = scheduler | {"schedule": _seen_from(directory, scheduler["schedule"])}
    settings = without_overridden(source.data, flags) | flags
    return {key: settings[key] for key in _FIRST if key in settings} | settings


def _seen_from(directory: Path, path: Json) -> Json:
    """A flag's path starts from the working directory, and a file's from its own."""
    if isinstance(path, list):
        return [_seen_from(directory, each) for each in path]
    is_relative = isinstance(path, str) and not path.startswith(("/", "~")) and "://" not in path
    return os.path.relpath(path, directory) if is_relative else path


def _without_secrets(data: dict[str, Json], known: set[str]) -> tuple[dict[str, Json], list[str]]:
    """The data to show, and what the user must do to make up for what it lacks."""
    variables = data.get("env") or {}
    found = known | set(_secrets_under("", data))
    hidden = Redactor(secret for secret in found if not _REFERENCE.fullmatch(secret))
    # The command inherits the environment, so these can come from there.
    left_out = [
        name
        for name, value in variables.items()
        if "{" not in str(value) and (is_secret(name) or hidden.value(value) != value)
    ]
    notes = [
        f"{name} is a secret, and is left out. Set it in the environment." for name in left_out
    ]
    if left_out:
        data = data | {"env": {name: v for name, v in variables.items() if name not in left_out}}
    shown = hidden.value(data)
    if places := [key for key in data if shown[key] != data[key] and MASK in str(shown[key])]:
        notes.append(f"{MASK} stands for a secret in {', '.join(places)}. Put it back.")
    return shown, notes


def _secrets_under(name: str, value: Json) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _secrets_under(name if key in ("value", "choice") else key, member)
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_under(name, item)
    elif isinstance(value, str):
        yield from secrets_in({name if _KEY_LIKE.fullmatch(value) else "": value})
