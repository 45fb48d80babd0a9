"""Writes a value so that the script's parser reads the value that it is."""

import re
from dataclasses import dataclass
from decimal import Decimal

from tunery.model.commands.braces import Placeholder
from tunery.model.commands.hydra import override_value
from tunery.model.values import Json

_OVERRIDE = re.compile(r"[+~]*\w[\w./@]*=")


@dataclass(frozen=True)
class Parser:
    """What is known of how a script parses its arguments."""

    flags: frozenset[str] = frozenset()
    """The options that it gives to argparse."""
    bool_flags: frozenset[str] = frozenset()
    """Those with `type=bool`, which takes any text but the empty one for true."""
    is_hydra: bool = False

    def spell(self, placeholder: Placeholder, value: Json, previous: str, start: str) -> str:
        """Return the text for a placeholder that ends a word.

        `start` is the rest of that word, and `previous` is the word before it.
        """
        if placeholder.spec:
            return placeholder.text(value)
        if value is False and (start.removesuffix("=") or previous) in self.bool_flags:
            return ""
        if (
            self.is_hydra
            and _OVERRIDE.fullmatch(start)
            and not placeholder.name.startswith("trial.")
        ):
            return override_value(value)
        if isinstance(value, float) and value < 0 and not start and "e" in str(value):
            # argparse takes -1e-05 for an option, but not -0.00001.
            return f"{Decimal(str(value)):f}".removesuffix(".0") + ".0" * value.is_integer()
        return placeholder.text(value)

    def must_join(self, flag: str, value: Json) -> bool:
        """Tell whether a value must be written as `--flag=value`, or be taken for an option."""
        return isinstance(value, str) and value.startswith("-") and flag in self.flags

    def adjust(self, argument: str) -> str:
        """Return one of the words of `{args}` as this parser needs it."""
        flag, _, value = argument.partition("=")
        return f"{flag}=" if value == "False" and flag in self.bool_flags else argument
