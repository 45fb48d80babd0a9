"""Finding the secrets that a trial could read, so that they can be hidden in its output.

It runs in the controller, before the trials start.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from tunery.model.secrets import secrets_in, secrets_in_settings

_DOTENV = (".env", ".env.*", "*.env", ".envrc")
_SECRET_FILE_NAMES = (*_DOTENV, "*secret*", "*credential*")
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".properties")
_SETTINGS_FOLDERS = ("conf", "config", "configs", ".streamlit")
_SCRIPT_SUFFIXES = (".py", ".sh")
# Such as token.txt or .openai_key, which may hold a secret and nothing else.
_SINGLE_SECRET_NAME = re.compile(r"[\w.-]*(token|key|secret|password)(\.txt)?", re.IGNORECASE)
_EXAMPLE_SUFFIXES = (".example", ".sample", ".template")
_MAX_ENTRIES = 2000
_MAX_FILES = 100
_MAX_FILE_BYTES = 100_000


def secrets_around(directory: Path, named: Iterable[str] = ()) -> set[str]:
    """Return the secrets in the environment, and in the settings files that a trial may read.

    This looks at the files in `named`, the files that a script among them mentions, and the files
    in the same folders as those in `named`. It also looks in the working directory `directory`, in
    its usual settings folders, and at any .env file above it.
    """
    found = secrets_in(os.environ)
    found |= secrets_in_settings("\n".join(f"{name}={text}" for name, text in os.environ.items()))
    files = _existing(named, directory)
    folders = [directory, *(file.parent for file in files)]
    folders += [directory / name for name in _SETTINGS_FOLDERS]
    candidates = [*(folder / ".env" for folder in (directory, *directory.parents)), *files]
    for script in (file for file in files if file.suffix in _SCRIPT_SUFFIXES):
        words = set(re.findall(r"[\w~-]*[./][\w./-]+", _text_of(script)))
        names = [word for word in words if _holds_settings(Path(word))]
        candidates += [*_existing(names, directory), *_existing(names, script.parent)]
    for folder in dict.fromkeys(folders):
        entries = sorted(_settings_in(folder), key=lambda file: not _is_for_secrets(file))
        candidates += entries[:_MAX_FILES]
    for file in filter(_holds_settings, dict.fromkeys(candidates)):
        found |= _secrets_of(file)
    return found


def _existing(names: Iterable[str], folder: Path) -> list[Path]:
    """Resolve `names` against `folder`, and return those that are files."""
    return list(filter(os.path.isfile, (folder / os.path.expanduser(name) for name in names)))


def _settings_in(folder: Path) -> Iterator[Path]:
    """Yield the settings files among the first `_MAX_ENTRIES` entries of a folder."""
    with suppress(OSError), os.scandir(folder) as entries:
        yield from filter(_holds_settings, map(Path, islice(entries, _MAX_ENTRIES)))


def _holds_settings(file: Path) -> bool:
    """Return True if the name suggests settings or a secret, and not just an example."""
    is_dotenv = any(fnmatch(file.name, pattern) for pattern in _DOTENV)
    is_known = (
        is_dotenv or file.suffix in _SETTINGS_SUFFIXES or _SINGLE_SECRET_NAME.fullmatch(file.name)
    )
    return bool(is_known) and file.suffix not in _EXAMPLE_SUFFIXES


def _is_for_secrets(file: Path) -> bool:
    """Return True if the name suggests that the file is meant for secrets."""
    return any(fnmatch(file.name, pattern) for pattern in _SECRET_FILE_NAMES)


def _secrets_of(file: Path) -> set[str]:
    """Return the secrets in one file."""
    if not (text := _text_of(file)):
        return set()
    if _SINGLE_SECRET_NAME.fullmatch(file.name) and len(text.split()) == 1:
        text += f"\nsecret={text.strip()}"
    is_private = _is_for_secrets(file) or not file.stat().st_mode & stat.S_IROTH
    return secrets_in_settings(text, is_private)


def _text_of(file: Path) -> str:
    """Return a regular file's text, or "" if it is unreadable or too large to be settings."""
    with suppress(OSError):
        if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES:
            return file.read_text(encoding="utf-8-sig", errors="replace")
    return ""
