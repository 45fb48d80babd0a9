"""From CPUs, memory and accelerator to one of Azure's VM sizes."""

import math
import re
from typing import NamedTuple

from tunery.jobs.service import Machine
from tunery.model.errors import InputError, unknown
from tunery.model.resources import Request
from tunery.model.units import counted

_GIB = 2**30


class VmSize(NamedTuple):
    name: str
    cpus: int
    gibibytes: float
    gpus: int = 0

    def holds(self, asked: Request) -> bool:
        has_room = self.cpus >= asked.cpus and self.gibibytes * _GIB >= asked.memory
        return has_room and self.gpus >= (asked.gpus or 0)

    def __str__(self) -> str:
        return f"{self.name} ({_amounts(self.cpus, self.gibibytes, self.gpus)})"


_CORES = (2, 4, 8, 16, 32, 48, 64)
_WITHOUT_GPU = (
    *(VmSize(f"Standard_F{cores}s_v2", cores, 2 * cores) for cores in (*_CORES, 72)),
    *(VmSize(f"Standard_D{cores}s_v3", cores, 4 * cores) for cores in _CORES),
    *(VmSize(f"Standard_E{cores}s_v3", cores, min(8 * cores, 432)) for cores in _CORES),
)
_A100_80GB = (
    VmSize("Standard_NC24ads_A100_v4", 24, 220, 1),
    VmSize("Standard_NC48ads_A100_v4", 48, 440, 2),
    VmSize("Standard_NC96ads_A100_v4", 96, 880, 4),
    VmSize("Standard_ND96amsr_A100_v4", 96, 1900, 8),
)
_WITH_GPU = {
    "NVIDIA_TESLA_T4": (
        VmSize("Standard_NC4as_T4_v3", 4, 28, 1),
        VmSize("Standard_NC8as_T4_v3", 8, 56, 1),
        VmSize("Standard_NC16as_T4_v3", 16, 110, 1),
        VmSize("Standard_NC64as_T4_v3", 64, 440, 4),
    ),
    "NVIDIA_A10": (
        VmSize("Standard_NV36ads_A10_v5", 36, 440, 1),
        VmSize("Standard_NV72ads_A10_v5", 72, 880, 2),
    ),
    # The smaller A100 comes only by the eight.
    "NVIDIA_TESLA_A100": (*_A100_80GB, VmSize("Standard_ND96asr_v4", 96, 900, 8)),
    "NVIDIA_A100_80GB": _A100_80GB,
    "NVIDIA_H100_80GB": (
        VmSize("Standard_NC40ads_H100_v5", 40, 320, 1),
        VmSize("Standard_NC80adis_H100_v5", 80, 640, 2),
        VmSize("Standard_ND96isr_H100_v5", 96, 1900, 8),
    ),
    "NVIDIA_H200_141GB": (VmSize("Standard_ND96isr_H200_v5", 96, 1850, 8),),
}
_DEFAULT_GPU = "NVIDIA_TESLA_T4"
_SUCCESSORS = {
    "NVIDIA_TESLA_K80": "NVIDIA_TESLA_T4",
    "NVIDIA_TESLA_P4": "NVIDIA_TESLA_T4",
    "NVIDIA_TESLA_P100": "NVIDIA_TESLA_T4",
    "NVIDIA_TESLA_V100": "NVIDIA_A100_80GB",
    "NVIDIA_L4": "NVIDIA_A10",
}
_RETIRED_SIZE = re.compile(r"Standard_(NC\d+r?(s_v[23]|_Promo)?|ND\d+r?s)", re.IGNORECASE)
_BY_NAME = {size.name.lower(): size for row in (_WITHOUT_GPU, *_WITH_GPU.values()) for size in row}


class SizeChoice(NamedTuple):
    size: str | None
    warnings: list[str]


def choose(asked: Request, machine: Machine) -> SizeChoice:
    if machine.type:
        return _named(machine.type, asked)
    sizes = _with_gpu(machine.accelerator or _DEFAULT_GPU) if asked.gpus else _WITHOUT_GPU
    in_order = sorted(sizes, key=lambda size: (size.gpus, size.cpus, size.gibibytes))
    size = next((size for size in in_order if size.holds(asked)), None)
    if size is None:
        raise InputError(
            f"no size that Tunery knows has {described(asked)}. The largest is {in_order[-1]}. "
            "Ask for less, or name a size in `machine`."
        )
    is_larger = size.cpus > asked.cpus or size.gibibytes * _GIB > asked.memory
    if size.gpus > math.ceil(asked.gpus or 0) or (machine.is_exact and is_larger):
        warning = f"Azure has no size with just {described(asked)}, so you pay for {size}."
        return SizeChoice(size.name, [warning])
    return SizeChoice(size.name, [])


def described(asked: Request) -> str:
    return _amounts(asked.cpus, asked.memory / _GIB, math.ceil(asked.gpus or 0))


def _amounts(cpus: float, gibibytes: float, gpus: int) -> str:
    memory = gibibytes and f"{round(gibibytes, 1):g} GiB"
    parts = (counted(math.ceil(cpus), "CPU"), memory, gpus and counted(gpus, "GPU"))
    return ", ".join(part for part in parts if part)


def _named(name: str, asked: Request) -> SizeChoice:
    if _RETIRED_SIZE.fullmatch(name):
        raise InputError(
            f"Azure has retired {name}. Use Standard_NC4as_T4_v3 or Standard_NC24ads_A100_v4.",
            ("machine",),
        )
    if (size := _BY_NAME.get(name.lower())) is None:
        return SizeChoice(
            name, [f"Tunery doesn't know the size {name}, and passes it on as it is."]
        )
    if not size.holds(asked):
        raise InputError(
            f"{size} is too small for {described(asked)}. Name a larger size, or none.",
            ("machine",),
        )
    return SizeChoice(size.name, [])


def _with_gpu(accelerator: str) -> tuple[VmSize, ...]:
    def model(name: str) -> str:
        return name.upper().removeprefix("NVIDIA_").removeprefix("TESLA_")

    for name, successor in _SUCCESSORS.items():
        if model(name) == model(accelerator):
            raise InputError(
                f"Azure has retired the {model(name)}, or never had it. Use {successor}.",
                ("accelerator",),
            )
    for name, sizes in _WITH_GPU.items():
        if model(accelerator) in (model(name), model(name).partition("_")[0]):
            return sizes
    fix = "For one that Tunery doesn't know, name its size in `machine`."
    raise InputError(f"{unknown('accelerator', accelerator, _WITH_GPU)} {fix}", ("accelerator",))
