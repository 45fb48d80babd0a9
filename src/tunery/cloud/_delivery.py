"""How the user's code gets to the jobs: in an image, as an upload, or on a shared disk."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from tunery import images
from tunery.cloud._configs import DockerConfig
from tunery.cloud._entry import Entry
from tunery.cloud._settings import Settings
from tunery.jobs.containers import ContainerService
from tunery.model.errors import InputError, under
from tunery.model.units import counted, format_size
from tunery.storage.project import Project
from tunery.storage.withheld import Withheld

Say = Callable[[str], None]

_HUGE = 200_000_000
_NAMED = 8


class Cargo(Protocol):
    """Making one asks no one and writes nothing. The first three are as in a `Job`."""

    image: str | None
    directory: str | None
    files: Mapping[str, Path | bytes]
    dockerfile: str | None
    names: list[str]
    """Of the files that the jobs are sent."""
    withheld: Withheld
    cautions: list[str]

    def prepare(self, say: Say) -> str | None:
        """Does what must precede the first job. Returns the image, if there is one."""


class InPlace:
    image: str | None = None
    dockerfile: str | None = None

    def __init__(self, settings: Settings, entry: Entry) -> None:
        self._entry = entry
        self.directory: str | None = str(entry.file.parent)
        self.files: Mapping[str, Path | bytes] = {}
        self.names = [entry.file.name]
        self.withheld = Withheld()
        self.cautions = _unused(settings)

    def prepare(self, say: Say) -> str | None:
        self._entry.write()
        say(f"The jobs run in {self.directory}, with its files as they are when each starts.")
        return None


class Upload:
    image: str | None = None
    dockerfile: str | None = None
    directory: str | None = None

    def __init__(self, settings: Settings, entry: Entry) -> None:
        self._taken = Taken(entry)
        self.files: Mapping[str, Path | bytes] = self._taken.files
        self.names = list(self.files)
        self.withheld = self._taken.withheld
        self.cautions = [*_unused(settings), *self._taken.cautions()]

    def prepare(self, say: Say) -> str | None:
        say(str(self._taken))
        return None


class Taken:
    """The entry point, and what belongs with it of its folder."""

    def __init__(self, entry: Entry) -> None:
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
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        amount = f"{counted(len(self.files), 'file')} ({format_size(self._sizes.total())})"
        return f"Taking {amount} from {self._folder}: {', '.join(names[:_NAMED])}{more}."

    def cautions(self) -> list[str]:
        if (total := self._sizes.total()) < _HUGE:
            return []
        largest = (f"{name} ({format_size(size)})" for name, size in self._sizes.most_common(3))
        return [
            f"{format_size(total)} of {self._folder} go to the jobs. The largest are "
            f"{', '.join(largest)}. Name what they don't need in .tuneryignore."
        ]


def _unused(settings: Settings) -> list[str]:
    if settings.requirements is None and settings.docker == DockerConfig():
        return []
    return [
        f"jobs on {settings.target.name} have no image, so its settings and requirements are not "
        "used. Install the packages in the Python that runs there."
    ]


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
