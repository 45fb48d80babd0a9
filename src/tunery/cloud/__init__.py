"""Launch a script, a notebook or a sweep file as jobs on a cluster or in a cloud.

The names match TensorFlow Cloud's, so code written for that only needs to change its import. They
are imported on first use. To read the source, start with `_calls.py` and then `_launch.py`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunery.cloud._calls import remote, run, run_cloudtuner
    from tunery.cloud._configs import (
        COMMON_MACHINE_CONFIGS,
        AcceleratorType,
        DockerConfig,
        MachineConfig,
    )
    from tunery.cloud._inside.tpu import wait_for_tpu

__all__ = [
    "COMMON_MACHINE_CONFIGS",
    "AcceleratorType",
    "DockerConfig",
    "MachineConfig",
    "remote",
    "run",
    "run_cloudtuner",
    "wait_for_tpu",
]

_NAMES_BY_MODULE = {
    "_calls": ("remote", "run", "run_cloudtuner"),
    "_configs": ("COMMON_MACHINE_CONFIGS", "AcceleratorType", "DockerConfig", "MachineConfig"),
    "_inside.tpu": ("wait_for_tpu",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"tunery.cloud.{module}"), name)
                return value
        raise AttributeError(f"module 'tunery.cloud' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
