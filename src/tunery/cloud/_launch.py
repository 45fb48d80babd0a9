"""One launch: all of its checks, then one image, then its jobs."""

import os
import sys
import time
import uuid
from dataclasses import replace
from datetime import date
from typing import Any

from tunery.cloud._delivery import CodeDelivery, InPlaceDelivery, UploadDelivery
from tunery.cloud._entry import read_entry
from tunery.cloud._errors import LaunchError
from tunery.cloud._settings import LaunchSettings
from tunery.cloud._storage import LaunchStorage
from tunery.cloud._tracking import LaunchRecord, locating_arguments, next_steps_hint
from tunery.display.text import printable, write
from tunery.executors.local.machine import capacity
from tunery.jobs.containers import ContainerService
from tunery.jobs.service import Job, JobStatus
from tunery.model import layout
from tunery.model.clones import REMOTE, TUNER_ID, Clone
from tunery.model.errors import TuneryError
from tunery.model.secrets import Redactor, secrets_in


class Launch:
    """Making one checks all that needs no credentials or network, and writes nothing."""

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
        hidden = Redactor(secrets_in(self._jobs[0].env, self.entry.arguments)).value
        delivery, requests = self._delivery, hidden(self._requests)
        self._report_withheld()
        return {"dockerfile": delivery.dockerfile, "files": delivery.names, "requests": requests}

    def submit(self) -> LaunchRecord:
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
        is_saved = _saved(record)
        try:
            for job in self._jobs:
                number = self._service.submit(replace(job, image=record.image))
                record.jobs.append(JobStatus(job.name, number, "queued"))
                record.time = time.time()
                is_saved = is_saved and _saved(record)
                _say(f"Submitted {self._service.title} job {number}.")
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
        cancel = f"`tunery jobs {record.id} --cancel`"
        if not record.jobs:
            return f"No job is known to be running. If one arrived all the same, {cancel} ends it."
        running = ", ".join(job.id for job in record.jobs)
        return f"These {self._service.title} jobs are running: {running}. {cancel} ends them."

    def _choose_delivery(self) -> CodeDelivery:
        if isinstance(self._service, ContainerService):
            from tunery.cloud._delivery import ImageDelivery

            return ImageDelivery(self._settings, self.entry, self._service, self._command)
        return (InPlaceDelivery if self._target.shares_files else UploadDelivery)(
            self._settings, self.entry
        )

    def _job(self, index: int) -> Job:
        settings, folder = self._settings, self.entry.file.parent
        variables = dict.fromkeys(REMOTE, "1")
        variables |= dict.fromkeys(TUNER_ID, f"TUNER_ID_{uuid.uuid4().hex}")
        if storage := self._storage.inside:
            variables |= Clone(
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
        if self._target.name == "local":
            return max(1, capacity().cpus // self._settings.num_jobs)
        if self._target.is_cloud:
            return None
        return min(request.cpus for request in self._settings.hardware.requests)


def _saved(record: LaunchRecord) -> bool:
    try:
        record.save()
    except OSError as error:
        _say(f"warning: `tunery jobs` won't know of this launch: {error}. Set XDG_STATE_HOME.")
        return False
    return True


def _say(line: str) -> None:
    write([printable(line, multiline=True)], sys.stderr)
