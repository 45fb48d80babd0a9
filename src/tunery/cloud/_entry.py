"""What a launch runs, read and checked before anything is built."""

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
_ESCAPE = re.compile(r"(?P<indent>\s*)(?P<assigned>[\w.]+\s*=\s*)?(?P<sign>[!%])(?P<text>.*)", re.S)
_FUTURE = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
_CALLED = {"pip": "pip", "cd": "cd", "env": "env", "set_env": "env"}
_AS_IN_A_SHELL = ("ls", "mkdir", "rm", "cp", "mv", "cat")
# These are about what a person sees, and change nothing that the code computes.
_HARMLESS = (
    *("matplotlib", "config", "load_ext", "reload_ext", "autoreload", "aimport", "autosave"),
    *("tensorboard", "tensorflow_version", "precision", "pprint", "xmode", "pdb", "colors"),
    *("who", "whos", "pwd", "history", "lsmagic", "watermark", "clear", "timeit"),
)

_SWEEP_FILES = (".yaml", ".yml", ".json", ".toml")

_SECONDS_FOR_COLAB = 120

_SCRIPT = re.compile(r"[\w./-]+\.py\b")


def as_script(notebook: bytes, name: str) -> str:
    cells = []
    for number, source in enumerate(code_cells(notebook, name), 1):
        place = f"{name}, code cell {number}"
        try:
            cells.append(f"# Code cell {number}\n{(code := _cell(source))}\n")
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        parse_script(_FUTURE.sub("", code), place, before_line=", line ")
    body = "\n".join(cells)
    imports = _FUTURE.findall(body)
    if "_magics." in body:
        imports.append("from tunery.cloud import _magics")
    if re.search(r"(?<![\w.])display\(", body):
        imports.append("from tunery.cloud._magics import display")
    return HEADING + "\n".join([*imports, "", _FUTURE.sub("", body)])


def code_cells(notebook: bytes, name: str) -> list[str]:
    try:
        data = json.loads(notebook)
        cells = ["".join(cell["source"]) for cell in data["cells"] if cell["cell_type"] == "code"]
        language = data.get("metadata", {}).get("kernelspec", {}).get("language", "python").lower()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{name} can't be read as a notebook. Save it again in Jupyter.") from None
    if not language.startswith("python") or not any(map(str.strip, cells)):
        raise InputError(f"{name} has no Python code. Name a notebook that has.")
    return [cell.replace("\r\n", "\n") for cell in cells]


def _cell(source: str) -> str:
    first, _, body = source.lstrip().partition("\n")
    if not first.startswith("%%"):
        return "\n".join(_lines(source.split("\n")))
    match first[2:].split():
        case ["time"] | ["capture"]:
            return "\n" + _cell(body)
        case ["bash" | "sh" as shell]:
            return f"_magics.script({shell!r}, {body!r})"
        case ["writefile", file] | ["writefile", "-a" | "--append", file] as words:
            text = body.removesuffix("\n") + "\n"
            return f"_magics.write({file!r}, {text!r}, append={len(words) == 3})"
        case ["html" | "HTML" | "markdown" | "latex" | "javascript" | "js" | "svg", *_]:
            return ""
    raise _unsupported(first)


def _lines(lines: list[str]) -> list[str]:
    """Each keeps its number, for the sake of errors."""
    code: list[str] = []
    while len(code) < len(lines):
        line, joined = lines[len(code)], 0
        if _ESCAPE.fullmatch(line) and _is_between_statements(code):
            while line.endswith("\\") and len(code) + (joined := joined + 1) < len(lines):
                line = f"{line[:-1]} {lines[len(code) + joined]}"
            line = _escape(line)
        code += [line, *[""] * joined]
    return code


def _is_between_statements(code: list[str]) -> bool:
    """A line may also begin with `%` or `!=` inside brackets, a string or a continued line."""
    with suppress(tokenize.TokenError):
        list(tokenize.generate_tokens((f"{line.lstrip()}\n" for line in code).__next__))
        return True
    return False


def _escape(line: str) -> str:
    if not (found := _ESCAPE.fullmatch(line)):
        return line
    indent, assigned, text = found["indent"], found["assigned"] or "", found["text"].strip()
    if found["sign"] == "!":
        return f"{indent}{assigned}_magics.{'output_of' if assigned else 'shell'}({text!r})"
    name, _, rest = text.partition(" ")
    if name == "time":
        return _escape(f"{indent}{assigned}{rest.strip() or 'pass'}")
    if not assigned:
        if name in _CALLED:
            return f"{indent}_magics.{_CALLED[name]}({rest.strip()!r})"
        if name in _AS_IN_A_SHELL:
            return f"{indent}_magics.shell({text!r})"
        if name in _HARMLESS:
            return f"{indent}pass"
    raise _unsupported(f"%{name}")


def _unsupported(magic: str) -> InputError:
    return InputError(f"{magic.strip()} runs only in IPython. Write it as Python, or remove it.")


@dataclass(frozen=True, kw_only=True)
class EntryPoint:
    file: Path
    """Its folder is what the jobs get, and where they run."""
    arguments: list[str]
    sweep_paths: list[str | None]
    framework: str | None
    converted: bytes | None = None
    """For a notebook, what `file` is to hold."""
    is_calling_script: bool = False
    is_hosted: bool = False
    """On Colab or Kaggle, whose folders hold mounted drives and credentials."""
    warnings: tuple[str, ...] = ()

    @property
    def sweep_name(self) -> str | None:
        """Of several, there is no telling which will run first."""
        path = self.sweep_paths[0] if len(self.sweep_paths) == 1 else None
        name = PurePosixPath(path or "").name
        return None if name in ("", "..") else name

    def write(self) -> None:
        """For jobs that run from the user's own folder."""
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


def read_entry(file: Path | None, arguments: list[str] | None) -> EntryPoint:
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


class Notebook(NamedTuple):
    file: Path
    content: bytes
    is_hosted: bool


def _calling_script() -> Path | None:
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
    names = [shell.user_ns.get("__vsc_ipynb_file__"), shell.user_ns.get("__session__")]
    given = [Path(name) for name in (*names, os.environ.get("JPY_SESSION_NAME")) if name]
    # Some servers give a path from their own root, and a kernel starts in its notebook's folder.
    places = (place for name in given for place in (name, Path(name.name)))
    file = next((each for each in places if each.suffix == ".ipynb" and each.is_file()), None)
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


def check_sweep_file(file: Path, flags: list[str]) -> tuple[str, str | None, tuple[str, ...]]:
    """Gives the sweep's path, its framework, and warnings. `flags` are those of `tunery run`."""
    # Only the command line knows its flags, and it is asked from where the jobs will run.
    plan = [sys.executable, "-P", "-m", "tunery", "plan", f"./{file.name}", *flags]
    done = subprocess.run(
        [*plan, "--json", "--limit=1"], cwd=file.parent, capture_output=True, text=True
    )
    if done.returncode or not done.stdout.startswith("{"):
        cause = done.stderr.rpartition("error: ")[2].strip()
        raise InputError(cause or f"`tunery run` would not run {file.name} with these flags.")

    data = read_document(file).data
    settings = (data if "space" in data else {}) | _values_of(flags)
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


def _values_of(flags: list[str]) -> dict[str, str]:
    words = [
        part for word in flags for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    return {flag[2:]: value for flag, value in pairwise(words) if flag.startswith("--")}


def _code_of(target: str, folder: Path) -> ast.Module:
    """That of the scripts which a function or command names, as far as they are here."""
    statements: list[ast.stmt] = []
    for name in _SCRIPT.findall(target):
        with suppress(OSError):
            statements += parse_script((folder / name).read_bytes(), name).body
    if module := re.fullmatch(r"([\w.]+)(?<!\.py):[\w.]+", target):
        statements.append(ast.Import([ast.alias(module[1])]))
    return ast.Module(statements, [])
