"""Gives a trial its own version of folders that a script writes by a fixed, relative path.

The program runs in a temporary tree that has the shape of the real one. Each entry there is a link
to the real entry, except that the own folders lead into the trial's folder.
"""

import os
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tunery.worker.observer._tunery_observer import LINK_TREE

_MAX_ENTRIES = 2000
"""A larger folder above the working directory, such as a crowded /tmp, gets no links."""


class LinkTree:
    """The tree for one run of a program. `work` is the trial's folder."""

    def __init__(self, own_folders: Sequence[str], work: Path, scratch: Path) -> None:
        self._root = Path(tempfile.mkdtemp(suffix=LINK_TREE, dir=scratch))
        self._work = work
        own = [Path(os.path.abspath(folder)) for folder in own_folders]
        self._parents = {Path.cwd(), *(folder.parent for folder in own)}
        self._folders = {each for parent in self._parents for each in (parent, *parent.parents)}
        self._links: set[Path] = set()
        for folder in self._folders:
            self.path_of(folder).mkdir(parents=True, exist_ok=True)
        for folder in own:
            # A file or a Python package of that name is a part of the project.
            if not (folder.is_file() or (folder / "__init__.py").exists()):
                (work / folder.name).mkdir(exist_ok=True)
                self._link(folder, work / folder.name)
        for folder in self._folders:
            names = _names_in(folder)
            for name in names if folder in self._parents or len(names) <= _MAX_ENTRIES else ():
                self._link(folder / name, folder / name)

    def path_of(self, real: str | Path) -> Path:
        """Return where a real path is in the tree."""
        return self._root / os.path.abspath(real).lstrip("/")

    def entering(self, argv: list[str]) -> list[str]:
        """Return `argv`, changed so that a `cd` to an own folder's parent stays in the tree."""
        for parent in self._parents:
            old, new = (
                f"cd {shlex.quote(str(path))} &&" for path in (parent, self.path_of(parent))
            )
            argv = [word.replace(old, new) for word in argv]
        return argv

    def close(self) -> None:
        """Move what the program has added to the real folders, and remove the tree."""
        for folder in self._folders:
            for real in (folder / name for name in _names_in(self.path_of(folder))):
                is_ours = real in self._links and self.path_of(real).is_symlink()
                if not is_ours and real not in self._folders:
                    self._keep(real)
        shutil.rmtree(self._root, ignore_errors=True)

    def _link(self, real: Path, target: Path) -> None:
        if real not in self._folders and real not in self._links:
            self.path_of(real).symlink_to(target)
            self._links.add(real)

    def _keep(self, real: Path) -> None:
        """Move an entry to its real place, or to the trial's folder if that place is taken."""
        made = self.path_of(real)
        if real not in self._links and not os.path.lexists(real):
            with suppress(OSError):
                shutil.move(made, real)
                return
        if made.is_dir() and not made.is_symlink():
            shutil.copytree(made, self._work / real.name, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.move(made, self._work / real.name)


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []
