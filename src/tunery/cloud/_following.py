"""Printing the output of a launch's jobs together, until all have ended."""

import os
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, TextIO

from tunery.cloud._errors import LaunchError
from tunery.cloud._records import Record
from tunery.cloud._target import Target
from tunery.display.text import printable, write
from tunery.jobs.service import JobStatus
from tunery.model.errors import InputError
from tunery.model.secrets import Redactor, secrets_in

_LAST_LINES = 20
_LONGEST_PAUSE = 5.0
_VERBS = {
    "queued": "is queued",
    "running": "is running",
    "cancelled": "was cancelled",
    "unknown": "is gone",
}


@dataclass
class _Log:
    prefix: str
    cursor: Any = None
    unfinished: str = ""
    end: deque[str] = field(default_factory=lambda: deque(maxlen=_LAST_LINES))
    standing: str = ""
    is_read: bool = False

    def lines_of(self, text: str, is_last: bool) -> list[str]:
        *lines, self.unfinished = (self.unfinished + text).split("\n")
        if is_last and self.unfinished:
            lines.append(self.unfinished)
        # Of a progress bar, only the last drawing counts.
        return [line.rstrip("\r").rpartition("\r")[2] for line in lines]


def follow(record: Record, target: Target, output: TextIO) -> None:
    """Raises unless every job succeeds. Leaving it cancels nothing."""
    try:
        _Follower(record, target, output).run()
    except KeyboardInterrupt:
        write([f"The jobs go on. {ways_on(record)}"], sys.stderr)
        raise
    except InputError as error:
        raise LaunchError(f"the jobs go on, but can't be followed: {error}") from None


def ways_on(record: Record) -> str:
    command = f"tunery jobs {record.id}"
    return f"`{command} --follow` shows their output, and `{command} --cancel` ends them."


def standing_of(job: JobStatus, record: Record) -> tuple[str, str]:
    """Its phase, and the cause of that."""
    if job.id in record.forgotten:
        return "unknown", "it is no longer listed"
    return job.phase, job.cause


class _Follower:
    def __init__(self, record: Record, target: Target, output: TextIO) -> None:
        self._record, self._target, self._output = record, target, output
        self._service = target.service
        self._hidden = Redactor(secrets_in(os.environ)).text
        self._logs: dict[str, _Log] = {}

    def run(self) -> None:
        terms = self._service.terms
        answered = time.monotonic()
        while True:
            try:
                if not self._look():
                    break
                answered = time.monotonic()
            except BrokenPipeError:
                raise
            except OSError as error:
                if time.monotonic() - answered > terms.patience:
                    raise LaunchError(
                        f"{self._service.title} can't be reached: {error}. The jobs go on. "
                        + ways_on(self._record)
                    ) from None
            time.sleep(min(terms.poll, _LONGEST_PAUSE))
        self._judge()

    def _look(self) -> bool:
        """Whether there is more to wait for."""
        self._record.refresh(self._target)
        live = self._record.live_jobs()
        for number, job in enumerate(self._record.jobs):
            log = self._logs.setdefault(job.id, _Log(f"[{number}]"))
            if job in live:
                self._tell(job, log)
            if not log.is_read and (job not in live or job.phase != "queued"):
                text, log.cursor = self._service.follow(job, self._record.logs, log.cursor)
                log.is_read = job not in live
                self._print(log.lines_of(text, log.is_read), log)
                self._tell(job, log)
        return bool(live) and not any(job.is_stuck for job in live)

    def _print(self, lines: list[str], log: _Log) -> None:
        shown = [printable(self._hidden(line), multiline=True) for line in lines]
        log.end.extend(shown)
        write([f"{log.prefix} {line}" for line in shown], self._output)

    def _tell(self, job: JobStatus, log: _Log) -> None:
        if (standing := self._described(job)) != log.standing:
            log.standing = standing
            write([f"{log.prefix} {standing}."], sys.stderr)

    def _described(self, job: JobStatus) -> str:
        phase, cause = standing_of(job, self._record)
        verb = "can never start" if job.is_stuck else _VERBS.get(phase, phase)
        reason = f": {cause.rstrip('.')}" if cause else ""
        return printable(f"{self._service.title} job {job.id} {verb}{reason}")

    def _judge(self) -> None:
        jobs = self._record.jobs
        bad = [job for job in jobs if job.is_stuck or job.phase in ("failed", "cancelled")]
        if not bad:
            return
        lines = [f"{self._described(job)}." for job in bad]
        failed = (job for job in bad if job.phase == "failed" and self._logs[job.id].end)
        if first := next(failed, None):
            lines.append(f"The log of {first.id} ends:")
            lines += [f"  {line}" for line in self._logs[first.id].end]
            if hint := self._record.withheld.hint("\n".join(self._logs[first.id].end)):
                lines.append(f"{hint}.")
        if self._record.live_jobs():
            lines.append(f"`tunery jobs {self._record.id} --cancel` ends the launch's jobs.")
        raise LaunchError("\n".join(lines))
