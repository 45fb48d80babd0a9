"""Refuses releases of frameworks that are too old for their callbacks."""

import re
from types import ModuleType

from tunery.model.errors import InputError

MINIMUMS = {
    "lightning": (2, 6),
    "pytorch_lightning": (2, 6),
    "keras": (3, 0),
    "transformers": (4, 49),
    "xgboost": (2, 1),
    "lightgbm": (4, 0),
}
"""The oldest release of each package that its callback supports. docs/frameworks.md lists them."""


def require_supported(package: ModuleType) -> None:
    """Raise `InputError` if the imported package is older than its minimum."""
    name, version = package.__name__, package.__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < MINIMUMS[name]:
        minimum = ".".join(map(str, MINIMUMS[name]))
        raise InputError(
            f"TuneryCallback needs {name} {minimum} or later, and {version} is installed. Run "
            f"`pip install '{name}>={minimum}'`."
        )
