"""What the record keeps of a target, so that a trial can be run again by hand. Never a secret."""

import inspect
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from tunery.command.command import Command
from tunery.command.words import split_words
from tunery.model.secrets import MASK, Redactor, is_secret, secrets_in
from tunery.model.spec import Recipe

_PLACEHOLDERS = re.compile(r"(\{[\w.:]+\}|\$\{?\w+\}?)+")
_SETTING_IN_SCRIPT = re.compile(
    r"""(?:(?P<flag>--[\w.-]+)[ \t]+(?!-)|(?P<name>[\w.-]+)=)"""
    r"""(?=(?P<value>(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'";&|<>()])+))"""
)
_HARMLESS = re.compile(r".{0,7}|.*\{.*\}.*")
"""The value of a variable that is too short for a key, or that a trial fills in."""
_GUARD = re.compile(r"^if __name__ ==", re.MULTILINE)


def command_recipe(command: Command, secrets: set[str], uses_tunery: bool) -> Recipe:
    found = secrets | secrets_in(os.environ)
    hide = Redactor(each for each in found if not _PLACEHOLDERS.fullmatch(each)).value
    settings = {name: value for name, value in asdict(command).items() if value}
    settings["env"] = {
        name: value
        for name, value in command.env.items()
        if _HARMLESS.fullmatch(value) and not _is_given_secret(name, value)
    }
    if isinstance(text := command.command, str) and command.shell:
        settings["command"] = _masked_script(text)
    else:
        words = list(split_words(text) if isinstance(text, str) else text)
        masked = hide(list(_masked_words(words)))
        settings["command"] = text if isinstance(text, str) and masked == words else masked
    withheld = tuple(name for name in command.env if name not in settings["env"])
    return Recipe(command=hide(settings), withheld=withheld, uses_tunery=uses_tunery)


def function_recipe(function: object, directory: Path) -> Recipe | None:
    """For a function that is given as an object, if importing its module would give the same."""
    if not inspect.isfunction(function):
        return None
    name, module = function.__qualname__, sys.modules.get(function.__module__)
    file = getattr(module, "__file__", None) or ""
    if not (module and file.endswith(".py") and getattr(module, name, None) is function):
        return None
    if module.__name__ == "__main__" and not _can_be_imported(file, name):
        return None
    if module.__package__ and module.__spec__:
        return Recipe(function=f"{module.__spec__.name}:{name}")
    return Recipe(function=f"{os.path.relpath(file, directory)}:{name}")


def _can_be_imported(script: str, function: str) -> bool:
    """Without a guard, importing it would start the sweep."""
    with suppress(OSError):
        source = Path(script).read_text(errors="replace")
        return bool(_GUARD.search(source)) and f"\ndef {function}(" in f"\n{source}"
    return False


def _is_given_secret(name: str, value: str) -> bool:
    """However short it is."""
    return is_secret(name) and not _PLACEHOLDERS.fullmatch(value.strip("\"'"))


def _masked_words(words: Sequence[str]) -> Iterator[str]:
    for before, word in zip(["", *words], words, strict=False):
        name, _, value = word.partition("=")
        follows_flag = before.startswith("--") and "=" not in before and not word.startswith("-")
        if follows_flag and _is_given_secret(before, word):
            yield MASK
        else:
            yield f"{name}={MASK}" if value and _is_given_secret(name, value) else word


def _masked_script(script: str) -> str:
    kept, position = [], 0
    for found in _SETTING_IN_SCRIPT.finditer(script):
        start, end = found.span("value")
        if start >= position and _is_given_secret(found["flag"] or found["name"], found["value"]):
            kept += [script[position:start], MASK]
            position = end
    return "".join(kept) + script[position:]
