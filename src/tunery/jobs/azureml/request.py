"""Finding the Azure ML workspace, choosing a VM size, and building the parts of a job's request.

Nothing here contacts Azure. The VM sizes that Tunery knows are listed in this file.
"""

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
"""The GPUs that Azure doesn't offer, each with one to use instead."""
_RETIRED_SIZE = re.compile(r"Standard_(NC\d+r?(s_v[23]|_Promo)?|ND\d+r?s)", re.IGNORECASE)

ENVIRONMENT = "tunery"
"""The name of the Azure ML environment that gets one version for each image."""
_MAX_TAGS, _MAX_KEY_LENGTH, _MAX_VALUE_LENGTH = 50, 100, 1000
# Azure ML starts a job in a folder of its own, whatever the image's WORKDIR is.
_ENTER_APP_FOLDER = "if [ -d /app ]; then cd /app; fi"


class _WorkspaceField(NamedTuple):
    """Where to find one field of `AzureWorkspace`, how to check it, and advice if it is wrong."""

    variables: tuple[str, ...]
    key_in_config: str
    pattern: str
    fix: str


_WORKSPACE_FIELDS = {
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
    """The three names that identify an Azure ML workspace. An unknown one is None."""

    subscription: str | None
    resource_group: str | None
    workspace: str | None

    @property
    def id(self) -> str:
        """The workspace's resource id, with a placeholder for each part that is unknown."""
        subscription, group, name = (part or key.upper() for key, part in self._asdict().items())
        return (
            f"/subscriptions/{subscription}/resourceGroups/{group}"
            f"/providers/Microsoft.MachineLearningServices/workspaces/{name}"
        )

    def completed(self) -> "AzureWorkspace":
        """Return a checked copy, with missing parts taken from variables or from config.json."""
        config = {} if all(self) else _find_config()
        found = []
        for (name, part), argument in zip(_WORKSPACE_FIELDS.items(), self, strict=True):
            candidates = (argument, *map(os.getenv, part.variables), config.get(part.key_in_config))
            value = next((str(candidate) for candidate in candidates if candidate), None)
            if value and not re.fullmatch(part.pattern, value):
                raise InputError(f"Azure has none like {value!r}. {part.fix}", (name,))
            found.append(value)
        return AzureWorkspace(*found)

    def require_complete(self) -> None:
        for (name, part), value in zip(_WORKSPACE_FIELDS.items(), self, strict=True):
            if not value:
                raise InputError(
                    f"is not set. Give it, or set {part.variables[0]}, or put the workspace's "
                    "config.json in this folder.",
                    (name,),
                )


def _find_config() -> dict[str, object]:
    """Return the nearest config.json that describes a workspace.

    Many other files have that name.
    """
    for folder in (Path.cwd(), *Path.cwd().parents):
        for file in (folder / ".azureml" / "config.json", folder / "config.json"):
            with suppress(OSError, ValueError):
                config = json.loads(file.read_bytes())
                if isinstance(config, dict) and "workspace_name" in config:
                    return config
    return {}


class VmSize(NamedTuple):
    """One of Azure's machine types."""

    name: str
    cpus: int
    gibibytes: float
    gpus: int = 0

    def holds(self, resources: Request) -> bool:
        """Return True if the machine is large enough for one replica of the request."""
        has_room = self.cpus >= resources.cpus and self.gibibytes * _GIB >= resources.memory
        return has_room and self.gpus >= (resources.gpus or 0)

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
    # The 40 GB A100 comes only in a machine that has eight.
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
    """The VM size for a job, with any warnings. None leaves it to the compute target."""

    size: str | None
    warnings: list[str]


def choose_size(resources: Request, machine: Machine) -> SizeChoice:
    """Choose the size that the user named, or else the smallest one that meets the request."""
    if machine.type:
        return _check_named_size(machine.type, resources)
    sizes = _sizes_with_gpu(machine.accelerator or _DEFAULT_GPU) if resources.gpus else _WITHOUT_GPU
    in_order = sorted(sizes, key=lambda size: (size.gpus, size.cpus, size.gibibytes))
    size = next((size for size in in_order if size.holds(resources)), None)
    if size is None:
        raise InputError(
            f"no size that Tunery knows has {described(resources)}. The largest is {in_order[-1]}. "
            "Ask for less, or name a size in `machine`."
        )
    is_larger = size.cpus > resources.cpus or size.gibibytes * _GIB > resources.memory
    if size.gpus > math.ceil(resources.gpus or 0) or (machine.is_exact and is_larger):
        warning = f"Azure has no size with just {described(resources)}, so you pay for {size}."
        return SizeChoice(size.name, [warning])
    return SizeChoice(size.name, [])


def described(resources: Request) -> str:
    """Put a request into words, such as "4 CPUs, 16 GiB, 1 GPU"."""
    return _amounts(resources.cpus, resources.memory / _GIB, math.ceil(resources.gpus or 0))


def _amounts(cpus: float, gibibytes: float, gpus: int) -> str:
    memory = gibibytes and f"{round(gibibytes, 1):g} GiB"
    parts = (counted(math.ceil(cpus), "CPU"), memory, gpus and counted(gpus, "GPU"))
    return ", ".join(part for part in parts if part)


def _check_named_size(name: str, resources: Request) -> SizeChoice:
    """Check a size that the user named. An unknown size is passed on with a warning."""
    if _RETIRED_SIZE.fullmatch(name):
        raise InputError(
            f"Azure has retired {name}. Use Standard_NC4as_T4_v3 or Standard_NC24ads_A100_v4.",
            ("machine",),
        )
    if (size := _BY_NAME.get(name.lower())) is None:
        return SizeChoice(
            name, [f"Tunery doesn't know the size {name}, and passes it on as it is."]
        )
    if not size.holds(resources):
        raise InputError(
            f"{size} is too small for {described(resources)}. Name a larger size, or none.",
            ("machine",),
        )
    return SizeChoice(size.name, [])


def _sizes_with_gpu(accelerator: str) -> tuple[VmSize, ...]:
    """Return the sizes that have this GPU, which may be given by a short name such as "T4"."""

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


def job_command(argv: Sequence[str], uses_default_identity: bool = False) -> str:
    """Return a shell command line that runs `argv` with every word unchanged.

    Azure ML expands `${{x}}` and `$[[x]]`, and its SDK expands `{inputs.x}`. They do so even within
    quotes, and there is no escape. So an empty pair of quotes is put inside each, which the shell
    removes.

    With `uses_default_identity`, the command gets the client id of the compute's identity, in the
    variable that Azure's SDKs read.
    """
    if any("\0" in word for word in argv):
        raise InputError("an argument holds a NUL character. Remove it.")
    words = re.sub(r"[${]", r"\g<0>''", shlex.join(argv))
    client_id = '"$DEFAULT_IDENTITY_CLIENT_ID"'
    identity = f"[ -z {client_id} ] || export AZURE_CLIENT_ID={client_id}; "
    return f"{_ENTER_APP_FOLDER}; {identity if uses_default_identity else ''}exec {words}"


def job_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables, or raise if Azure ML would take one for an expression."""
    for name, value in variables.items():
        if "${{" in value:
            raise InputError(
                "holds ${{, which Azure ML takes for an expression. Encode the value.",
                ("env", name),
            )
    return dict(variables)


def environment_version(image: str) -> str:
    return hashlib.sha256(image.encode()).hexdigest()[:24]


def group_tag(group: str) -> str:
    """Return the key of a group's tag. Jobs can be listed by a tag's key, but not by its value."""
    return f"tunery-group-{group}"


def job_tags(labels: Mapping[str, str], group: str) -> dict[str, str]:
    """Check the labels against Azure's limits, and add the tag for the job's group."""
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


def job_identity(identity: str) -> dict[str, Json]:
    """Convert the `identity` argument to the request's JSON."""
    if identity == "managed":
        return {"identityType": "Managed"}
    if re.fullmatch(GUID, identity):
        return {"identityType": "Managed", "clientId": identity}
    raise InputError(
        "must be `managed`, for the compute's own identity, or the client id of a user-assigned "
        "one, which `az identity list` shows."
    )
