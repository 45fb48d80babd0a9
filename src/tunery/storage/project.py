"""Choosing which of the user's files are sent to another machine.

It runs in the process that packs them: the controller, or the one that builds an image or starts a
launch. Ignored files and credentials are withheld, and the user is told which.
"""

import os
import re
import subprocess
from collections.abc import Container, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from pathspec import GitIgnoreSpec

from tunery.model import layout
from tunery.storage.secret_files import holds_credentials, is_credentials_name

_MAX_NAMES_SHOWN = 8
"""The most withheld files that a notice names."""

_GIT_TIMEOUT = 120
# In a git hook, these variables point at one repository, but a project may have several.
_GIT_OVERRIDES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")

_IGNORE_FILE = ".tuneryignore"
_ALWAYS_SKIPPED = (
    ".git",
    "__pycache__",
    "node_modules",
    ".ipynb_checkpoints",
    ".*_cache",
    layout.RUNS,
)
# A folder with one of these in it is a Python environment or a sweep, and is never sent.
_MARKER_FILES = ("pyvenv.cfg", "conda-meta", layout.RECORD, layout.LOCK)


class Withheld(Struct):
    """The files that were not sent, and the ignore file in which the user can allow them."""

    ignore_file: str = ""
    names: list[str] = []
    """Paths relative to the folder of `ignore_file`. A folder's path ends in a slash."""

    def without(self, sent: Container[str]) -> "Withheld":
        """Return a copy without the names that were sent after all."""
        return Withheld(self.ignore_file, [name for name in self.names if name not in sent])

    def notice(self) -> str | None:
        """Say what was withheld and how to send it. Return None if nothing was."""
        if not (names := sorted(set(self.names))):
            return None
        more = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
        listed = ", ".join(names[:_MAX_NAMES_SHOWN])
        return (
            f"Not sent, as ignored files or credentials: {listed}{more}. "
            f"To send one, add a line such as `!{names[0]}` to {self.ignore_file}."
        )

    def hint(self, error: str) -> str | None:
        """Return the cause and the fix if a remote error names a withheld file, or else None."""
        paths = re.findall(r"[\w./-]+", error)
        files = {os.path.basename(path.rstrip(".")) for path in paths}
        folders = {part for path in paths if "/" in path for part in path.split("/")}
        folders.update(re.findall(r"['\"]([\w.-]+)['\"]", error))
        modules = " ".join(re.findall(r"(?:No module named|import name) '([\w.]+)'", error))
        files.update(f"{module}.py" for module in re.findall(r"\w+", modules))
        for name in self.names:
            if Path(name).name in (folders if name.endswith("/") else files):
                return (
                    f"{name} was not sent, since it is ignored or holds credentials. To send it, "
                    f"add the line `!{name}` to {self.ignore_file}"
                )
        return None


class GitIgnoreChecker:
    """Asks git which paths it ignores, and caches the answers for each folder.

    The paths that it is given must not pass through a symbolic link.
    """

    def __init__(self) -> None:
        self._tops: dict[Path, Path | None] = {}
        self._unignored: dict[tuple[Path, Path], set[Path] | None] = {}

    def top_of(self, folder: Path) -> Path | None:
        """Return the root of the repository that contains `folder`, or None if there is none."""
        if folder not in self._tops:
            outer = None if folder == folder.parent else self.top_of(folder.parent)
            self._tops[folder] = folder if os.path.exists(folder / ".git") else outer
        return self._tops[folder]

    def ignores(self, path: Path) -> bool | None:
        """Return whether git ignores a file or a whole folder, or None if git can't tell."""
        if (top := self.top_of(path.parent)) is None:
            return None
        scope = next((each for each in path.parents if (top, each) in self._unignored), None)
        scope = scope or (top if path.parent == top else path)
        if (top, scope) not in self._unignored:
            self._unignored[top, scope] = _not_ignored(top, scope)
        unignored = self._unignored[top, scope]
        return None if unignored is None else path not in unignored


def _not_ignored(top: Path, scope: Path) -> set[Path] | None:
    """List the files in `scope` that are tracked or could be added, and the folders above them.

    `top` is the repository's root. Return None if git fails.
    """
    command = ["git", "--literal-pathspecs", "ls-files", "-z", "--cached", "--others"]
    command += ["--exclude-standard", f"--exclude={layout.RUNS}", "--", os.path.relpath(scope, top)]
    variables = {name: value for name, value in os.environ.items() if name not in _GIT_OVERRIDES}
    variables["GIT_CEILING_DIRECTORIES"] = str(top.parent)
    try:
        done = subprocess.run(
            command, cwd=top, env=variables, capture_output=True, timeout=_GIT_TIMEOUT, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    files = {top / os.fsdecode(name) for name in done.stdout.split(b"\0") if name}
    folders = {file.parent for file in files}
    return files.union(folders, *(folder.parents for folder in folders))


class IgnoreRules(NamedTuple):
    """The patterns of several ignore files, each with its base folder. Later files win."""

    levels: tuple[tuple[Path, GitIgnoreSpec], ...] = ()

    def plus(self, folder: Path, name: str | Path) -> "IgnoreRules":
        """Return these rules followed by those of the ignore file `folder/name`, if it exists."""
        file = folder / name
        return (
            IgnoreRules((*self.levels, (folder, _read_ignore_file(file))))
            if os.path.isfile(file)
            else self
        )

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """Return True if the path is ignored, False if a `!` allows it, or None for no match."""
        for folder, spec in reversed(self.levels):
            name = os.path.relpath(path, folder) + "/" * is_folder
            if (is_ignored := spec.check_file(name).include) is not None:
                return is_ignored
        return None

    def exceptions(self) -> list[tuple[Path, str]]:
        """List the patterns that begin with `!`, without the `!` and with their base folders."""
        return [
            (folder, str(getattr(pattern, "pattern", "")).strip()[1:])
            for folder, spec in self.levels
            for pattern in spec.patterns
            if pattern.include is False
        ]

    def may_allow_inside(self, folder: Path) -> bool:
        """Return True if a `!` pattern could match something in the folder."""
        return any(
            _may_match_below(pattern, folder.relative_to(start).parts)
            for start, pattern in self.exceptions()
        )


def _may_match_below(pattern: str, folder: tuple[str, ...]) -> bool:
    """Return True if `pattern` could match something in the folder with these path parts."""
    if "/" not in pattern.rstrip("/"):
        return True
    for wanted, name in zip(pattern.strip("/").split("/"), folder, strict=False):
        if wanted == "**" or not fnmatch(name, wanted.replace("\\", "")):
            return wanted == "**"
    return True


def _read_ignore_file(file: Path) -> GitIgnoreSpec:
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    if file.name == ".dockerignore":
        lines = [_anchored(line.strip()) for line in lines if line.strip()[:1] not in ("", "#")]
    return GitIgnoreSpec.from_lines(filter(_is_pattern, lines))


def _anchored(pattern: str) -> str:
    """Convert a .dockerignore pattern to git's syntax. Docker's patterns all start at the root."""
    sign = "!" if pattern.startswith("!") else ""
    return f"{sign}/{os.path.normpath(pattern.removeprefix('!').strip()).lstrip('/')}"


def _is_pattern(line: str) -> bool:
    """Return True if the line is a valid pattern. Git skips invalid lines too."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


class _FolderContext(NamedTuple):
    """The rules and flags that apply to everything in one folder, during the walk."""

    tunery_rules: IgnoreRules
    """The rules from .tuneryignore files."""
    git: IgnoreRules
    """The rules from .gitignore files, for when git itself can't tell."""
    ancestors: tuple[Path, ...] = ()
    """The real paths of the enclosing folders, to detect cycles of links."""
    is_ignored: bool = False
    is_secret: bool = False


class Project:
    """Chooses the files to send from `root`, and remembers those that it withheld.

    Credentials, and files that git or Docker ignores, are sent only if .tuneryignore allows them.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._git = GitIgnoreChecker()
        self._docker = IgnoreRules().plus(root, ".dockerignore")
        self.withheld = Withheld(str(root / _IGNORE_FILE))

    def files(self) -> Iterator[Path]:
        """Yield the files to send, in sorted order."""
        self._git.ignores(self.root.resolve())  # Fill the cache for all of `root` in one call.
        return self._walk(self.root, _FolderContext(IgnoreRules(), self._rules_above(self.root)))

    def allows_module(self, file: Path) -> bool:
        """Return True if a module that the target imports may be sent. It may be outside `root`."""
        if IgnoreRules().plus(self.root, _IGNORE_FILE).verdict(file, is_folder=False) is False:
            return True
        if is_ignored := self._git_ignores_target(file):
            self._withhold(file, is_folder=False)
        return not is_ignored

    def _withhold(self, path: Path, is_folder: bool) -> None:
        self.withheld.names.append(os.path.relpath(path, self.root) + "/" * is_folder)

    def _rules_above(self, folder: Path) -> IgnoreRules:
        """Read the git patterns that `folder` inherits from its repository, or else from `root`."""
        rules, top = IgnoreRules(), self._git.top_of(folder)
        if top:
            settings = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
            rules = rules.plus(top, settings / "git/ignore").plus(top, ".git/info/exclude")
        for parent in reversed(folder.parents):
            if parent.is_relative_to(top or self.root):
                rules = rules.plus(parent, ".gitignore")
        return rules

    def _walk(self, folder: Path, context: _FolderContext) -> Iterator[Path]:
        """Yield the files to send from `folder` and its subfolders, and note those withheld."""
        if (real := folder.resolve()) in context.ancestors:
            return  # A symbolic link has made a cycle.
        tunery_rules, git = (
            context.tunery_rules.plus(folder, _IGNORE_FILE),
            context.git.plus(folder, ".gitignore"),
        )
        context = context._replace(
            tunery_rules=tunery_rules, git=git, ancestors=(*context.ancestors, real)
        )
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir()
            if _is_always_skipped(path, is_folder) or (
                verdict := tunery_rules.verdict(path, is_folder)
            ):
                continue
            is_allowed = verdict is False
            is_secret = context.is_secret or holds_credentials(path)
            is_secret = is_secret and not (is_allowed and _is_allowed_by_name(path, tunery_rules))
            is_ignored = context.is_ignored or self._git_ignores(path, real / path.name, git)
            is_unwanted = is_ignored or self._docker.verdict(path, is_folder)
            is_sent = not is_secret and (is_allowed or not is_unwanted)
            # Unlike git, Docker lets a pattern bring back a file from an ignored folder.
            rules = [tunery_rules] if is_ignored or is_secret else [tunery_rules, self._docker]
            if is_folder and (is_sent or any(each.may_allow_inside(path) for each in rules)):
                inner = context._replace(is_ignored=is_ignored, is_secret=is_secret)
                yield from self._walk(path, inner)
            elif is_sent:
                yield path
            elif not is_folder or any(path.iterdir()):
                self._withhold(path, is_folder)

    def _git_ignores_target(self, path: Path) -> bool:
        """Return True if git ignores what `path` resolves to, wherever that is."""
        real = path.resolve()
        if (answer := self._git.ignores(real)) is not None:
            return answer
        rules = self._rules_above(real.parent).plus(real.parent, ".gitignore")
        return bool(rules.verdict(real, real.is_dir()))

    def _git_ignores(self, path: Path, real: Path, rules: IgnoreRules) -> bool:
        """Return True if git ignores `path`, or its target if it is a link.

        `real` is the path with its parent folders resolved. `rules` decide if git can't tell.
        """
        answer, is_link = self._git.ignores(real), real.is_symlink()
        if answer or (is_link and self._git_ignores_target(real)):
            return True
        # Git never treats a link as a folder, so it would not match one against `data/`.
        return (answer is None or is_link) and bool(rules.verdict(path, path.is_dir()))


def project_files(root: Path) -> Iterator[Path]:
    """Yield the files to send from `root`."""
    return Project(root).files()


def _is_always_skipped(path: Path, is_folder: bool) -> bool:
    """Return True for what is skipped without a notice, such as a cache or an unreadable folder."""
    if any(fnmatch(path.name, pattern) for pattern in _ALWAYS_SKIPPED):
        return True
    if not is_folder:
        return not path.is_file()
    return not os.access(path, os.R_OK | os.X_OK) or any(
        (path / mark).exists() for mark in _MARKER_FILES
    )


def _is_allowed_by_name(path: Path, tunery_rules: IgnoreRules) -> bool:
    """Return True if a `!` pattern is meant for these credentials.

    Broad patterns such as `!*.json` and `!conf/` don't count.
    """
    names = (pattern.rstrip("/").rpartition("/")[2] for _, pattern in tunery_rules.exceptions())
    return any(
        name == path.name or (is_credentials_name(name) and fnmatch(path.name, name))
        for name in names
    )
