"""What functions and commands have in common, once they are ready to run."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tunery.model.errors import Key
from tunery.model.spec import Recipe
from tunery.worker.libraries import is_library


@dataclass(frozen=True)
class PreparedTarget:
    name: str
    key: Key
    """The setting to blame if the target won't load."""
    code: Callable[[], str]
    """The hash that a new sweep starts with, and the only one that a sweep of format 1 has."""
    parts: dict[str, str]
    """The hashes of the parts of the code that are known before any trial runs."""
    runner: Callable[[Path], object]
    """Makes the worker's runner, given the executor's scratch folder."""
    import_path: list[str]
    directory: Path
    """Where trials run."""
    home: Path | None = None
    sources: dict[str, bytes] = field(default_factory=dict)
    libraries: list[str] | None = field(default_factory=list)
    secrets: set[str] = field(default_factory=set)
    can_reuse: bool = False
    recipe: Recipe | None = None


def calling_script() -> str | None:
    """Returns the path of the user's script that this process runs, if it runs one."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.path.realpath(file) if file and not is_library(file) else None


def project_dirs_of(directory: Path) -> list[str]:
    """Returns the folders that move with the project, the deepest first."""
    folders = {str(directory), os.path.realpath(directory), os.path.dirname(calling_script() or "")}
    return sorted(folders - {"", os.sep}, key=len, reverse=True)


def without_project_dirs(text: str, project_dirs: Sequence[str]) -> str:
    """Rewrites the paths in a text so that they stay the same when the project is moved."""
    for home in project_dirs:
        if home in text:
            text = re.sub(rf"{re.escape(home)}(?![\w.-])", "<project>", text)
    return text


def own_import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
