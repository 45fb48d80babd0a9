"""The interface of a service that runs jobs, and helpers for those that run no image."""

import codecs
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from tunery.model.errors import InputError, under
from tunery.model.resources import Request
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.units import parse_duration
from tunery.model.values import Json

Phase = Literal["queued", "running", "succeeded", "failed", "cancelled"]

_LOG_TAIL_BYTES = 64_000


class Machine(NamedTuple):
    """What a `Request` leaves open. The service chooses whatever is not given."""

    type: str | None = None
    """The service's own name for it, such as `n1-standard-8`."""
    accelerator: str | None = None
    """As Vertex AI names it, such as `NVIDIA_TESLA_T4` or `TPU_V3`."""
    topology: str | None = None
    """Of a TPU, such as `2x2`."""
    is_exact: bool = False
    """The amounts describe a machine, so a cloud that has no such one refuses to round up."""


class ChiefSpec(NamedTuple):
    resources: Request
    machine: Machine


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    """Unique, and fit for any service: up to 50 of a-z, 0-9 and `-`, beginning with `group`."""
    group: str
    """What `statuses` finds it by, from any process."""
    argv: Sequence[str]
    """Run once for each replica, with no shell."""
    resources: Request
    """A service that has only whole CPUs and GPUs rounds up."""
    env: Mapping[str, str] = field(default_factory=dict)
    """It may hold secrets, so it goes into no script, name or log."""
    directory: str | None = None
    """The working directory, for a service whose machines share the user's files."""
    files: Mapping[str, Path | bytes] = field(default_factory=dict)
    """The working directory by posix path, for a service with no image and no shared disk."""
    logs: str | None = None
    """A folder for its output, for a service that keeps none itself."""
    image: str | None = None
    machine: Machine = field(default_factory=Machine)
    chief: ChiefSpec | None = None
    """What the first replica gets, where that differs. Most services refuse it."""
    labels: Mapping[str, str] = field(default_factory=dict)
    service_account: str | None = None
    is_restartable: bool = False
    """The service starts it again after losing its machine, though not after its own failure."""

    @property
    def resources_by_rank(self) -> list[Request]:
        first = self.chief.resources if self.chief else self.resources
        return [first, *[self.resources] * (self.resources.replicas - 1)]


class JobStatus(NamedTuple):
    name: str
    id: str
    """The service's own name for it."""
    phase: Phase
    cause: str = ""
    """Why it is queued, or why it ended, in words: "it ran out of memory"."""
    is_stuck: bool = False
    """It is queued for a cause that will never clear."""

    @property
    def has_ended(self) -> bool:
        return self.phase not in ("queued", "running")


class ServiceSettings(NamedTuple):
    """How a sweep's workers are run on a service. Times are in seconds."""

    python: Sequence[str]
    """The command that starts a Python which has Tunery, on the service's machines."""
    transport: Literal["mailbox", "direct"]
    poll: float
    """The time to leave between calls of `statuses`."""
    idle: float
    """How long a job is kept that has nothing to do."""
    notice: float
    """How long a job has between the service's warning and its end."""
    patience: float
    """How long a job waits for a controller that doesn't answer."""


class ServiceError(InputError):
    """A service understood a request, and said no with this HTTP status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def seconds_of(service: object, argument: str) -> float:
    """Reads one of a service's arguments as a duration."""
    with under(argument):
        return parse_duration(getattr(service, argument))


class JobService(Protocol):
    """An `OSError` is a passing fault. An `InputError` is one that the user has to mend."""

    @property
    def title(self) -> str:
        """As in "Slurm job 12"."""

    @property
    def settings(self) -> ServiceSettings: ...

    def request(self, job: Job) -> Json:
        """What `submit` would send, with secrets hidden. It raises as `check`, but asks no one."""

    def warnings(self, job: Job) -> list[str]:
        """Sentences on what is passed through unchecked, or ignored. It asks no one."""

    def check(self, job: Job) -> None:
        """Raises if the job could never run. It submits nothing, and its image may not exist."""

    def submit(self, job: Job) -> str:
        """Returns its id. If a job of that name is there already, no second one is made."""

    def statuses(self, group: str) -> list[JobStatus]:
        """The group's jobs, oldest first, from one request. Long ended ones may be missing."""

    def logs(self, job: JobStatus, folder: str | None) -> str:
        """Its output so far, or the end of that. `folder` is what its `Job.logs` was."""

    def follow(self, job: JobStatus, folder: str | None, cursor: Any = None) -> tuple[str, Any]:
        """Its output since the call that gave `cursor`, or from the start; and the next cursor."""

    def cancel(self, jobs: Sequence[JobStatus]) -> None:
        """One that has ended is no error."""


def check_text(job: Job) -> None:
    if any("\0" in text for text in (*job.argv, *job.env, *job.env.values())):
        raise InputError("an argument or a variable holds a NUL character. Remove it.")


def refuse_chief(job: Job, title: str) -> None:
    if job.chief is not None:
        raise InputError(
            f"{title} gives every replica of a job the same resources. Give the chief and the "
            "workers the same config."
        )


def warnings_for_ignored_settings(job: Job, title: str, *, keeps_labels: bool = False) -> list[str]:
    settings = {
        "the image": job.image,
        "the machine type": job.machine.type,
        "the service account": job.service_account,
        "labels": job.labels and not keeps_labels,
    }
    names = [name for name, value in settings.items() if value]
    return [f"{title} has no use for {_listed(names)}, and ignores that."] if names else []


def shown_argv(job: Job) -> list[str]:
    return list(map(Redactor(secrets_in(job.env, job.argv)).text, job.argv))


def _listed(names: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def read_log_tail(file: Path) -> str:
    with file.open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return log.read().decode(errors="replace")


def read_log_from(file: Path, offset: int | None) -> tuple[str, int]:
    """The text from `offset`, and the next offset. Half a character is left for the next call."""
    start = offset or 0
    try:
        with file.open("rb") as log:
            log.seek(start)
            data = log.read()
    except FileNotFoundError:
        return "", start
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    text = decoder.decode(data)
    return text, start + len(data) - len(decoder.getstate()[0])
