"""The flags of `run`, `plan` and `convert`, which are made from the options."""

import argparse
from collections.abc import Container, Iterator
from typing import Any

from tunery.model.errors import under
from tunery.model.options import GOALS, OPTIONS
from tunery.model.values import Json

_TARGET_FLAGS = {
    "function": "TARGET: file.py:name or package.module:name",
    "command": "TEXT: the program to run, with placeholders",
    "space": "MAPPING: the parameters",
    "shell": "run the command with /bin/sh",
    "env": "MAPPING: variables to add to the command's environment",
    "args": "STYLE: how {args} is written, such as flags or hydra",
    "base_config": "FILE: the config that {trial.config} is a patched copy of",
    "metrics": "MAPPING: a regex or a file for each metric",
    "step_metric": "METRIC: the metric that counts steps",
    "checkpoints": "GLOB: what the script saves by itself in {trial.dir}",
    "own_folders": "FOLDER: one that the script writes by a fixed path, to be each trial's own",
    "capture": "LIBRARY: a tracking library, such as wandb, whose calls go to the sweep",
}
# Any other value is read as it would be in a YAML file.
_TAKEN_AS_TEXT = {"TARGET", "TEXT", "STYLE", "FILE", "METRIC", "GLOB", "DIR", "MODE", "TIME"}
_TAKEN_AS_TEXT |= {"URL", "ADDRESS"}


class _AddObjective(argparse.Action):
    """Both flags fill one list, since the first objective as written is the score."""

    def __call__(self, _: object, found: argparse.Namespace, metric: Any, flag: Any = None) -> None:
        found.objectives = [*found.objectives, (self.dest, metric)]


def add_to(command: argparse.ArgumentParser) -> None:
    flags = command.add_argument_group("flags that overrule the file's keys")
    command.set_defaults(objectives=[])
    for name, placeholder, about in _sweep_flags():
        if name in GOALS:
            flags.add_argument(flag_of(name), action=_AddObjective, metavar=placeholder, help=about)
        elif name == "warm_start":
            flags.add_argument(flag_of(name), action="append", metavar=placeholder, help=about)
        elif placeholder:
            flags.add_argument(flag_of(name), metavar=placeholder, help=about)
        else:
            flags.add_argument(flag_of(name), action=argparse.BooleanOptionalAction, help=about)


def settings_from(arguments: argparse.Namespace) -> dict[str, Json]:
    """The flags that were given, as the keys of a sweep file."""
    settings: dict[str, Json] = {}
    for goal, metric in arguments.objectives:
        is_list = metric.startswith("[") and metric.endswith("]")
        given = _as_in_yaml(goal, metric) if is_list else metric
        settings.setdefault(goal, []).extend(given if isinstance(given, list) else [given])
    for name, placeholder, _ in _sweep_flags():
        value = getattr(arguments, name)
        if placeholder and placeholder not in _TAKEN_AS_TEXT and value is not None:
            value = _as_in_yaml(name, value)
        if value is not None:
            settings[name] = value
    return settings


def _as_in_yaml(name: str, text: str) -> Json:
    from tunery.formats.yaml_reader import parse_value

    with under(flag_of(name)):
        return parse_value(text)


def flags_given(arguments: argparse.Namespace, leaving_out: Container[str | None]) -> list[str]:
    """As they would be typed again."""
    words = [word for goal, metric in arguments.objectives for word in (flag_of(goal), metric)]
    for name, _, _ in _sweep_flags():
        if (value := getattr(arguments, name)) is not None and name not in leaving_out:
            flag = flag_of(name if value is not False else f"no_{name}")
            for each in value if isinstance(value, list) else [value]:
                words += [flag] if isinstance(each, bool) else [flag, each]
    return words


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def split_help(about: str) -> tuple[str | None, str]:
    """The word for a flag's value, which is None for a switch, and the help itself."""
    placeholder, _, rest = about.partition(": ")
    return (placeholder, rest) if placeholder.isupper() else (None, about)


def _sweep_flags() -> Iterator[tuple[str, str | None, str]]:
    options = {name: option["about"] for name, option in OPTIONS.items()}
    return ((name, *split_help(about)) for name, about in (options | _TARGET_FLAGS).items())
