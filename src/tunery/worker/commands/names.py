"""Compares the names of metrics, which scripts spell in many ways."""

import re

_SEPARATORS = re.compile(r"[\s_/.-]+")


def name_key(name: str) -> str:
    """Return the form that names share if they are equal apart from case and separators.

    `val_loss`, `Val Loss`, `val/loss`, `val-loss` and `valLoss` all give `valloss`.
    """
    return _SEPARATORS.sub("", name).casefold()
