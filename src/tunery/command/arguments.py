"""Formats a trial's values as arguments, so that a script's parser reads them back unchanged.

`placeholders.py` uses it. It knows the styles of `{args}`, and the rules of argparse and Hydra.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from tunery.command.braces import Placeholder, as_text
from tunery.model.errors import InputError
from tunery.model.values import Config, Json

_BARE = re.compile(r"[A-Za-z_/][\w./-]*", re.ASCII)
_KEYWORDS = ("true", "false", "null", "inf", "nan")

_OVERRIDE = re.compile(r"[+~]*\w[\w./@]*=")

# As W&B's agent writes them: Python's `str` of each value, and a group as one dict.
_WANDB_WORDS = {
    "wandb": ("--{name}={value}",),
    "wandb_no_equals": ("--{name}", "{value}"),
    "wandb_no_hyphens": ("{name}={value}",),
    "wandb_append_hydra": ("+{name}={value}",),
    "wandb_override_hydra": ("++{name}={value}",),
    "wandb_no_boolean_flags": ("--{name}={value}",),
}
STYLES = ("flags", "hydra", *_WANDB_WORDS, "wandb_json")
"""The values of a command's `args` option."""


def written_args(style: str | None, flat: Mapping[str, Json], nested: Config) -> list[str]:
    """Return the words that `{args}` becomes. `flat` and `nested` hold the same parameters."""
    if style == "wandb_json":
        return [json.dumps(nested)]
    values = nested if style in _WANDB_WORDS else flat
    return [word for name, value in values.items() for word in _words(style, name, value)]


def _words(style: str | None, name: str, value: Json) -> list[str]:
    is_switch = isinstance(value, bool) or (value is None and style == "flags")
    if is_switch and style in ("flags", "wandb_no_boolean_flags"):
        return [f"--{name}"] if value else []
    if style in _WANDB_WORDS:
        return [word.format(name=name, value=value) for word in _WANDB_WORDS[style]]
    if style == "hydra":
        return [f"{name}={override_value(value)}"]
    return [f"--{name}={as_text(name, value)}"]


@dataclass(frozen=True)
class ScriptOption:
    """What a script's `add_argument` call says about a flag. The defaults mean unknown."""

    type: str = ""
    """The name of a built-in type, or empty for any other."""
    action: str = ""
    takes_several: bool = False
    is_unset_by_default: bool = False
    """True if leaving out the flag gives None, or false for a switch."""


@dataclass(frozen=True)
class ScriptParser:
    """What is known of how a script parses its arguments."""

    options: Mapping[str, ScriptOption] = field(default_factory=dict)
    """The options that the script gives to argparse, by flag."""
    is_hydra: bool = False

    def spell(self, placeholder: Placeholder, value: Json, start: str) -> str:
        """Return the text for a placeholder that ends a word. `start` is the rest of that word."""
        if placeholder.spec:
            return placeholder.text(value)
        if (
            self.is_hydra
            and _OVERRIDE.fullmatch(start)
            and not placeholder.name.startswith("trial.")
        ):
            return override_value(value)
        return placeholder.text(value) if start else _as_word(placeholder.name, value)

    def words_for(self, flag: str, name: str, value: Json) -> list[str] | None:
        """Return the words in place of a flag and its value, or None if the usual ones will do."""
        if (option := self.options.get(flag)) is None:
            return None
        if isinstance(value, bool) and option.action == "BooleanOptionalAction":
            return [flag if value else f"--no-{flag[2:]}"]
        if isinstance(value, bool) and option.action == "store_true":
            return [flag] if value else [] if option.is_unset_by_default else None
        if option.action:
            return None
        if value is None and option.type and option.is_unset_by_default:
            return []
        if isinstance(value, list | tuple) and option.takes_several and option.type:
            return [flag, *(_as_word(name, _typed(item, option)) for item in value)]
        if (typed := _typed(value, option)) is not value:
            return [flag, str(typed)]
        if isinstance(value, str) and value.startswith("-"):
            return [f"{flag}={as_text(name, value)}"]  # Alone, it would look like an option.
        return None

    def spread(self, flag: str, placeholder: Placeholder, value: Json) -> list[str]:
        """Return the words of a `{*name}` that follows `flag`."""
        name = placeholder.name
        if not isinstance(value, list | tuple):
            raise InputError(
                f"{placeholder} needs a list, but {name} is {value!r}. Make every value of {name} "
                f"a list, as in `choice: [[64], [64, 32], []]`, or write {{{name}}}."
            )
        if placeholder.spec:
            return [placeholder.text(item) for item in value]
        option = self.options.get(flag, ScriptOption())
        return [_as_word(name, _typed(item, option)) for item in value]

    def adjust(self, argument: str, values: Mapping[str, Json]) -> list[str]:
        """Return one of the words of `{args}` as this parser needs it."""
        flag, equals, _ = argument.partition("=")
        if not equals or (name := flag.removeprefix("--")) not in values:
            return [argument]
        words = self.words_for(flag, name, values[name])
        return [argument] if words is None else words


def _typed(value: Json, option: ScriptOption) -> Json:
    """Return what the option's type turns back into the value."""
    if value is False and option.type == "bool":
        return ""  # Any other text is true.
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and option.type == "int" else value


def _as_word(name: str, value: Json) -> str:
    """Format a value that is a word by itself."""
    if isinstance(value, float) and value < 0 and "e" in str(value):
        # argparse takes -1e-05 for an option, but not -0.00001.
        return f"{Decimal(str(value)):f}".removesuffix(".0") + ".0" * value.is_integer()
    return as_text(name, value)


def override_value(value: Json) -> str:
    """Format a value in the syntax of a Hydra override."""
    if isinstance(value, str):
        return _hydra_text(value)
    if isinstance(value, list):
        return f"[{','.join(map(override_value, value))}]"
    if isinstance(value, dict):
        pairs = (f"{_hydra_key(key)}:{override_value(item)}" for key, item in value.items())
        return f"{{{','.join(pairs)}}}"
    return "null" if value is None else str(value)


def _hydra_text(text: str) -> str:
    """Quote a string, unless Hydra would read it as the same string without quotes."""
    if _BARE.fullmatch(text) and text.lower() not in _KEYWORDS:
        return text
    # A backslash is special only before what it could escape. OmegaConf would resolve `${`.
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    text = re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + (found[2] and "\\'"), text)
    return f"'{text}'"


def _hydra_key(key: str) -> str:
    """Escape the key of a mapping. Hydra takes no quotes around a key."""
    return re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", key)
