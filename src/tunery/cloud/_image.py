"""The image that carries the user's code to jobs in containers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tunery.cloud._cargo import Say, Taken
from tunery.cloud._entry import Entry
from tunery.cloud._settings import Settings
from tunery.jobs import images
from tunery.jobs.containers import ContainerService
from tunery.model.errors import InputError, under

_SOME_REPOSITORY = "registry.invalid/tunery"


class Image:
    directory: str | None = None

    def __init__(
        self, settings: Settings, entry: Entry, service: ContainerService, command: Sequence[str]
    ) -> None:
        for name in ("image", "build"):
            if getattr(service, name):
                raise InputError(
                    "a launch builds its own image. Name it, and its parent, in `docker_config`, "
                    "or with --image and --parent-image.",
                    ("target", name),
                )
        self._target, self._docker = settings.target, settings.docker
        self._repository = service.repository
        self._taken = Taken(entry)
        requests = settings.hardware.requests
        recipe = images.Recipe(
            files=self._taken.files,
            parent=self._docker.parent_image,
            requirements=settings.requirements,
            extras=sorted({*service.extras, *images.extras_for(settings.storage)}),
            framework=entry.framework,
            has_gpu=any(request.gpus for request in requests),
            has_tpu=any(request.tpus for request in requests),
            entrypoint=command,
            python=service.python,
        )
        self._context = images.Context(recipe)
        self.dockerfile: str | None = self._context.dockerfile
        self.files: Mapping[str, Path | bytes] = {}
        self.names = list(self._context.files)
        self.withheld = self._taken.withheld
        self.cautions = self._taken.cautions()
        if settings.is_dry and not (self._docker.image or service.repository()):
            self.cautions.append(f"a real launch would be refused. {_nowhere()}")
            self.image: str | None = self._context.image_in(_SOME_REPOSITORY)
        else:
            self.image = self._destination()

    def prepare(self, say: Say) -> str | None:
        image, docker = self._destination(), self._docker
        with under("docker_config"):
            builder = images.choose_builder(self._target.service, docker.image_build_bucket)
            builder.check(image)
        say(str(self._taken))
        return images.publish(self._context, image, builder, docker.cache_from, say)

    def _destination(self) -> str:
        if not (repository := self._docker.image or self._repository()):
            raise _nowhere()
        with under("docker_config", "image"):
            return self._context.image_in(repository)


def _nowhere() -> InputError:
    return InputError(
        "say where the jobs' image is to be pushed, such as registry.example.com/team/train.",
        ("docker_config", "image"),
    )
