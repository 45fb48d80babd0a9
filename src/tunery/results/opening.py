"""From what the user calls a sweep's place to its folder, or to a reader of it."""

import os
from pathlib import Path

from tunery.model import layout
from tunery.model.errors import InputError
from tunery.record.folder import has_record
from tunery.results.folder_source import FolderSource, Observer

_LONGEST_NAME = 255


def absolute_folder(path: str | os.PathLike[str]) -> Path:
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


def open_sweep(place: str | os.PathLike[str], observe: Observer | None = None) -> FolderSource:
    """`place` is its folder, or its mirror's."""
    if not _is_url(place) and not _is_mirror(folder := absolute_folder(place)):
        return FolderSource(folder, observe)
    from tunery.results.mirror_source import MirrorSource
    from tunery.storage.location import Storage

    return MirrorSource(Storage(str(place)), observe=observe)


def is_sweep(place: str | os.PathLike[str]) -> bool:
    """Whether it names one sweep, sound or not. Any URL is taken to."""
    return _is_url(place) or has_record(folder := absolute_folder(place)) or _is_mirror(folder)


def _is_url(place: object) -> bool:
    return isinstance(place, str) and "://" in place


def _is_mirror(folder: Path) -> bool:
    marks = (layout.SEGMENTS, layout.POINTER)
    return not has_record(folder) and any(os.path.exists(folder / mark) for mark in marks)
