"""The backend of `Storage` for a folder, on this machine or on a shared file system."""

import errno
import os
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from tunery.model.errors import InputError
from tunery.storage.files import (
    Contents,
    atomic_folder,
    contents_of,
    draft_name,
    make_folders,
    remove,
)
from tunery.storage.syncing import sync

_PRIVATE_MODE = 0o700
_PERMANENT_ERRORS = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
)
"""The errors that trying again won't fix."""


class FolderStorage:
    """The operations of `Storage` on a folder. `Storage` documents them. Paths are absolute."""

    def check(self, path: str, probe: Callable[[], None]) -> None:
        """Run `probe`, and raise an `InputError` if it fails."""
        try:
            probe()
        except OSError as error:
            cause = "a file is in its way" if isinstance(error, FileExistsError) else None
            raise InputError(
                f"{path} could not be written to: {cause or self.cause(error)}. Name a folder "
                "that you can write to on every machine."
            ) from None

    def cause(self, error: Exception) -> str:
        """Describe an error in a few words."""
        return getattr(error, "strerror", None) or str(error)

    def is_transient(self, error: Exception) -> bool:
        """Return True if trying again might help."""
        return getattr(error, "errno", None) not in _PERMANENT_ERRORS

    def write(self, path: str, data: bytes) -> None:
        final = Path(path)
        make_folders(final.parent, _PRIVATE_MODE)
        draft = final.with_name(draft_name())
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.rename(final)
        except BaseException:
            remove(draft)
            raise
        with suppress(FileNotFoundError):  # The reader may have removed the folder already.
            sync(final.parent)

    def read(self, path: str) -> bytes | None:
        """Return a file's bytes, or None if there is no such file."""
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return Path(path).read_bytes()
        return None

    def names(self, path: str) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(path)
        return []

    def folders(self, path: str, depth: int) -> list[str]:
        found = [""]
        for _ in range(depth):
            below = (f"{each}/{name}" for each in found for name in self.names(path + each))
            found = [each for each in below if os.path.isdir(path + each)]
        return [each[1:] for each in found]

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            remove(Path(path))

    remove_files = remove

    def contents(self, path: str) -> Contents:
        return contents_of(Path(path)) if os.path.isdir(path) else Contents([], [])

    def remove_within(self, path: str, names: Collection[str]) -> None:
        self.remove([f"{path}/{name}" for name in names])

    def upload(self, local: Path, path: str) -> None:
        _copy(local, Path(path), _PRIVATE_MODE)

    def download(self, path: str, local: Path) -> bool:
        if exists := Path(path).is_dir():
            _copy(Path(path), local, 0o777)
        return exists


def _copy(source: Path, target: Path, mode: int) -> None:
    """Replace the folder `target` with a copy of `source`, unless they are the same folder."""
    if target.exists() and source.samefile(target):
        return
    contents = contents_of(source)
    with atomic_folder(target, contents, mode) as draft:
        for file in contents.files:
            shutil.copyfile(source / file.path, draft / file.path)
