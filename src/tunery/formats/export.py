"""Writes a sweep's settings and flags as one native YAML file.

`tunery convert` prints such a file, and a one-line sweep keeps one in its folder. Secrets are left
out or masked, so that the file is safe to share.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from tunery.formats.native import COMMAND_KEYS, PATH_KEYS, without_overridden
from tunery.model.options import GOALS
from tunery.model.secrets import MASK, Redactor, is_secret, secrets_in
from tunery.model.values import Json

_LEADING_KEYS = ("function", *COMMAND_KEYS, "space")
# What an API key looks like. A secret's name is not enough, since `pad_token` has one too.
_KEY_LIKE = re.compile(r"(?=.*\d)[\w+/=.~-]{16,}")
# A placeholder or a shell variable only refers to a secret, so it need not be hidden.
_REFERENCE = re.compile(r"\$?\{\*?[\w.-]+\}|\$[A-Z_][A-Z0-9_]*")


def merged_settings(
    data: Mapping[str, Json], flags: Mapping[str, Json], directory: Path
) -> dict[str, Json]:
    """Merge the flags into a file's data. `directory` is the folder of the new sweep file."""
    flags = dict(flags)
    for key in flags.keys() & PATH_KEYS:
        flags[key] = _relative_to(directory, flags[key])
    for key in flags.keys() & {*GOALS, "warm_start"}:
        flags[key] = flags[key] if flags[key][1:] else flags[key][0]
    if isinstance(scheduler := flags.get("scheduler"), dict) and "schedule" in scheduler:
        flags["scheduler"] = scheduler | {
            "schedule": _relative_to(directory, scheduler["schedule"])
        }
    settings = without_overridden(data, flags) | flags
    return {key: settings[key] for key in _LEADING_KEYS if key in settings} | settings


def _relative_to(directory: Path, path: Json) -> Json:
    """Rewrite a flag's path, or list of paths, to be relative to `directory`.

    A path in a flag is relative to the working directory, but one in a sweep file is relative to
    that file's folder.
    """
    if isinstance(path, list):
        return [_relative_to(directory, each) for each in path]
    is_relative = isinstance(path, str) and not path.startswith(("/", "~")) and "://" not in path
    return os.path.relpath(path, directory) if is_relative else path


def without_secrets(data: dict[str, Json], known: set[str]) -> tuple[dict[str, Json], list[str]]:
    """Return `data` without its secrets, and notes on how the user can supply them again.

    `known` has the secrets that were already found in the command.
    """
    variables = data.get("env") or {}
    found = known | set(_secrets_under("", data))
    redactor = Redactor(secret for secret in found if not _REFERENCE.fullmatch(secret))
    # The command inherits the environment, so secret variables can be left out and set there.
    left_out = [
        name
        for name, value in variables.items()
        if "{" not in str(value) and (is_secret(name) or redactor.value(value) != value)
    ]
    notes = [
        f"{name} is a secret, and is left out. Set it in the environment." for name in left_out
    ]
    if left_out:
        data = data | {"env": {name: v for name, v in variables.items() if name not in left_out}}
    shown = redactor.value(data)
    if places := [key for key in data if shown[key] != data[key] and MASK in str(shown[key])]:
        notes.append(f"{MASK} stands for a secret in {', '.join(places)}. Put it back.")
    return shown, notes


def _secrets_under(name: str, value: Json) -> Iterator[str]:
    """Yield the secrets in `value`, at any depth. `name` is the key that holds `value`."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _secrets_under(name if key in ("value", "choice") else key, member)
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_under(name, item)
    elif isinstance(value, str):
        yield from secrets_in({name if _KEY_LIKE.fullmatch(value) else "": value})
