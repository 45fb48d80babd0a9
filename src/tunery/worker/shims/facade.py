"""Makes a stand-in answer for its library, and for every submodule of it."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .inert import Inert, inert_class, refuse_private


class _Facade(ModuleType):
    _standin: ModuleType

    def __getattr__(self, name: str) -> Any:
        standin = self._standin
        if name in standin.__all__ or name == "__version__":
            return getattr(standin, name)
        refuse_private(name)
        found = standin.find(self.__name__, name) if hasattr(standin, "find") else None
        if found is None:
            is_class = name[0].isupper()
            found = inert_class(name) if is_class else _facade(f"{self.__name__}.{name}", standin)
        vars(self)[name] = found
        return found

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._standin.__all__:
            super().__setattr__(name, value)
        elif not isinstance(value, _Facade):  # Importing a submodule must not hide a function.
            setattr(self._standin, name, value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """An unknown name in lower case may be a submodule or a function."""
        return Inert()


def _facade(name: str, standin: ModuleType) -> _Facade:
    facade = _Facade(name)
    vars(facade).update(_standin=standin, __file__=standin.__file__)
    return facade


class _Finder:
    def __init__(self, library: str, standin: ModuleType) -> None:
        self._library, self._standin = library, standin

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self._library:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _facade(spec.name, self._standin)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install(library: str) -> None:
    """Called while the script imports `library`, which then turns out to be the facade."""
    standin = import_module(f".{library}", __package__)
    sys.meta_path.insert(0, _Finder(library, standin))
    del sys.modules[library]
    import_module(library)
