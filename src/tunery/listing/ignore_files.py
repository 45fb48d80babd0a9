"""Reads ignore files, and judges paths by their patterns."""

import os
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec


class Rules(NamedTuple):
    """Holds ignore files' patterns, each with the folder that they start at. Later ones win."""

    levels: tuple[tuple[Path, GitIgnoreSpec], ...] = ()

    def plus(self, folder: Path, name: str | Path) -> "Rules":
        file = folder / name
        return Rules((*self.levels, (folder, _read(file)))) if os.path.isfile(file) else self

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """Returns true if the path is ignored, false if a `!` lets it through, and else None."""
        for folder, spec in reversed(self.levels):
            name = os.path.relpath(path, folder) + "/" * is_folder
            if (is_ignored := spec.check_file(name).include) is not None:
                return is_ignored
        return None

    def exceptions(self) -> list[tuple[Path, str]]:
        """Lists the patterns that begin with `!`, without it."""
        return [
            (folder, str(getattr(pattern, "pattern", "")).strip()[1:])
            for folder, spec in self.levels
            for pattern in spec.patterns
            if pattern.include is False
        ]

    def may_let_through(self, folder: Path) -> bool:
        """Tells whether a `!` could match something in the folder."""
        return any(
            _may_match_below(pattern, folder.relative_to(start).parts)
            for start, pattern in self.exceptions()
        )


def _may_match_below(pattern: str, folder: tuple[str, ...]) -> bool:
    if "/" not in pattern.rstrip("/"):
        return True
    for wanted, name in zip(pattern.strip("/").split("/"), folder, strict=False):
        if wanted == "**" or not fnmatch(name, wanted.replace("\\", "")):
            return wanted == "**"
    return True


def _read(file: Path) -> GitIgnoreSpec:
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    if file.name == ".dockerignore":
        lines = [_anchored(line.strip()) for line in lines if line.strip()[:1] not in ("", "#")]
    return GitIgnoreSpec.from_lines(filter(_is_pattern, lines))


def _anchored(pattern: str) -> str:
    """Docker's patterns all start at the root."""
    sign = "!" if pattern.startswith("!") else ""
    return f"{sign}/{os.path.normpath(pattern.removeprefix('!').strip()).lstrip('/')}"


def _is_pattern(line: str) -> bool:
    """Git passes over a line that it can't read."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True
