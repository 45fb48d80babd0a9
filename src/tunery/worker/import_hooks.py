"""Calls a function as soon as a module has been imported, however late that happens."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

Callback = Callable[[ModuleType], object]

_waiting: dict[str, list[Callback]] = {}


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                call_waiting(module)

            loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def after_import(name: str, callback: Callback) -> None:
    """Calls `callback` with the module, at once if it has been imported already."""
    if module := sys.modules.get(name):
        callback(module)
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if callback not in (callbacks := _waiting.setdefault(name, [])):
        callbacks.append(callback)


def call_waiting(module: ModuleType) -> None:
    for callback in _waiting.pop(module.__name__, ()):
        callback(module)
