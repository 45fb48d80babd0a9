"""Calls a function as soon as a module has been imported, however late that happens."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

ImportCallback = Callable[[ModuleType], object]

_waiting: dict[str, list[ImportCallback]] = {}


class _AfterImportFinder:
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


_finder = _AfterImportFinder()


def after_import(name: str, callback: ImportCallback) -> None:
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


_code: dict[str, CodeType] = {}
_names: set[str] = set()
_imported: list[str] = []


class PinnedLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        _imported.append(fullname)
        return _code.get(self.path) or super().get_code(fullname)


class _PinnedFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.rpartition(".")[2] not in _names:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.origin in _code and type(spec.loader) is SourceFileLoader:
            spec.loader = PinnedLoader(name, spec.origin)
        return spec


def pin(sources: Mapping[str, bytes]) -> None:
    for path, source in sources.items():
        # A module that doesn't compile is left to the import that will report it.
        with suppress(SyntaxError, ValueError):
            _code[path] = compile(source, path, "exec", dont_inherit=True)
            file = Path(path)
            _names.add(file.parent.name if file.stem == "__init__" else file.stem)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _PinnedFinder())


def is_pinned(module: str) -> bool:
    return module.rpartition(".")[2] in _names


def pinned_modules() -> list[ModuleType]:
    """Those that have been imported."""
    return [sys.modules[name] for name in _imported if name in sys.modules]
