"""What the services that run images share: Kubernetes, Vertex AI and Azure ML.

`ContainerService` has their common arguments. `JobImage` is the image that `build` asks for.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Literal, cast

from tunery.images.builders import PROGRAMS, choose_builder, publish
from tunery.images.context import BuildContext, ImageRecipe, extras_for
from tunery.images.registry import parse_reference
from tunery.jobs.service import Job, JobService, Machine, ServiceSettings, seconds_of
from tunery.model.errors import InputError, under, unknown
from tunery.model.resources import Request
from tunery.model.secrets import secrets_in

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_BUILD_SETTINGS = ("parent_image", "requirements", "builder", "bucket")


@dataclass(kw_only=True)
class ContainerService:
    """The arguments that all container services take, as an executor or as a launch's target.

    Where a `Job` has the same setting, the job's value wins.
    """

    extras: ClassVar[tuple[str, ...]] = ()
    """The extras of Tunery that an image needs to reach this service's usual storage."""

    image: str | None = None
    build: bool | dict[str, str] = False
    """True, or the build's settings, to have an executor build the image."""
    python: str = "python"
    env: dict[str, str | int | float] | list[str] = field(default_factory=dict, repr=False)
    """The jobs' environment variables. A list names variables to copy from this process."""
    labels: dict[str, str] = field(default_factory=dict)
    machine: str | None = None
    accelerator: str | None = None
    topology: str | None = None
    spot: bool = False
    time: str | float | None = None
    """The time limit of each job."""
    notice: str | float | None = 25
    """`ServiceSettings` describes this field and the ones below it."""
    idle: str | float = 60
    patience: str | float = 300
    poll: str | float = 10
    transport: Literal["direct", "mailbox"] = "mailbox"

    def __post_init__(self) -> None:
        with under("env"):
            self._variables = _read_variables(self.env)
        self.time_limit = None if self.time is None else seconds_of(self, "time")
        self.settings = ServiceSettings(
            python=(self.python,),
            transport=self.transport,
            poll=seconds_of(self, "poll"),
            idle=seconds_of(self, "idle"),
            notice=self.default_notice if self.notice is None else seconds_of(self, "notice"),
            patience=seconds_of(self, "patience"),
        )

    @property
    def default_notice(self) -> float:
        return 25.0

    @property
    def names_hardware(self) -> bool:
        """True if the arguments choose the hardware, so that a launch needs no default machine."""
        return bool(self.machine or self.accelerator)

    def repository(self) -> str | None:
        """Return the default repository for images, or None if there is none.

        This makes no network call.
        """
        return None

    def variables_of(self, job: Job) -> dict[str, str]:
        return {**self._variables, **job.env}

    def secrets_of(self, job: Job) -> set[str]:
        return secrets_in(self.variables_of(job), job.argv)

    def labels_of(self, job: Job) -> dict[str, str]:
        return {**self.labels, **job.labels}

    def machine_of(self, machine: Machine) -> Machine:
        """Return the machine, with its unset fields filled in from the service's arguments."""
        return machine._replace(
            type=machine.type or self.machine,
            accelerator=machine.accelerator or self.accelerator,
            topology=machine.topology or self.topology,
        )

    def image_of(self, job: Job) -> str:
        """Return the job's image, or else the service's. Raise if neither has one."""
        if image := job.image or self.image:
            return image
        raise InputError(
            "jobs here run in an image. Name one that has Tunery and your libraries, or set "
            "`build` to have one made.",
            ("image",),
        )


def _read_variables(env: Mapping[str, object] | list[str]) -> dict[str, str]:
    """Check the `env` argument, and return its variables with their values as text."""
    for name in env:
        if not _VARIABLE_NAME.fullmatch(name):
            # It may be a NAME=VALUE, whose value is a secret.
            shown = name.partition("=")[0]
            raise InputError(f"{shown!r} must be a variable's name alone: letters, digits and _.")
        if isinstance(env, list) and name not in os.environ:
            raise InputError(f"{name} is not set here, so it can't be passed on. Set it.")
        if isinstance(env, Mapping) and "\0" in str(env[name]):
            raise InputError("holds a NUL character. Remove it.", (name,))
    values = os.environ if isinstance(env, list) else env
    return {name: str(values[name]) for name in env}


class JobImage:
    """The container image that the executor's `build` setting asks for.

    Creating it checks the settings and reads files, but contacts no service. `storage` is the
    sweep's option of that name, which may need extras in the image. Relative paths start at
    `directory`.
    """

    def __init__(self, service: ContainerService, storage: str | None, directory: Path) -> None:
        self._service = service
        self._settings = settings = service.build if isinstance(service.build, dict) else {}
        with under("build"):
            _check_build_settings(settings)
            file = settings.get("requirements")
            self._recipe = ImageRecipe(
                parent=settings.get("parent_image"),
                requirements=directory / os.path.expanduser(file) if file else None,
                extras=sorted({*service.extras, *extras_for(storage)}),
                python=service.python,
            )
            self._context = BuildContext(self._recipe)
        with under("image"):
            self._context.image_in(self._repository())

    def __repr__(self) -> str:
        return f"JobImage({self._context.digest})"

    def fit(self, shape: Request) -> None:
        """Add GPU support to the image if `shape` has GPUs."""
        if shape.gpus:
            self._context = BuildContext(replace(self._recipe, has_gpu=True))

    @property
    def name(self) -> str:
        """The image's full name. It may change when the service's check finds out the project."""
        return self._context.image_in(self._repository())

    def publish(self, say: Callable[[str], None]) -> None:
        """Build and push the image. `say` is called with each line of progress."""
        bucket, program = self._settings.get("bucket"), self._settings.get("builder")
        with under("build"):
            builder = choose_builder(cast(JobService, self._service), bucket, program)
        with under("image"):
            builder.check(self.name)
        with under("build"):
            publish(self._context, self.name, builder, None, say)

    def _repository(self) -> str:
        if repository := self._service.image or self._service.repository():
            return repository
        raise InputError(
            "`build` needs a place to push to. Set `image` to a repository, such as "
            "registry.example.com/team/workers."
        )


def _check_build_settings(settings: dict[str, str]) -> None:
    for key, value in settings.items():
        with under(key):
            if key not in _BUILD_SETTINGS:
                raise InputError(unknown("setting", key, _BUILD_SETTINGS))
            if key == "builder" and value not in PROGRAMS:
                raise InputError(unknown("builder", value, PROGRAMS))
            if key == "parent_image":
                parse_reference(value)
