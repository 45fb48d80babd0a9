"""Leases from any service that runs jobs. Each is one job, with a host for each replica."""

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from tunery.executors.remote.provider import ConnectionInfo, LeaseState
from tunery.jobs.service import Job, JobService, JobStatus
from tunery.model import layout
from tunery.model.errors import InputError, SweepError, under
from tunery.model.resources import Request
from tunery.transport.agent_messages import ADDRESS_VARIABLE

if TYPE_CHECKING:
    from tunery.executors.remote.job_image import JobImage

_LAST_LINES = 20


class JobProvider:
    def __init__(self, service: JobService, image: "JobImage | None" = None) -> None:
        self._service = service
        self._image = image
        self.interval = service.settings.poll
        self.idle = service.settings.idle
        self.transport: Literal["own", "mailbox", "direct"] = service.settings.transport
        self._directory = os.getcwd()
        self._tag = "tunery"
        self._mailbox = ""
        self._logs: str | None = None
        self._jobs: dict[str, JobStatus] = {}
        self._requested: set[str] = set()

    def __repr__(self) -> str:
        """Jobs are adopted only by a provider that reads the same."""
        return f"JobProvider({self._service!r}, {self._image!r})"

    def check(self, shape: Request) -> None:
        try:
            with under("executor"):
                if self._image:
                    self._image.fit(shape)
                self._service.check(self._job(f"{self._tag}-check", shape))
        except OSError as error:
            raise InputError(
                f"{self._service.title} can't be reached: {error}. Run again when it is back.",
                ("executor",),
            ) from None

    def cautions(self, shape: Request) -> list[str]:
        return self._service.warnings(self._job(f"{self._tag}-check", shape))

    def open(self, tag: str, berth: ConnectionInfo) -> None:
        assert berth.mailbox, "jobs have no other way to find the controller"
        self._tag, self._mailbox = tag, berth.mailbox
        self._logs = os.path.abspath(os.path.join(berth.folder, layout.JOBS))

    def request(self, lease: str, shape: Request) -> None:
        self._requested.add(lease)
        with under("executor"):
            number = self._service.submit(self._job(lease, shape))
        self._jobs[lease] = JobStatus(lease, number, "queued")

    def survey(self) -> Mapping[str, LeaseState]:
        jobs: dict[str, JobStatus] = {}
        unwanted = []
        for job in self._service.statuses(self._tag):
            if job.name not in jobs or (jobs[job.name].has_ended and not job.has_ended):
                jobs[job.name] = job
            elif not job.has_ended:
                unwanted.append(job)  # A submission that was given up for lost arrived late.
        self._jobs |= jobs
        stuck = [job for job in jobs.values() if job.is_stuck]
        if unwanted or stuck:
            self._service.cancel([*unwanted, *stuck])
        for job in stuck:
            if job.name in self._requested:
                raise SweepError(
                    f"{self._service.title} job {job.id} can never start ({job.cause}). Change "
                    "`resources` or the executor's arguments, and run again."
                )
        return {name: self._state(job) for name, job in jobs.items() if not job.is_stuck}

    def last_words(self, lease: str) -> str:
        if (job := self._jobs.get(lease)) is None:
            return ""
        return "\n".join(self._service.logs(job, self._logs).splitlines()[-_LAST_LINES:])

    def release(self, leases: list[str]) -> None:
        if leases:
            # Asked anew, since a submission that timed out has left no id.
            jobs = self._service.statuses(self._tag)
            self._service.cancel([job for job in jobs if job.name in leases and not job.has_ended])

    def close(self) -> None:
        self._jobs.clear()

    def _job(self, name: str, shape: Request) -> Job:
        settings = self._service.settings
        argv = [*settings.python, "-P", "-m", "tunery", "worker", f"--lease={name}"]
        argv.append(f"--cpus={shape.cpus}")
        if shape.gpus is not None:
            argv.append(f"--gpus={math.ceil(shape.gpus)}")
        if shape.tpus:
            argv.append(f"--tpus={shape.tpus}")
        if shape.memory:
            argv.append(f"--memory={shape.memory}")
        argv += [f"--notice={settings.notice:f}", f"--patience={settings.patience:f}"]
        return Job(
            name=name,
            group=self._tag,
            argv=argv,
            resources=shape,
            env={ADDRESS_VARIABLE: self._mailbox},  # It may hold a key.
            directory=self._directory,
            logs=self._logs,
            image=self._image.name if self._image else None,
        )

    def _state(self, job: JobStatus) -> LeaseState:
        title = f"{self._service.title} job {job.id}"
        if job.has_ended:
            return LeaseState("ended", f"{title} ended" + (job.cause and f": {job.cause}"))
        if job.phase == "running":
            return LeaseState("running", f"{title} is running")
        return LeaseState("waiting", f"{title} is queued" + (job.cause and f" ({job.cause})"))
