"""How the user's code gets to the jobs: in an image, as an upload, or on a shared disk."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from tunery import images
from tunery.cloud._configs import DockerConfig
from tunery.cloud._entry import EntryPoint
from tunery.cloud._settings import LaunchSettings
from tunery.jobs.containers import ContainerService
from tunery.model.errors import InputError, under
from tunery.model.units import counted, format_size
from tunery.storage.project import Project
from tunery.storage.withheld import Withheld

Say = Callable[[str], None]

_LARGE_PROJECT_BYTES = 200_000_000
_MAX_NAMES_SHOWN = 8


class CodeDelivery(Protocol):
    """Making one asks no one and writes nothing. The first three are as in a `Job`."""

    image: str | None
    directory: str | None
    files: Mapping[str, Path | bytes]
    dockerfile: str | None
    names: list[str]
    """Of the files that the jobs are sent."""
    withheld: Withheld
    warnings: list[str]

    def prepare(self, say: Say) -> str | None:
        """Does what must precede the first job. Returns the image, if there is one."""


class InPlaceDelivery:
    image: str | None = None
    dockerfile: str | None = None

    def __init__(self, settings: LaunchSettings, entry: EntryPoint) -> None:
        self._entry = entry
        self.directory: str | None = str(entry.file.parent)
        self.files: Mapping[str, Path | bytes] = {}
        self.names = [entry.file.name]
        self.withheld = Withheld()
        self.warnings = _unused_image_warnings(settings)

    def prepare(self, say: Say) -> str | None:
        self._entry.write()
        say(f"The jobs run in {self.directory}, with its files as they are when each starts.")
        return None


class UploadDelivery:
    image: str | None = None
    dockerfile: str | None = None
    directory: str | None = None

    def __init__(self, settings: LaunchSettings, entry: EntryPoint) -> None:
        self._project = DeliveredFiles(entry)
        self.files: Mapping[str, Path | bytes] = self._project.files
        self.names = list(self.files)
        self.withheld = self._project.withheld
        self.warnings = [*_unused_image_warnings(settings), *self._project.warnings()]

    def prepare(self, say: Say) -> str | None:
        say(str(self._project))
        return None


class DeliveredFiles:
    """The entry point, and what belongs with it of its folder."""

    def __init__(self, entry: EntryPoint) -> None:
        self._folder = folder = entry.file.parent
        try:
            project = Project(folder)
            modules = filter(project.allows_module, sorted(folder.glob("*.py")))
            found = modules if entry.is_hosted else project.files()
            paths = {path.relative_to(folder).as_posix(): path for path in found}
            self.files: dict[str, Path | bytes] = {**paths}
            self.files[entry.file.name] = entry.converted or entry.file
            self.withheld = project.withheld.without(self.files)
            self._sizes: Counter[str] = Counter()
            for name, file in self.files.items():
                size = len(file) if isinstance(file, bytes) else file.stat().st_size
                self._sizes["".join(name.partition("/")[:2])] += size
        except OSError as error:
            raise InputError(
                f"{error.filename} can't be read: {error.strerror}. Name it in .tuneryignore."
            ) from None

    def __str__(self) -> str:
        names = sorted(self._sizes)
        more = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
        amount = f"{counted(len(self.files), 'file')} ({format_size(self._sizes.total())})"
        return f"Taking {amount} from {self._folder}: {', '.join(names[:_MAX_NAMES_SHOWN])}{more}."

    def warnings(self) -> list[str]:
        if (total := self._sizes.total()) < _LARGE_PROJECT_BYTES:
            return []
        largest = (f"{name} ({format_size(size)})" for name, size in self._sizes.most_common(3))
        return [
            f"{format_size(total)} of {self._folder} go to the jobs. The largest are "
            f"{', '.join(largest)}. Name what they don't need in .tuneryignore."
        ]


def _unused_image_warnings(settings: LaunchSettings) -> list[str]:
    if settings.requirements is None and settings.docker == DockerConfig():
        return []
    return [
        f"jobs on {settings.target.name} have no image, so its settings and requirements are not "
        "used. Install the packages in the Python that runs there."
    ]


_PLACEHOLDER_REPOSITORY = "registry.invalid/tunery"


class ImageDelivery:
    directory: str | None = None

    def __init__(
        self,
        settings: LaunchSettings,
        entry: EntryPoint,
        service: ContainerService,
        command: Sequence[str],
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
        self._project = DeliveredFiles(entry)
        requests = settings.hardware.requests
        recipe = images.Recipe(
            files=self._project.files,
            parent=self._docker.parent_image,
            requirements=settings.requirements,
            extras=sorted({*service.extras, *images.extras_for(settings.storage)}),
            framework=entry.framework,
            has_gpu=any(request.gpus for request in requests),
            has_tpu=any(request.tpus for request in requests),
            entrypoint=command,
            python=service.python,
        )
        self._context = images.BuildContext(recipe)
        self.dockerfile: str | None = self._context.dockerfile
        self.files: Mapping[str, Path | bytes] = {}
        self.names = list(self._context.files)
        self.withheld = self._project.withheld
        self.warnings = self._project.warnings()
        if settings.is_dry and not (self._docker.image or service.repository()):
            self.warnings.append(f"a real launch would be refused. {_no_repository_error()}")
            self.image: str | None = self._context.image_in(_PLACEHOLDER_REPOSITORY)
        else:
            self.image = self._destination()

    def prepare(self, say: Say) -> str | None:
        image, docker = self._destination(), self._docker
        with under("docker_config"):
            builder = images.choose_builder(self._target.service, docker.image_build_bucket)
            builder.check(image)
        say(str(self._project))
        return images.publish(self._context, image, builder, docker.cache_from, say)

    def _destination(self) -> str:
        if not (repository := self._docker.image or self._repository()):
            raise _no_repository_error()
        with under("docker_config", "image"):
            return self._context.image_in(repository)


def _no_repository_error() -> InputError:
    return InputError(
        "say where the jobs' image is to be pushed, such as registry.example.com/team/train.",
        ("docker_config", "image"),
    )
