"""Choosing Vertex AI's machines for a job, and building the parts of its CustomJob request.

Nothing here contacts Google. Its machine types and limits are listed in this file.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tunery.jobs.service import ChiefSpec, Machine
from tunery.model.errors import InputError, nearest
from tunery.model.resources import Request
from tunery.model.values import Json

T4 = "NVIDIA_TESLA_T4"
RETIRED = {"NVIDIA_TESLA_K80": T4}
"""The accelerators that Google has retired, each with its successor."""

_GPU_WARNINGS = {
    "NVIDIA_TESLA_P100": f"Google may have retired the P100. If it is refused, use {T4}.",
    "NVIDIA_GB200": "Machines with NVIDIA_GB200 have Arm processors, and need an image for those.",
}
ON_HYPERDISK = ("g4-", "a4-", "a4x-", "ct6e-")
"""The machine families whose boot disk must be a Hyperdisk."""

_N1_FAMILIES = {
    "standard": (3.75, (4, 8, 16, 32, 64, 96)),
    "highmem": (6.5, (2, 4, 8, 16, 32, 64, 96)),
    "highcpu": (0.9, (16, 32, 64, 96)),
}
"""For each n1 family, the GiB of memory per core, and the numbers of cores on offer."""
# For each number of GPUs, the most cores that an n1 machine may have.
_N1_GPUS = {
    T4: {1: 16, 2: 32, 4: 96},
    "NVIDIA_TESLA_P4": {1: 16, 2: 32, 4: 96},
    "NVIDIA_TESLA_P100": {1: 16, 2: 32, 4: 32},
    "NVIDIA_TESLA_V100": {1: 8, 2: 16, 4: 32, 8: 96},
}

_G2_GPUS = {4: 1, 8: 1, 12: 1, 16: 1, 32: 1, 24: 2, 48: 4, 96: 8}
"""The number of GPUs of a g2 machine, by its number of cores."""
_GPU_COUNTS = (1, 2, 4, 8)

_GIB = 2**30
_CORE_PRICE = 7.5
"""Roughly how many GiB of memory cost as much as one core."""

_BOARDS = ("TPU_V2", "TPU_V3")
"""The older TPUs, which come only as one board of 8 cores."""
_BOARD_TYPE, _BOARD_CORES = "cloud-tpu", 8
_V5E = "TPU_V5_LITEPOD"
_TPU_FAMILIES = {_V5E: "ct5lp-hightpu", "TPU_V6E": "ct6e-standard"}
_ONE_VM = {1: "1x1", 4: "2x2", 8: "2x4"}
"""The topologies that fit on one VM, by number of chips."""
_TOPOLOGIES = _ONE_VM | {16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CHIPS_PER_SLICE_VM = 4
_TPU_TYPES = {
    f"{family}-{chips}t": (name, chips)
    for name, family in _TPU_FAMILIES.items()
    for chips in _ONE_VM
}
"""The TPU and the number of chips of each TPU machine type."""

GROUP_LABEL = "tunery_group"
_MAX_LABELS = 64
_MAX_VARIABLES = 100
_ACCOUNT = re.compile(
    r"[a-z0-9][a-z0-9-]*@([a-z][a-z0-9-]{4,28}[a-z0-9](\.[a-z0-9-]+)*\.iam|developer|appspot)"
    r"\.gserviceaccount\.com"
)


class MachineShape(NamedTuple):
    """One combination of a machine type and GPUs that Vertex AI offers."""

    type: str
    cores: int
    memory: float
    """The memory in GiB, which Google calls GB."""
    accelerator: str | None = None
    gpus: int = 0

    def __str__(self) -> str:
        gpus = f", {self.gpus} of {self.accelerator}" if self.gpus else ""
        return f"{self.type} ({self.cores} cores, {self.memory:g} GB{gpus})"


def _n1_shapes() -> Iterator[MachineShape]:
    """Yield each n1 machine type, with every choice of GPUs that it allows."""
    for family, (memory, sizes) in _N1_FAMILIES.items():
        for cores in sizes:
            bare = MachineShape(f"n1-{family}-{cores}", cores, round(cores * memory, 1))
            yield bare
            for name, limits in _N1_GPUS.items():
                counts = (gpus for gpus, maximum in limits.items() if cores <= maximum)
                yield from (bare._replace(accelerator=name, gpus=gpus) for gpus in counts)
    yield MachineShape("n1-highcpu-64", 64, 57.6, "NVIDIA_TESLA_P100", 4)


SHAPES = (
    *_n1_shapes(),
    *(
        MachineShape(f"g2-standard-{cores}", cores, 4 * cores, "NVIDIA_L4", n)
        for cores, n in _G2_GPUS.items()
    ),
    *(
        MachineShape(f"g4-standard-{48 * n}", 48 * n, 180 * n, "NVIDIA_RTX_PRO_6000", n)
        for n in _GPU_COUNTS
    ),
    *(
        MachineShape(f"a2-highgpu-{n}g", 12 * n, 85 * n, "NVIDIA_TESLA_A100", n)
        for n in _GPU_COUNTS
    ),
    MachineShape("a2-megagpu-16g", 96, 1360, "NVIDIA_TESLA_A100", 16),
    *(
        MachineShape(f"a2-ultragpu-{n}g", 12 * n, 170 * n, "NVIDIA_A100_80GB", n)
        for n in _GPU_COUNTS
    ),
    *(
        MachineShape(f"a3-highgpu-{n}g", 26 * n, 234 * n, "NVIDIA_H100_80GB", n)
        for n in _GPU_COUNTS
    ),
    MachineShape("a3-megagpu-8g", 208, 1872, "NVIDIA_H100_MEGA_80GB", 8),
    MachineShape("a3-ultragpu-8g", 224, 2952, "NVIDIA_H200_141GB", 8),
    MachineShape("a4-highgpu-8g", 224, 3968, "NVIDIA_B200", 8),
    MachineShape("a4x-highgpu-4g", 140, 884, "NVIDIA_GB200", 4),
)


TYPES = {shape.type: shape for shape in reversed(SHAPES)}
"""Each machine type's shape with the fewest GPUs."""


GPUS = tuple(dict.fromkeys(shape.accelerator for shape in SHAPES if shape.accelerator))


class MachineChoice(NamedTuple):
    """The machine chosen for a replica, with any warnings about that choice."""

    type: str
    accelerator: str | None = None
    devices: int = 0
    topology: str | None = None
    warnings: Sequence[str] = ()

    def spec(self) -> dict[str, Json]:
        """Return the request's `machineSpec`."""
        spec: dict[str, Json] = {"machineType": self.type}
        if self.topology:
            spec["tpuTopology"] = self.topology
        elif self.accelerator:
            spec |= {"acceleratorType": self.accelerator, "acceleratorCount": self.devices}
        return spec


class WorkerPool(NamedTuple):
    """A group of a job's replicas that have the same machine."""

    machine: MachineChoice
    replicas: int


def pools(resources: Request, machine: Machine, chief: ChiefSpec | None) -> list[WorkerPool]:
    """Return the job's worker pools. The first pool has exactly one replica."""
    workers = resources.replicas - 1
    if chief and not workers:
        return pools(chief.resources, chief.machine, None)
    if is_tpu(resources, machine):
        if workers > bool(chief):
            raise InputError(
                "a job on Vertex AI has one TPU at most. Ask for one, with a larger `topology` if "
                "you need more chips."
            )
        tpu = choose_tpu(resources, machine)
        if chief:
            alone = "The script runs on the TPU's own VM, so no machine is made for the chief."
            tpu = tpu._replace(warnings=[*tpu.warnings, alone])
        return [WorkerPool(tpu, 1)]
    if chief and is_tpu(*chief):
        raise InputError("a chief with workers can't be a TPU. Give it CPUs or GPUs.")
    rest = choose_machine(resources, machine)
    first = WorkerPool(choose_machine(*chief) if chief else rest, 1)
    return [first, WorkerPool(rest, workers)] if workers else [first]


def choose_machine(resources: Request, machine: Machine) -> MachineChoice:
    """Choose the cheapest CPU or GPU machine that meets the request.

    A machine type or accelerator that Tunery doesn't know is passed on with a warning.
    """
    if successor := RETIRED.get(machine.accelerator or ""):
        raise InputError(f"Google has retired {machine.accelerator}. Use {successor} instead.")
    if machine.topology:
        raise InputError("only a TPU has a topology. Remove it, or ask for `tpus`.", ("topology",))
    accelerator, gpus = _choose_gpus(resources, machine)
    warnings = []
    if machine.type and machine.type not in TYPES:
        warnings.append(_unknown_name_warning("machine type", machine.type, list(TYPES)))
    if accelerator and accelerator not in GPUS:
        warnings.append(_unknown_name_warning("accelerator", accelerator, GPUS))
    if not warnings:
        shape = _choose_shape(resources, machine, accelerator, gpus)
        warning = _GPU_WARNINGS.get(shape.accelerator or "")
        return MachineChoice(
            shape.type, shape.accelerator, shape.gpus, warnings=[warning] if warning else ()
        )
    if not (name := machine.type):
        name = _choose_shape(resources, machine._replace(is_exact=False), None, 0).type
        warnings.append(f"It is put on {name}. Give `machine` if it needs another type.")
    return MachineChoice(name, accelerator, gpus, warnings=[" ".join(warnings)])


def _unknown_name_warning(kind: str, name: str, known: Sequence[str]) -> str:
    within = (candidate for candidate in known if f"_{name.upper()}_" in f"_{candidate}_")
    match = next(within, None) or nearest(name, known)
    hint = f" The nearest that it knows is {match}." if match else ""
    return f"Tunery doesn't know the {kind} {name!r}, and passes it to Vertex AI unchecked.{hint}"


def _choose_gpus(resources: Request, machine: Machine) -> tuple[str | None, int]:
    """Return the type of GPU to ask for, or None, and how many."""
    named = TYPES.get(machine.type or "")
    built_in = named.accelerator if named else None
    accelerator = machine.accelerator or built_in
    if resources.gpus:
        if not accelerator and machine.type and not named:
            raise InputError(
                f"Tunery doesn't know which GPUs {machine.type} has. Name them.", ("accelerator",)
            )
        return accelerator or T4, math.ceil(resources.gpus)
    if built_in or (accelerator and resources.gpus is None):
        return accelerator, named.gpus if named and built_in else 1
    return None, 0


def _choose_shape(
    resources: Request, machine: Machine, accelerator: str | None, gpus: int
) -> MachineShape:
    """Return the cheapest shape that suits, or raise an error that names the nearest one."""
    shapes = [shape for shape in SHAPES if shape.accelerator == accelerator]
    shapes.sort(key=lambda shape: (shape.gpus, shape.cores * _CORE_PRICE + shape.memory))
    if machine.type:
        if not (named := [shape for shape in shapes if shape.type == machine.type]):
            minimum = next((shape for shape in shapes if shape.gpus >= gpus), shapes[-1])
            raise InputError(
                f"{machine.type} can't have {accelerator}. Remove `machine`, or use one that can, "
                f"such as {minimum}."
            )
        shapes = named
    for shape in shapes:
        if _suits(shape, resources, machine, gpus):
            return shape
    wanted = f"{resources.cpus:g} cores"
    wanted += f", {_gigabytes(resources.memory):.4g} GB" if resources.memory else ""
    wanted += f", {gpus} of {accelerator}" if gpus else ""
    closest = min(shapes, key=lambda shape: _distance(shape, resources, gpus))
    raise InputError(
        f"Vertex AI has no {machine.type or 'machine'} with {wanted}. The nearest is {closest}. "
        "Ask for that, or name another `machine` or `accelerator`."
    )


def _suits(shape: MachineShape, resources: Request, machine: Machine, gpus: int) -> bool:
    if not machine.is_exact:
        has_memory = shape.memory * _GIB >= resources.memory
        return shape.gpus >= gpus and shape.cores >= resources.cpus and has_memory
    if machine.type:  # The type overrules the amounts, which may be defaults.
        return shape.gpus == gpus
    has_memory = not resources.memory or abs(_gigabytes(resources.memory) - shape.memory) < 0.01
    return shape.gpus == gpus and shape.cores == resources.cpus and has_memory


def _gigabytes(size: int) -> float:
    """Convert bytes back to the number of GB or GiB that the user wrote.

    Google says GB for GiB, so the two units are treated alike.
    """
    return size / 10**9 if size % 10**7 == 0 else size / _GIB


def _distance(shape: MachineShape, resources: Request, gpus: int) -> tuple[int, float]:
    """Return a sort key for how far the shape is from the request. The GPUs count most."""
    memory = _gigabytes(resources.memory) or shape.memory
    ratios = (shape.cores / resources.cpus, shape.memory / memory)
    return abs(shape.gpus - gpus), sum(abs(math.log(ratio)) for ratio in ratios)


def is_tpu(resources: Request, machine: Machine) -> bool:
    is_named = (machine.accelerator or "").startswith("TPU") or bool(
        re.match(r"cloud-tpu|ct\d|tpu", machine.type or "")
    )
    return bool(resources.tpus) or is_named


def choose_tpu(resources: Request, machine: Machine) -> MachineChoice:
    if resources.gpus or (machine.accelerator or "").startswith("NVIDIA"):
        raise InputError("no machine has both GPUs and TPUs. Ask for one kind.")
    if machine.topology and not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", machine.topology):
        raise InputError(f"{machine.topology!r} is no topology. Give one like 2x2.", ("topology",))
    name = _V5E if machine.accelerator == "TPU_V5E" else machine.accelerator
    if name in _BOARDS or (not name and machine.type == _BOARD_TYPE):
        return _choose_board(name or _BOARDS[-1], resources.tpus, machine)
    if machine.type and machine.type not in (*_TPU_TYPES, _BOARD_TYPE, *TYPES):
        warning = _unknown_name_warning("TPU machine type", machine.type, list(_TPU_TYPES))
    elif name and name not in _TPU_FAMILIES:
        warning = _unknown_name_warning("accelerator", name, [*_BOARDS, *_TPU_FAMILIES])
    else:
        return _choose_slice(name, resources.tpus, machine)
    count = resources.tpus or _BOARD_CORES
    return MachineChoice(machine.type or _BOARD_TYPE, name, count, machine.topology, [warning])


def _choose_board(name: str, count: int, machine: Machine) -> MachineChoice:
    """Choose a TPU v2 or v3, which has a fixed size."""
    if machine.topology or machine.type not in (None, _BOARD_TYPE):
        raise InputError(f"{name} comes in one form only. Remove `machine` and `topology`.")
    if count > _BOARD_CORES or (machine.is_exact and count not in (0, _BOARD_CORES)):
        raise InputError(f"a {name} has {_BOARD_CORES} cores, not {count}. Ask for {_BOARD_CORES}.")
    return MachineChoice(_BOARD_TYPE, name, _BOARD_CORES)


def _choose_slice(name: str | None, count: int, machine: Machine) -> MachineChoice:
    """Choose a TPU v5e or v6e with at least `count` chips. A large one spans several VMs."""
    built_in, minimum = _TPU_TYPES.get(machine.type or "", (_V5E, 1))
    name = name or built_in
    if topology := machine.topology:
        chips = math.prod(map(int, topology.split("x")))
        if topology not in _TOPOLOGIES.values():
            known = ", ".join(_TOPOLOGIES.values())
            raise InputError(f"{name} has no {topology}. Use one of: {known}.", ("topology",))
    else:
        chips = min((n for n in _TOPOLOGIES if n >= max(count, minimum)), default=max(_TOPOLOGIES))
        topology = _TOPOLOGIES[chips]
    if count > chips or (machine.is_exact and count not in (0, chips)):
        raise InputError(f"{name} has {chips} chips as {topology}, not {count}. Ask for {chips}.")
    is_spread = chips not in _ONE_VM or minimum == _CHIPS_PER_SLICE_VM < chips
    chips_per_vm = _CHIPS_PER_SLICE_VM if is_spread else chips
    needed = f"{_TPU_FAMILIES[name]}-{chips_per_vm}t"
    if machine.type not in (None, needed):
        raise InputError(f"{name} as {topology} needs {needed}. Use that, or remove `machine`.")
    spread = (
        f"A {topology} TPU is {chips // chips_per_vm} VMs, and each of them runs the job's command."
    )
    return MachineChoice(needed, name, chips, topology, [spread] if is_spread else [])


def labels(user_labels: Mapping[str, str], group: str) -> dict[str, str]:
    """Check the user's labels against Google's rules, and add the label for the job's group."""
    if len(user_labels) >= _MAX_LABELS:
        raise InputError(
            f"a job can have {_MAX_LABELS} labels, of which one is Tunery's. Remove "
            f"{len(user_labels) - _MAX_LABELS + 1} of these {len(user_labels)}."
        )
    for key, value in user_labels.items():
        if key == GROUP_LABEL:
            raise InputError(f"Tunery finds its jobs by the label {key}. Choose another key.")
        if not (isinstance(key, str) and re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key)):
            raise InputError(
                f"{key!r} can't be a label's key. Use up to 63 of a-z, 0-9, _ and -, beginning "
                "with a letter."
            )
        if not (isinstance(value, str) and re.fullmatch(r"[a-z0-9_-]{0,63}", value)):
            raise InputError(
                f"{value!r} can't be a label's value. Use text with up to 63 of a-z, 0-9, _ and -.",
                (key,),
            )
    return {**user_labels, GROUP_LABEL: group}


def container(image: str, argv: Sequence[str], variables: Mapping[str, str]) -> dict[str, Json]:
    """Return the request's `containerSpec`."""
    # Vertex AI takes an empty value for a missing one, and refuses the job.
    env = [
        {"name": name, "value": _escape_dollars(value)}
        for name, value in variables.items()
        if value
    ]
    if len(env) > _MAX_VARIABLES:
        raise InputError(
            f"Vertex AI takes {_MAX_VARIABLES} variables, and with Tunery's own these are "
            f"{len(env)}. Pass fewer.",
            ("env",),
        )
    command, *args = map(_escape_dollars, argv)
    return {"imageUri": image, "command": [command], "args": args, "env": env}


def service_account(address: str) -> str:
    """Return the address, or raise if it is not a service account's."""
    if not _ACCOUNT.fullmatch(address):
        # The value is not shown, because it may be the account's key.
        raise InputError(
            "must be an address like NAME@PROJECT.iam.gserviceaccount.com. `gcloud iam "
            "service-accounts list` shows yours.",
            ("service_account",),
        )
    return address


def _escape_dollars(text: str) -> str:
    """Escape text for Vertex AI, which would expand `$(NAME)` and turn `$$` into `$`."""
    return re.sub(r"\$+(?=\()|\${2,}", lambda dollars: dollars[0] * 2, text)


def disk(machine_type: str, gigabytes: int | None) -> dict[str, Json]:
    """Return a worker pool's `diskSpec` entry, or an empty dictionary for the default disk."""
    spec: dict[str, Json] = {"bootDiskSizeGb": gigabytes} if gigabytes else {}
    if machine_type.startswith(ON_HYPERDISK):
        spec["bootDiskType"] = "hyperdisk-balanced"
    return {"diskSpec": spec} if spec else {}
