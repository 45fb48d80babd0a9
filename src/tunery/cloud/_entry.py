"""Finding, reading and checking a launch's entry point: a script, a notebook or a sweep file.

This runs in the launching process, before anything is built. A notebook is converted to a script.
"""

import ast
import json
import os
import re
import subprocess
import sys
import tokenize
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tunery.cloud._script import framework_of, parse_script, sweep_paths_in
from tunery.display.text import short_path
from tunery.formats.document import read_document
from tunery.model.errors import InputError

HEADING = "# Made from a notebook by Tunery, anew for each launch.\n"
"""The first line of a converted notebook. It marks the file as safe to overwrite."""
_ESCAPE = re.compile(r"(?P<indent>\s*)(?P<assigned>[\w.]+\s*=\s*)?(?P<sign>[!%])(?P<text>.*)", re.S)
_FUTURE = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
_MAGIC_FUNCTIONS = {"pip": "pip", "cd": "cd", "env": "env", "set_env": "env"}
"""The line magics that become a call, each with its function in `_magics`."""
_SHELL_MAGICS = ("ls", "mkdir", "rm", "cp", "mv", "cat")
# These magics are skipped. They affect only what is displayed, not what the code computes.
_SKIPPED_MAGICS = (
    *("matplotlib", "config", "load_ext", "reload_ext", "autoreload", "aimport", "autosave"),
    *("tensorboard", "tensorflow_version", "precision", "pprint", "xmode", "pdb", "colors"),
    *("who", "whos", "pwd", "history", "lsmagic", "watermark", "clear", "timeit"),
)

_SWEEP_FILES = (".yaml", ".yml", ".json", ".toml")

_SECONDS_FOR_COLAB = 120

_SCRIPT = re.compile(r"[\w./-]+\.py\b")


@dataclass(frozen=True, kw_only=True)
class EntryPoint:
    """The file that a launch's jobs run, and what is known about it."""

    file: Path
    """The script or sweep file. The jobs get its folder, and run there."""
    arguments: list[str]
    sweep_paths: list[str | None]
    """The path of each sweep that it starts, or None where that is not written out."""
    framework: str | None
    converted: bytes | None = None
    """For a notebook, the script that is to be written as `file`."""
    is_calling_script: bool = False
    """True if the script is launching itself."""
    is_hosted: bool = False
    """True on Colab or Kaggle, whose folders hold mounted drives and credentials."""
    warnings: tuple[str, ...] = ()

    @property
    def sweep_name(self) -> str | None:
        """The name of its sweep, or None if that is unknown or it starts several."""
        path = self.sweep_paths[0] if len(self.sweep_paths) == 1 else None
        name = PurePosixPath(path or "").name
        return None if name in ("", "..") else name

    def write(self) -> None:
        """Write a converted notebook to `file`, for jobs that run in the user's own folder."""
        if self.converted is None:
            return
        try:
            if self.file.exists() and not self.file.read_bytes().startswith(HEADING.encode()):
                raise FileExistsError(None, "a file of yours is in its way")
            self.file.write_bytes(self.converted)
        except OSError as error:
            raise InputError(
                f"the notebook's code can't be written to {self.file}: {error.strerror}. "
                "Move the notebook to another folder."
            ) from None


class Notebook(NamedTuple):
    """The notebook that is calling the launch."""

    file: Path
    content: bytes
    is_hosted: bool


def read_entry(file: Path | None, arguments: list[str] | None) -> EntryPoint:
    """Read and check the entry point. With no file, use the calling script or notebook."""
    if file is None:
        if script := _calling_script():
            entry = _script_entry(script, sys.argv[1:] if arguments is None else arguments)
            return replace(entry, is_calling_script=True)
        file, notebook, is_hosted = _calling_notebook()
        return replace(_notebook_entry(file, notebook, arguments or []), is_hosted=is_hosted)
    if file.suffix == ".py":
        return _script_entry(file, arguments or [])
    if file.suffix == ".ipynb":
        return _notebook_entry(file, file.read_bytes(), arguments or [])
    if file.suffix.lower() in _SWEEP_FILES:
        return _sweep_file_entry(file, arguments or [])
    raise InputError(
        f"{short_path(file)} can't be launched. Name a script (.py), a notebook (.ipynb) or a "
        f"sweep file ({', '.join(_SWEEP_FILES)}).",
        ("entry_point",),
    )


def _script_entry(file: Path, arguments: list[str], converted: bytes | None = None) -> EntryPoint:
    tree = parse_script(converted or file.read_bytes(), short_path(file))
    return EntryPoint(
        file=file,
        arguments=arguments,
        sweep_paths=sweep_paths_in(tree),
        framework=framework_of(tree, file.parent),
        converted=converted,
    )


def _notebook_entry(file: Path, notebook: bytes, arguments: list[str]) -> EntryPoint:
    code = as_script(notebook, short_path(file))
    return _script_entry(file.with_name(f"{file.name}.py"), arguments, code.encode())


def _sweep_file_entry(file: Path, flags: list[str]) -> EntryPoint:
    path, framework, warnings = check_sweep_file(file, flags)
    return EntryPoint(
        file=file, arguments=flags, sweep_paths=[path], framework=framework, warnings=warnings
    )


def check_sweep_file(file: Path, flags: list[str]) -> tuple[str, str | None, tuple[str, ...]]:
    """Check a sweep file, and return its sweep's path, its framework and any warnings.

    `flags` are flags of `tunery run`.
    """
    # Only the command line can parse its flags, so run it, in the folder where the jobs will run.
    plan = [sys.executable, "-P", "-m", "tunery", "plan", f"./{file.name}", *flags]
    done = subprocess.run(
        [*plan, "--json", "--limit=1"], cwd=file.parent, capture_output=True, text=True
    )
    if done.returncode or not done.stdout.startswith("{"):
        cause = done.stderr.rpartition("error: ")[2].strip()
        raise InputError(cause or f"`tunery run` would not run {file.name} with these flags.")

    data = read_document(file).data
    settings = (data if "space" in data else {}) | _flag_values(flags)
    if "directory" in settings:
        raise InputError(
            f"jobs run in the folder of {file.name}, so it can't have a `directory`. "
            "Move the file to that folder, and remove the key."
        )
    function = settings.get("function")
    command = json.loads(done.stdout)["jobs"][0]["argv"]
    if not (function or command):
        raise InputError(
            f"{file.name} names nothing to run. Give it arguments such as "
            "--command 'python train.py {args}'."
        )
    warnings = tuple(line.removeprefix("warning: ") for line in done.stderr.splitlines())
    target = " ".join(command) if command else str(function)
    warnings += tuple(
        f"{name} is outside the folder of {file.name}, so jobs on other disks won't have it."
        for name in _SCRIPT.findall(target)
        if os.path.normpath(name).startswith("..")
    )
    tree = _code_of(target, file.parent)
    return settings.get("path") or file.stem, framework_of(tree, file.parent), warnings


def _flag_values(flags: list[str]) -> dict[str, str]:
    """Return the value that follows each long flag, by the flag's name."""
    words = [
        part for word in flags for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    return {flag[2:]: value for flag, value in pairwise(words) if flag.startswith("--")}


def _code_of(target: str, folder: Path) -> ast.Module:
    """Return the combined code of the local scripts or module that a function or command names."""
    statements: list[ast.stmt] = []
    for name in _SCRIPT.findall(target):
        with suppress(OSError):
            statements += parse_script((folder / name).read_bytes(), name).body
    if module := re.fullmatch(r"([\w.]+)(?<!\.py):[\w.]+", target):
        statements.append(ast.Import([ast.alias(module[1])]))
    return ast.Module(statements, [])


def _calling_script() -> Path | None:
    """Return the script that this process is running, or None if it runs none."""
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    if not file or not file.endswith(".py") or not os.path.isfile(file):
        return None
    if main.__package__:
        raise _no_entry_point_error(f"this program is a module of the package {main.__package__}")
    return Path(os.path.abspath(file))


def _calling_notebook() -> Notebook:
    ipython = sys.modules.get("IPython")
    if (shell := ipython and ipython.get_ipython()) is None:
        raise _no_entry_point_error("this code is in no script or notebook")
    on_kaggle = "KAGGLE_CONTAINER_NAME" in os.environ
    if not on_kaggle and "google.colab" not in sys.modules:
        return _from_jupyter(shell)
    try:
        content = _from_kaggle() if on_kaggle else _from_colab()
    except Exception as error:
        host = "Kaggle" if on_kaggle else "Colab"
        raise _no_entry_point_error(
            f"{host} did not hand over this notebook ({error!r:.200})"
        ) from None
    return Notebook(Path.cwd() / "notebook.ipynb", content.encode(), is_hosted=True)


def _from_kaggle() -> str:
    from kaggle_session import UserSessionClient  # type: ignore[import-not-found]

    return str(UserSessionClient().get_exportable_ipynb()["source"])


def _from_colab() -> str:
    from google.colab import _message

    reply = _message.blocking_request("get_ipynb", request="", timeout_sec=_SECONDS_FOR_COLAB)
    return json.dumps(reply["ipynb"])


def _from_jupyter(shell: Any) -> Notebook:
    """Read the running notebook from its file. Raise if the running cell has not been saved."""
    names = [shell.user_ns.get("__vsc_ipynb_file__"), shell.user_ns.get("__session__")]
    paths = [Path(name) for name in (*names, os.environ.get("JPY_SESSION_NAME")) if name]
    # Some servers give a path from their own root, and a kernel starts in its notebook's folder.
    candidates = (path for name in paths for path in (name, Path(name.name)))
    file = next(
        (
            candidate
            for candidate in candidates
            if candidate.suffix == ".ipynb" and candidate.is_file()
        ),
        None,
    )
    if file is None:
        raise _no_entry_point_error("this notebook's file can't be found")
    content = file.read_bytes()
    running = shell.history_manager.input_hist_raw[-1].strip()
    if not any(running in cell for cell in code_cells(content, file.name)):
        raise InputError(
            f"the jobs would run {file.name} as it was last saved, and this cell has changed "
            "since. Save the notebook, and run the cell again."
        )
    return Notebook(file.absolute(), content, is_hosted=False)


def _no_entry_point_error(cause: str) -> InputError:
    return InputError(f"{cause}. Name the file to launch.", ("entry_point",))


def as_script(notebook: bytes, name: str) -> str:
    """Convert a notebook to a Python script. `name` is the notebook's name in errors."""
    cells = []
    for number, source in enumerate(code_cells(notebook, name), 1):
        location = f"{name}, code cell {number}"
        try:
            cells.append(f"# Code cell {number}\n{(code := _convert_cell(source))}\n")
        except InputError as error:
            raise InputError(f"{location}: {error}") from None
        parse_script(_FUTURE.sub("", code), location, before_line=", line ")
    body = "\n".join(cells)
    imports = _FUTURE.findall(body)
    if "_magics." in body:
        imports.append("from tunery.cloud import _magics")
    if re.search(r"(?<![\w.])display\(", body):
        imports.append("from tunery.cloud._magics import display")
    return HEADING + "\n".join([*imports, "", _FUTURE.sub("", body)])


def code_cells(notebook: bytes, name: str) -> list[str]:
    """Return the source of each of the notebook's code cells."""
    try:
        data = json.loads(notebook)
        cells = ["".join(cell["source"]) for cell in data["cells"] if cell["cell_type"] == "code"]
        language = data.get("metadata", {}).get("kernelspec", {}).get("language", "python").lower()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{name} can't be read as a notebook. Save it again in Jupyter.") from None
    if not language.startswith("python") or not any(map(str.strip, cells)):
        raise InputError(f"{name} has no Python code. Name a notebook that has.")
    return [cell.replace("\r\n", "\n") for cell in cells]


def _convert_cell(source: str) -> str:
    """Convert one cell to plain Python."""
    first, _, body = source.lstrip().partition("\n")
    if not first.startswith("%%"):
        return "\n".join(_convert_lines(source.split("\n")))
    match first[2:].split():
        case ["time"] | ["capture"]:
            return "\n" + _convert_cell(body)
        case ["bash" | "sh" as shell]:
            return f"_magics.script({shell!r}, {body!r})"
        case ["writefile", file] | ["writefile", "-a" | "--append", file] as words:
            text = body.removesuffix("\n") + "\n"
            return f"_magics.write({file!r}, {text!r}, append={len(words) == 3})"
        case ["html" | "HTML" | "markdown" | "latex" | "javascript" | "js" | "svg", *_]:
            return ""
    raise _unsupported(first)


def _convert_lines(lines: list[str]) -> list[str]:
    """Convert a cell's lines to plain Python. Each keeps its line number, for error messages."""
    code: list[str] = []
    while len(code) < len(lines):
        line, joined = lines[len(code)], 0
        if _ESCAPE.fullmatch(line) and _is_between_statements(code):
            while line.endswith("\\") and len(code) + (joined := joined + 1) < len(lines):
                line = f"{line[:-1]} {lines[len(code) + joined]}"
            line = _convert_escape(line)
        code += [line, *[""] * joined]
    return code


def _is_between_statements(code: list[str]) -> bool:
    """Return True if a new statement would start after these lines.

    Otherwise a `%` or `!=` at the start of the next line is Python, inside brackets, a string or a
    continued line.
    """
    with suppress(tokenize.TokenError):
        list(tokenize.generate_tokens((f"{line.lstrip()}\n" for line in code).__next__))
        return True
    return False


def _convert_escape(line: str) -> str:
    """Convert a `!command` or a `%magic` to Python. Any other line is returned unchanged."""
    if not (found := _ESCAPE.fullmatch(line)):
        return line
    indent, assigned, text = found["indent"], found["assigned"] or "", found["text"].strip()
    if found["sign"] == "!":
        return f"{indent}{assigned}_magics.{'output_of' if assigned else 'shell'}({text!r})"
    name, _, rest = text.partition(" ")
    if name == "time":
        return _convert_escape(f"{indent}{assigned}{rest.strip() or 'pass'}")
    if not assigned:
        if name in _MAGIC_FUNCTIONS:
            return f"{indent}_magics.{_MAGIC_FUNCTIONS[name]}({rest.strip()!r})"
        if name in _SHELL_MAGICS:
            return f"{indent}_magics.shell({text!r})"
        if name in _SKIPPED_MAGICS:
            return f"{indent}pass"
    raise _unsupported(f"%{name}")


def _unsupported(magic: str) -> InputError:
    return InputError(f"{magic.strip()} runs only in IPython. Write it as Python, or remove it.")
