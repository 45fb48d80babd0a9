"""Chooses which of the user's files go to another machine, and says which were withheld."""

import os
import re
import subprocess
from collections.abc import Container, Iterator
from contextlib import suppress
from fnmatch import fnmatch, translate
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from pathspec import GitIgnoreSpec

from tunery.model import layout

_NAMED = 8

_CREDENTIAL_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", ".secrets", ".secrets.*"),
    *(f"secrets.{suffix}" for suffix in ("json", "toml", "yaml", "yml")),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.keytab"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", ".ssh", ".gnupg", ".password-store"),
    *(".netrc", "_netrc", ".git-credentials", ".htpasswd", ".vault-token", ".*_history"),
    *(".npmrc", ".yarnrc.yml", ".pypirc", "pip.conf", ".condarc", ".dockercfg"),
    *(".pgpass", ".pg_service.conf", ".my.cnf", ".mylogin.cnf"),
    *(".aws", ".azure", ".oci", ".kube", "kubeconfig", "*.kubeconfig"),
    *(".boto", ".s3cfg", "rclone.conf", ".terraformrc", "*.tfstate", "*.tfstate.backup"),
    *("*credentials*.json", "*service[-_]account*.json", "client_secret*.json"),
    *(".kaggle", "kaggle.json", ".databrickscfg", ".comet.config", "clearml.conf", ".modal.toml"),
)
_CREDENTIAL_PATHS = (
    *(".docker/config.json", "containers/auth.json", ".dvc/config.local", "pypoetry/auth.toml"),
    *(".config/gcloud", "gh/hosts.yml", "*huggingface/token", "huggingface/stored_tokens"),
    *(".cargo/credentials*", ".gem/credentials", ".m2/settings.xml", ".aws/*", ".ssh/*", ".kube/*"),
)
_NAME_PATTERN, _PATH_PATTERN = (
    re.compile("|".join(map(translate, each))) for each in (_CREDENTIAL_NAMES, _CREDENTIAL_PATHS)
)
_KEY = re.compile(
    rb'-----BEGIN [A-Z ]*PRIVATE KEY|"refresh_token"\s*:\s*"'
    rb"|aws_secret_access_key\s*=\s*[\w/+]{40}"
)
_MAX_KEY_BYTES = 20_000

_GIT_TIMEOUT = 120
# In a hook these name one repository, and a project may have several.
_GIT_OVERRIDES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")

_IGNORE_FILE = ".tuneryignore"
_CLUTTER = (".git", "__pycache__", "node_modules", ".ipynb_checkpoints", ".*_cache", layout.RUNS)
# A folder with one of these in it is an environment or a sweep.
_MARKS = ("pyvenv.cfg", "conda-meta", layout.RECORD, layout.LOCK)


class Withheld(Struct):
    ignore_file: str = ""
    names: list[str] = []
    """Relative to the folder of `ignore_file`. A folder's ends in a slash."""

    def without(self, sent: Container[str]) -> "Withheld":
        return Withheld(self.ignore_file, [name for name in self.names if name not in sent])

    def notice(self) -> str | None:
        """Says what was withheld, and how to have it sent."""
        if not (names := sorted(set(self.names))):
            return None
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        return (
            f"Not sent, as ignored files or credentials: {', '.join(names[:_NAMED])}{more}. "
            f"To send one, add a line such as `!{names[0]}` to {self.ignore_file}."
        )

    def hint(self, error: str) -> str | None:
        """Gives the cause and the fix, if an error from another machine names a withheld file."""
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


def is_credentials_name(name: str) -> bool:
    return _NAME_PATTERN.match(name) is not None


def holds_credentials(path: Path) -> bool:
    """Judges a file or a folder by its name, a link by where it leads, and a file by its text."""
    for each in (path, path.resolve()) if path.is_symlink() else (path,):
        if is_credentials_name(each.name) or _PATH_PATTERN.match(f"{each.parent.name}/{each.name}"):
            return True
    # Google's keys are named after their project.
    with suppress(OSError):
        is_small_file = path.is_file() and path.stat().st_size < _MAX_KEY_BYTES
        if is_small_file and path.suffix not in (".py", ".ipynb"):
            return _KEY.search(path.read_bytes()) is not None
    return False


class GitIgnoreChecker:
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
    """Holds ignore files' patterns, each with the folder that they start at. Later ones win."""

    levels: tuple[tuple[Path, GitIgnoreSpec], ...] = ()

    def plus(self, folder: Path, name: str | Path) -> "IgnoreRules":
        file = folder / name
        return IgnoreRules((*self.levels, (folder, _read(file)))) if os.path.isfile(file) else self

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


class _Level(NamedTuple):
    """What holds for all that is in a folder."""

    own: IgnoreRules
    git: IgnoreRules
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
        self._git = GitIgnoreChecker()
        self._docker = IgnoreRules().plus(root, ".dockerignore")
        self.withheld = Withheld(str(root / _IGNORE_FILE))

    def files(self) -> Iterator[Path]:
        """Yields them in order."""
        self._git.ignores(self.root.resolve())  # One call then serves for all that is in it.
        return self._walk(self.root, _Level(IgnoreRules(), self._rules_above(self.root)))

    def allows_module(self, file: Path) -> bool:
        """Tells whether a module that the target imports may be sent. It may be outside `root`."""
        if IgnoreRules().plus(self.root, _IGNORE_FILE).verdict(file, is_folder=False) is False:
            return True
        if is_ignored := self._git_ignores_target(file):
            self._withhold(file, is_folder=False)
        return not is_ignored

    def _withhold(self, path: Path, is_folder: bool) -> None:
        self.withheld.names.append(os.path.relpath(path, self.root) + "/" * is_folder)

    def _rules_above(self, folder: Path) -> IgnoreRules:
        """Reads the patterns that reach a folder from its repository, or else from `root`."""
        rules, top = IgnoreRules(), self._git.top_of(folder)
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
        own, git = level.own.plus(folder, _IGNORE_FILE), level.git.plus(folder, ".gitignore")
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

    def _git_ignores(self, path: Path, real: Path, rules: IgnoreRules) -> bool:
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


def _is_named(path: Path, own: IgnoreRules) -> bool:
    """Tells whether a `!` is meant for these credentials, as `!*.json` and `!conf/` are not."""
    names = (pattern.rstrip("/").rpartition("/")[2] for _, pattern in own.exceptions())
    return any(
        name == path.name or (is_credentials_name(name) and fnmatch(path.name, name))
        for name in names
    )
