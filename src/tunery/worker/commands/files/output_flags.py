"""Tells which option of a command decides where it writes a file."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tunery.worker.commands.argument_parsers import text_defaults

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_SETTING = re.compile(r"([-+]{0,2}[A-Za-z][\w.-]*)=(.+)")


def fix_for_sharing(argv: Sequence[str], path: str) -> str:
    """Return how to give each trial its own copy of a file, as a sentence without a full stop."""
    # An argument with spaces is a path if it names one, and otherwise a shell's command.
    words = [word for whole in argv for word in ([whole] if _is_path(whole) else whole.split())]
    home = os.path.realpath(os.getcwd())
    above = [str(folder) for folder in Path(path).parents if not Path(home).is_relative_to(folder)]
    for is_given, options in ((True, _given(words)), (False, text_defaults(words, Path()))):
        by_path = {
            os.path.realpath(value): flag
            for flag, value in reversed(list(options))
            if "\0" not in value
        }
        for place in (*above, path):
            if flag := by_path.get(place):
                value = "{trial.dir}" + (f"/{os.path.basename(path)}" if place == path else "")
                if is_given:
                    return f"Set {flag} to {value}"
                if flag.startswith("-"):
                    return f"Add {flag}={value} to the command"
                return f"Set the script's {flag} to {value}, for example with --{flag}={value}"
    if any(os.path.isdir(os.path.join(folder, ".hydra")) for folder in above):
        return "Add hydra.run.dir={trial.dir} to the command"
    if above and path.startswith(home + os.sep):
        return f"Set `own_folders: [{os.path.basename(above[-1])}]` to give each trial its own"
    return "Have the script write it under {trial.dir}"


def _is_path(argument: str) -> bool:
    setting = _SETTING.fullmatch(argument)
    return os.path.exists(setting[2] if setting else argument)


def _given(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag of a command with its value."""
    for before, word in zip(["", *words], words, strict=False):
        if setting := _SETTING.fullmatch(word):
            yield setting[1], setting[2]
        elif _FLAG.fullmatch(before):
            yield before, word
