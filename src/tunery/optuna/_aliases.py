"""Makes Optuna's submodules importable from `tunery.optuna`, and checks the changed import."""

import atexit
import dis
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from itertools import pairwise
from types import ModuleType


class _Aliases:
    """An import hook that answers `tunery.optuna.NAME` with the very module `optuna.NAME`.

    A second copy of a module would have classes that fail `isinstance`.
    """

    def __init__(self, package: str) -> None:
        self._package = package

    def _original(self, name: str) -> str:
        return f"optuna{name.removeprefix(self._package)}"

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(f"{self._package}."):
            return None
        if name.rpartition(".")[0] == self._package and PathFinder.find_spec(name, path):
            return None
        original = self._original(name)
        exists = original in sys.modules or find_spec(original)
        return ModuleSpec(name, self) if exists else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._original(module.__name__))


def alias_submodules(package: str) -> None:
    """Let each submodule of Optuna be imported from `package`, unless that has its own."""
    sys.meta_path.insert(0, _Aliases(package))


def warn_if_rebound(package: str) -> None:
    """Warn if the module that imports `package` as `optuna` gives that name back to Optuna.

    A later `import optuna.visualization` does that, and would turn Tunery off without a sign.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    if (frame := next((each for each in frames if package in each.f_code.co_names), None)) is None:
        return
    code = [op for op in dis.get_instructions(frame.f_code) if op.opname != "EXTENDED_ARG"]
    bindings = [
        first
        for first, second in pairwise(op for op in code if op.offset >= frame.f_lasti)
        if (second.opname, second.argval) == ("STORE_NAME", "optuna")
    ]
    if not bindings or bindings[0].opname != "IMPORT_FROM":
        return
    file, variables = frame.f_code.co_filename, frame.f_globals
    change = f"In {os.path.basename(file)}, move `import {package} as optuna` below"

    def warn(cause: str, place: str, line: int) -> None:
        text = f"{cause} makes `optuna` the real package again, so Tunery is not used."
        warnings.warn_explicit(f"{text} {change} {place}.", UserWarning, file, line)

    def check_at_exit(line: int) -> None:
        # What a `from ... import *` binds shows only once it has run.
        if variables.get("optuna") is sys.modules["optuna"]:
            warn("A later import", "the other imports", line)

    if (last := bindings[-1]).opname == "IMPORT_NAME" and last.positions:
        line = last.positions.lineno or 0
        warn(f"`import {last.argval}`", f"line {line}", line)
    else:
        atexit.register(check_at_exit, frame.f_lineno)
