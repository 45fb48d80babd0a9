"""Turning the path or URL that a user gives into a sweep's folder, or into a source to read."""

import os
from pathlib import Path

from tunery.model import layout
from tunery.model.errors import InputError
from tunery.record.folder import has_record
from tunery.results.folder_source import FolderSource, Observer

_LONGEST_NAME = 255
"""The most bytes that file systems allow in one name."""


def absolute_folder(path: str | os.PathLike[str]) -> Path:
    """Return a sweep's `path` as an absolute folder. Raise if it is a URL or is not valid."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a sweep's path must be text, not {path!r}.")
    if _is_url(path):
        raise InputError(
            "this takes a folder on this machine, not a URL. A launched sweep can be read at its "
            "URL, and a sweep keeps checkpoints at one with `storage`."
        )
    folder = Path(os.path.abspath(os.path.expanduser(path)))
    if any(len(os.fsencode(part)) > _LONGEST_NAME for part in folder.parts):
        raise InputError(f"a folder's name may have {_LONGEST_NAME} bytes. Give a shorter `path`.")
    return folder


def open_sweep(location: str | os.PathLike[str], observe: Observer | None = None) -> FolderSource:
    """Return a source for the sweep at `location`, which is its folder or its mirror."""
    if not _is_url(location) and not _is_mirror(folder := absolute_folder(location)):
        return FolderSource(folder, observe)
    from tunery.results.mirror_source import MirrorSource
    from tunery.storage.location import Storage

    return MirrorSource(Storage(str(location)), observe=observe)


def is_sweep(location: str | os.PathLike[str]) -> bool:
    """Return True if `location` holds a sweep, even a damaged one. Any URL is assumed to."""
    return (
        _is_url(location) or has_record(folder := absolute_folder(location)) or _is_mirror(folder)
    )


def _is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def _is_mirror(folder: Path) -> bool:
    markers = (layout.SEGMENTS, layout.POINTER)
    return not has_record(folder) and any(os.path.exists(folder / marker) for marker in markers)
