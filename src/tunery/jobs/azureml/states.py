"""Converting an Azure ML job's state and error message to a `JobStatus`."""

import re
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime

from tunery.jobs.service import JobStatus, Phase
from tunery.model.values import Json

# The SDK stops waiting at NotResponding and Paused. But a job may come back from both, and one
# that is taken for ended is never cancelled.
_STATES: dict[str, tuple[Phase, str]] = {
    "NotStarted": ("queued", ""),
    "Starting": ("queued", ""),
    "Provisioning": ("queued", "its machines are being made"),
    "Preparing": ("queued", "its image is being prepared"),
    "Queued": ("queued", "it waits for machines or quota"),
    "Paused": ("queued", "it is paused"),
    "Running": ("running", ""),
    "Finalizing": ("running", ""),
    "CancelRequested": ("running", "it is being cancelled"),
    "NotResponding": ("running", "it is not responding"),
    "Completed": ("succeeded", "it finished"),
    "Failed": ("failed", "it failed"),
    "Canceled": ("cancelled", "it was cancelled"),
}
_FAILURES = {
    r"pre-?empt": "it was preempted",
    r"(pull|pulling) (the )?(docker )?image|image ?pull": "its image could not be pulled ({})",
    r"out ?of ?memory|\bOOM": "it ran out of memory",
    r"quota": "the quota is too small ({})",
}
# What follows is the process's own output, whose words say nothing of the machine.
_BEFORE_OUTPUT = re.compile(r" Please check log file|(?<=\d\.) Error:")
_EXIT = re.compile(r"exited with status code (\d+)")
_SIGNAL = re.compile(r"\bSIG[A-Z]+\b")
_MAX_QUOTE_LENGTH = 300


def status_of(name: str, state: str | None) -> JobStatus:
    """Return the status for a job's state. An unknown state counts as queued."""
    unrecognized: tuple[Phase, str] = ("queued", f"its state is {state or 'Unknown'}")
    return JobStatus(name, name, *_STATES.get(state or "", unrecognized))


def explained(
    job: JobStatus, details: Mapping[str, Json], limit: float | None, shown: Callable[[str], str]
) -> JobStatus:
    """Return the status of a failed or cancelled job, with a more exact cause.

    `details` is the job's record in the run history, `limit` is its time limit in seconds, and
    `shown` hides secrets. Azure reports a job that reached its limit as cancelled.
    """
    if job.phase == "cancelled":
        if limit and _duration(details) >= limit:
            return job._replace(phase="failed", cause="it reached its time limit")
        return job
    error = (details.get("error") or {}).get("error") or {}
    message = " ".join(shown(error.get("message") or "").split())
    return job._replace(cause=_failure(message)) if message else job


def _failure(message: str) -> str:
    summary = _BEFORE_OUTPUT.split(message)[0]
    quote = summary[:_MAX_QUOTE_LENGTH].rstrip(".")
    for pattern, cause in _FAILURES.items():
        if re.search(pattern, summary, re.IGNORECASE):
            return cause.format(quote)
    if (named := _SIGNAL.search(summary)) and named[0] in signal.Signals.__members__:
        return f"it was killed by {named[0]}"
    if status := _EXIT.search(summary):
        return f"it exited with status {status[1]}"
    return f"it failed ({quote})"


def _duration(details: Mapping[str, Json]) -> float:
    """Return how many seconds the job ran, or 0 if that is unknown."""
    with suppress(KeyError, TypeError, ValueError):
        start, end = (datetime.fromisoformat(details[f"{at}TimeUtc"]) for at in ("start", "end"))
        return (end - start).total_seconds()
    return 0
