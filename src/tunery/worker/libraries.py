"""Imports in a worker: libraries, which trials share, and hooks that run after an import."""

import importlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

_STANDARD = os.path.dirname(os.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_threads = 1

ImportCallback = Callable[[ModuleType], object]
_waiting: dict[str, list[ImportCallback]] = {}

_code: dict[str, CodeType] = {}
_names: set[str] = set()
_imported: list[str] = []


def is_library(path: str) -> bool:
    installed = f"{os.sep}site-packages{os.sep}" in path or f"{os.sep}dist-packages{os.sep}" in path
    return installed or path.startswith((_STANDARD, _OURS))


def preload(modules: Iterable[str]) -> None:
    for name in modules:
        _try_import(name)
    # numpy loads this lazily, and a trial's seed only reaches what is loaded.
    if "numpy" in sys.modules:
        _try_import("numpy.random")


def _try_import(name: str) -> None:
    # What fails here fails again in the trial that needs it, where the error is shown.
    with suppress(Exception, SystemExit):
        importlib.import_module(name)


def imported_after(count: int) -> list[str]:
    """The libraries' modules that came after the first `count` in `sys.modules`."""
    if len(sys.modules) <= count:
        return []
    return [
        name
        for name, module in list(sys.modules.items())[count:]
        if isinstance(module, type(sys))
        and not name.endswith("__main__")
        and is_library(vars(module).get("__file__") or "")
    ]


def holds_cuda() -> bool:
    with suppress(FileNotFoundError), os.scandir("/proc/self/fd") as descriptors:
        return any(os.readlink(entry).startswith("/dev/nvidia-uvm") for entry in descriptors)
    return False


def has_threads() -> bool:
    return len(os.listdir("/proc/self/task")) > 1


def use_threads(count: int) -> None:
    """Raises the thread pools from the template's one thread, and tells child processes too."""
    global _threads
    if count == _threads:
        return
    _threads = count
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(count)))
    import threadpoolctl

    threadpoolctl.threadpool_limits(count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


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
