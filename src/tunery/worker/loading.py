"""Loads the user's function in a worker, by its name or from its pickle.

It also restores what the user's script had set up: its arguments, the variables that it changed in
its own modules, and the process-wide settings of libraries. `targets.serialization` writes what
this module reads.
"""

import functools
import importlib
import importlib.util
import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
from msgspec import msgpack

from tunery.model.errors import InputError, unknown
from tunery.transport.messages import SETUP_FILE, Setup
from tunery.worker import folders
from tunery.worker.libraries import PinnedLoader, after_import, call_waiting, is_pinned, pin

_MAX_BYTES_TO_COMPARE = 1_000_000
_MISSING = object()

Function = Callable[[dict[str, Any]], Any]
_POOL_MAIN = ModuleSpec("tunery.worker.pool_main", None)
is_loading = False
"""True while the user's modules run their top-level code in a worker."""


class Variable(NamedTuple):
    """A variable of one of the user's modules that the script may have changed."""

    module: str
    path: tuple[Any, ...]
    """The variable's name, and then the attributes or keys that lead to the value."""
    pickled: bytes | None
    """The value, or None if it can't be pickled."""
    kind: str
    """The name of the value's type, for messages."""
    is_assigned: bool
    """The script gave it a new object, and did not just change the one that it had."""
    may_be_cache: bool
    """A function set it, perhaps on first use, in which case a trial can do the same."""


@dataclass(frozen=True)
class FunctionReference:
    """A function that is given by name.

    `file` is set if the module was named by its path. In a worker, that path is relative to the
    sweep's working directory.
    """

    module: str
    name: str
    file: str | None = None


class ScriptState(NamedTuple):
    """What the user's script has set up outside the function."""

    argv: list[str] | None
    library_settings: dict[str, object]
    imported_before: list[str]
    variables: list[Variable]


def load(payload: bytes) -> tuple[Function, dict[str, object]]:
    """Return the function, and the classes and functions that its space offers as choices."""
    global is_loading
    is_loading = True
    try:
        target, objects, keeps_argv = _unpickle(payload)
        if isinstance(target, FunctionReference):
            target = _resolve(target, keeps_argv)
        return target, objects
    finally:
        is_loading = False


def load_for_pool() -> dict[str, object]:
    """Return the script's definitions by name, in a process that a trial has spawned."""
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
    """Restore the script's state and its `__main__` module.

    Return the target, the objects among the space's choices, and whether `sys.argv` was set.
    """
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
    """Unpickle a code object. `cell` is the source of code that has no file, for tracebacks."""
    code: CodeType = marshal.loads(marshalled)
    if cell:
        linecache.cache[code.co_filename] = (0, None, cell, code.co_filename)
    return code


def rebuild_cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    """Unpickle a function that is wrapped in `functools.lru_cache`."""
    return functools.lru_cache(**parameters)(function)


def _resolve(reference: FunctionReference, keeps_argv: bool) -> Any:
    """Import the module of a reference, and return the function that it names."""
    found: Any = _import(reference, keeps_argv)
    for name in reference.name.split("."):
        if not hasattr(found, name):
            members = vars(found).items()
            functions = [key for key, value in members if callable(value) and key[0] != "_"]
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


def apply_variables(imported_before: list[str], variables: list[Variable]) -> None:
    """Set each variable as soon as its module is imported.

    The modules in `imported_before` are imported first. The script imported them before it changed
    anything, so they must not see the new values.
    """
    if not variables:
        return
    for name in filter(is_pinned, imported_before):
        importlib.import_module(name)
    for variable in variables:
        after_import(variable.module, partial(_apply_variable, variable))


def _apply_variable(variable: Variable, module: ModuleType) -> None:
    holder: Any = module
    *steps, last = variable.path
    for step in steps:
        if (holder := _get(holder, step)) is _MISSING:
            return
    current = _get(holder, last)
    if variable.pickled is None:
        if variable.may_be_cache and (current is None or current is _MISSING):
            return
        name = ".".join(map(str, (variable.module, *variable.path)))
        raise InputError(
            f"the script has set `{name}` to a {variable.kind}, which can't be pickled and so "
            "can't be sent to a trial. Set it inside the function, or when its module is imported."
        )
    value = pickle.loads(variable.pickled)
    if len(variable.pickled) <= _MAX_BYTES_TO_COMPARE and _are_alike(current, value):
        return
    if variable.is_assigned or not _change_in_place(current, value):
        if isinstance(holder, dict):
            holder[last] = value
        else:
            setattr(holder, last, value)


def _get(holder: Any, step: Any) -> Any:
    """Return a key or an attribute of `holder`, or `_MISSING`."""
    members = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
    return members.get(step, _MISSING)


def _are_alike(first: object, second: object) -> bool:
    with suppress(Exception):
        return bool(cloudpickle.dumps(first) == cloudpickle.dumps(second))
    return False


def _change_in_place(current: Any, value: Any) -> bool:
    """Copy `value` into `current`, which other modules may hold too. Return False if impossible."""
    if type(current) is not type(value):
        return False
    if isinstance(current, dict | set):
        current.clear()
        current.update(value)
    elif isinstance(current, list):
        current[:] = value
    elif hasattr(current, "__array__"):
        if type(current).__name__ != "ndarray" or current.shape != value.shape:
            return False
        if not current.flags.writeable or current.dtype != value.dtype:
            return False
        current[...] = value
    elif hasattr(current, "setstate"):
        current.setstate(value.getstate())
    elif isinstance(getattr(current, "__dict__", None), dict):
        vars(current).clear()
        vars(current).update(vars(value))
    else:
        return False
    return True


class _Setting(NamedTuple):
    """How to read and write one process-wide setting of a library."""

    module: str
    get: Callable[[Any], object]
    set: Callable[[Any, Any], object]
    default: object


def _attribute(module: str, name: str, default: object) -> _Setting:
    return _Setting(
        module, lambda m: getattr(m, name), lambda m, value: setattr(m, name, value), default
    )


def _jax_option(name: str, default: object) -> _Setting:
    return _Setting(
        "jax", lambda m: getattr(m.config, name), lambda m, v: m.config.update(name, v), default
    )


def _decimal_context(decimal: Any) -> object:
    return decimal.getcontext().prec, decimal.getcontext().rounding


def _logging_level(logging: Any) -> object:
    """Return the root logger's level and format if it shows more than warnings, or else None."""
    formats = [handler.formatter._fmt for handler in logging.root.handlers if handler.formatter]
    return (logging.root.level, formats[0]) if formats and logging.root.level < 30 else None


# Values are plain, since unpickling them must not import a library ahead of the user's code.
_SETTINGS = {
    "recursion limit": _Setting(
        "sys", lambda m: m.getrecursionlimit(), lambda m, v: m.setrecursionlimit(v), 1000
    ),
    "decimal context": _Setting(
        "decimal",
        _decimal_context,
        lambda m, v: m.setcontext(m.Context(*v)),
        (28, "ROUND_HALF_EVEN"),
    ),
    "logging": _Setting(
        "logging", _logging_level, lambda m, v: m.basicConfig(level=v[0], format=v[1]), None
    ),
    "numpy errors": _Setting(
        "numpy",
        lambda m: m.geterr(),
        lambda m, v: m.seterr(**v),
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
    ),
    "scikit-learn": _Setting(
        "sklearn", lambda m: m.get_config(), lambda m, v: m.set_config(**v), {}
    ),
    "torch dtype": _Setting(
        "torch",
        lambda m: str(m.get_default_dtype()).removeprefix("torch."),
        lambda m, v: m.set_default_dtype(getattr(m, v)),
        "float32",
    ),
    "torch determinism": _Setting(
        "torch",
        lambda m: m.get_deterministic_debug_mode(),
        lambda m, v: m.set_deterministic_debug_mode(v),
        0,
    ),
    "torch precision": _Setting(
        "torch",
        lambda m: m.get_float32_matmul_precision(),
        lambda m, v: m.set_float32_matmul_precision(v),
        "highest",
    ),
    "cudnn benchmark": _attribute("torch.backends.cudnn", "benchmark", False),
    "cudnn determinism": _attribute("torch.backends.cudnn", "deterministic", False),
    "jax x64": _jax_option("jax_enable_x64", False),
    "jax precision": _jax_option("jax_default_matmul_precision", None),
    "keras floatx": _Setting(
        "keras", lambda m: m.config.floatx(), lambda m, v: m.config.set_floatx(v), "float32"
    ),
    "keras policy": _Setting(
        "keras",
        lambda m: m.mixed_precision.global_policy().name,
        lambda m, v: m.mixed_precision.set_global_policy(v),
        "float32",
    ),
    "start method": _Setting(
        "multiprocessing",
        lambda m: m.get_start_method(allow_none=True),
        lambda m, v: m.set_start_method(v, force=True),
        None,
    ),
}


def read_library_settings() -> dict[str, object]:
    """Return the library settings that differ from their defaults in this process."""
    found = {}
    for name, setting in _SETTINGS.items():
        if module := sys.modules.get(setting.module):
            with suppress(AttributeError, RuntimeError):  # Another release may lack it.
                if (value := setting.get(module)) != setting.default:
                    found[name] = value
    # Any use of multiprocessing fixes the method, and a trial may want to choose its own.
    if "start method" in found:
        default = sys.modules["multiprocessing"].get_all_start_methods()[0]
        if found["start method"] == default:
            del found["start method"]
    return found


def apply_library_settings(values: dict[str, object]) -> None:
    """Apply each setting as soon as its library is imported."""
    for name, value in values.items():
        after_import(_SETTINGS[name].module, partial(_apply_setting, _SETTINGS[name], value))


def _apply_setting(setting: _Setting, value: object, module: ModuleType) -> None:
    setting.set(module, value)
