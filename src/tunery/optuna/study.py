"""Stands in for `optuna.study`, with Tunery's `create_study` and `load_study`."""

from typing import TYPE_CHECKING

import optuna.study as _original

from tunery.optuna._study import create_study as create_study
from tunery.optuna._study import load_study as load_study

__path__: list[str] = []  # This lets the submodules of `optuna.study` be imported from here.

if TYPE_CHECKING:
    from optuna.study import *  # type: ignore[assignment]  # noqa: F403
else:
    __all__ = list(_original.__all__)

    def __getattr__(name: str) -> object:
        return getattr(_original, name)
