"""The image that an executor's `build` asks for. The user's files reach workers over the line."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from tunery import images
from tunery.images.builders import PROGRAMS
from tunery.images.registry import parse_reference
from tunery.jobs.containers import ContainerService
from tunery.jobs.service import JobService
from tunery.model.errors import InputError, under, unknown
from tunery.model.resources import Request

_SETTINGS = ("parent_image", "requirements", "builder", "bucket")


class JobImage:
    """Making one checks the settings and reads files, but asks no one."""

    def __init__(self, service: ContainerService, storage: str | None, directory: Path) -> None:
        self._service = service
        self._settings = settings = service.build if isinstance(service.build, dict) else {}
        with under("build"):
            _check(settings)
            file = settings.get("requirements")
            self._recipe = images.Recipe(
                parent=settings.get("parent_image"),
                requirements=directory / os.path.expanduser(file) if file else None,
                extras=sorted({*service.extras, *images.extras_for(storage)}),
                python=service.python,
            )
            self._context = images.BuildContext(self._recipe)
        with under("image"):
            self._context.image_in(self._repository())

    def __repr__(self) -> str:
        return f"JobImage({self._context.digest})"

    def fit(self, shape: Request) -> None:
        if shape.gpus:
            self._context = images.BuildContext(replace(self._recipe, has_gpu=True))

    @property
    def name(self) -> str:
        """It may change when the service is checked, which may find out the project."""
        return self._context.image_in(self._repository())

    def publish(self, say: Callable[[str], None]) -> None:
        bucket, program = self._settings.get("bucket"), self._settings.get("builder")
        with under("build"):
            builder = images.choose_builder(cast(JobService, self._service), bucket, program)
        with under("image"):
            builder.check(self.name)
        with under("build"):
            images.publish(self._context, self.name, builder, None, say)

    def _repository(self) -> str:
        if repository := self._service.image or self._service.repository():
            return repository
        raise InputError(
            "`build` needs a place to push to. Name one, such as registry.example.com/team/workers."
        )


def _check(settings: dict[str, str]) -> None:
    for key, value in settings.items():
        with under(key):
            if key not in _SETTINGS:
                raise InputError(unknown("setting", key, _SETTINGS))
            if key == "builder" and value not in PROGRAMS:
                raise InputError(unknown("builder", value, PROGRAMS))
            if key == "parent_image":
                parse_reference(value)
