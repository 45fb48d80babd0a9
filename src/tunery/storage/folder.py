"""Storage in a folder, such as one on a network file system."""

import errno
import os
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from tunery.model.errors import InputError
from tunery.storage import files
from tunery.storage.syncing import sync

_PRIVATE = 0o700
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)


class FolderStorage:
    """Its paths are absolute."""

    def check(self, path: str, probe: Callable[[], None]) -> None:
        try:
            probe()
        except OSError as error:
            cause = "a file is in its way" if isinstance(error, FileExistsError) else None
            raise InputError(
                f"{path} could not be written to: {cause or self.cause(error)}. Name a folder "
                "that you can write to on every machine."
            ) from None

    def cause(self, error: Exception) -> str:
        return getattr(error, "strerror", None) or str(error)

    def may_pass(self, error: Exception) -> bool:
        return getattr(error, "errno", None) not in _LASTING

    def write(self, path: str, data: bytes) -> None:
        final = Path(path)
        files.make_folders(final.parent, _PRIVATE)
        draft = final.with_name(files.draft_name())
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.rename(final)
        except BaseException:
            files.remove(draft)
            raise
        with suppress(FileNotFoundError):  # Its reader may have cleared up already.
            sync(final.parent)

    def read(self, path: str) -> bytes | None:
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
            files.remove(Path(path))

    remove_files = remove

    def contents(self, path: str) -> files.Contents:
        return files.contents_of(Path(path)) if os.path.isdir(path) else files.Contents([], [])

    def remove_within(self, path: str, names: Collection[str]) -> None:
        self.remove([f"{path}/{name}" for name in names])

    def upload(self, local: Path, path: str) -> None:
        _copy(local, Path(path), _PRIVATE)

    def download(self, path: str, local: Path) -> bool:
        if is_there := Path(path).is_dir():
            _copy(Path(path), local, 0o777)
        return is_there


def _copy(source: Path, target: Path, mode: int) -> None:
    if target.exists() and source.samefile(target):
        return
    contents = files.contents_of(source)
    with files.atomic_folder(target, contents, mode) as draft:
        for file in contents.files:
            shutil.copyfile(source / file.path, draft / file.path)
