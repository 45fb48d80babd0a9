"""Makes the one changed import hold for the whole program.

A later `import optuna.visualization` gives the name `optuna` back to the real package, and a helper
module has an import of its own. So Optuna's `create_study` and `load_study` are replaced, by
functions that give the user's code Tunery's study. Installed libraries still get Optuna's.
"""

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from types import ModuleType
from typing import Any

import optuna

from tunery.optuna import _study
from tunery.worker.libraries import is_library

_HUB = "optunahub_registry."
"""Begins the name of each module from OptunaHub, which is not kept among installed packages."""


def _redirected(name: str) -> Callable[..., optuna.Study]:
    original = getattr(optuna, name)

    @wraps(original, assigned=("__name__", "__qualname__", "__doc__"))
    def function(*args: Any, **kwargs: Any) -> optuna.Study:
        make = getattr(_study, name) if _is_switched(sys._getframe(1).f_globals) else original
        study: optuna.Study = make(*args, **kwargs)
        return study

    return function


# These names are how `pickle` finds the functions.
create_study, load_study = _redirected("create_study"), _redirected("load_study")


def redirect() -> None:
    """Replace the functions in Optuna, and in the user's modules that have imported them."""
    loaded = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    modules = [optuna, optuna.study, *(module for module in loaded if _is_users(vars(module)))]
    for function in (create_study, load_study):
        for module in modules:
            if vars(module).get(function.__name__) is vars(function)["__wrapped__"]:
                setattr(module, function.__name__, function)


def _is_switched(variables: Mapping[str, Any]) -> bool:
    """Return True if the module with these variables is to get Tunery's study.

    One that has both packages at hand is comparing them, and so gets the one that it names.
    """
    ids = set(map(id, list(variables.values())))
    has_tunery = id(sys.modules["tunery.optuna"]) in ids or "tunery" in variables
    return _is_users(variables) and not (has_tunery and id(optuna) in ids)


def _is_users(variables: Mapping[str, Any]) -> bool:
    file, name = variables.get("__file__") or "", str(variables.get("__name__"))
    return not (is_library(str(file)) or name.startswith(_HUB))
