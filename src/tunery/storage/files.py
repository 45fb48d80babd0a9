"""Local folders: listing one, replacing one atomically, and using one as a `Storage` backend.

It runs in any process that uses storage or copies folders, such as the controller or an agent.
"""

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


class File(Struct, frozen=True):
    """One file in a folder's `Contents`."""

    path: str
    size: int
    is_executable: bool


class Contents(Struct, frozen=True):
    """Everything in a folder. Paths are relative, and a folder comes before its subfolders."""

    folders: list[str]
    files: list[File]


def contents_of(root: Path) -> Contents:
    """List everything below `root`.

    A symbolic link is listed as its target, since the target may not exist on another machine.
    """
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
    """Return True if `path` is relative and has no empty, `.` or `..` part, so it can't escape."""
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def draft_name() -> str:
    """Return a unique name for a file or folder that is still being written."""
    return f".draft-{secrets.token_hex(8)}"


def is_draft(name: str) -> bool:
    return _DRAFT.fullmatch(name) is not None


@contextmanager
def atomic_folder(final: Path, contents: Contents, mode: int = 0o777) -> Iterator[Path]:
    """Yield a draft folder for the block to fill, and then replace `final` with it.

    Args:
        final: The folder to create or replace. It is left as it was if the block fails.
        contents: What the draft must hold. Its folders are created here. The block writes the
            files, and their sizes are checked afterwards.
        mode: The permissions of the new folder and of any parents that are created.
    """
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
            _finish_file(draft / file.path, file)
        for folder in ("", *contents.folders):
            sync(draft / folder)
        with suppress(FileNotFoundError):
            final.rename(old)
        draft.rename(final)
        sync(final.parent)
    finally:
        remove(draft)
        remove(old)


def _finish_file(path: Path, file: File) -> None:
    """Check a written file's size, make it executable if it should be, and sync it."""
    status = path.stat()
    if status.st_size != file.size:
        raise OSError(f"{file.path} has {status.st_size:,} bytes and should have {file.size:,}")
    if file.is_executable:
        path.chmod(status.st_mode | (status.st_mode & 0o444) >> 2)
    sync(path)


def make_folders(folder: Path, mode: int) -> None:
    """Create a folder and its missing parents with `mode`, and sync each new entry to disk."""
    if not folder.is_dir():
        make_folders(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)
        sync(folder.parent)


def remove(path: Path) -> None:
    """Remove a file or a folder if it exists. Other processes may be removing it too."""
    while os.path.lexists(path):
        with suppress(FileNotFoundError):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()


def state_folder(name: str) -> Path:
    """Return the path of Tunery's folder `name` in the user's XDG state directory."""
    given = os.environ.get("XDG_STATE_HOME", "")
    top = given if os.path.isabs(given) else os.path.expanduser("~/.local/state")
    return Path(top, "tunery", name)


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
