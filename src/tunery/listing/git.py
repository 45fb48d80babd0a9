"""Asks git which files it ignores."""

import os
import subprocess
from pathlib import Path

from tunery.model import layout

_PATIENCE = 120
# In a hook these name one repository, and a project may have several.
_OVERRIDES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class Git:
    """Remembers what git has said of each folder. No path that it is given may be behind a link."""

    def __init__(self) -> None:
        self._tops: dict[Path, Path | None] = {}
        self._seen: dict[tuple[Path, Path], set[Path] | None] = {}

    def top_of(self, folder: Path) -> Path | None:
        """Returns the top of the repository that a folder is in."""
        if folder not in self._tops:
            above = None if folder == folder.parent else self.top_of(folder.parent)
            self._tops[folder] = folder if os.path.exists(folder / ".git") else above
        return self._tops[folder]

    def ignores(self, path: Path) -> bool | None:
        """Tells whether git ignores a file, or all in a folder. None where git can't tell."""
        if (top := self.top_of(path.parent)) is None:
            return None
        scope = next((each for each in path.parents if (top, each) in self._seen), None)
        scope = scope or (top if path.parent == top else path)
        if (top, scope) not in self._seen:
            self._seen[top, scope] = _not_ignored(top, scope)
        seen = self._seen[top, scope]
        return None if seen is None else path not in seen


def _not_ignored(top: Path, scope: Path) -> set[Path] | None:
    """Lists the files in `scope` that are tracked or could be added, and the folders above them."""
    command = ["git", "--literal-pathspecs", "ls-files", "-z", "--cached", "--others"]
    command += ["--exclude-standard", f"--exclude={layout.RUNS}", "--", os.path.relpath(scope, top)]
    variables = {name: value for name, value in os.environ.items() if name not in _OVERRIDES}
    variables["GIT_CEILING_DIRECTORIES"] = str(top.parent)
    try:
        done = subprocess.run(
            command, cwd=top, env=variables, capture_output=True, timeout=_PATIENCE, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    files = {top / os.fsdecode(name) for name in done.stdout.split(b"\0") if name}
    folders = {file.parent for file in files}
    return files.union(folders, *(folder.parents for folder in folders))
