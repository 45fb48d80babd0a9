"""The steps of one launch: checking it, delivering the user's code, and submitting the jobs.

`tunery.cloud.run` and `tunery launch` both use `Launch`, on the user's machine.
"""

import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, Protocol

from tunery.cloud._configs import DockerConfig
from tunery.cloud._entry import EntryPoint, read_entry
from tunery.cloud._errors import LaunchError
from tunery.cloud._settings import LaunchSettings
from tunery.cloud._target import LaunchStorage
from tunery.cloud._tracking import LaunchRecord, locating_arguments, next_steps_hint
from tunery.display.text import printable, write
from tunery.executors.local.machine import capacity
from tunery.images.builders import choose_builder, publish
from tunery.images.context import BuildContext, ImageRecipe, extras_for
from tunery.jobs.containers import ContainerService
from tunery.jobs.service import Job, JobStatus
from tunery.model import layout
from tunery.model.errors import InputError, TuneryError, under
from tunery.model.launched_job import REMOTE, TUNER_ID, LaunchedJob
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.units import counted, format_size
from tunery.storage.project import Project, Withheld

Say = Callable[[str], None]
"""A function that shows the user one line of progress."""
_LARGE_PROJECT_BYTES = 200_000_000
_MAX_NAMES_SHOWN = 8

_PLACEHOLDER_REPOSITORY = "registry.invalid/tunery"


class CodeDelivery(Protocol):
    """A way to get the user's code to the jobs.

    Creating one makes no network call and writes nothing. `image`, `directory` and `files` become
    the `Job`'s fields of those names.
    """

    image: str | None
    directory: str | None
    files: Mapping[str, Path | bytes]
    dockerfile: str | None
    names: list[str]
    """The names of the files that the jobs get."""
    withheld: Withheld
    """The project's files that are not sent."""
    warnings: list[str]

    def prepare(self, say: Say) -> str | None:
        """Do what must happen before the first job is submitted. Return the image, or None."""


class Launch:
    """One launch, ready to be previewed or submitted.

    Creating it runs every check that needs no credentials or network, and writes nothing.
    """

    def __init__(self, settings: LaunchSettings) -> None:
        self._settings, self._target = settings, settings.target
        self._service = settings.target.service
        self._id = f"launch-{date.today():%Y%m%d}-{os.urandom(4).hex()}"
        self.entry = read_entry(settings.entry_point, settings.arguments)
        self._sweep = self.entry.sweep_name or self._id
        self._storage = LaunchStorage(settings.storage, self._target, settings.num_jobs)
        distribution = f"--distribution={'auto' if settings.is_distributed else 'none'}"
        inside = ("-m", "tunery.cloud._inside", distribution, "--", self.entry.file.name)
        self._command = [*self._service.settings.python, *inside]
        self._delivery = self._choose_delivery()
        self._jobs = [self._job(index) for index in range(settings.num_jobs)]
        self._requests = list(map(self._service.request, self._jobs))

        self.warnings = [*settings.warnings, *self.entry.warnings, *self._delivery.warnings]
        self.warnings += self._service.warnings(self._jobs[0])
        if self.entry.sweep_paths and self._storage.inside is None:
            self.warnings.append("without `storage`, the results go when the job's machine does.")
        if problem := self._storage.problem():
            if not settings.is_dry:
                raise problem
            self.warnings.append(f"a real launch would be refused. {problem}")

    def preview(self) -> dict[str, Any]:
        """Return the result of a dry run, with secrets hidden."""
        hide = Redactor(secrets_in(self._jobs[0].env, self.entry.arguments)).value
        delivery, requests = self._delivery, hide(self._requests)
        self._report_withheld()
        return {"dockerfile": delivery.dockerfile, "files": delivery.names, "requests": requests}

    def submit(self) -> LaunchRecord:
        """Check the service and the storage, deliver the code, and submit every job."""
        with self._target.reaching():
            self._service.check(self._jobs[0])
        self._storage.check(self._sweep)
        self._report_withheld()
        with self._target.reaching():
            image = self._delivery.prepare(_say)
        outside = self._storage.outside
        record = LaunchRecord(
            id=self._id,
            time=time.time(),
            entry_point=str(self._settings.entry_point or self.entry.file),
            target=locating_arguments(self._target),
            image=image,
            sweep_url=outside.below(self._sweep).shown if outside else None,
            logs=self._jobs[0].logs,
            withheld=self._delivery.withheld,
        )
        self._submit_all(record)
        if not self._settings.is_followed:
            _say(next_steps_hint(record))
        return record

    def _report_withheld(self) -> None:
        if notice := self._delivery.withheld.notice():
            _say(notice)

    def _submit_all(self, record: LaunchRecord) -> None:
        # It is saved first, since even a submission that seems to fail may arrive.
        is_saved = _try_to_save(record)
        try:
            for job in self._jobs:
                job_id = self._service.submit(replace(job, image=record.image))
                record.jobs.append(JobStatus(job.name, job_id, "queued"))
                record.time = time.time()
                is_saved = is_saved and _try_to_save(record)
                _say(f"Submitted {self._service.title} job {job_id}.")
        except KeyboardInterrupt:
            _say(f"Interrupted. {self._describe_submitted(record)}")
            raise
        except (TuneryError, OSError) as error:
            if not record.jobs and isinstance(error, TuneryError):
                record.remove()
                raise
            raise LaunchError(
                f"job {len(record.jobs) + 1} of {len(self._jobs)} could not be submitted: "
                f"{str(error).rstrip('.')}.\n{self._describe_submitted(record)}"
            ) from None

    def _describe_submitted(self, record: LaunchRecord) -> str:
        """Return a message that says which jobs are running, and how to cancel them."""
        cancel = f"`tunery jobs {record.id} --cancel`"
        if not record.jobs:
            return f"No job is known to be running. If one arrived all the same, {cancel} ends it."
        running = ", ".join(job.id for job in record.jobs)
        return f"These {self._service.title} jobs are running: {running}. {cancel} ends them."

    def _choose_delivery(self) -> CodeDelivery:
        if isinstance(self._service, ContainerService):
            return ImageDelivery(self._settings, self.entry, self._service, self._command)
        return (InPlaceDelivery if self._target.shares_files else UploadDelivery)(
            self._settings, self.entry
        )

    def _job(self, index: int) -> Job:
        settings, folder = self._settings, self.entry.file.parent
        variables = dict.fromkeys(REMOTE, "1")
        variables |= dict.fromkeys(TUNER_ID, f"TUNER_ID_{uuid.uuid4().hex}")
        if storage := self._storage.inside:
            variables |= LaunchedJob(
                launch=self._id,
                index=index,
                count=settings.num_jobs,
                announced=self._sweep,
                cpus=self._share_of_cpus(),
                transport=self._service.settings.transport,
                storage=storage.url,
            ).variables()
        logs = folder / layout.RUNS / layout.JOBS
        return Job(
            name=f"{self._id}-{index}",
            group=self._id,
            argv=[*self._command, *self.entry.arguments],
            env=variables,
            directory=self._delivery.directory,
            files=self._delivery.files,
            logs=str(logs) if self._target.shares_files else None,
            image=self._delivery.image,
            labels=settings.labels,
            service_account=settings.service_account,
            is_restartable=True,
            **settings.hardware._asdict(),
        )

    def _share_of_cpus(self) -> float | None:
        """Return how many CPUs a job may use, or None if it has a whole machine."""
        if self._target.name == "local":
            return max(1, capacity().cpus // self._settings.num_jobs)
        if self._target.is_cloud:
            return None
        return min(request.cpus for request in self._settings.hardware.requests)


class InPlaceDelivery:
    """A `CodeDelivery` for jobs that share the user's disk, and run in the user's folder."""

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
    """A `CodeDelivery` for a service that uploads the files with each job, as Ray does."""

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


class ImageDelivery:
    """A `CodeDelivery` that builds the files into a container image."""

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
        recipe = ImageRecipe(
            files=self._project.files,
            parent=self._docker.parent_image,
            requirements=settings.requirements,
            extras=sorted({*service.extras, *extras_for(settings.storage)}),
            framework=entry.framework,
            has_gpu=any(request.gpus for request in requests),
            has_tpu=any(request.tpus for request in requests),
            entrypoint=command,
            python=service.python,
        )
        self._context = BuildContext(recipe)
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
            builder = choose_builder(self._target.service, docker.image_build_bucket)
            builder.check(image)
        say(str(self._project))
        return publish(self._context, image, builder, docker.cache_from, say)

    def _destination(self) -> str:
        """Return the name, with its tag, that the image is pushed under."""
        if not (repository := self._docker.image or self._repository()):
            raise _no_repository_error()
        with under("docker_config", "image"):
            return self._context.image_in(repository)


class DeliveredFiles:
    """The entry point, and the files of its folder that are sent along with it."""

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
        """Return a warning if the files are very large."""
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


def _no_repository_error() -> InputError:
    return InputError(
        "say where the jobs' image is to be pushed, such as registry.example.com/team/train.",
        ("docker_config", "image"),
    )


def _try_to_save(record: LaunchRecord) -> bool:
    """Save the record and return True. If that fails, warn the user and return False."""
    try:
        record.save()
    except OSError as error:
        _say(f"warning: `tunery jobs` won't know of this launch: {error}. Set XDG_STATE_HOME.")
        return False
    return True


def _say(line: str) -> None:
    write([printable(line, multiline=True)], sys.stderr)
