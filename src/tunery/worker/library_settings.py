"""The process-wide settings of well-known libraries, which a script's trials take over from it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from tunery.worker.import_hooks import after_import


class _Setting(NamedTuple):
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
    formats = [each.formatter._fmt for each in logging.root.handlers if each.formatter]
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
    """Returns those that differ from their defaults in this process."""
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
    for name, value in values.items():
        after_import(_SETTINGS[name].module, partial(_apply, _SETTINGS[name], value))


def _apply(setting: _Setting, value: object, module: ModuleType) -> None:
    setting.set(module, value)
