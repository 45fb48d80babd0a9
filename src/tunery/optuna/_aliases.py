"""Makes Optuna's submodules importable from `tunery.optuna`."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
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
