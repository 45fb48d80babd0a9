"""Records the git commit and the package versions of each run of a sweep, for `tunery export`.

No URL is recorded, of a git remote or of a package, since one may hold credentials.
"""

import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tunery.model import layout
from tunery.model.code import FILE_KINDS
from tunery.targets.prepared import PreparedTarget

if TYPE_CHECKING:
    from tunery.storage.location import Storage

PROVENANCE = "provenance"
"""The folder, in a sweep's folder or its mirror, that has one file for each run."""

_DELAY = 0.5
"""Seconds that the first trials have the machine to themselves."""
_TIMEOUT = 20.0
_PYTHON = re.compile(r"(python|pypy)[\d.]*")
_METADATA = re.compile(r"([\w.]+)-(\d[^-]*)(-.*)?\.(dist|egg)-info")
_ASK_PYTHON = "import sys; print(sys.version.split()[0]); print('\\n'.join(sys.path))"


class Git(msgspec.Struct, frozen=True):
    """The state of the repository that a run began in."""

    commit: str
    branch: str | None
    dirty: bool
    """True if a tracked file had changes, or if git did not track some of the trials' code."""
    uncommitted: list[str]


class Python(msgspec.Struct, frozen=True):
    """An interpreter, with the version of each package that it could import."""

    executable: str
    version: str
    packages: dict[str, str]
    is_certain: bool
    """False if this is only the Python on `PATH`, since the command doesn't show which it runs."""


class Provenance(msgspec.Struct, frozen=True):
    """What a run began with, on the controller's machine. None means that it is not known."""

    git: Git | None = None
    python: Python | None = None


def provenance_of(sweep: str, epoch: int) -> str:
    """Return the path of one run's file. The sweeps that `fresh` sets aside share the folder."""
    return f"{PROVENANCE}/{layout.storage_prefix_of(sweep)}-{epoch}.json"


@contextmanager
def recording_provenance(
    target: PreparedTarget, folder: Path, sweep: str, epoch: int, mirror: "Storage | None" = None
) -> Iterator[None]:
    """Write this run's provenance in the background. It is there by the end of the block."""
    is_over = threading.Event()

    def record() -> None:
        is_over.wait(_DELAY)
        data = msgspec.json.encode(Provenance(_git_state(target), _python_of(target)))
        file = folder / (name := provenance_of(sweep, epoch))
        with suppress(OSError):  # An export then says that the versions are unknown.
            file.parent.mkdir(exist_ok=True)
            file.with_suffix(".draft").write_bytes(data)
            file.with_suffix(".draft").replace(file)
            if mirror:
                mirror.write(name, data)

    thread = threading.Thread(target=record, name="tunery-provenance", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def read_provenance(folder: Path, sweep: str, epoch: int) -> Provenance | None:
    """Return what one run of the sweep in `folder` recorded, or None if it recorded nothing."""
    home = folder.parent.parent if folder.parent.name == layout.EARLIER else folder
    for place in (folder, home):
        with suppress(OSError, msgspec.DecodeError):
            data = (place / provenance_of(sweep, epoch)).read_bytes()
            return msgspec.json.decode(data, type=Provenance)
    return None


def _git_state(target: PreparedTarget) -> Git | None:
    """Return the state of the repository that trials run in, or None if there is no commit."""
    directory = target.directory.resolve()
    root = next((d for d in (directory, *directory.parents) if os.path.exists(d / ".git")), None)
    if root is None:
        return None
    git = ["git", "--no-optional-locks", "--literal-pathspecs"]
    flags = ["--porcelain=v2", "--branch", "--untracked-files=no", "--no-renames", "-z"]
    entries = (_output([*git, "status", *flags], root) or "").split("\0")
    heads = dict(entry[2:].split(" ", 1) for entry in entries if entry.startswith("# "))
    if (commit := heads.get("branch.oid", "(initial)")) == "(initial)":
        return None
    fields_before_path = {"1": 8, "u": 10}
    changed = [e.split(" ", n)[-1] for e in entries if (n := fields_before_path.get(e[:1]))]
    if code := [str(file) for file in _code_files(target) if file.is_relative_to(root)]:
        untracked = _output([*git, "ls-files", "--others", "-z", "--", *code], root) or ""
        changed += filter(None, untracked.split("\0"))
    branch = None if heads["branch.head"] == "(detached)" else heads["branch.head"]
    return Git(commit, branch, bool(changed), sorted(changed))


def _code_files(target: PreparedTarget) -> set[Path]:
    parts = (part.partition(":") for part in target.parts)
    names = [*target.sources, *(name for kind, _, name in parts if kind in FILE_KINDS)]
    if script := getattr(sys.modules.get("__main__"), "__file__", None):
        names += [os.path.abspath(script)] if not (target.home or target.programs) else []
    return {Path(os.path.realpath(target.directory / name)) for name in names}


def _python_of(target: PreparedTarget) -> Python | None:
    """Return the interpreter that runs the trials, or None if there seems to be none."""
    if not target.programs:
        return Python(sys.executable, sys.version.split()[0], _packages(target.import_path), True)
    env = os.environ | target.search_paths
    found = {_interpreter(program, target.directory, env) for program in target.programs} - {None}
    is_certain = len(found) == 1 and not target.may_change_paths
    if is_certain:
        python = found.pop()
    else:
        python = _which("python", target.directory, env) or _which("python3", target.directory, env)
    if python is None:
        return None
    if not (output := _output([python, "-c", _ASK_PYTHON], target.directory, env)):
        return None
    version, *import_path = output.splitlines()
    packages = _packages(str(target.directory / entry) for entry in import_path)
    return Python(python, version, packages, is_certain)


def _interpreter(program: str, directory: Path, env: Mapping[str, str]) -> str | None:
    """Return the Python that a program is, or that its `#!` line names."""
    if (file := _which(program, directory, env)) is None or _PYTHON.fullmatch(Path(file).name):
        return file
    with suppress(OSError), open(file, "rb") as stream:
        line = os.fsdecode(stream.readline(1000))
        words = line[2:].split() if line.startswith("#!") else []
        python = next((word for word in words if _PYTHON.fullmatch(Path(word).name)), None)
        if python and words[0] in (python, "/usr/bin/env") and python in words[:2]:
            return _which(python, directory, env)
    return None


def _which(program: str, directory: Path, env: Mapping[str, str]) -> str | None:
    folders = os.pathsep.join(str(directory / folder) for folder in os.get_exec_path(env))
    return shutil.which(str(directory / program) if "/" in program else program, path=folders)


def _packages(import_path: Iterable[str]) -> dict[str, str]:
    """Return the packages' versions, from the names of their metadata folders.

    `importlib.metadata` would parse each package's files, and hold up the controller meanwhile.
    """
    packages: dict[str, str] = {}
    for folder in import_path:
        with suppress(OSError):
            for found in filter(None, map(_METADATA.fullmatch, os.listdir(folder))):
                packages.setdefault(re.sub(r"[_.]+", "-", found[1]).lower(), found[2])
    return dict(sorted(packages.items()))


def _output(
    argv: Sequence[str], directory: Path, env: Mapping[str, str] | None = None
) -> str | None:
    """Return what a program prints, or None if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            argv,
            cwd=directory,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
            check=True,
            start_new_session=True,  # Ctrl-C is for the sweep.
        ).stdout.decode(errors="replace")
    return None
