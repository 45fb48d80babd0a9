"""Folders on this machine: what is in one, making one appear whole, and storage in one."""

import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from tunery.model.errors import InputError
from tunery.storage.syncing import sync

_DRAFT = re.compile(r"\.draft-[0-9a-f]{16}")

_PRIVATE = 0o700
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)


class File(Struct, frozen=True):
    path: str
    size: int
    is_executable: bool


class Contents(Struct, frozen=True):
    """Paths are relative, and a folder comes before those in it."""

    folders: list[str]
    files: list[File]


def contents_of(root: Path) -> Contents:
    """A link counts as what it leads to, since that may not be on the next machine."""
    contents = Contents([], [])

    def visit(prefix: str, ancestors: tuple[Path, ...]) -> None:
        for name in sorted(os.listdir(root / prefix)):
            path = root / prefix / name
            if path.is_file():
                status = path.stat()
                is_executable = bool(status.st_mode & stat.S_IXUSR)
                contents.files.append(File(prefix + name, status.st_size, is_executable))
            elif path.is_dir() and (real := path.resolve()) not in ancestors:
                contents.folders.append(prefix + name)
                visit(f"{prefix}{name}/", (*ancestors, real))

    visit("", (root.resolve(),))
    return contents


def is_inside(path: str) -> bool:
    """Whether a relative path stays below where it starts."""
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def draft_name() -> str:
    return f".draft-{secrets.token_hex(8)}"


def is_draft(name: str) -> bool:
    return _DRAFT.fullmatch(name) is not None


@contextmanager
def atomic_folder(final: Path, contents: Contents, mode: int = 0o777) -> Iterator[Path]:
    """Gives a draft for the block to put the files in, which then takes the place of `final`."""
    for path in (*contents.folders, *(file.path for file in contents.files)):
        if not is_inside(path):
            raise PermissionError(f"the stored name {path!r} leads out of its folder")
    make_folders(final.parent, mode)
    draft, old = final.with_name(draft_name()), final.with_name(draft_name())
    try:
        draft.mkdir(mode)
        for folder in contents.folders:
            (draft / folder).mkdir()
        yield draft
        for file in contents.files:
            _finish(draft / file.path, file)
        for folder in ("", *contents.folders):
            sync(draft / folder)
        with suppress(FileNotFoundError):
            final.rename(old)
        draft.rename(final)
        sync(final.parent)
    finally:
        remove(draft)
        remove(old)


def _finish(path: Path, file: File) -> None:
    status = path.stat()
    if status.st_size != file.size:
        raise OSError(f"{file.path} has {status.st_size:,} bytes and should have {file.size:,}")
    if file.is_executable:
        path.chmod(status.st_mode | (status.st_mode & 0o444) >> 2)
    sync(path)


def make_folders(folder: Path, mode: int) -> None:
    if not folder.is_dir():
        make_folders(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)
        sync(folder.parent)


def remove(path: Path) -> None:
    """Others may be removing it too."""
    while os.path.lexists(path):
        with suppress(FileNotFoundError):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()


def state_folder(name: str) -> Path:
    given = os.environ.get("XDG_STATE_HOME", "")
    top = given if os.path.isabs(given) else os.path.expanduser("~/.local/state")
    return Path(top, "tunery", name)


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

    def is_transient(self, error: Exception) -> bool:
        return getattr(error, "errno", None) not in _LASTING

    def write(self, path: str, data: bytes) -> None:
        final = Path(path)
        make_folders(final.parent, _PRIVATE)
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
            remove(Path(path))

    remove_files = remove

    def contents(self, path: str) -> Contents:
        return contents_of(Path(path)) if os.path.isdir(path) else Contents([], [])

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
    contents = contents_of(source)
    with atomic_folder(target, contents, mode) as draft:
        for file in contents.files:
            shutil.copyfile(source / file.path, draft / file.path)
