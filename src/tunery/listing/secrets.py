"""Collects the secrets that a trial may come by, so that they can be hidden in its output."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from tunery.model.secrets import secrets_in, secrets_in_settings

_DOTENV = (".env", ".env.*", "*.env", ".envrc")
_PRIVATE = (*_DOTENV, "*secret*", "*credential*")
_SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".properties")
_SETTINGS_FOLDERS = ("conf", "config", "configs", ".streamlit")
_EXAMPLES = (".example", ".sample", ".template")
_MOST_ENTRIES = 2000
_MOST_FILES = 100
_LARGEST = 100_000


def secrets_around(directory: Path, named: Iterable[str] = ()) -> set[str]:
    """Returns the secrets in the environment, and in the settings files that a trial may read.

    Those are the files in `named`, the files in the working directory, in its usual folders for
    settings and beside a named file, and the .env files above it.
    """
    found = secrets_in(os.environ)
    found |= secrets_in_settings("\n".join(f"{name}={text}" for name, text in os.environ.items()))
    files = [directory / os.path.expanduser(name) for name in named]
    files = [file for file in files if os.path.isfile(file)]
    folders = [directory, *(file.parent for file in files)]
    folders += [directory / name for name in _SETTINGS_FOLDERS]
    candidates = [*(folder / ".env" for folder in (directory, *directory.parents)), *files]
    for folder in dict.fromkeys(folders):
        entries = sorted(_settings_in(folder), key=lambda file: not _is_for_secrets(file))
        candidates += entries[:_MOST_FILES]
    for file in filter(_holds_settings, dict.fromkeys(candidates)):
        found |= _secrets_of(file)
    return found


def _settings_in(folder: Path) -> Iterator[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from filter(_holds_settings, map(Path, islice(entries, _MOST_ENTRIES)))


def _holds_settings(file: Path) -> bool:
    is_dotenv = any(fnmatch(file.name, pattern) for pattern in _DOTENV)
    return file.suffix in _SETTINGS or (is_dotenv and file.suffix not in _EXAMPLES)


def _is_for_secrets(file: Path) -> bool:
    return any(fnmatch(file.name, pattern) for pattern in _PRIVATE)


def _secrets_of(file: Path) -> set[str]:
    with suppress(OSError):
        status = file.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST:
            is_private = _is_for_secrets(file) or not status.st_mode & stat.S_IROTH
            text = file.read_text(encoding="utf-8-sig", errors="replace")
            return secrets_in_settings(text, is_private)
    return set()
