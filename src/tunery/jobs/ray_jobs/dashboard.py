"""Calling a Ray cluster's dashboard, and telling a passing fault from a refusal."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from tunery.jobs.ray_jobs.bundles import Amounts
from tunery.jobs.ray_jobs.errors import summarize_error
from tunery.jobs.retrying import TransientError
from tunery.jobs.service import JobStatus, ServiceRefusal
from tunery.jobs.supervision import describe_exit
from tunery.model.errors import InputError, not_installed

_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
_DEFAULT = "http://127.0.0.1:8265"
_NOISY_LOGGERS = ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging")
_TIMEOUTS = (10, 120)
_UPLOAD_TIMEOUT = 900  # A body is sent under the timeout for connecting.


def resolve_address(given: str | None) -> str:
    if given is not None:
        return _checked(given, "this")
    for name in filter(os.environ.get, _VARIABLES):
        return _checked(os.environ[name], name)
    return _DEFAULT


def _checked(address: str, source: str) -> str:
    """The address is not shown, since it may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(address)
        if parts.username is not None:
            raise InputError(f"{source} holds a login. Put Ray's token in RAY_AUTH_TOKEN instead.")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return address
    raise InputError(
        f"{source} is not the address of a Ray dashboard, which is what takes jobs. Give the "
        "target an `address` such as http://HEAD:8265."
    )


class RayDashboard:
    def __init__(self, address: str) -> None:
        self.address = address

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """A method of Ray's `JobSubmissionClient`."""
        with self._translating():
            return getattr(self._client, method)(*arguments, **keywords)

    def has(self, name: str) -> bool:
        try:
            self.call("get_job_info", name)
        except ServiceRefusal as refusal:
            if refusal.status == 404:
                return False
            raise
        return True

    def nodes(self) -> list[Amounts] | None:
        """What each live node has, if the dashboard tells."""
        answer = self.call("_do_request", "GET", "/api/v0/nodes?limit=10000")
        with suppress(ValueError, KeyError, TypeError):
            listed = answer.json()["data"]["result"]["result"]
            return [node["resources_total"] for node in listed if node["state"] == "ALIVE"]
        return None

    @cached_property
    def _client(self) -> Any:
        try:
            from ray.job_submission import JobSubmissionClient
        except ImportError:
            raise not_installed("Ray", "ray") from None
        base: Any = JobSubmissionClient

        class ClientWithTimeouts(base):  # type: ignore[misc]
            def _do_request(self, *arguments: Any, **keywords: Any) -> Any:
                timeout = _UPLOAD_TIMEOUT if keywords.get("data") else _TIMEOUTS
                return super()._do_request(*arguments, **{"timeout": timeout, **keywords})

        for name in _NOISY_LOGGERS:
            logging.getLogger(name).setLevel(logging.WARNING)
        with _without_variables():
            return ClientWithTimeouts(self.address)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise self._translated(error) from None

    def _translated(self, error: Exception) -> Exception:
        found = re.match(r"(?:Request failed with status code )?(\d{3})\b", str(error))
        status = int(found[1]) if found else 0
        if type(error).__name__ == "AuthenticationError" or status in (401, 403):
            return InputError(
                f"Ray at {self.address} did not accept this machine's token, or its lack of one. "
                "Set RAY_AUTH_MODE and RAY_AUTH_TOKEN as on the cluster."
            )
        if status >= 500 or status == 429:
            return TransientError(f"Ray at {self.address} failed: {summarize_error(error)}")
        if status or not isinstance(error, OSError):
            return ServiceRefusal(
                f"Ray at {self.address} refuses the request: {summarize_error(error)}", status
            )
        return TransientError(f"no Ray dashboard answers at {self.address}")


@contextmanager
def _without_variables() -> Iterator[None]:
    """Ray lets them overrule the address that it is given."""
    hidden = {name: os.environ.pop(name) for name in _VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


# By how Ray's message begins: older releases give no type of error.
_FAILURES = {
    "Job supervisor actor failed to start within": "Ray found no room for it in time",
    "Job supervisor actor died": "its Ray node or supervisor died",
}
_SETUP = "runtime_env setup failed"


def status_of(details: Any) -> JobStatus:
    """`details` is one of Ray's `JobDetails`."""
    name, message = details.submission_id, details.message or ""
    match str(details.status):
        case "PENDING":
            return JobStatus(name, name, "queued", "waiting for room, or for its runtime_env")
        case "RUNNING":
            return JobStatus(name, name, "running")
        case "SUCCEEDED":
            return JobStatus(name, name, "succeeded", describe_exit(0))
        case "STOPPED":
            return JobStatus(name, name, "cancelled", "it was cancelled")
        case "FAILED":
            return JobStatus(name, name, "failed", _failure(details.driver_exit_code, message))
        case newer:
            return JobStatus(name, name, "queued", newer.lower())


def _failure(status: int | None, message: str) -> str:
    if status:
        return describe_exit(status)
    if message.startswith(_SETUP):
        errors = re.findall(r"^\s*(ERROR: .*)", message, re.MULTILINE)  # Those of pip.
        return f"its runtime_env could not be set up: {errors[-1] if errors else summarize_error(message)}"
    known = (cause for start, cause in _FAILURES.items() if message.startswith(start))
    return next(known, f"it failed ({summarize_error(message)})" if message else "it failed")
