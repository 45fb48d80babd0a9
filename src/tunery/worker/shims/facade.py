"""Makes a shim answer for its library and all its submodules, in the script's process.

A name that the shim lacks gives an object that does nothing, so the script keeps running.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def refuse_private(name: str) -> None:
    """Raise `AttributeError` for a private name.

    Python and other libraries probe for such names, and act on what they find.
    """
    if name.startswith("_"):
        raise AttributeError(name)


class _InertClass(type):
    def __getattr__(cls, name: str) -> Any:
        refuse_private(name)
        return Inert


class Inert(metaclass=_InertClass):
    """An object that does nothing, however it is called, subclassed, entered or indexed."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        refuse_private(name)
        return Inert()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return Inert()

    def __getitem__(self, key: object) -> Any:
        return Inert()

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Inert:
        return self

    def __exit__(self, *error: object) -> None:
        pass


def inert_class(name: str) -> type:
    """Return a class that does nothing. If its name is an error's, `except` accepts it."""
    return type(name, (Exception if name.endswith(("Error", "Exception")) else Inert,), {})


class _Facade(ModuleType):
    """A module of the library. It takes names from the shim, and makes up the rest."""

    _shim: ModuleType

    def __getattr__(self, name: str) -> Any:
        shim = self._shim
        if name in shim.__all__ or name == "__version__":
            return getattr(shim, name)
        refuse_private(name)
        found = shim.find(self.__name__, name) if hasattr(shim, "find") else None
        if found is None:
            is_class = name[0].isupper()
            found = inert_class(name) if is_class else _facade(f"{self.__name__}.{name}", shim)
        vars(self)[name] = found
        return found

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._shim.__all__:
            super().__setattr__(name, value)
        elif not isinstance(value, _Facade):  # Importing a submodule must not hide a function.
            setattr(self._shim, name, value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Do nothing. An unknown lower-case name may be a function as well as a submodule."""
        return Inert()


def _facade(name: str, shim: ModuleType) -> _Facade:
    facade = _Facade(name)
    vars(facade).update(_shim=shim, __file__=shim.__file__)
    return facade


class _Finder:
    """An import hook that gives a facade for the library and for each of its submodules."""

    def __init__(self, library: str, shim: ModuleType) -> None:
        self._library, self._shim = library, shim

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self._library:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _facade(spec.name, self._shim)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install(library: str) -> None:
    """Replace `library` with its facade. This is called while the script imports it."""
    shim = import_module(f".{library}", __package__)
    sys.meta_path.insert(0, _Finder(library, shim))
    del sys.modules[library]
    import_module(library)
