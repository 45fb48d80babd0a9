"""The functions that a converted notebook calls in place of IPython's shell escapes and magics.

They run inside the job. `_entry.py` writes the calls.
"""

import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from typing import Any

_FIELD = re.compile(r"\$\$|\{\{|\}\}|'[^'{]*'|\$(?P<name>\w+)|\{(?P<expression>[^{}]+)\}")


def display(*objects: object, **_: object) -> None:
    """Print the objects, in place of IPython's `display`."""
    print(*objects)


def shell(command: str) -> None:
    """Run `!command`. As in a notebook, the code continues if the command fails."""
    if status := _run(_expanded(command)).returncode:
        print(f"warning: !{command} ended with status {status}.", file=sys.stderr)


def output_of(command: str) -> list[str]:
    """Run `lines = !command`, and return the lines of its output."""
    done = _run(_expanded(command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.stdout.splitlines()


def script(program: str, text: str) -> None:
    """Run the body of a `%%bash` or `%%sh` cell."""
    _run(f"{program} -c {shlex.quote(text)}", check=True)


def pip(arguments: str) -> None:
    """Run `%pip` for this Python. If it has no pip, use uv."""
    program = [sys.executable, "-m", "pip"]
    if not find_spec("pip") and shutil.which("uv"):
        program = ["env", f"UV_PYTHON={sys.executable}", "uv", "pip"]
    _run(f"{shlex.join(program)} {_expanded(arguments)}", check=True)
    importlib.invalidate_caches()


def cd(arguments: str) -> None:
    """Change the working directory, as `%cd` does."""
    words = [word for word in shlex.split(_expanded(arguments)) if word != "-q"]
    os.chdir(os.path.expanduser(" ".join(words) or "~"))


def env(assignment: str) -> None:
    """Set an environment variable, as `%env` does."""
    if found := re.fullmatch(r"(\w+)\s*[=\s]\s*(.*)", _expanded(assignment)):
        os.environ[found[1]] = found[2]


def write(file: str, text: str, append: bool) -> None:
    """Write the body of a `%%writefile` cell to the file."""
    with open(os.path.expanduser(_expanded(file)), "a" if append else "w", encoding="utf-8") as out:
        out.write(text)
    importlib.invalidate_caches()


def _run(command: str, **options: Any) -> "subprocess.CompletedProcess[str]":
    sys.stdout.flush()
    sys.stderr.flush()
    return subprocess.run(
        command, shell=True, executable=shutil.which("bash"), text=True, **options
    )


def _expanded(text: str) -> str:
    """Replace `$name` and `{expression}` with the notebook's values.

    Anything else is left for the shell. Call this only from a function that the notebook calls
    directly, because it reads the notebook's frame.
    """
    cell = sys._getframe(2)
    names = {**cell.f_globals, **cell.f_locals}

    def value(field: re.Match[str]) -> str:
        if field["name"] in names:
            return str(names[field["name"]])
        if field["expression"] and "$" not in field["expression"]:
            try:
                return str(eval(field["expression"], names))
            except Exception:
                return field[0]
        return field[0][0] if field[0] in ("$$", "{{", "}}") else field[0]

    return _FIELD.sub(value, text)
