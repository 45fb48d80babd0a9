"""Slurm as a job service, through its own commands."""

import math
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from tunery.jobs import containerless
from tunery.jobs.service import Job, JobStatus, ServiceSettings, seconds_of
from tunery.jobs.slurm import request
from tunery.jobs.slurm.commands import (
    QUEUE_FORMAT,
    SlurmRefusal,
    call,
    final_statuses,
    read_statuses,
    require,
)
from tunery.jobs.slurm.request import Setting, names_gpu_type
from tunery.model.errors import InputError, under
from tunery.model.secrets import shown_variables
from tunery.model.units import format_duration
from tunery.model.values import Json

_DEFAULT_NOTICE = 120.0
_MAX_NOTICE = 65535
# A trial submission fails for these too, though a real one would only have to wait.
_WOULD_ONLY_WAIT = re.compile(r"nodes are busy|down, drained|(Max|Grp)SubmitJob")
# Lightning and JAX would take a task's rank for the trial's, which may be another.
_WITHOUT_RANK = ("env", "-u", "SLURM_NTASKS", "-u", "SLURM_PROCID", "-u", "SLURM_LOCALID")
_FIXES = {
    "partition": "`sinfo -s` lists the partitions.",
    "account": "Check `account`: `sacctmgr show associations user=$USER` lists yours.",
    "node configuration": 'Ask for less: `sinfo -o "%P %c %m %G"` shows what the nodes have.',
    "invalid qos": "Check `qos` in `options`: `sacctmgr show qos` lists them.",
    "option": "Check `options` against `man sbatch`.",
}


@dataclass(kw_only=True)
class Slurm:
    title: ClassVar[str] = "Slurm"

    partition: str | None = None
    account: str | int | None = None
    time: str | float | None = None
    setup: str | list[str] = field(default_factory=list)
    options: dict[str, Setting] = field(default_factory=dict)
    python: str | None = None
    notice: str | float | None = None
    idle: str | float = 60
    patience: str | float = 300
    poll: str | float = 10
    transport: Literal["direct", "mailbox"] = "direct"

    def __post_init__(self) -> None:
        with under("time"):
            self._limit = None if self.time is None else request.parse_time(self.time)
            if self._limit is not None and self._limit < 60:
                raise InputError(
                    f"{self.time!r} is {self._limit:g} seconds, and Slurm's least is a minute. "
                    "Add a unit, as in 30m or 4h."
                )
        with under("options"):
            self._options = request.read_options(self.options)
        self._setup = [self.setup] if isinstance(self.setup, str) else self.setup
        texts = {name: str(getattr(self, name)) for name in ("partition", "account", "python")}
        for name, text in (texts | {"setup": "".join(self._setup)}).items():
            if "\0" in text:
                raise InputError("holds a NUL character. Remove it.", (name,))
        self.settings = ServiceSettings(
            python=(*_WITHOUT_RANK, self.python or sys.executable),
            transport=self.transport,
            poll=seconds_of(self, "poll"),
            idle=seconds_of(self, "idle"),
            notice=self._notice(),
            patience=seconds_of(self, "patience"),
        )
        self._active: dict[str, JobStatus] = {}

    def request(self, job: Job) -> Json:
        return {
            "argv": ["sbatch", *self._flags(job)],
            "script": self._script(replace(job, argv=containerless.shown_argv(job))),
            "env": {**shown_variables(job.env)},
        }

    def warnings(self, job: Job) -> list[str]:
        warnings = containerless.warnings_for_ignored_settings(job, "A Slurm job")
        if job.resources.gpus and job.machine.accelerator and not names_gpu_type(self._options):
            warnings.append(
                f"Slurm gives any type of GPU, not only {job.machine.accelerator}, since each site "
                'has its own names. Choose one as in `options: {gpus-per-task: "a100:1"}`.'
            )
        return warnings

    def check(self, job: Job) -> None:
        self.request(job)
        require("sbatch", "squeue", "scancel", "sinfo")
        try:
            estimate = self._sbatch(job, "--test-only")[1]
        except OSError as error:
            if _WOULD_ONLY_WAIT.search(str(error)):
                return
            if isinstance(error, SlurmRefusal):
                raise self._explain_refusal(job, error) from None
            raise
        if partition := re.search(r"in partition (\S+)", estimate):
            with suppress(SlurmRefusal):
                self._check_time(partition[1])

    def submit(self, job: Job) -> str:
        # A submission that timed out may have arrived all the same.
        for earlier in self._queue(job.name, f"--name={job.name}"):
            return earlier.id
        if job.logs:
            # A job's own output is written as it is, with no secret hidden.
            Path(job.logs).mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            answer = self._sbatch(job, "--parsable")[0]
        except SlurmRefusal as error:
            if _WOULD_ONLY_WAIT.search(str(error)):
                raise
            raise self._explain_refusal(job, error) from None
        # A site's own wrapper may print more.
        if not (number := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):
            raise OSError("sbatch gave no job id")
        self._active[number[1]] = JobStatus(job.name, number[1], "queued")
        return number[1]

    def statuses(self, group: str) -> list[JobStatus]:
        jobs = self._queue(group)
        listed = {job.id for job in jobs}
        ours = (job for job in self._active.values() if job.name.startswith(group))
        jobs += final_statuses([job for job in ours if job.id not in listed], group)
        for job in jobs:
            self._active[job.id] = job
            if job.has_ended:
                del self._active[job.id]
        return sorted(jobs, key=lambda job: int(job.id))

    def logs(self, job: JobStatus, folder: str | None) -> str:
        file = request.log_file(job.name, folder or ".")
        try:
            return containerless.read_log_tail(file)
        except FileNotFoundError:
            if job.phase != "failed":
                return ""
            return f"It never wrote {file}. Check that the nodes can write to that folder."

    def follow(self, job: JobStatus, folder: str | None, cursor: Any = None) -> tuple[str, Any]:
        return containerless.read_log_from(request.log_file(job.name, folder or "."), cursor)

    def cancel(self, jobs: Sequence[JobStatus]) -> None:
        if numbers := [job.id for job in jobs if not job.has_ended]:
            try:
                call("scancel", "--quiet", *numbers)
            except SlurmRefusal as error:
                if not re.search("already complet|Invalid job id", str(error)):
                    raise

    def _notice(self) -> float:
        limit = self._limit or math.inf
        if self.notice is None:
            return min(_DEFAULT_NOTICE, limit / 4)
        notice = seconds_of(self, "notice")
        if notice >= (maximum := min(limit, _MAX_NOTICE)):
            raise InputError(f"must be less than {format_duration(maximum)}.", ("notice",))
        return notice

    def _queue(self, group: str, *filters: str) -> list[JobStatus]:
        """Ended jobs stay in the queue for some minutes, so most causes need no accounting."""
        everything = ("--me", "--all", "--states=all", "--noheader", f"--Format={QUEUE_FORMAT}")
        return read_statuses(call("squeue", *everything, *filters).stdout, group)

    def _requested_options(self, job: Job) -> dict[str, Setting | None]:
        return {
            "partition": self.partition,
            "account": self.account,
            "time": self._limit and math.ceil(self._limit / 60),
            **request.amounts(job.resources, self._options),
        }

    def _flags(self, job: Job) -> list[str]:
        containerless.check_text(job)
        containerless.refuse_chief(job, self.title)
        fixed = {
            "job-name": job.name,
            "chdir": job.directory,
            "output": request.output_pattern(request.log_file(job.name, job.logs or ".")),
            "export": "ALL",
            # Many sites signal every process of a task. One that expects no SIGURG ignores it.
            "signal": f"URG@{math.ceil(self.settings.notice)}",
        }
        # A requeued job waits for minutes, so a worker is better replaced by a new one.
        restart: dict[str, Setting] = {"no-requeue": True}
        if job.is_restartable:
            restart = {"requeue": True, "open-mode": "append"}
        # Later flags win.
        return request.flags({**restart, **self._requested_options(job), **self._options, **fixed})

    def _script(self, job: Job) -> str:
        return request.script(job, self._setup, self.python or sys.executable)

    def _sbatch(self, job: Job, mode: str) -> tuple[str, str]:
        done = call("sbatch", mode, *self._flags(job), script=self._script(job), env=job.env)
        return done.stdout, done.stderr

    def _explain_refusal(self, job: Job, error: OSError) -> InputError:
        cause, asked = str(error), " ".join(request.flags(self._requested_options(job)))
        fixes = (fix for word, fix in reversed(_FIXES.items()) if word in cause.lower())
        fix = next(fixes, "Check `resources` and the executor's arguments.")
        return InputError(f"Slurm refuses a job with {asked}: {cause}. {fix}")

    def _check_time(self, partition: str) -> None:
        """Most sites accept a job that asks for too long, and leave it queued for good."""
        may_be_exempt = "qos" in self._options or "SBATCH_QOS" in os.environ
        has_choice = "," in (self.partition or "") or "time-min" in self._options
        if self._limit is None or may_be_exempt or has_choice:
            return
        shown = call("sinfo", "--noheader", f"--partition={partition}", "--format=%l")
        if not (match := re.search(r"^(\d+-)?(\d+:)?\d+:\d\d$", shown.stdout, re.MULTILINE)):
            return
        maximum = request.parse_time(match[0] if match[2] else f"0:{match[0].zfill(5)}")
        if self._limit > maximum:
            raise InputError(
                f"partition {partition} allows {format_duration(maximum)} at most. Ask for less: "
                "trials go on in a new job when one ends.",
                ("time",),
            )
