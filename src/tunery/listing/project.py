"""Lists the user's files, as far as they belong on another machine."""

import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from tunery.listing.credentials import holds_credentials, is_credentials_name
from tunery.listing.git import Git
from tunery.listing.ignore_files import Rules
from tunery.listing.withheld import Withheld
from tunery.model import layout

_OWN = ".tuneryignore"
_CLUTTER = (".git", "__pycache__", "node_modules", ".ipynb_checkpoints", ".*_cache", layout.RUNS)
# A folder with one of these in it is an environment or a sweep.
_MARKS = ("pyvenv.cfg", "conda-meta", layout.RECORD, layout.LOCK)


class _Level(NamedTuple):
    """What holds for all that is in a folder."""

    own: Rules
    git: Rules
    """For where git itself can't tell."""
    above: tuple[Path, ...] = ()
    is_ignored: bool = False
    is_secret: bool = False


class Project:
    """Chooses the files to send from `root`, and remembers those that it withheld.

    What git or Docker ignores, and credentials, go only if .tuneryignore lets them through.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._git = Git()
        self._docker = Rules().plus(root, ".dockerignore")
        self.withheld = Withheld(str(root / _OWN))

    def files(self) -> Iterator[Path]:
        """Yields them in order."""
        self._git.ignores(self.root.resolve())  # One call then serves for all that is in it.
        return self._walk(self.root, _Level(Rules(), self._rules_above(self.root)))

    def allows_module(self, file: Path) -> bool:
        """Tells whether a module that the target imports may be sent. It may be outside `root`."""
        if Rules().plus(self.root, _OWN).verdict(file, is_folder=False) is False:
            return True
        if is_ignored := self._git_ignores_target(file):
            self._withhold(file, is_folder=False)
        return not is_ignored

    def _withhold(self, path: Path, is_folder: bool) -> None:
        self.withheld.names.append(os.path.relpath(path, self.root) + "/" * is_folder)

    def _rules_above(self, folder: Path) -> Rules:
        """Reads the patterns that reach a folder from its repository, or else from `root`."""
        rules, top = Rules(), self._git.top_of(folder)
        if top:
            settings = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
            rules = rules.plus(top, settings / "git/ignore").plus(top, ".git/info/exclude")
        for parent in reversed(folder.parents):
            if parent.is_relative_to(top or self.root):
                rules = rules.plus(parent, ".gitignore")
        return rules

    def _walk(self, folder: Path, level: _Level) -> Iterator[Path]:
        if (real := folder.resolve()) in level.above:
            return  # A link leads back up.
        own, git = level.own.plus(folder, _OWN), level.git.plus(folder, ".gitignore")
        level = level._replace(own=own, git=git, above=(*level.above, real))
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir()
            if _is_clutter(path, is_folder) or (verdict := own.verdict(path, is_folder)):
                continue
            is_let_through = verdict is False
            is_secret = level.is_secret or holds_credentials(path)
            is_secret = is_secret and not (is_let_through and _is_named(path, own))
            is_ignored = level.is_ignored or self._git_ignores(path, real / path.name, git)
            is_unwanted = is_ignored or self._docker.verdict(path, is_folder)
            is_sent = not is_secret and (is_let_through or not is_unwanted)
            # Unlike git, Docker lets a pattern bring back a file from an ignored folder.
            rules = [own] if is_ignored or is_secret else [own, self._docker]
            if is_folder and (is_sent or any(each.may_let_through(path) for each in rules)):
                inner = level._replace(is_ignored=is_ignored, is_secret=is_secret)
                yield from self._walk(path, inner)
            elif is_sent:
                yield path
            elif not is_folder or any(path.iterdir()):
                self._withhold(path, is_folder)

    def _git_ignores_target(self, path: Path) -> bool:
        """Judges what a path leads to, wherever that is."""
        real = path.resolve()
        if (answer := self._git.ignores(real)) is not None:
            return answer
        rules = self._rules_above(real.parent).plus(real.parent, ".gitignore")
        return bool(rules.verdict(real, real.is_dir()))

    def _git_ignores(self, path: Path, real: Path, rules: Rules) -> bool:
        answer, is_link = self._git.ignores(real), real.is_symlink()
        if answer or (is_link and self._git_ignores_target(real)):
            return True
        # To git a link is never a folder, so that `data/` would not cover one.
        return (answer is None or is_link) and bool(rules.verdict(path, path.is_dir()))


def project_files(root: Path) -> Iterator[Path]:
    return Project(root).files()


def _is_clutter(path: Path, is_folder: bool) -> bool:
    if any(fnmatch(path.name, pattern) for pattern in _CLUTTER):
        return True
    if not is_folder:
        return not path.is_file()
    return not os.access(path, os.R_OK | os.X_OK) or any((path / mark).exists() for mark in _MARKS)


def _is_named(path: Path, own: Rules) -> bool:
    """Tells whether a `!` is meant for these credentials, as `!*.json` and `!conf/` are not."""
    names = (pattern.rstrip("/").rpartition("/")[2] for _, pattern in own.exceptions())
    return any(
        name == path.name or (is_credentials_name(name) and fnmatch(path.name, name))
        for name in names
    )
