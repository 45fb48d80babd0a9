"""What the services that run images have in common."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from tunery.jobs.service import Job, Machine, ServiceSettings, seconds_of
from tunery.model.errors import InputError, under
from tunery.model.secrets import secrets_in

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(kw_only=True)
class ContainerService:
    """The fields are the arguments of the executor or target. A job's own settings win."""

    extras: ClassVar[tuple[str, ...]] = ()
    """Those of Tunery that an image needs for this service's usual storage."""

    image: str | None = None
    build: bool | dict[str, str] = False
    python: str = "python"
    env: dict[str, str | int | float] | list[str] = field(default_factory=dict, repr=False)
    """A list names variables that are passed on from here."""
    labels: dict[str, str] = field(default_factory=dict)
    machine: str | None = None
    accelerator: str | None = None
    topology: str | None = None
    spot: bool = False
    time: str | float | None = None
    notice: str | float = 25
    idle: str | float = 60
    patience: str | float = 300
    poll: str | float = 10
    transport: Literal["direct", "mailbox"] = "mailbox"

    def __post_init__(self) -> None:
        with under("env"):
            self._variables = _variables(self.env)
        self.time_limit = None if self.time is None else seconds_of(self, "time")
        self.settings = ServiceSettings(
            python=(self.python,),
            transport=self.transport,
            poll=seconds_of(self, "poll"),
            idle=seconds_of(self, "idle"),
            notice=seconds_of(self, "notice"),
            patience=seconds_of(self, "patience"),
        )

    @property
    def names_hardware(self) -> bool:
        return bool(self.machine or self.accelerator)

    def repository(self) -> str | None:
        """Where images go when the user names none, if there is such a place. It asks no one."""
        return None

    def variables_of(self, job: Job) -> dict[str, str]:
        return {**self._variables, **job.env}

    def secrets_of(self, job: Job) -> set[str]:
        return secrets_in(self.variables_of(job), job.argv)

    def labels_of(self, job: Job) -> dict[str, str]:
        return {**self.labels, **job.labels}

    def machine_of(self, asked: Machine) -> Machine:
        return asked._replace(
            type=asked.type or self.machine,
            accelerator=asked.accelerator or self.accelerator,
            topology=asked.topology or self.topology,
        )

    def image_of(self, job: Job) -> str:
        if image := job.image or self.image:
            return image
        raise InputError(
            "jobs here run in an image. Name one that has Tunery and your libraries, or set "
            "`build` to have one made.",
            ("image",),
        )


def _variables(given: Mapping[str, object] | list[str]) -> dict[str, str]:
    for name in given:
        if not _VARIABLE.fullmatch(name):
            # It may be a NAME=VALUE, whose value is a secret.
            shown = name.partition("=")[0]
            raise InputError(f"{shown!r} must be a variable's name alone: letters, digits and _.")
        if isinstance(given, list) and name not in os.environ:
            raise InputError(f"{name} is not set here, so it can't be passed on. Set it.")
        if isinstance(given, Mapping) and "\0" in str(given[name]):
            raise InputError("holds a NUL character. Remove it.", (name,))
    values = os.environ if isinstance(given, list) else given
    return {name: str(values[name]) for name in given}
