"""The provider that gets leases from a job service, such as Slurm or Kubernetes.

It runs in the controller's process. Each lease is one job, which runs `tunery worker` for each
replica.
"""

import math
import os
from collections.abc import Mapping
from typing import Literal

from tunery.executors.remote.provider import ConnectionInfo, LeaseState
from tunery.jobs.containers import JobImage
from tunery.jobs.service import Job, JobService, JobStatus
from tunery.model import layout
from tunery.model.errors import InputError, SweepError, under
from tunery.model.resources import Request
from tunery.transport.agent_messages import ADDRESS_VARIABLE

_LOG_TAIL_LINES = 20


class JobProvider:
    """A `Provider` that submits a job for each lease. `image` is None if no image is built."""

    def __init__(self, service: JobService, image: JobImage | None = None) -> None:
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
        """Describe the settings. Jobs are adopted only by a provider with the same `repr`."""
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

    def warnings(self, shape: Request) -> list[str]:
        return self._service.warnings(self._job(f"{self._tag}-check", shape))

    def open(self, tag: str, connection_info: ConnectionInfo) -> None:
        assert connection_info.mailbox, "jobs have no other way to find the controller"
        self._tag, self._mailbox = tag, connection_info.mailbox
        self._logs = os.path.abspath(os.path.join(connection_info.folder, layout.JOBS))

    def request(self, lease: str, shape: Request) -> None:
        self._requested.add(lease)
        with under("executor"):
            number = self._service.submit(self._job(lease, shape))
        self._jobs[lease] = JobStatus(lease, number, "queued")

    def list_leases(self) -> Mapping[str, LeaseState]:
        """Return the state of each lease, and cancel the jobs that are duplicates or stuck.

        Raise `SweepError` if a job that this controller submitted can never start.
        """
        jobs: dict[str, JobStatus] = {}
        duplicates = []
        for job in self._service.statuses(self._tag):
            if job.name not in jobs or (jobs[job.name].has_ended and not job.has_ended):
                jobs[job.name] = job
            elif not job.has_ended:
                duplicates.append(job)  # A submission that seemed to have failed arrived late.
        self._jobs |= jobs
        stuck = [job for job in jobs.values() if job.is_stuck]
        if duplicates or stuck:
            self._service.cancel([*duplicates, *stuck])
        for job in stuck:
            if job.name in self._requested:
                raise SweepError(
                    f"{self._service.title} job {job.id} can never start ({job.cause}). Change "
                    "`resources` or the executor's arguments, and run again."
                )
        return {name: self._state(job) for name, job in jobs.items() if not job.is_stuck}

    def log_tail(self, lease: str) -> str:
        if (job := self._jobs.get(lease)) is None:
            return ""
        return "\n".join(self._service.logs(job, self._logs).splitlines()[-_LOG_TAIL_LINES:])

    def release(self, leases: list[str]) -> None:
        if leases:
            # List the jobs again, since a submission that timed out returned no id.
            jobs = self._service.statuses(self._tag)
            self._service.cancel([job for job in jobs if job.name in leases and not job.has_ended])

    def close(self) -> None:
        self._jobs.clear()

    def _job(self, name: str, shape: Request) -> Job:
        """Describe the job that runs `tunery worker` for the lease `name`."""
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
            env={ADDRESS_VARIABLE: self._mailbox},  # Not in argv, since it may hold a key.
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
