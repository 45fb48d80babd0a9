"""Helpers for local folders: finding, listing, creating, replacing and removing them.

It runs in any process that uses storage or copies folders, such as the controller or an agent.
"""

import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from tunery.storage.syncing import sync

_DRAFT = re.compile(r"\.draft-[0-9a-f]{16}")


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
