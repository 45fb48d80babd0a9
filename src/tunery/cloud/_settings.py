"""Parsing the arguments of a launch into `LaunchSettings`, and choosing its jobs' hardware.

`tunery.cloud.run` and `tunery launch` both use this. It checks each value alone, and `Launch`
checks the rest.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tunery.cloud._configs import (
    COMMON_MACHINE_CONFIGS,
    DockerConfig,
    MachineConfig,
    accelerator_of,
    has_tpu,
)
from tunery.cloud._target import LaunchTarget
from tunery.jobs.containers import ContainerService
from tunery.jobs.service import ChiefSpec, Machine
from tunery.model.errors import InputError, under
from tunery.model.resources import Request
from tunery.targets.functions import missing_file

# The clouds say GB for GiB.
_GB = 2**30


class Hardware(NamedTuple):
    """The fields of a `Job` that describe its machines."""

    resources: Request
    machine: Machine
    chief: ChiefSpec | None = None

    @property
    def requests(self) -> list[Request]:
        """The workers' request, and then the chief's if it differs."""
        return [self.resources, *([self.chief.resources] if self.chief else [])]


@dataclass(frozen=True, kw_only=True)
class LaunchSettings:
    """The checked arguments of one launch."""

    target: LaunchTarget
    num_jobs: int
    entry_point: Path | None
    """The file to run, or None for the calling script or notebook."""
    arguments: list[str] | None
    requirements: Path | None
    docker: DockerConfig
    is_distributed: bool
    """True if the job is to set up distributed training for the script."""
    hardware: Hardware
    labels: dict[str, str]
    service_account: str | None
    storage: str | None
    is_followed: bool
    """True if the jobs' output is to be shown until they end."""
    is_dry: bool
    warnings: list[str]

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "LaunchSettings":
        """Check and convert `arguments`, which has `num_jobs` and every argument of `run`."""
        values = {}
        for name, parse in _PARSERS.items():
            with under(name):
                values[name] = parse(arguments[name])
        target = LaunchTarget(arguments["target"])
        chief, worker = arguments["chief_config"], arguments["worker_config"]
        return cls(
            target=target,
            num_jobs=values["num_jobs"],
            entry_point=values["entry_point"],
            arguments=values["entry_point_args"],
            requirements=values["requirements_txt"],
            docker=values["docker_config"],
            is_distributed=values["distribution_strategy"],
            hardware=hardware_for(chief, worker, values["worker_count"], target),
            labels=values["job_labels"],
            service_account=values["service_account"],
            storage=values["storage"],
            is_followed=values["stream_logs"],
            is_dry=values["dry_run"],
            warnings=_hardware_warnings(chief, worker),
        )


def hardware_for(
    chief: object, worker: object, worker_count: int, target: LaunchTarget
) -> Hardware:
    """Combine the configs of the chief and the workers into one job's hardware.

    Each config is a `MachineConfig`, "auto", or a `Request` that the service may round up.
    """
    with under("chief_config"):
        first = _spec_for(chief, target)
        if first.resources.tpus and isinstance(chief, MachineConfig):
            raise InputError("can't be a TPU. Give that as `worker_config`, with `worker_count=1`.")
    with under("worker_config"):
        others = _spec_for(worker, target)
    if others.resources.tpus and isinstance(worker, MachineConfig):
        if worker_count != 1:
            raise InputError(f"must be 1 for a TPU, not {worker_count}.", ("worker_count",))
        return Hardware(*others)  # A TPU has a machine of its own, and the script runs there.
    if not worker_count:
        return Hardware(*first)
    resources = msgspec.structs.replace(others.resources, replicas=worker_count + 1)
    return Hardware(resources, others.machine, None if first == others else first)


def _hardware_warnings(chief: object, worker: object) -> list[str]:
    if chief != "auto" and isinstance(worker, MachineConfig) and has_tpu(worker):
        return ["`chief_config` is not used, since the script runs on the TPU's own machine."]
    return []


def _spec_for(config: object, target: LaunchTarget) -> ChiefSpec:
    """Return the resources and machine that one config stands for on the target."""
    if isinstance(config, Request):
        return ChiefSpec(config, Machine())
    if isinstance(config, MachineConfig):
        # Copying checks the config again, in case it was edited after its creation.
        return _exact_spec(replace(config), target)
    if not isinstance(config, str) or config != "auto":
        raise InputError(
            f"must be 'auto' or a MachineConfig, such as COMMON_MACHINE_CONFIGS['CPU'], not "
            f"{config!r:.60}."
        )
    service = target.service
    if isinstance(service, ContainerService) and service.names_hardware:
        return ChiefSpec(_minimum_request(service), Machine())
    if target.is_cloud:
        return _exact_spec(COMMON_MACHINE_CONFIGS["T4_1X"], target)
    return ChiefSpec(Request(), Machine())


def _minimum_request(service: ContainerService) -> Request:
    """Return the smallest request for a target whose own arguments name the hardware."""
    if not service.accelerator:
        return Request()
    return Request(tpus=1) if service.accelerator.upper().startswith("TPU") else Request(gpus=1)


def _exact_spec(config: MachineConfig, target: LaunchTarget) -> ChiefSpec:
    """Convert a `MachineConfig` to a request for exactly that machine."""
    count = int(config.accelerator_count)
    machine = Machine(config.machine_type, accelerator_of(config), config.tpu_topology, True)
    if has_tpu(config):
        return ChiefSpec(Request(tpus=count), machine)
    if config.machine_type and target.is_cloud:
        # The type says how large it is, and the config's amounts are likely just its defaults.
        return ChiefSpec(Request(gpus=count), machine)
    memory = round((config.memory or 0) * _GB)
    return ChiefSpec(Request(config.cpu_cores or 1, count, memory), machine)


def _whole_number(value: object, minimum: int) -> int:
    number = int(value) if isinstance(value, str) and value.isdecimal() else value
    amount = float(number) if isinstance(number, Real) else math.nan
    if isinstance(value, bool) or not amount.is_integer() or amount < minimum:
        raise InputError(f"must be a whole number, {minimum} or more, not {value!r}.")
    return int(amount)


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"must be True or False, not {value!r}.")
    return value


def _text(value: object) -> str | None:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if text is not None and not (isinstance(text, str) and text and "\0" not in text):
        raise InputError(f"must be text, not {value!r:.60}.")
    return text


def _file(value: object) -> Path | None:
    if (text := _text(value)) is None:
        return None
    file = Path(os.path.abspath(os.path.expanduser(text)))
    if os.path.isdir(file):
        raise InputError(f"{text} is a folder. Name a file.")
    if not os.path.isfile(file):
        raise InputError(missing_file(file))
    if not os.access(file, os.R_OK):
        raise InputError(f"{text} can't be read. Check its permissions.")
    return file


def _words(value: object) -> list[str] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        raise InputError(
            f"must be a list, such as ['--epochs', '5'], not a {type(value).__name__}."
        )
    for index, word in enumerate(value):
        if not isinstance(word, str | Real | os.PathLike) or "\0" in str(word):
            raise InputError(f"must be text or a number, not {word!r:.60}.", (index,))
    return list(map(str, value))


def _docker(value: object) -> DockerConfig:
    if isinstance(value, DockerConfig):
        return replace(value)
    if value != "auto":
        raise InputError(f"must be 'auto' or a DockerConfig, not {value!r:.60}.")
    return DockerConfig()


def _is_auto(value: object) -> bool:
    if value is not None and value != "auto":
        raise InputError(f"must be 'auto', or None if the script sets up its own, not {value!r}.")
    return value is not None


def _labels(value: object) -> dict[str, str]:
    labels = {} if value is None else value
    if not isinstance(labels, Mapping):
        raise InputError(f"must be a mapping, such as {{'team': 'vision'}}, not {value!r:.60}.")
    for key, label in labels.items():
        if not isinstance(key, str) or not isinstance(label, str):
            raise InputError(f"keys and values must be text. Put {key!r}: {label!r} in quotes.")
    return dict(labels)


_PARSERS: dict[str, Any] = {
    "num_jobs": lambda value: _whole_number(value, 1),
    "entry_point": _file,
    "requirements_txt": _file,
    "docker_config": _docker,
    "distribution_strategy": _is_auto,
    "worker_count": lambda value: _whole_number(value, 0),
    "entry_point_args": _words,
    "stream_logs": _boolean,
    "job_labels": _labels,
    "service_account": _text,
    "storage": _text,
    "dry_run": _boolean,
}
"""The function that checks and converts each argument."""
