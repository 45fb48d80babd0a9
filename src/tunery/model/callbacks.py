"""What the `callbacks` option may hold: a logger by name, or an object that is told of events."""

import inspect
import os
import re
from collections.abc import Mapping

from tunery.model.errors import InputError, unknown
from tunery.model.functions import accepts
from tunery.model.spec import Algorithm

LOGGERS = {"tensorboard": ("logdir",), "mlflow": ("experiment", "tracking_uri")}
"""The arguments of each, all of which are text."""

_METHODS = {
    "on_sweep_start": ("sweep",),
    "on_trial_start": ("trial",),
    "on_trial_report": ("trial", "metrics"),
    "on_trial_end": ("trial",),
    "on_sweep_end": ("sweep",),
}
_PASSWORD_IN_URL = re.compile(r"://[^/:@]*:[^/]*@")


def parse_callback(given: object) -> object:
    if isinstance(given, str):
        return _logger({"name": given})
    return _logger(given) if isinstance(given, Mapping) else _own(given)


def _logger(given: Mapping[str, object]) -> Algorithm:
    if not isinstance(name := given.get("name"), str):
        raise InputError("it has no `name`. Write it as in {name: mlflow, experiment: x}.")
    if (name := name.lower()) not in LOGGERS:
        raise InputError(unknown("callback", name, LOGGERS))
    arguments = {}
    for key, value in given.items():
        if key != "name" and key not in LOGGERS[name]:
            raise InputError(unknown(f"{name} argument", str(key), LOGGERS[name]), (str(key),))
        if key != "name" and value is not None:
            arguments[key] = _argument(key, value)
    return Algorithm(name, arguments)


def _argument(key: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError("must be text, and not empty. Put it in quotes.", (key,))
    if key == "logdir" and "://" in text:
        raise InputError("it is a URL. Give a folder on this machine.", (key,))
    if _PASSWORD_IN_URL.search(text):
        mend = "Set MLFLOW_TRACKING_URI in the environment instead."
        raise InputError(f"it holds a password, which could be shown or saved. {mend}", (key,))
    return text


def _own(given: object) -> object:
    if isinstance(given, type):
        raise InputError(f"{given.__name__} is a class. Give an object of it: {given.__name__}().")
    kind = type(given).__name__
    has_any = any(hasattr(given, name) for name in _METHODS)
    # One that inherits its methods has them all, however its own are spelled.
    for name in vars(type(given)):
        if name.startswith(("on_trial", "on_sweep")) and name not in _METHODS:
            raise InputError(f"{kind} has an {unknown('method', name, _METHODS)}")
    if not has_any:
        raise InputError(
            f"this {kind} is no callback. Give {' or '.join(LOGGERS)}, or an object with some of "
            f"the methods {', '.join(_METHODS)}."
        )
    for name, arguments in _METHODS.items():
        method = getattr(given, name, None)
        if method and (not accepts(method, *arguments) or inspect.iscoroutinefunction(method)):
            signature = f"def {name}({', '.join(('self', *arguments))}):"
            raise InputError(f"{kind}.{name} can't be called as it will be. Write `{signature}`.")
    return given
