"""The public `Command` class, which describes a program to tune, and its argument checks."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import PurePosixPath

from tunery.command.arguments import STYLES
from tunery.command.braces import check_passable
from tunery.command.shell import simple_commands
from tunery.command.words import split_words
from tunery.model.errors import InputError, under, unknown
from tunery.model.values import Json

_Path = str | os.PathLike[str]
# The libraries that `capture` accepts. Each has a module in `worker/shims/`.
CAPTURED = ("wandb", "mlflow")
# This matches a non-breaking space, or a curly quote or a dash at the start of a word.
_PASTED = re.compile(r"\xa0| [\u2018\u201c]| [\u2013\u2014](?=\w)")
_METRIC_OPTIONS = ("regex", "file")


@dataclass(frozen=True, init=False, repr=False)
class Command:
    """A program to run once for each trial, with the trial's values in its placeholders.

    Args:
        command: A list of words, or a string that is split as a POSIX shell would split it.
        shell: Run the string in a shell. Values are quoted, and a pipeline fails if any part does.
        env: Variables to add to the environment. Their values may hold placeholders.
        args: How `{args}` is written. By default it is `--name=value`. `"flags"` passes true as
            `--name`, and leaves out false and null. `"hydra"` gives `name=value`. The styles
            that begin with `"wandb"` are W&B's macros.
        base_config: A config file. `{trial.config}` is a copy of it with the trial's values.
        metrics: How to read metrics that the script prints in its own format. For each, give a
            `regex` with one group around the number, a `file` or glob to read instead of the
            output, or both. A string alone is a `regex`.
        step_metric: The metric that counts steps. By default a step is one evaluation.
        checkpoints: A glob for the checkpoints that the script saves by itself in `{trial.dir}`.
        on_resume: Arguments to add only when there is a checkpoint, such as `["--resume"]`. A
            string is split into words. The checkpoint is put back where the script saved it. Give
            `[]` for a script that resumes by itself.
        capture: A tracking library, such as `"wandb"`, or several. The script's calls to it then
            go to the sweep, and nowhere else.
        own_folders: Folders that the script writes by a fixed, relative path, such as `"outputs"`.
            For each trial they lead to a folder of the same name in `{trial.dir}`.

    Raises:
        TuneryError: If an argument is invalid, or the command needs a shell and `shell` is false.

    Example:
        ```python
        command = tn.Command("python train.py --lr {lr}", step_metric="epoch")
        tn.run(command, {"lr": tn.Float(1e-5, 1e-1, log=True)}, minimize="loss", trials=20)
        ```
    """

    command: str | tuple[str, ...]
    shell: bool
    env: dict[str, str]
    args: str | None
    base_config: str | None
    metrics: dict[str, dict[str, str]]
    step_metric: str | None
    checkpoints: str | None
    on_resume: tuple[str, ...] | None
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
        on_resume: str | Sequence[_Path | float] | None = None,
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
            ("on_resume", on_resume, _on_resume),
            ("capture", capture, _capture),
            ("own_folders", own_folders, _own_folders),
        )
        for name, value, parse in settings:
            with under(name):
                object.__setattr__(self, name, parse(value))

    def __hash__(self) -> int:
        return hash((self.command, self.shell))

    def __repr__(self) -> str:
        options = given_settings(self)
        if self.env:
            options["env"] = dict.fromkeys(self.env, "...")  # The values may be secrets.
        shown = [f"{name}={value!r}" for name, value in options.items() if name != "command"]
        return f"Command({', '.join([repr(self.command), *shown])})"


def given_settings(command: Command) -> dict[str, Json]:
    """Return a command's arguments, without those that have their defaults."""
    return {
        name: value
        for name, value in asdict(command).items()
        if value or (name == "on_resume" and value is not None)
    }


def _script(command: object) -> str:
    """Check a command that a shell will run."""
    if not isinstance(command, str):
        raise InputError("with `shell: true` the command must be one string. Write it as one.")
    check_passable("the command", command)
    if not simple_commands(command):
        raise _no_program()
    return command


def _words(command: object) -> str | tuple[str, ...]:
    """Check a command that runs without a shell. A string stays a string."""
    if isinstance(command, str):
        check_passable("the command", command)
        if pasted := _PASTED.search(command):
            raise InputError(
                f"it has the character {pasted[0].strip(' ')!a}, as text pasted from a page does. "
                "Type a plain space, quote or hyphen there; if it is meant, give a list of words."
            )
        if not any(split_words(command)[:1]):
            raise _no_program()
        return command
    if isinstance(command, os.PathLike):
        command = [command]
    if not isinstance(command, list | tuple):
        raise _wrong_type("a string or a list of words", command, "python train.py --lr {lr}")
    words = _listed_words(command)
    if not any(words[:1]):
        raise _no_program()
    return words


def _on_resume(value: object) -> tuple[str, ...] | None:
    if isinstance(value, str):
        check_passable("it", value)
        return tuple(split_words(value, has_program=False))
    if not isinstance(value, list | tuple | None):
        raise _wrong_type("a list of arguments", value, "[--init_from=resume]")
    return None if value is None else _listed_words(value)


def _listed_words(listed: Sequence[object]) -> tuple[str, ...]:
    words = []
    for position, word in enumerate(listed):
        with under(position):
            if isinstance(word, bool):  # YAML's `true` would silently become `True`.
                raise InputError(f"{word} is not text. Put it in quotes, as the program spells it.")
            words.append(_scalar(word))
    return tuple(words)


def _env(variables: object) -> dict[str, str]:
    env = {}
    for name, value in _named(variables, "{WANDB_MODE: offline}").items():
        with under(name):
            if "=" in name:
                raise InputError("a variable's name cannot hold `=`. Write it as NAME: value.")
            env[name] = _scalar(value)
    return env


def _args_style(style: object) -> object:
    if style is not None and style not in STYLES:
        if not isinstance(style, str):
            raise InputError("it must be flags or hydra. Put the arguments in `command` itself.")
        raise InputError(unknown("style", style, STYLES))
    return style


def _base_config(value: object) -> str | None:
    return None if value is None else _text(value, "a file's path", "config.yaml")


def _step_metric(value: object) -> str | None:
    return None if value is None else _text(value, "a metric's name", "epoch")


def _checkpoints(value: object) -> str | None:
    if value is None:
        return None
    glob = _text(value, "a glob", "checkpoint-*")
    path = PurePosixPath(glob)
    if path.is_absolute() or ".." in path.parts or not path.parts or "{trial." in glob:
        raise InputError(
            f"{glob!r} is not a plain glob within the trial's own folder. Have the script save "
            'in {trial.dir}, and give the rest of the path, such as "checkpoint-*".'
        )
    return glob


def _capture(value: object) -> tuple[str, ...]:
    libraries = value if isinstance(value, list | tuple) else [] if value is None else [value]
    for library in libraries:
        if library not in CAPTURED:
            raise InputError(unknown("library", str(library), CAPTURED))
    return tuple(dict.fromkeys(map(str, libraries)))


def _own_folders(value: object) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else [] if value is None else [value]
    folders = [os.path.normpath(_text(path, "a folder's path", "outputs")) for path in listed]
    names = [PurePosixPath(folder).name for folder in folders]
    for folder, name in zip(folders, names, strict=True):
        if name in ("", "..") or names.count(name) > 1:
            raise InputError(
                f"{folder!r} has no name of its own to have in {{trial.dir}}. Give folders whose "
                "last names differ, as in `[outputs, logs]`."
            )
    return tuple(folders)


def _metrics(value: object) -> dict[str, dict[str, str]]:
    metrics = {}
    for name, source in _named(value, "{loss: {regex: 'loss is (\\S+)'}}").items():
        with under(name):
            metrics[name] = _metric_source(source)
    return metrics


def _metric_source(settings: object) -> dict[str, str]:
    if isinstance(settings, str):
        settings = {"regex": settings}
    if not isinstance(settings, Mapping) or not settings:
        raise InputError("it does not say how to read the metric. Give a regex, a file or both.")
    source = {}
    for option, value in settings.items():
        with under(str(option)):
            if option not in _METRIC_OPTIONS:
                raise InputError(unknown("key", str(option), _METRIC_OPTIONS))
            is_regex = option == "regex"
            source[option] = _regex(value) if is_regex else _text(value, "a path", "train.log")
    return source


def _regex(value: object) -> str:
    pattern = _text(value, "a regular expression", r"loss is (\S+)")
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


def _named(value: object, example: str) -> Mapping[str, object]:
    """Check that the value is a mapping whose keys are names. None becomes an empty one."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise _wrong_type("a mapping", value, example)
    for name in value:
        if not isinstance(name, str) or not name:
            raise InputError(f"{name!r} is not a name. Use text, as in `{example}`.")
        check_passable(f"the name {name!r}", name)
    return value


def _scalar(value: object) -> str:
    """Convert a string, a number or a path to text that a program can be given."""
    if isinstance(value, Mapping):  # What YAML makes of a bare {lr}.
        raise InputError('it is a mapping, not text. Put a placeholder in quotes, as in "{lr}".')
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str | Real):
        raise InputError(f"it must be text or a number, not {_kind(value)}. Put it in quotes.")
    text = str(value)
    check_passable("it", text)
    return text


def _text(value: object, expected: str, example: str) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise _wrong_type(expected, value, example)
    return _scalar(value)


def _wrong_type(expected: str, value: object, example: str) -> InputError:
    return InputError(f"it must be {expected}, not {_kind(value)}. Write it like `{example}`.")


def _kind(value: object) -> str:
    """Describe a value without showing it, since it may be a secret."""
    if value is None or (isinstance(value, str) and not value):
        return "empty"
    return f"a value of type {type(value).__name__}"


def _no_program() -> InputError:
    return InputError("it names no program. Write it like `python train.py --lr {lr}`.")
