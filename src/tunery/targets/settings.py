"""The attributes of a library's object that someone chose, as opposed to its data and its state."""

import functools
import inspect
import os
from collections.abc import Container
from contextlib import suppress
from pathlib import PurePath
from types import SimpleNamespace

from tunery.model.secrets import secrets_in


def settings_of(obj: object) -> dict[str, object]:
    """Those that its constructor takes, such as the `alpha` of a `Ridge`."""
    kind: type = type(obj)
    return settings_among(obj, vars(obj) if kind is SimpleNamespace else _parameters_of(kind))


def settings_among(obj: object, names: Container[str]) -> dict[str, object]:
    attributes = {name: value for name, value in vars(obj).items() if name in names}
    return {
        name: str(value) if isinstance(value, PurePath) else value
        for name, value in sorted(attributes.items())
        if not is_about_the_sweep(name) and not _is_circumstance(name, value)
    }


def is_about_the_sweep(name: str) -> bool:
    return name.endswith("trials") or name == "path"


def _is_circumstance(name: str, value: object) -> bool:
    """Neither where the files are nor a renewed secret is an edit."""
    return isinstance(value, str | PurePath) and (
        os.path.isabs(value) or bool(secrets_in({name: str(value)}))
    )


@functools.lru_cache(maxsize=256)
def _parameters_of(kind: type) -> Container[str]:
    with suppress(TypeError, ValueError):
        return inspect.signature(kind).parameters
    return ()
