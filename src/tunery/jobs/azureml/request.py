"""What a command job asks for: its workspace, its VM size and the parts of its REST JSON."""

import hashlib
import json
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tunery.jobs.service import Machine
from tunery.model.errors import InputError, unknown
from tunery.model.resources import Request
from tunery.model.units import counted
from tunery.model.values import Json

GUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"

_GIB = 2**30

_CORES = (2, 4, 8, 16, 32, 48, 64)

_DEFAULT_GPU = "NVIDIA_TESLA_T4"
_SUCCESSORS = {
    "NVIDIA_TESLA_K80": "NVIDIA_TESLA_T4",
    "NVIDIA_TESLA_P4": "NVIDIA_TESLA_T4",
    "NVIDIA_TESLA_P100": "NVIDIA_TESLA_T4",
    "NVIDIA_TESLA_V100": "NVIDIA_A100_80GB",
    "NVIDIA_L4": "NVIDIA_A10",
}
_RETIRED_SIZE = re.compile(r"Standard_(NC\d+r?(s_v[23]|_Promo)?|ND\d+r?s)", re.IGNORECASE)

ENVIRONMENT = "tunery"
_MAX_TAGS, _MAX_KEY_LENGTH, _MAX_VALUE_LENGTH = 50, 100, 1000
# Azure ML starts a job in a folder of its own, whatever the image's WORKDIR is.
_INTO_IMAGE = "if [ -d /app ]; then cd /app; fi"


class _WorkspaceField(NamedTuple):
    variables: tuple[str, ...]
    key_in_config: str
    pattern: str
    fix: str


_PARTS = {
    "subscription": _WorkspaceField(
        ("AZUREML_ARM_SUBSCRIPTION", "AZURE_SUBSCRIPTION_ID"),
        "subscription_id",
        GUID,
        "Give the id that `az account show` prints, not the name.",
    ),
    "resource_group": _WorkspaceField(
        ("AZUREML_ARM_RESOURCEGROUP",),
        "resource_group",
        r"[\w().-]{0,89}[\w()-]",
        "`az group list` shows yours.",
    ),
    "workspace": _WorkspaceField(
        ("AZUREML_ARM_WORKSPACE_NAME",),
        "workspace_name",
        r"[A-Za-z0-9][A-Za-z0-9_-]{1,32}",
        "`az ml workspace list` shows yours.",
    ),
}


class AzureWorkspace(NamedTuple):
    subscription: str | None
    resource_group: str | None
    workspace: str | None

    @property
    def id(self) -> str:
        """With a placeholder for each part that is not known."""
        subscription, group, name = (part or key.upper() for key, part in self._asdict().items())
        return (
            f"/subscriptions/{subscription}/resourceGroups/{group}"
            f"/providers/Microsoft.MachineLearningServices/workspaces/{name}"
        )

    def completed(self) -> "AzureWorkspace":
        config = {} if all(self) else _config()
        found = []
        for (name, part), given in zip(_PARTS.items(), self, strict=True):
            offers = (given, *map(os.getenv, part.variables), config.get(part.key_in_config))
            value = next((str(offer) for offer in offers if offer), None)
            if value and not re.fullmatch(part.pattern, value):
                raise InputError(f"Azure has none like {value!r}. {part.fix}", (name,))
            found.append(value)
        return AzureWorkspace(*found)

    def require_complete(self) -> None:
        for (name, part), value in zip(_PARTS.items(), self, strict=True):
            if not value:
                raise InputError(
                    f"is not set. Give it, or set {part.variables[0]}, or put the workspace's "
                    "config.json in this folder.",
                    (name,),
                )


def _config() -> dict[str, object]:
    """The nearest one that is a workspace's. Much else has that name."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        for file in (folder / ".azureml" / "config.json", folder / "config.json"):
            with suppress(OSError, ValueError):
                config = json.loads(file.read_bytes())
                if isinstance(config, dict) and "workspace_name" in config:
                    return config
    return {}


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


_BY_NAME = {size.name.lower(): size for row in (_WITHOUT_GPU, *_WITH_GPU.values()) for size in row}


class SizeChoice(NamedTuple):
    size: str | None
    warnings: list[str]


def choose_size(asked: Request, machine: Machine) -> SizeChoice:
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


def job_command(argv: Sequence[str]) -> str:
    """One line for a shell, in which every word stays as it is.

    Azure ML expands `${{x}}` and `$[[x]]`, and its SDK `{inputs.x}`, within quotes too, and has
    no escape for them. An empty pair of quotes breaks each up, and the shell joins it again.
    """
    if any("\0" in word for word in argv):
        raise InputError("an argument holds a NUL character. Remove it.")
    words = re.sub(r"[${]", r"\g<0>''", shlex.join(argv))
    return f"{_INTO_IMAGE}; exec {words}"


def job_variables(given: Mapping[str, str]) -> dict[str, str]:
    for name, value in given.items():
        if "${{" in value:
            raise InputError(
                "holds ${{, which Azure ML takes for an expression. Encode the value.",
                ("env", name),
            )
    return dict(given)


def environment_version(image: str) -> str:
    return hashlib.sha256(image.encode()).hexdigest()[:24]


def group_tag(group: str) -> str:
    """Jobs can be listed by a tag's key, but not by its value."""
    return f"tunery-group-{group}"


def job_tags(labels: Mapping[str, str], group: str) -> dict[str, str]:
    if len(labels) >= _MAX_TAGS:
        raise InputError(
            f"a job may have {_MAX_TAGS} tags, and Tunery needs one. Give fewer.", ("labels",)
        )
    for key, value in labels.items():
        if not 0 < len(key) <= _MAX_KEY_LENGTH or len(value) > _MAX_VALUE_LENGTH:
            raise InputError(
                f"{key[:40]!r} won't do as a tag. Keep its key within 1 to {_MAX_KEY_LENGTH} "
                f"characters, and its value within {_MAX_VALUE_LENGTH}.",
                ("labels",),
            )
    return {**labels, group_tag(group): "true"}


def job_identity(given: str) -> dict[str, Json]:
    if given == "managed":
        return {"identityType": "Managed"}
    if re.fullmatch(GUID, given):
        return {"identityType": "Managed", "clientId": given}
    raise InputError(
        "must be `managed`, for the compute's own identity, or the client id of a user-assigned "
        "one, which `az identity list` shows."
    )
