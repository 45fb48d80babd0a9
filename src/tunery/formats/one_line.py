"""Translates a command line with `tune:` values into a sweep file's `command` and `space`.

For example, `python train.py --lr tune:1e-5..1e-1` becomes the command `python train.py --lr {lr}`,
and a space in which `lr` is a float on a log scale.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from tunery.command.arguments import ScriptParser, override_value
from tunery.command.braces import YAML_FORMAT, Placeholder
from tunery.command.words import ASSIGNMENT
from tunery.model.errors import InputError
from tunery.model.values import Json

_TUNED = re.compile(r"(?P<start>(?:\S*?=)?)tune:(?P<values>.*)", re.DOTALL)
_TUNED_INSIDE = re.compile(r"\s(?:\S*=)?tune:\S*(?:\.\.|,)")
_FLAG = re.compile(r"--?[^\W\d][^\s=]*")
_INTEGER = re.compile(r"[-+]?\d{1,18}", re.ASCII)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?", re.ASCII)
_STARTS_AS_RANGE = re.compile(r"[-+]?\.?\d.*\.\.|\.\.[-+]?\d")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[({]*[\])}])")
_CONSTANTS = {
    "true": True,
    "True": True,
    "false": False,
    "False": False,
    "null": None,
    "None": None,
}
_LOG_RATIO = 100
"""A range whose ends differ by at least this factor is logarithmic by default."""
_FORMS = "Write a range such as tune:1e-5..1e-1 or tune:1..4, or a choice such as tune:adam,sgd."


@dataclass(frozen=True)
class OneLine:
    """A command line whose `tune:` values have become placeholders."""

    command: list[str]
    space: dict[str, Json]
    written: dict[str, str]
    """Each parameter as the user wrote it, such as `--lr tune:1..4`, for error messages."""


def translate_line(words: Sequence[str], parser: ScriptParser) -> OneLine:
    """Find the `tune:` values among a command's words. `parser` is that of its script."""
    line = OneLine([], {}, {})
    flag, place = "", 0
    for word in words:
        if tuned := _TUNED.fullmatch(word):
            start = tuned["start"]
            flag, place = (start[:-1], 1) if start else (flag, place + 1)
            written = word if start or not flag else f"{flag} {word}"
            name = _name_for(flag, place, line)
            try:
                entry, spec = _parameter(tuned["values"], flag, parser)
            except InputError as error:
                raise InputError(error.message, (written,)) from None
            line.space[name], line.written[name] = entry, written
            line.command.append(f"{start}{Placeholder(name, spec)}")
            flag = "" if start else flag
        elif _TUNED_INSIDE.search(word):
            raise InputError(
                "there is a `tune:` inside one quoted argument, where it can't be filled in. "
                "Remove the quotes. A command that needs a shell needs a sweep file with "
                "`shell: true`."
            )
        else:
            flag, place = word if _FLAG.fullmatch(word) else "", 0
            line.command.append(word)
    if words and ASSIGNMENT.match(words[0]):
        line.command.insert(0, "env")  # No shell runs the command, so `env` sets the variable.
    return line


def _name_for(flag: str, place: int, line: OneLine) -> str:
    """Return the name of the parameter that is the flag's value number `place`, from 1."""
    # Hydra's `+a.b` and `a/b`, and the `eps` of `--set=eps`.
    parts = re.findall(r"\w+(?:\.\w+)*", flag.rpartition("=")[2])
    if not parts:
        return f"arg{len(line.space) + 1}"
    name = "_".join(parts) + (f"_{place}" if place > 1 else "")
    if name[0].isdigit() or name == "args" or name.startswith("trial."):
        name = f"_{name}"  # It would not be a placeholder, or would be one of Tunery's own.
    if name in line.space:
        raise InputError(f"{flag} is tuned twice. Remove one of the two.")
    return name


def _parameter(text: str, flag: str, parser: ScriptParser) -> tuple[Json, str]:
    """Parse what follows `tune:`. Return the space's entry, and its placeholder's format."""
    if _STARTS_AS_RANGE.match(text):
        return _range(text), ""
    items = _COMMA_OUTSIDE_BRACKETS.split(text)
    if len(items) == 1:
        raise InputError(f"it is neither a range nor a choice. {_FORMS}")
    if "" in items:
        raise InputError("one of the choices is empty. Put no spaces around the commas.")
    values, spec = _choices(items, flag, parser)
    return {"choice": values}, spec


def _range(text: str) -> Json:
    """Parse `A..B`, which `:lin` or `:log` may follow."""
    ends, colon, scale = text.partition(":")
    low, _, high = ends.partition("..")
    if colon and scale not in ("lin", "log"):
        raise InputError(f"{scale!r} is not a scale. End the range with :lin or :log, or neither.")
    if "," in ends:
        raise InputError(
            "a range can't have a comma. Write decimals with a point and no separators, as in "
            "tune:0.001..1000, or list every value, as in tune:1,2,4."
        )
    if "..." in ends or not (_NUMBER.fullmatch(low) and _NUMBER.fullmatch(high)):
        raise InputError(
            "a range is two numbers with two dots between them, as in tune:1e-5..1e-1."
        )
    least, most = Decimal(low), Decimal(high)
    is_whole = bool(_INTEGER.fullmatch(low) and _INTEGER.fullmatch(high))
    if is_whole and (int(low), int(high)) == (0, 1):
        raise InputError(
            "it is ambiguous. Write tune:0.0..1.0 for any number in between, or tune:0,1 for "
            "those two values."
        )
    if least >= most:
        fix = f"Write tune:{high}..{low}." if least > most else f"To keep it fixed, write {low}."
        raise InputError(f"a range goes from a lower number to a higher one. {fix}")
    if scale == "log" and least <= 0:
        raise InputError("a logarithmic range must begin above 0. Raise it, or remove :log.")
    is_log = scale == "log" or (not scale and least > 0 and most >= _LOG_RATIO * least)
    entry = {"int": [int(low), int(high)]} if is_whole else {"float": [float(low), float(high)]}
    return {**entry, "log": True} if is_log else entry


def _choices(items: list[str], flag: str, parser: ScriptParser) -> tuple[list[Json], str]:
    """Return the values of a choice, and the format that passes each on as it was typed.

    Values that no format gives back stay text. So `007` and the version `3.10` keep their zeros.
    """
    values = list(map(_typed, items))
    are_booleans = all(isinstance(value, bool) for value in values)
    if are_booleans and parser.words_for(flag, flag, False) is not None:
        return values, ""  # The script needs them in a form of its own, as for a switch.
    if parser.is_hydra and "None" in items:
        return list(items), "s"  # To Hydra, None is text.
    # Hydra would get quotes around text such as [1,2], which the user typed without them.
    if all(override_value(value) == value for value in values if isinstance(value, str)):
        decimals = len(items[0].partition(".")[2])
        are_floats = all(isinstance(value, float) for value in values)
        for spec in ("", YAML_FORMAT, *[f".{decimals}f"] * are_floats):
            pairs = zip(items, values, strict=True)
            if all(_is_given_back(item, value, spec) for item, value in pairs):
                return values, spec
    return list(items), "s"


def _typed(item: str) -> Json:
    """Return the number or constant that a choice's text stands for, or else that text."""
    if _INTEGER.fullmatch(item):
        return int(item)
    if _NUMBER.fullmatch(item) and abs(float(item)) < float("inf"):
        return float(item)
    return _CONSTANTS.get(item, item)


def _is_given_back(item: str, value: Json, spec: str) -> bool:
    """Return True if a placeholder with this format writes the value as it was typed."""
    # A program that reads 1e-3 or .5 reads 0.001 and 0.5 too.
    is_surely_a_float = isinstance(value, float) and ("e" in item.lower() or item[0] == ".")
    is_exact = spec in ("", YAML_FORMAT)
    return (is_surely_a_float and is_exact) or Placeholder("", spec).text(value) == item
