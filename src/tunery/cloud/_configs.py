"""The public classes that describe a launch's machines and image.

They check only what holds on every target. Each job service decides which machines exist.
"""

import math
from dataclasses import dataclass, fields
from enum import Enum
from numbers import Integral, Real

from tunery.cloud._errors import BadValue
from tunery.model.errors import unknown


class AcceleratorType(Enum):
    """A type of GPU or TPU, for a `MachineConfig`.

    The members' names are Vertex AI's, and their values are short forms of those names.

    Example:
        ```python
        from tunery.cloud import AcceleratorType, MachineConfig

        machine = MachineConfig(accelerator_type=AcceleratorType.NVIDIA_TESLA_T4)
        ```
    """

    NO_ACCELERATOR = "CPU"
    NVIDIA_TESLA_K80 = "K80"
    NVIDIA_TESLA_P100 = "P100"
    NVIDIA_TESLA_V100 = "V100"
    NVIDIA_TESLA_P4 = "P4"
    NVIDIA_TESLA_T4 = "T4"
    NVIDIA_TESLA_A100 = "A100"
    NVIDIA_A100_80GB = "A100_80GB"
    NVIDIA_L4 = "L4"
    NVIDIA_H100_80GB = "H100_80GB"
    NVIDIA_H100_MEGA_80GB = "H100_MEGA_80GB"
    NVIDIA_H200_141GB = "H200_141GB"
    NVIDIA_B200 = "B200"
    NVIDIA_GB200 = "GB200"
    NVIDIA_RTX_PRO_6000 = "RTX_PRO_6000"
    TPU_V2 = "TPU_V2"
    TPU_V3 = "TPU_V3"
    TPU_V4_POD = "TPU_V4_POD"
    TPU_V5_LITEPOD = "TPU_V5_LITEPOD"
    TPU_V6E = "TPU_V6E"

    @classmethod
    def all(cls) -> tuple["AcceleratorType", ...]:
        """Return every accelerator type."""
        return tuple(cls)

    @classmethod
    def validate(cls, key: object) -> None:
        """Check that a value is an `AcceleratorType`.

        Args:
            key: The value to check.

        Raises:
            TuneryError: It is not one. The error is also a `ValueError`.
        """
        if not isinstance(key, cls):
            raise BadValue(unknown("accelerator", str(key), cls.__members__))


_BY_NAME = {name: kind for kind in AcceleratorType for name in (kind.name, kind.value)}


@dataclass
class MachineConfig:
    """One machine of a launched job, to pass as `chief_config` or `worker_config`.

    Args:
        cpu_cores: The number of virtual CPUs. It may be None for a TPU, or with `machine_type`.
        memory: The memory in GiB. It may be None for a TPU, or with `machine_type`.
        accelerator_type: An `AcceleratorType`, its name or value, or a service's name for a newer
            accelerator. "auto" normally means a P100. It means no accelerator if the count is 0,
            and the machine's own accelerator if `machine_type` is given.
        accelerator_count: The number of GPUs or TPU cores.
        machine_type: The service's name for the machine, such as "g2-standard-8". In a cloud, it
            overrides `cpu_cores` and `memory`.
        tpu_topology: The layout of a TPU's chips, such as "2x2".

    Raises:
        TuneryError: A value is invalid. The error is also a `ValueError`.

    Example:
        ```python
        from tunery.cloud import MachineConfig

        machine = MachineConfig(cpu_cores=16, memory=60, accelerator_type="T4", accelerator_count=2)
        ```
    """

    cpu_cores: float | None = 8
    memory: float | None = 30
    accelerator_type: AcceleratorType | str = "auto"
    accelerator_count: int = 1
    machine_type: str | None = None
    tpu_topology: str | None = None

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        """Check the fields, and resolve `accelerator_type` if it is a name or "auto".

        This runs when the config is created. It raises a `TuneryError` that is also a `ValueError`.
        Whether such a machine exists is checked later, at the launch.
        """
        _check_texts(self, "machine_type", "tpu_topology")
        count: object = self.accelerator_count
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 0:
            cause = f"must be a whole number, 0 or more, not {count!r}."
            raise BadValue(cause, ("accelerator_count",))
        self.accelerator_type = self._resolved_accelerator()
        if (self.accelerator_type is AcceleratorType.NO_ACCELERATOR) != (count == 0):
            cause = "must be 0 with no accelerator." if count else "must be 1 or more."
            raise BadValue(f"{cause} Change it, or `accelerator_type`.", ("accelerator_count",))
        for name in ("cpu_cores", "memory"):
            amount = getattr(self, name)
            is_implied = amount is None and (self.machine_type or has_tpu(self))
            if not (is_implied or _is_positive(amount)):
                raise BadValue(f"must be a number above 0, not {amount!r}.", (name,))

    def _resolved_accelerator(self) -> AcceleratorType | str:
        accelerator_type: object = self.accelerator_type
        if isinstance(accelerator_type, AcceleratorType):
            return accelerator_type
        if not isinstance(accelerator_type, str) or not accelerator_type.strip():
            cause = f"must be an AcceleratorType or a name, such as 'T4', not {accelerator_type!r}."
            raise BadValue(cause, ("accelerator_type",))
        if accelerator_type != "auto":
            return _BY_NAME.get(accelerator_type.upper(), accelerator_type)
        if not self.accelerator_count:
            return AcceleratorType.NO_ACCELERATOR
        return accelerator_type if self.machine_type or self.tpu_topology else _BY_NAME["P100"]


@dataclass
class DockerConfig:
    """How a launch builds its jobs' image, to pass as `docker_config`.

    Args:
        image: The name to push the image under. Without a tag, it gets one that is computed from
            its contents. Only Vertex AI has a default.
        parent_image: The image to start from. The default is a Python image, to which the
            script's framework is added.
        cache_from: An image whose layers the build may reuse. The default is `image`.
        image_build_bucket: A Google Cloud Storage bucket. If it is given, the files are uploaded
            there and Cloud Build builds the image.

    Example:
        ```python
        from tunery.cloud import DockerConfig

        docker = DockerConfig(image="registry.example.com/team/tune")
        ```
    """

    image: str | None = None
    parent_image: str | None = None
    cache_from: str | None = None
    image_build_bucket: str | None = None

    def __post_init__(self) -> None:
        _check_texts(self, *(field.name for field in fields(self)))


def accelerator_of(config: MachineConfig) -> str | None:
    """Return the accelerator's full name, or None if there is none or the machine type decides."""
    kind = config.accelerator_type
    if kind in ("auto", AcceleratorType.NO_ACCELERATOR):
        return None
    return kind.name if isinstance(kind, AcceleratorType) else kind


def has_tpu(config: MachineConfig) -> bool:
    if accelerator := accelerator_of(config):
        return accelerator.upper().startswith("TPU")
    machine = config.machine_type or ""
    return config.accelerator_count > 0 and bool(config.tpu_topology or "tpu" in machine)


def _is_positive(amount: object) -> bool:
    if isinstance(amount, bool) or not isinstance(amount, Real):
        return False
    return 0 < float(amount) < math.inf


def _check_texts(config: object, *names: str) -> None:
    """Raise unless each named field is None or text that isn't blank."""
    for name in names:
        value = getattr(config, name)
        if value is not None and not (isinstance(value, str) and value.strip()):
            raise BadValue(f"must be text or None, not {value!r}.", (name,))


COMMON_MACHINE_CONFIGS = {
    "CPU": MachineConfig(4, 15, AcceleratorType.NO_ACCELERATOR, 0),
    **{
        f"{gpu}_{count}X": MachineConfig(cores, memory, gpu, count)
        for gpu in ("K80", "P100", "P4", "V100", "T4")
        for count, cores, memory in ((1, 8, 30), (4, 16, 60))
    },
    "K80_8X": MachineConfig(32, 120, AcceleratorType.NVIDIA_TESLA_K80, 8),
    "TPU": MachineConfig(None, None, AcceleratorType.TPU_V3, 8),
}
"""Ready-made machines by name, to pass as `chief_config` or `worker_config`.

"CPU" has 4 cores and 15 GiB. "T4_1X", "P4_1X", "P100_1X" and "V100_1X" have 8 cores, 30 GiB and one
GPU. The same names with "_4X" have 16 cores, 60 GiB and four GPUs. "TPU" is a TPU v3 with 8 cores.
The "K80" presets exist too, but the clouds refuse them.
"""
