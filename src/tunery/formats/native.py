"""Parsing the data of Tunery's own sweep files into a target, a space and options."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from tunery.command.command import Command
from tunery.model import layout
from tunery.model.errors import InputError, Key, unknown
from tunery.model.options import OPTIONS, Options
from tunery.model.values import Json
from tunery.space.notation import parse_space

COMMAND_KEYS = tuple(field.name for field in fields(Command))
PATH_KEYS = {"directory", "path", "warm_start"}
"""The keys whose paths start from the file's folder, or in a flag from the working directory."""
_KEYS = ("function", "space", "directory", *COMMAND_KEYS, *OPTIONS)
# A flag for either key of a pair overrides both keys in the file.
_EXCLUSIVE_KEYS = ({"minimize", "maximize"}, {"command", "function"})


@dataclass(frozen=True)
class SweepFile:
    """A parsed sweep file. Its relative paths start from `directory`."""

    target: Command | str | None
    """None if another tool's file names nothing to run, or `command` is null."""
    space: dict[str, object] | None
    """None if the target gets all its values from `tn.suggest`."""
    options: Options
    directory: Path

    @property
    def runnable(self) -> Command | str:
        """The target. Reading this raises an error if the file has none."""
        if self.target is None:
            raise InputError(
                "the file names nothing to run. Add a flag such as "
                "--command 'python train.py {args}'."
            )
        return self.target


def without_overridden(data: Mapping[str, Json], flags: Mapping[str, Json]) -> dict[str, Json]:
    """Return the file's settings, without nulls and without those that conflict with a flag."""
    overridden = {key for pair in _EXCLUSIVE_KEYS if pair & flags.keys() for key in pair}
    return {
        key: value for key, value in data.items() if key not in overridden and value is not None
    }


def parse_sweep_file(
    data: Mapping[str, Json], file: Path, flags: Mapping[str, Json], needs_target: bool = True
) -> SweepFile:
    """Parse a file's data, with the command line's `flags` overriding it.

    If `needs_target` is False, the file may have neither a `command` nor a `function`.
    """
    for key in data:
        if key not in _KEYS:
            raise InputError(unknown("key", key, _KEYS), (key,))
    directory = Path(os.path.abspath(file)).parent
    settings = without_overridden(data, flags)
    settings.setdefault("path", f"{layout.RUNS}/{file.stem}")
    for key in settings.keys() & PATH_KEYS:
        settings[key] = _from_directory(directory, settings[key])
    settings |= flags
    if isinstance(settings.get("scheduler"), Mapping):
        start = Path() if "scheduler" in flags else directory
        settings["scheduler"] = _scheduler(settings["scheduler"], start)
    has_space = "space" in settings
    if not (has_space or "command" in settings or "function" in settings):
        raise InputError("there is no `space`. Add one, such as `space: {lr: [0.01, 0.1]}`.")
    options = Options.parse({key: settings[key] for key in settings if key in OPTIONS})
    has_target = needs_target or "command" in settings or "function" in settings
    target = _target(settings) if has_target else None
    if "directory" in settings:
        directory = _existing_folder(settings["directory"])
    return SweepFile(
        target, parse_space(settings["space"]) if has_space else None, options, directory
    )


def _existing_folder(path: Json) -> Path:
    """Check the `directory` key, and return it as an absolute path."""
    if not isinstance(path, str) or not os.path.isdir(path):
        raise InputError(
            f"{path!r} is not a folder. Name the folder in which trials are to run.", ("directory",)
        )
    return Path(os.path.abspath(path))


def as_written(key: Key, data: Json) -> Key:
    """Return a key as the file has it, with the `group` levels that parameter names leave out."""
    if not key or not isinstance(data, Mapping):
        return key
    if key[0] not in data and isinstance(members := data.get("group"), Mapping):
        return ("group", *as_written(key, members)) if key[0] in members else key
    return (key[0], *as_written(key[1:], data.get(key[0])))


def _from_directory(directory: Path, path: Json) -> Json:
    """Resolve a path that a file gives, or each of a list of them."""
    if isinstance(path, list):
        return [_from_directory(directory, each) for each in path]
    is_path = isinstance(path, str) and path and "://" not in path
    return str(directory / os.path.expanduser(path)) if is_path else path


def _scheduler(written: Mapping[str, Json], directory: Path) -> dict[str, Json]:
    """Parse the parameters and resolve the path that a scheduler's arguments may hold."""
    scheduler = dict(written)
    if isinstance(mutations := scheduler.get("hyperparam_mutations"), Mapping):
        try:
            scheduler["hyperparam_mutations"] = parse_space(mutations)
        except InputError as error:
            error.key = ("scheduler", "hyperparam_mutations", *error.key[1:])
            raise
    if isinstance(schedule := scheduler.get("schedule"), str):
        scheduler["schedule"] = str(directory / os.path.expanduser(schedule))
    return scheduler


def _target(settings: Mapping[str, Json]) -> Command | str:
    """Return the `Command` or the function's reference. The settings must have exactly one."""
    for_command = {key: settings[key] for key in COMMAND_KEYS if key in settings}
    if "function" not in settings:
        if "command" not in settings:
            raise InputError(
                "there is nothing to run. Add `command: python train.py {args}` or "
                "`function: train.py:train`."
            )
        return Command(**for_command)
    if key := next(iter(for_command), None):
        fix = "Keep one of them." if key == "command" else "It is only for a `command`; remove it."
        raise InputError(f"this sweep runs a `function`. {fix}", (key,))
    if not isinstance(function := settings["function"], str):
        raise InputError("must be text, such as train.py:train.", ("function",))
    return function
