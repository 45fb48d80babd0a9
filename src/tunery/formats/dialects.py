"""The other tools whose sweep files are read, told apart by content."""

from collections.abc import Mapping
from importlib import import_module

from tunery.formats.translation import Dialect, Translation
from tunery.model.values import Json

# Modules of this package, each a `Dialect`. The first to recognise a file reads it.
_DIALECTS: tuple[str, ...] = (
    # One to a line.
)


def translate(data: Mapping[str, Json], flags: Mapping[str, Json]) -> Translation | None:
    """None for a native file, which is one that has a `space` or that no dialect knows."""
    if "space" in data:
        return None
    for name in _DIALECTS:
        dialect: Dialect = import_module(f"tunery.formats.{name}")
        if dialect.recognises(data):
            return dialect.translate(data, flags)
    return None
