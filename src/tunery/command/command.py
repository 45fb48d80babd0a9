"""A program to run as a trial."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from pathlib import PurePosixPath

from tunery.command.arguments import STYLES
from tunery.command.braces import check_passable
from tunery.command.shell import simple_commands
from tunery.command.words import split_words
from tunery.model.errors import InputError, under, unknown

_Path = str | os.PathLike[str]
# Each has a module in `worker.standins`.
CAPTURED = ("wandb", "mlflow")
# A space that doesn't break; and a curly quote or a dash where a word begins.
_PASTED = re.compile(r"\xa0| [\u2018\u201c]| [\u2013\u2014](?=\w)")
_METRIC_OPTIONS = ("regex", "file")


@dataclass(frozen=True, init=False, repr=False)
class Command:
    """A program to run once for each trial, with the trial's values in its placeholders.

    >>> Command("python train.py --lr {lr}", step_metric="epoch")
    Command('python train.py --lr {lr}', step_metric='epoch')

    Args:
        command: A list of words, or a string that is split as a POSIX shell would split it.
        shell: Run the string in a shell. Values are quoted, and a pipeline fails if any part does.
        env: Variables to add to the environment. Their values may hold placeholders.
        args: How `{args}` is written. By default it is `--name=value`; `"flags"` passes true as
            `--name` and leaves out false and null; `"hydra"` gives `name=value`. Those
            that begin with `"wandb"` are W&B's macros.
        base_config: A config file, of which `{trial.config}` is a patched copy.
        metrics: For each metric in a form of its own, a `regex` with one group around the number,
            a `file` to read instead of the output, or both. A string alone is a `regex`.
        step_metric: The metric that counts steps. By default a step is one evaluation.
        checkpoints: A glob for the checkpoints that the script saves by itself in `{trial.dir}`.
        capture: A tracking library, such as `"wandb"`, or several. The script's calls to it then
            go to the sweep, and nowhere else.
        own_folders: Folders that the script writes by a fixed, relative path, such as `"outputs"`.
            For each trial they lead to a folder of the same name in `{trial.dir}`.
    """

    command: str | tuple[str, ...]
    shell: bool
    env: dict[str, str]
    args: str | None
    base_config: str | None
    metrics: dict[str, dict[str, str]]
    step_metric: str | None
    checkpoints: str | None
    capture: tuple[str, ...]
    own_folders: tuple[str, ...]

    def __init__(
        self,
        command: _Path | Sequence[_Path | float],
        *,
        shell: bool = False,
        env: Mapping[str, _Path | float] | None = None,
        args: str | None = None,
        base_config: _Path | None = None,
        metrics: Mapping[str, str | Mapping[str, _Path]] | None = None,
        step_metric: str | None = None,
        checkpoints: _Path | None = None,
        capture: str | Sequence[str] | None = None,
        own_folders: _Path | Sequence[_Path] | None = None,
    ) -> None:
        if not isinstance(shell, bool):
            raise InputError(f"{shell!r} is neither true nor false. Give one of them.", ("shell",))
        settings = (
            ("command", command, _script if shell else _words),
            ("shell", shell, bool),
            ("env", env, _env),
            ("args", args, _args_style),
            ("base_config", base_config, _base_config),
            ("metrics", metrics, _metrics),
            ("step_metric", step_metric, _step_metric),
            ("checkpoints", checkpoints, _checkpoints),
            ("capture", capture, _capture),
            ("own_folders", own_folders, _own_folders),
        )
        for name, given, normalised in settings:
            with under(name):
                object.__setattr__(self, name, normalised(given))

    def __hash__(self) -> int:
        return hash((self.command, self.shell))

    def __repr__(self) -> str:
        options = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        options["env"] = dict.fromkeys(self.env, "...")  # The values may be secrets.
        shown = [f"{name}={value!r}" for name, value in options.items() if value]
        return f"Command({', '.join([repr(self.command), *shown])})"


def _script(given: object) -> str:
    if not isinstance(given, str):
        raise InputError("with `shell: true` the command must be one string. Write it as one.")
    check_passable("the command", given)
    if not simple_commands(given):
        raise _no_program()
    return given


def _words(given: object) -> str | tuple[str, ...]:
    if isinstance(given, str):
        check_passable("the command", given)
        if pasted := _PASTED.search(given):
            raise InputError(
                f"it has the character {pasted[0].strip(' ')!a}, as text pasted from a page does. "
                "Type a plain space, quote or hyphen there; if it is meant, give a list of words."
            )
        if not any(split_words(given)[:1]):
            raise _no_program()
        return given
    if isinstance(given, os.PathLike):
        given = [given]
    if not isinstance(given, list | tuple):
        raise _not("a string or a list of words", given, "python train.py --lr {lr}")
    words = []
    for position, word in enumerate(given):
        with under(position):
            if isinstance(word, bool):  # YAML's `true` would silently become `True`.
                raise InputError(f"{word} is not text. Put it in quotes, as the program spells it.")
            words.append(_scalar(word))
    if not any(words[:1]):
        raise _no_program()
    return tuple(words)


def _env(given: object) -> dict[str, str]:
    env = {}
    for name, value in _named(given, "{WANDB_MODE: offline}").items():
        with under(name):
            if "=" in name:
                raise InputError("a variable's name cannot hold `=`. Write it as NAME: value.")
            env[name] = _scalar(value)
    return env


def _args_style(given: object) -> object:
    if given is not None and given not in STYLES:
        if not isinstance(given, str):
            raise InputError("it must be flags or hydra. Put the arguments in `command` itself.")
        raise InputError(unknown("style", given, STYLES))
    return given


def _base_config(given: object) -> str | None:
    return None if given is None else _text(given, "a file's path", "config.yaml")


def _step_metric(given: object) -> str | None:
    return None if given is None else _text(given, "a metric's name", "epoch")


def _checkpoints(given: object) -> str | None:
    if given is None:
        return None
    glob = _text(given, "a glob", "checkpoint-*")
    path = PurePosixPath(glob)
    if path.is_absolute() or ".." in path.parts or not path.parts or "{trial." in glob:
        raise InputError(
            f"{glob!r} is not a plain glob within the trial's own folder. Have the script save "
            'in {trial.dir}, and give the rest of the path, such as "checkpoint-*".'
        )
    return glob


def _capture(given: object) -> tuple[str, ...]:
    libraries = given if isinstance(given, list | tuple) else [] if given is None else [given]
    for library in libraries:
        if library not in CAPTURED:
            raise InputError(unknown("library", str(library), CAPTURED))
    return tuple(dict.fromkeys(map(str, libraries)))


def _own_folders(given: object) -> tuple[str, ...]:
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    folders = [os.path.normpath(_text(each, "a folder's path", "outputs")) for each in listed]
    names = [PurePosixPath(folder).name for folder in folders]
    for folder, name in zip(folders, names, strict=True):
        if name in ("", "..") or names.count(name) > 1:
            raise InputError(
                f"{folder!r} has no name of its own to have in {{trial.dir}}. Give folders whose "
                "last names differ, as in `[outputs, logs]`."
            )
    return tuple(folders)


def _metrics(given: object) -> dict[str, dict[str, str]]:
    metrics = {}
    for name, source in _named(given, "{loss: {regex: 'loss is (\\S+)'}}").items():
        with under(name):
            metrics[name] = _metric_source(source)
    return metrics


def _metric_source(given: object) -> dict[str, str]:
    if isinstance(given, str):
        given = {"regex": given}
    if not isinstance(given, Mapping) or not given:
        raise InputError("it does not say how to read the metric. Give a regex, a file or both.")
    source = {}
    for option, value in given.items():
        with under(str(option)):
            if option not in _METRIC_OPTIONS:
                raise InputError(unknown("key", str(option), _METRIC_OPTIONS))
            is_regex = option == "regex"
            source[option] = _regex(value) if is_regex else _text(value, "a path", "train.log")
    return source


def _regex(given: object) -> str:
    pattern = _text(given, "a regular expression", r"loss is (\S+)")
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"it is not a regular expression: {error}. Put a backslash before each bracket or "
            "other special character that is plain text."
        ) from None
    if groups != 1:
        raise InputError(
            f"it has {groups} groups, but needs exactly one, around the number, as in "
            r"`loss is (\S+)`. Write any other as (?:...)."
        )
    return pattern


def _named(given: object, example: str) -> Mapping[str, object]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise _not("a mapping", given, example)
    for name in given:
        if not isinstance(name, str) or not name:
            raise InputError(f"{name!r} is not a name. Use text, as in `{example}`.")
        check_passable(f"the name {name!r}", name)
    return given


def _scalar(given: object) -> str:
    if isinstance(given, Mapping):  # What YAML makes of a bare {lr}.
        raise InputError('it is a mapping, not text. Put a placeholder in quotes, as in "{lr}".')
    if isinstance(given, os.PathLike):
        given = os.fsdecode(given)
    if not isinstance(given, str | Real):
        raise InputError(f"it must be text or a number, not {_kind(given)}. Put it in quotes.")
    text = str(given)
    check_passable("it", text)
    return text


def _text(given: object, expected: str, example: str) -> str:
    if not isinstance(given, str | os.PathLike) or not given:
        raise _not(expected, given, example)
    return _scalar(given)


def _not(expected: str, given: object, example: str) -> InputError:
    return InputError(f"it must be {expected}, not {_kind(given)}. Write it like `{example}`.")


def _kind(given: object) -> str:
    """Describes a value without showing it, since it may be a secret."""
    if given is None or (isinstance(given, str) and not given):
        return "empty"
    return f"a value of type {type(given).__name__}"


def _no_program() -> InputError:
    return InputError("it names no program. Write it like `python train.py --lr {lr}`.")
