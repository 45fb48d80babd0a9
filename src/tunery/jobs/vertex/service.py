"""Vertex AI as a job service: each job is a CustomJob."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tunery.images import Builder
from tunery.jobs.containers import ContainerService
from tunery.jobs.service import Job, JobStatus, ServiceRefusal
from tunery.jobs.vertex import preflight, request
from tunery.jobs.vertex.account import PUBLIC_ENDPOINT, GoogleAccount
from tunery.jobs.vertex.cloud_build import CloudBuild, StagingBucket
from tunery.jobs.vertex.custom_jobs import CustomJobs
from tunery.jobs.vertex.logs import CloudLogReader, LogCursor
from tunery.jobs.vertex.request import WorkerPool
from tunery.model.errors import InputError, under
from tunery.model.secrets import Redactor, shown_variables
from tunery.model.units import parse_size
from tunery.model.values import Json

_PERMISSIONS = [f"aiplatform.customJobs.{verb}" for verb in ("create", "get", "list", "cancel")]
_NETWORK = re.compile(r"projects/\d+/global/networks/[a-z][a-z0-9-]*")
_DISK_GB = range(100, 64_001)
_LOG_READS_A_POLL = 5
_LOG_LINES = 200
_BUILD_POLL = 5


@dataclass(kw_only=True)
class Vertex(ContainerService):
    title: ClassVar[str] = "Vertex AI"
    extras: ClassVar[tuple[str, ...]] = ("gcs",)

    project: str | None = None
    region: str = "us-central1"
    service_account: str | None = None
    network: str | None = None
    disk: str | None = None
    endpoint: str = PUBLIC_ENDPOINT

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[a-z]+-[a-z]+\d+", self.region):
            raise InputError(f"{self.region!r} is no region. Give one like us-east1.", ("region",))
        if self.network and not _NETWORK.fullmatch(self.network):
            raise InputError(
                "must be projects/NUMBER/global/networks/NAME, with the project's number.",
                ("network",),
            )
        if self.service_account:
            request.service_account(self.service_account)
        with under("labels"):
            request.labels(self.labels, "")
        with under("disk"):
            self._disk = math.ceil(parse_size(self.disk) / 10**9) if self.disk else None
            if self._disk and self._disk not in _DISK_GB:
                raise InputError(f"{self.disk} is not a boot disk's size. Give 100GB to 64TB.")
        self._account = GoogleAccount(self.project, self.endpoint)
        self.project = self._account.known_project
        self._jobs = CustomJobs(self._account, self.region)
        self._logs = CloudLogReader(self._account, gap=self.settings.poll / _LOG_READS_A_POLL)

    def repository(self) -> str:
        """Artifact Registry makes it on the first push. `check` finds a project not given."""
        return f"gcr.io/{(self.project or 'project').replace(':', '/')}/tunery"

    def builder(self, bucket: str | None) -> Builder:
        staging = StagingBucket(self._account, bucket, self.region)
        return CloudBuild(self._account, staging, min(self.settings.poll, _BUILD_POLL))

    def request(self, job: Job) -> Json:
        variables = self.variables_of(job)
        hide = Redactor(self.secrets_of(job)).text
        return self._body(job, [hide(word) for word in job.argv], shown_variables(variables))

    def warnings(self, job: Job) -> list[str]:
        warnings = [warning for pool in self._pools(job) for warning in pool.machine.warnings]
        if empty := [name for name, value in self.variables_of(job).items() if not value]:
            warnings.append(f"Vertex AI takes no empty variable, so {', '.join(empty)} is not set.")
        return list(dict.fromkeys(warnings))

    def check(self, job: Job) -> None:
        self._jobs.check(self.request(job))
        self.project = self._account.project
        preflight.require_permissions(self._account, _PERMISSIONS, "roles/aiplatform.user")
        if address := job.service_account or self.service_account:
            preflight.require_acting_as(self._account, address)
        preflight.require_quota(self._account, self.region, self._pools(job), self.spot)

    def submit(self, job: Job) -> str:
        try:
            return self._jobs.create(self._body(job, job.argv, self.variables_of(job)))
        except ServiceRefusal as refusal:
            # Google may quote what it refuses.
            hide = Redactor(self.secrets_of(job)).text
            raise InputError(hide(refusal.message)) from None

    def statuses(self, group: str) -> list[JobStatus]:
        return self._jobs.statuses(group)

    def logs(self, job: JobStatus, folder: str | None) -> str:
        try:
            return self._logs.end(_source(job), self._jobs.created(job.id), _LOG_LINES)
        except ServiceRefusal as refusal:
            return f"Its log can't be read: {refusal}"

    def follow(self, job: JobStatus, folder: str | None, cursor: Any = None) -> tuple[str, Any]:
        return self._logs.after(_source(job), cursor or LogCursor(self._jobs.created(job.id)))

    def cancel(self, jobs: Sequence[JobStatus]) -> None:
        self._jobs.cancel([job.id for job in jobs if not job.has_ended])

    def _pools(self, job: Job) -> list[WorkerPool]:
        chief = job.chief and job.chief._replace(machine=self.machine_of(job.chief.machine))
        return request.pools(job.resources, self.machine_of(job.machine), chief)

    def _body(self, job: Job, argv: Sequence[str], variables: Mapping[str, str]) -> Json:
        pools = self._pools(job)
        container = {"containerSpec": request.container(self.image_of(job), argv, variables)}
        spec: dict[str, Json] = {
            "workerPoolSpecs": [
                {"machineSpec": machine.spec(), "replicaCount": replicas}
                | container
                | request.disk(machine.type, self._disk)
                for machine, replicas in pools
            ],
            "scheduling": self._scheduling(job, has_workers=len(pools) > 1),
        }
        if address := job.service_account or self.service_account:
            spec["serviceAccount"] = request.service_account(address)
        if self.network:
            spec["network"] = self.network
        with under("labels"):
            labels = request.labels(self.labels_of(job), job.group)
        return {"displayName": job.name, "labels": labels, "jobSpec": spec}

    def _scheduling(self, job: Job, has_workers: bool) -> Json:
        scheduling: dict[str, Json] = {"strategy": "SPOT" if self.spot else "STANDARD"}
        if self.time_limit:
            scheduling["timeout"] = f"{math.ceil(self.time_limit)}s"
        if not job.is_restartable:
            scheduling["disableRetries"] = True
        elif has_workers:  # They can't take in one that has started anew.
            scheduling["restartJobOnWorkerRestart"] = True
        return scheduling


def _source(job: JobStatus) -> str:
    return f'resource.type="ml_job" AND resource.labels.job_id="{job.id}"'
