"""Brings the user's function into a worker, by its name or from its pickle."""

import functools
import importlib
import importlib.util
import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from msgspec import msgpack

from tunery.model.errors import InputError, unknown
from tunery.transport.local_messages import SETUP_FILE, Setup
from tunery.worker import folders
from tunery.worker.import_hooks import PinnedLoader, call_waiting, pin
from tunery.worker.script_state import Variable, apply_library_settings, apply_variables

Function = Callable[[dict[str, Any]], Any]

_POOL_MAIN = ModuleSpec("tunery.worker.pool_main", None)

is_loading = False
"""True while the user's modules run their top-level code in a worker."""


@dataclass(frozen=True)
class FunctionReference:
    """A function in a module. `file` is set where the module was named by its path.

    In a worker, that is relative to the sweep's working directory.
    """

    module: str
    name: str
    file: str | None = None


class ScriptState(NamedTuple):
    """What the script has set up outside the function."""

    argv: list[str] | None
    library_settings: dict[str, object]
    imported_before: list[str]
    variables: list[Variable]


def load(payload: bytes) -> tuple[Function, dict[str, object]]:
    """Returns the function, and the classes and functions that its space offers as choices."""
    global is_loading
    is_loading = True
    try:
        target, objects, keeps_argv = _unpickle(payload)
        return _resolve(target, keeps_argv) if isinstance(
            target, FunctionReference
        ) else target, objects
    finally:
        is_loading = False


def load_for_pool() -> dict[str, object]:
    """Returns the script's definitions, in a process that a trial has spawned."""
    folders.scratch = Path(os.environ[folders.SCRATCH_VARIABLE])
    setup = msgpack.decode((folders.scratch / SETUP_FILE).read_bytes(), type=Setup)
    folders.directory = Path(setup.directory)
    pin(setup.sources)
    runner = pickle.loads(setup.runner)
    while hasattr(runner, "inner"):
        runner = runner.inner
    _unpickle(runner.payload)
    return {k: v for k, v in vars(sys.modules["__main__"]).items() if not k.startswith("__")}


def _unpickle(payload: bytes) -> tuple[Any, dict[str, object], bool]:
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__spec__ = _POOL_MAIN
    file = io.BytesIO(payload)
    script_state: ScriptState = pickle.load(file)
    if script_state.argv is not None:
        sys.argv[:] = script_state.argv
    apply_library_settings(script_state.library_settings)
    apply_variables(script_state.imported_before, script_state.variables)
    unpickler = pickle.Unpickler(file)
    target, objects = unpickler.load()
    # What the user's script defined came by value. Pickle and torch.save look for it here.
    vars(main).update(unpickler.load())
    return target, objects, script_state.argv is not None


def rebuild_code(marshalled: bytes, cell: list[str]) -> CodeType:
    """`cell` is the source of code that has no file, for tracebacks to show."""
    code: CodeType = marshal.loads(marshalled)
    if cell:
        linecache.cache[code.co_filename] = (0, None, cell, code.co_filename)
    return code


def rebuild_cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _resolve(reference: FunctionReference, keeps_argv: bool) -> Any:
    found: Any = _import(reference, keeps_argv)
    for name in reference.name.split("."):
        if not hasattr(found, name):
            own = vars(found).items()
            functions = [key for key, value in own if callable(value) and key[0] != "_"]
            fix = f"there is no function {name!r} in it. Define one, which takes the config."
            raise InputError(unknown("function", name, functions) if functions else fix)
        found = getattr(found, name)
    return found


def _import(reference: FunctionReference, keeps_argv: bool) -> ModuleType:
    if reference.file is None:
        return importlib.import_module(reference.module)
    name, file = reference.module, os.path.normpath(folders.directory / reference.file)
    if loaded := sys.modules.get(name):
        if getattr(loaded, "__file__", None) == file:
            return loaded
        raise InputError(
            f"{Path(file).name} has the name of the module {name!r}, which is in use. "
            "Rename the file."
        )
    loader = PinnedLoader(name, file)
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if not keeps_argv:
        sys.argv[:] = [file]
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    call_waiting(module)
    return module
