"""Writes a value so that the script's parser reads the value that it is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from tunery.command.braces import Placeholder, as_text
from tunery.command.hydra import override_value
from tunery.model.values import Json

_OVERRIDE = re.compile(r"[+~]*\w[\w./@]*=")


@dataclass(frozen=True)
class Option:
    """What an `add_argument` call says of its flag. The defaults say nothing."""

    type: str = ""
    """The name of a built-in type, or empty for any other."""
    action: str = ""
    takes_several: bool = False
    is_unset_by_default: bool = False
    """Without the flag it is None, or false if it is a switch."""


@dataclass(frozen=True)
class Parser:
    """What is known of how a script parses its arguments."""

    options: Mapping[str, Option] = field(default_factory=dict)
    """Those that it gives to argparse, by flag."""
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
            return [f"{flag}={as_text(name, value)}"]  # Or it would be taken for an option.
        return None

    def adjust(self, argument: str, values: Mapping[str, Json]) -> list[str]:
        """Return one of the words of `{args}` as this parser needs it."""
        flag, equals, _ = argument.partition("=")
        if not equals or (name := flag.removeprefix("--")) not in values:
            return [argument]
        words = self.words_for(flag, name, values[name])
        return [argument] if words is None else words


def _typed(value: Json, option: Option) -> Json:
    """Return what the option's type turns back into the value."""
    if value is False and option.type == "bool":
        return ""  # Any other text is true.
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and option.type == "int" else value


def _as_word(name: str, value: Json) -> str:
    if isinstance(value, float) and value < 0 and "e" in str(value):
        # argparse takes -1e-05 for an option, but not -0.00001.
        return f"{Decimal(str(value)):f}".removesuffix(".0") + ".0" * value.is_integer()
    return as_text(name, value)
