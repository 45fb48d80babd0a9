"""Libraries, as against the user's own code: they are imported once, and trials share them."""

import importlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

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
