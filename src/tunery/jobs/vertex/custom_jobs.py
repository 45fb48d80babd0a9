"""The calls to Vertex AI's job service, in one region."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from tunery.jobs.service import JobStatus, Phase, ServiceRefusal
from tunery.jobs.vertex.account import ONCE, GoogleAccount, call, sdk
from tunery.jobs.vertex.request import GROUP_LABEL
from tunery.model.errors import InputError
from tunery.model.values import Json

_SDK = "google.cloud.aiplatform_v1"
_PAGE = 100
# Without the job's spec, which is large and holds its variables.
_FIELDS = {"paths": ["name", "display_name", "state", "error", "create_time"]}


class CustomJobs:
    def __init__(self, account: GoogleAccount, region: str) -> None:
        self._account = account
        self._region = region

    def check(self, body: Json) -> None:
        """That the SDK can send it, and that the service is on and answers this user."""
        _message(body)
        asked = {"parent": self._parent, "page_size": 1, "read_mask": _FIELDS}
        call("list jobs", lambda: self._client.list_custom_jobs(asked, **ONCE))

    def create(self, body: Json) -> str:
        job = _message(body)
        same = f'{_in_group(job.labels[GROUP_LABEL])} AND display_name="{job.display_name}"'

        def create_if_missing() -> Any:
            # The server picks the id, so only a look tells whether an earlier try arrived.
            for earlier in self._matching(same):
                return earlier
            asked = {"parent": self._parent, "custom_job": job}
            return self._client.create_custom_job(asked, **ONCE)

        return _number(call("create a job", create_if_missing))

    def statuses(self, group: str) -> list[JobStatus]:
        return list(map(_status, call("list jobs", lambda: self._matching(_in_group(group)))))

    def created(self, number: str) -> datetime:
        time: datetime = self._get(number).create_time
        return time

    def cancel(self, numbers: Sequence[str]) -> None:
        """A job that can't be cancelled doesn't keep the others running."""
        refusals = []
        for number in numbers:
            try:
                self._cancel(number)
            except ServiceRefusal as refusal:
                if refusal.status != 404:
                    refusals.append(refusal)
        if refusals:
            raise refusals[0]

    def _cancel(self, number: str) -> None:
        name = self._name(number)
        try:
            call("cancel a job", lambda: self._client.cancel_custom_job(name=name, **ONCE))
        except ServiceRefusal:
            job = self._get(number)
            if not _status(job).has_ended and _state(job) != "JOB_STATE_CANCELLING":
                raise

    def _get(self, number: str) -> Any:
        name = self._name(number)
        return call("read a job", lambda: self._client.get_custom_job(name=name, **ONCE))

    def _matching(self, wanted: str) -> list[Any]:
        asked = {"parent": self._parent, "filter": wanted, "page_size": _PAGE, "read_mask": _FIELDS}
        jobs = self._client.list_custom_jobs(asked, **ONCE)
        return sorted(jobs, key=lambda job: job.create_time)

    def _name(self, number: str) -> str:
        return f"{self._parent}/customJobs/{number}"

    @property
    def _parent(self) -> str:
        return f"projects/{self._account.project}/locations/{self._region}"

    @cached_property
    def _client(self) -> Any:
        client, api = sdk(_SDK).JobServiceClient, f"{self._region}-aiplatform"
        return client(transport="rest", **self._account.client_arguments(api))


def _message(body: Json) -> Any:
    custom_job = sdk(_SDK).CustomJob
    try:
        return custom_job.from_json(json.dumps(body))
    except sdk("google.protobuf.json_format").ParseError as error:
        # The SDK sends an accelerator as a number, so it has to know the name.
        name = re.search(r"Invalid enum value (\S+)", str(error))
        raise InputError(
            f"Google's SDK doesn't know {name[1] if name else 'a setting of this job'}. Check the "
            "name, or run `pip install --upgrade google-cloud-aiplatform`."
        ) from None


def _in_group(group: str) -> str:
    return f"labels.{GROUP_LABEL}={json.dumps(group)}"


def _number(job: Any) -> str:
    return str(job.name.rpartition("/")[2])


def _state(job: Any) -> str:
    """One that is newer than the SDK has only a number."""
    return str(getattr(job.state, "name", job.state))


def _status(job: Any) -> JobStatus:
    return read_status(job.display_name, _number(job), _state(job), job.error.message)


_STATES: dict[str, tuple[Phase, str]] = {
    "QUEUED": ("queued", "it waits for quota or for its turn"),
    "PENDING": ("queued", "its machines are being prepared"),
    "RUNNING": ("running", ""),
    "UPDATING": ("running", ""),
    "CANCELLING": ("running", ""),  # It may yet succeed.
    "SUCCEEDED": ("succeeded", "it finished"),
    "CANCELLED": ("cancelled", "it was cancelled"),
    "FAILED": ("failed", "it failed"),
    "EXPIRED": ("failed", "it expired"),
    "PAUSED": ("failed", "it was paused"),  # The SDK, too, waits no longer.
    "PARTIALLY_SUCCEEDED": ("failed", "only part of it succeeded"),
}
# The first that matches counts. A job's error has no field that tells these apart.
_CAUSES = {
    r"(out.of|low on).memory|OOMKilled": "it ran out of memory",
    r"low on disk": "its disk is full, so it needs a larger `disk`",
    r"quota limits: ([\w./, ]*\w)": r"the project has too little of the quota \1",
    r"(pull|read|access|find)\w* (the )?(container )?image|image \S+ (is |was )?not found"
    r"|ErrImagePull|ImagePullBackOff": "its image can't be pulled",
    r"preempt": "it was preempted",
    r"stockout|resources are insufficient": "it was preempted, or no such machine is free",
    r"replica (\S+) exited with a non-zero status of (\d+)": r"replica \1 exited with status \2",
    r"timeout|timed out|deadline": "it reached its time limit",
}


def read_status(name: str, number: str, state: str, error: str) -> JobStatus:
    """A state that is newer than Tunery is waited out."""
    state = state.removeprefix("JOB_STATE_")
    phase, cause = _STATES.get(state, ("queued", f"its state is {state}"))
    if error and phase not in ("running", "succeeded"):
        cause = _cause(error) or (cause if phase == "cancelled" else f"{cause} ({_brief(error)})")
    return JobStatus(name, number, phase, cause)


def _cause(error: str) -> str | None:
    # What follows the first line may be the script's own traceback.
    summary = error.partition("\n")[0].partition("To find out more")[0]
    for pattern, cause in _CAUSES.items():
        if match := re.search(pattern, summary, re.IGNORECASE):
            return match.expand(cause)
    return None


def _brief(error: str) -> str:
    return " ".join(error.partition("To find out more")[0].split())[:300].removesuffix(".")
