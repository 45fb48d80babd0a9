"""The parts of a CustomJob's REST JSON, each checked against Google's limits."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tunery.jobs.service import Chief, Machine
from tunery.jobs.vertex.machines import (
    ON_HYPERDISK,
    MachineChoice,
    choose_machine,
    choose_tpu,
    is_tpu,
)
from tunery.model.errors import InputError
from tunery.model.resources import Request
from tunery.model.values import Json

GROUP_LABEL = "tunery_group"
_MAX_LABELS = 64
_MAX_VARIABLES = 100
_ACCOUNT = re.compile(
    r"[a-z0-9][a-z0-9-]*@([a-z][a-z0-9-]{4,28}[a-z0-9](\.[a-z0-9-]+)*\.iam|developer|appspot)"
    r"\.gserviceaccount\.com"
)


class WorkerPool(NamedTuple):
    machine: MachineChoice
    replicas: int


def pools(resources: Request, machine: Machine, chief: Chief | None) -> list[WorkerPool]:
    """The first has exactly one replica."""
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


def labels(given: Mapping[str, str], group: str) -> dict[str, str]:
    if len(given) >= _MAX_LABELS:
        raise InputError(
            f"a job can have {_MAX_LABELS} labels, of which one is Tunery's. Remove "
            f"{len(given) - _MAX_LABELS + 1} of these {len(given)}."
        )
    for key, value in given.items():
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
    return {**given, GROUP_LABEL: group}


def container(image: str, argv: Sequence[str], variables: Mapping[str, str]) -> dict[str, Json]:
    # Vertex AI takes an empty value for a missing one, and refuses the job.
    env = [{"name": name, "value": _literal(value)} for name, value in variables.items() if value]
    if len(env) > _MAX_VARIABLES:
        raise InputError(
            f"Vertex AI takes {_MAX_VARIABLES} variables, and with Tunery's own these are "
            f"{len(env)}. Pass fewer.",
            ("env",),
        )
    command, *args = map(_literal, argv)
    return {"imageUri": image, "command": [command], "args": args, "env": env}


def service_account(address: str) -> str:
    if not _ACCOUNT.fullmatch(address):
        # Not shown, since it may be the account's key.
        raise InputError(
            "must be an address like NAME@PROJECT.iam.gserviceaccount.com. `gcloud iam "
            "service-accounts list` shows yours.",
            ("service_account",),
        )
    return address


def _literal(text: str) -> str:
    """As on Kubernetes, `$(NAME)` would be expanded and `$$` would become `$`."""
    return re.sub(r"\$+(?=\()|\${2,}", lambda dollars: dollars[0] * 2, text)


def disk(machine_type: str, gigabytes: int | None) -> dict[str, Json]:
    spec: dict[str, Json] = {"bootDiskSizeGb": gigabytes} if gigabytes else {}
    if machine_type.startswith(ON_HYPERDISK):
        spec["bootDiskType"] = "hyperdisk-balanced"
    return {"diskSpec": spec} if spec else {}
