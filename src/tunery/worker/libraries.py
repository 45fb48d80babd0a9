"""How a worker imports modules.

Libraries are preloaded once and shared by all trials. Callbacks can run right after a module is
imported. The user's modules are pinned: they load from the source that they had when the sweep
started, whatever has been edited since.
"""

import importlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

_STDLIB_DIR = os.path.dirname(os.__file__) + os.sep
_TUNERY_DIR = os.path.dirname(os.path.dirname(__file__)) + os.sep
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_threads = 1
"""The current size of the libraries' thread pools."""

ImportCallback = Callable[[ModuleType], object]
_waiting: dict[str, list[ImportCallback]] = {}
"""The callbacks to run when a module is imported, by its name."""

_pinned_code: dict[str, CodeType] = {}
"""The compiled code of the pinned modules, by path."""
_pinned_names: set[str] = set()
"""The last part of each pinned module's name."""
_imported_pinned: list[str] = []


def is_library(path: str) -> bool:
    """Return True if a file belongs to Python, to an installed package or to Tunery."""
    installed = f"{os.sep}site-packages{os.sep}" in path or f"{os.sep}dist-packages{os.sep}" in path
    return installed or path.startswith((_STDLIB_DIR, _TUNERY_DIR))


def preload(modules: Iterable[str]) -> None:
    """Import the modules ahead of the trials. Failures are ignored."""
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
    """Return the library modules that came after the first `count` in `sys.modules`."""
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
    """Return True if this process has initialized CUDA, which would break in a fork."""
    with suppress(FileNotFoundError), os.scandir("/proc/self/fd") as descriptors:
        return any(os.readlink(entry).startswith("/dev/nvidia-uvm") for entry in descriptors)
    return False


def has_threads() -> bool:
    """Return True if this process has more than one thread, which makes forking unsafe."""
    return len(os.listdir("/proc/self/task")) > 1


def use_threads(count: int) -> None:
    """Resize the libraries' thread pools, here and in child processes. They start at one."""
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
    """An import hook that runs the `after_import` callbacks once a module has loaded."""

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
    """Call `callback` with a module when it is imported, or now if it has been already."""
    if module := sys.modules.get(name):
        callback(module)
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if callback not in (callbacks := _waiting.setdefault(name, [])):
        callbacks.append(callback)


def call_waiting(module: ModuleType) -> None:
    """Run the `after_import` callbacks of a module that has just been imported."""
    for callback in _waiting.pop(module.__name__, ()):
        callback(module)


class PinnedLoader(SourceFileLoader):
    """Loads a module from its pinned code, or from its file if it is not pinned."""

    def get_code(self, fullname: str) -> CodeType | None:
        _imported_pinned.append(fullname)
        return _pinned_code.get(self.path) or super().get_code(fullname)


class _PinnedFinder:
    """An import hook that gives pinned modules a `PinnedLoader`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.rpartition(".")[2] not in _pinned_names:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.origin in _pinned_code and type(spec.loader) is SourceFileLoader:
            spec.loader = PinnedLoader(name, spec.origin)
        return spec


def pin(sources: Mapping[str, bytes]) -> None:
    """Make later imports use these sources, given by path, instead of the files on disk."""
    for path, source in sources.items():
        # A module that doesn't compile is left to the import that will report it.
        with suppress(SyntaxError, ValueError):
            _pinned_code[path] = compile(source, path, "exec", dont_inherit=True)
            file = Path(path)
            _pinned_names.add(file.parent.name if file.stem == "__init__" else file.stem)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _PinnedFinder())


def is_pinned(module: str) -> bool:
    """Return True if the last part of a module's name is that of a pinned module."""
    return module.rpartition(".")[2] in _pinned_names


def pinned_modules() -> list[ModuleType]:
    """Return the pinned modules that have been imported."""
    return [sys.modules[name] for name in _imported_pinned if name in sys.modules]
