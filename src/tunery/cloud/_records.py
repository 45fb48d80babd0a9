"""What was launched from this account, so that a later process can find the jobs."""

import dataclasses
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import msgspec

from tunery.cloud._target import Target
from tunery.display.text import printable
from tunery.jobs.service import JobStatus
from tunery.listing.withheld import Withheld
from tunery.model.secrets import is_secret, secrets_in
from tunery.model.values import Json
from tunery.storage.place import Storage
from tunery.storage.user_state import state_folder

# A job that was just submitted may not be listed yet.
_SECONDS_TO_APPEAR = 60


class Record(msgspec.Struct, kw_only=True):
    id: str
    """The group of its jobs."""
    time: float
    entry_point: str
    target: dict[str, Json]
    image: str | None
    sweep_url: str | None
    logs: str | None
    jobs: list[JobStatus] = []
    """As last seen."""
    forgotten: set[str] = set()
    """The ids of those that the service stopped listing before they were seen to end."""
    withheld: Withheld = msgspec.field(default_factory=Withheld)

    def result(self) -> dict[str, Any]:
        ids = [job.id for job in self.jobs]
        return {"job_ids": ids, "docker_image": self.image, "sweep_url": self.sweep_url}

    def summary(self) -> list[str]:
        rows = [("launch", self.id), *(("job", job.id) for job in self.jobs)]
        rows += [("image", self.image or ""), ("sweep_url", self.sweep_url or "")]
        return [printable(f"{name}: {value}") for name, value in rows if value]

    def live_jobs(self) -> list[JobStatus]:
        return [job for job in self.jobs if not (job.has_ended or job.id in self.forgotten)]

    def refresh(self, target: Target) -> None:
        listed = {job.id: job for job in target.service.statuses(self.id)}
        # A service that has cleared a job away may know less of its end than is known here.
        ended = {job.id: job for job in self.jobs if job.has_ended}
        jobs = list(({job.id: job for job in self.jobs} | listed | ended).values())
        forgotten = {job.id for job in jobs if not job.has_ended and job.id not in listed}
        if time.time() < self.time + _SECONDS_TO_APPEAR:
            forgotten = set()
        if (jobs, forgotten) != (self.jobs, self.forgotten):
            self.jobs, self.forgotten = jobs, forgotten
            with suppress(OSError):
                self.save()

    def save(self) -> None:
        Storage(_folder()).write(f"{self.id}.json", msgspec.json.encode(self))

    def remove(self) -> None:
        with suppress(OSError):
            (_folder() / f"{self.id}.json").unlink()


def _folder() -> Path:
    return state_folder("launches")


def records() -> list[Record]:
    """Newest first, without those that can't be read."""
    found = []
    for file in _folder().glob("*.json"):
        with suppress(OSError, msgspec.DecodeError):
            found.append(msgspec.json.decode(file.read_bytes(), type=Record))
    return sorted(found, key=lambda record: record.time, reverse=True)


def whereabouts(target: Target) -> dict[str, Json]:
    """The arguments that say where the jobs are. Those that fill a job may hold secrets."""
    kept: dict[str, Json] = {"name": target.name}
    for field in dataclasses.fields(cast("Any", target.service)):
        # A service may have completed it from this environment, which a later process may lack.
        value = getattr(target.service, field.name)
        is_plain = isinstance(value, str) and value != field.default and field.name != "setup"
        if is_plain and not (is_secret(field.name) or secrets_in({field.name: value})):
            is_file = field.name == "kubeconfig" and os.path.isfile(value)
            kept[field.name] = os.path.abspath(value) if is_file else value
        elif isinstance(value, int | float) and field.name in target.arguments:
            kept[field.name] = value
    return kept
