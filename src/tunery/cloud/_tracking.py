"""Recording each launch on disk, and following its jobs' output.

The record lets a later process, such as `tunery jobs`, find the jobs.
"""

import dataclasses
import os
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO, cast

import msgspec

from tunery.cloud._errors import LaunchError
from tunery.cloud._target import LaunchTarget
from tunery.display.text import printable, write
from tunery.jobs.service import JobStatus
from tunery.model.errors import InputError
from tunery.model.secrets import Redactor, is_secret, secrets_in
from tunery.model.values import Json
from tunery.storage.files import state_folder
from tunery.storage.location import Storage
from tunery.storage.project import Withheld

# A job that was just submitted may not be listed yet.
_SECONDS_TO_APPEAR = 60


_LOG_TAIL_LINES = 20
_MAX_PAUSE = 5.0
_VERBS = {
    "queued": "is queued",
    "running": "is running",
    "cancelled": "was cancelled",
    "unknown": "is gone",
}


class LaunchRecord(msgspec.Struct, kw_only=True):
    """What is stored about one launch. It holds no secrets."""

    id: str
    """The launch's id, which is also the `Job.group` of its jobs."""
    time: float
    """The Unix time of the latest submission."""
    entry_point: str
    target: dict[str, Json]
    """The target's name, and the arguments that are needed to find the jobs again."""
    image: str | None
    sweep_url: str | None
    logs: str | None
    jobs: list[JobStatus] = []
    """The jobs' statuses, as last seen."""
    forgotten: set[str] = set()
    """The ids of jobs that the service stopped listing before they were seen to end."""
    withheld: Withheld = msgspec.field(default_factory=Withheld)

    def result(self) -> dict[str, Any]:
        """Return what `run_cloudtuner` returns."""
        ids = [job.id for job in self.jobs]
        return {"job_ids": ids, "docker_image": self.image, "sweep_url": self.sweep_url}

    def summary(self) -> list[str]:
        """Return the lines that are printed after a launch."""
        rows = [("launch", self.id), *(("job", job.id) for job in self.jobs)]
        rows += [("image", self.image or ""), ("sweep_url", self.sweep_url or "")]
        return [printable(f"{name}: {value}") for name, value in rows if value]

    def live_jobs(self) -> list[JobStatus]:
        return [job for job in self.jobs if not (job.has_ended or job.id in self.forgotten)]

    def refresh(self, target: LaunchTarget) -> None:
        """Fetch the jobs' statuses from the service, and save the record if they changed."""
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


def load_records() -> list[LaunchRecord]:
    """Return the stored launches, newest first. Records that can't be read are skipped."""
    found = []
    for file in _folder().glob("*.json"):
        with suppress(OSError, msgspec.DecodeError):
            found.append(msgspec.json.decode(file.read_bytes(), type=LaunchRecord))
    return sorted(found, key=lambda record: record.time, reverse=True)


def locating_arguments(target: LaunchTarget) -> dict[str, Json]:
    """Return the target's arguments that a later process needs to find the jobs.

    Arguments that make up a job's content are left out, because they may hold secrets.
    """
    kept: dict[str, Json] = {"name": target.name}
    for setting in dataclasses.fields(cast("Any", target.service)):
        # A service may have completed it from this environment, which a later process may lack.
        value = getattr(target.service, setting.name)
        is_plain = isinstance(value, str) and value != setting.default and setting.name != "setup"
        if is_plain and not (is_secret(setting.name) or secrets_in({setting.name: value})):
            is_file = setting.name == "kubeconfig" and os.path.isfile(value)
            kept[setting.name] = os.path.abspath(value) if is_file else value
        elif isinstance(value, int | float) and setting.name in target.arguments:
            kept[setting.name] = value
    return kept


@dataclass
class _JobLog:
    """How much of one job's output and status has been shown."""

    prefix: str
    cursor: Any = None
    unfinished: str = ""
    """The start of a line whose end has not arrived yet."""
    end: deque[str] = field(default_factory=lambda: deque(maxlen=_LOG_TAIL_LINES))
    """The last lines, to show if the job fails."""
    status_line: str = ""
    is_read: bool = False
    """True once the job has ended and all its output has been read."""

    def lines_of(self, text: str, is_last: bool) -> list[str]:
        """Return the lines that `text` completes. With `is_last`, add the unfinished one."""
        *lines, self.unfinished = (self.unfinished + text).split("\n")
        if is_last and self.unfinished:
            lines.append(self.unfinished)
        # Of a progress bar, only the last drawing counts.
        return [line.rstrip("\r").rpartition("\r")[2] for line in lines]


def follow(record: LaunchRecord, target: LaunchTarget, output: TextIO) -> None:
    """Print the jobs' output until they end, and raise if any fails, is cancelled or is stuck.

    Interrupting this leaves the jobs running.
    """
    try:
        _LaunchFollower(record, target, output).run()
    except KeyboardInterrupt:
        write([f"The jobs go on. {next_steps_hint(record)}"], sys.stderr)
        raise
    except InputError as error:
        raise LaunchError(f"the jobs go on, but can't be followed: {error}") from None


def next_steps_hint(record: LaunchRecord) -> str:
    command = f"tunery jobs {record.id}"
    return f"`{command} --follow` shows their output, and `{command} --cancel` ends them."


def phase_and_cause(job: JobStatus, record: LaunchRecord) -> tuple[str, str]:
    """Return the job's phase and its cause. The phase is "unknown" if it is no longer listed."""
    if job.id in record.forgotten:
        return "unknown", "it is no longer listed"
    return job.phase, job.cause


class _LaunchFollower:
    """The polling loop of `follow`."""

    def __init__(self, record: LaunchRecord, target: LaunchTarget, output: TextIO) -> None:
        self._record, self._target, self._output = record, target, output
        self._service = target.service
        self._hide = Redactor(secrets_in(os.environ)).text
        self._logs: dict[str, _JobLog] = {}

    def run(self) -> None:
        settings = self._service.settings
        answered = time.monotonic()
        while True:
            try:
                if not self._poll():
                    break
                answered = time.monotonic()
            except BrokenPipeError:
                raise
            except OSError as error:
                if time.monotonic() - answered > settings.patience:
                    raise LaunchError(
                        f"{self._service.title} can't be reached: {error}. The jobs go on. "
                        + next_steps_hint(self._record)
                    ) from None
            time.sleep(min(settings.poll, _MAX_PAUSE))
        self._raise_unless_succeeded()

    def _poll(self) -> bool:
        """Print any new statuses and output. Return True if there is more to wait for."""
        self._record.refresh(self._target)
        live = self._record.live_jobs()
        for number, job in enumerate(self._record.jobs):
            log = self._logs.setdefault(job.id, _JobLog(f"[{number}]"))
            if job in live:
                self._report_status(job, log)
            if not log.is_read and (job not in live or job.phase != "queued"):
                text, log.cursor = self._service.follow(job, self._record.logs, log.cursor)
                log.is_read = job not in live
                self._print(log.lines_of(text, log.is_read), log)
                self._report_status(job, log)
        return bool(live) and not any(job.is_stuck for job in live)

    def _print(self, lines: list[str], log: _JobLog) -> None:
        shown = [printable(self._hide(line), multiline=True) for line in lines]
        log.end.extend(shown)
        write([f"{log.prefix} {line}" for line in shown], self._output)

    def _report_status(self, job: JobStatus, log: _JobLog) -> None:
        if (status_line := self._describe(job)) != log.status_line:
            log.status_line = status_line
            write([f"{log.prefix} {status_line}."], sys.stderr)

    def _describe(self, job: JobStatus) -> str:
        phase, cause = phase_and_cause(job, self._record)
        verb = "can never start" if job.is_stuck else _VERBS.get(phase, phase)
        reason = f": {cause.rstrip('.')}" if cause else ""
        return printable(f"{self._service.title} job {job.id} {verb}{reason}")

    def _raise_unless_succeeded(self) -> None:
        jobs = self._record.jobs
        bad = [job for job in jobs if job.is_stuck or job.phase in ("failed", "cancelled")]
        if not bad:
            return
        lines = [f"{self._describe(job)}." for job in bad]
        failed = (job for job in bad if job.phase == "failed" and self._logs[job.id].end)
        if first := next(failed, None):
            lines.append(f"The log of {first.id} ends:")
            lines += [f"  {line}" for line in self._logs[first.id].end]
            if hint := self._record.withheld.hint("\n".join(self._logs[first.id].end)):
                lines.append(f"{hint}.")
        if self._record.live_jobs():
            lines.append(f"`tunery jobs {self._record.id} --cancel` ends the launch's jobs.")
        raise LaunchError("\n".join(lines))
