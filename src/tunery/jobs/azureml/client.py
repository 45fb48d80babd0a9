"""The client through which the Azure ML service calls Azure, retrying transient errors.

This is the only module that imports Azure ML's SDK, so it is imported on first use.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from azure.ai.ml import MLClient, TensorFlowDistribution, command
from azure.ai.ml.constants import ListViewType
from azure.ai.ml.entities import Environment, ManagedIdentityConfiguration
from azure.ai.ml.exceptions import JobParsingError, MlException
from azure.core import PipelineClient
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError
from azure.core.pipeline.policies import BearerTokenCredentialPolicy, RetryPolicy
from azure.core.rest import HttpRequest
from azure.identity import DefaultAzureCredential

from tunery.jobs.azureml import request, states
from tunery.jobs.azureml.request import AzureWorkspace
from tunery.jobs.service import ServiceError
from tunery.model.errors import InputError
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.values import Json
from tunery.storage.service_calls import TransientError, retry, retry_after

T = TypeVar("T")

SECONDS_TO_ANSWER = 60.0
# Each cloud's Resource Manager, and its sign-in host if that is not azure-identity's default.
_CLOUDS = {
    "AzureCloud": ("https://management.azure.com", None),
    "AzureUSGovernment": ("https://management.usgovcloudapi.net", "login.microsoftonline.us"),
    "AzureChinaCloud": ("https://management.chinacloudapi.cn", "login.chinacloudapi.cn"),
}
_ENDPOINTS = (
    *("azure_portal", "resource_manager", "active_directory"),
    *("aml_resource_id", "storage_endpoint", "registry_discovery_endpoint"),
)

# With no handler at all, azure-identity prints a page for each failure that it also raises.
logging.getLogger("azure").addHandler(logging.NullHandler())
# These print that parts of the SDK, which it chose to use itself, are experimental.
logging.getLogger("azure.ai.ml._utils._experimental").setLevel(logging.ERROR)
logging.getLogger("azure.ai.ml._schema.core.fields").setLevel(logging.ERROR)


_MAX_QUOTE_LENGTH = 600
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_DEFAULT_FIX = "Check `resources` and the arguments for `azureml`."
_FIXES = {
    401: "Run `az login`, with `--tenant` if the subscription is in another tenant.",
    403: "Ask for the role AzureML Data Scientist, and check the workspace's network rules.",
    404: "Check `subscription`, `resource_group` and `workspace`.",
}


class JobSummary(NamedTuple):
    """The fields of an Azure ML job that Tunery needs."""

    name: str
    state: str | None
    created: float
    """The Unix time at which the job was created."""
    limit: float | None
    """The job's time limit in seconds."""


class Compute(NamedTuple):
    """A compute target's VM size and node limit, where it has them."""

    size: str | None
    max_nodes: int | None


class AzureClient:
    """A client for one Azure ML workspace."""

    def __init__(self, workspace: AzureWorkspace, cloud: str, endpoint: str | None) -> None:
        default_manager, authority = _CLOUDS[cloud]
        self._location, self._manager = workspace, (endpoint or default_manager).rstrip("/")
        credential = _credential(authority)
        cloud_options: dict[str, Any] = {"cloud": cloud}
        if endpoint:
            # The SDK keeps the first cloud of each name, so the name is the address.
            cloud_options = {
                "cloud": endpoint,
                "cloud_metadata": dict.fromkeys(_ENDPOINTS, endpoint),
            }
        # The SDK's own retries would send a job again without looking for it.
        options = {
            "retry_policy": RetryPolicy.no_retries(),
            "connection_timeout": SECONDS_TO_ANSWER,
            "read_timeout": SECONDS_TO_ANSWER,
        }
        sdk_options = {"enable_telemetry": False, "raw_response_hook": _reject_empty_reply}
        self._sdk = MLClient(credential, *workspace, **sdk_options, **cloud_options, **options)
        # The SDK has put the name there, and a child process would look it up on the internet.
        os.environ["AZUREML_CURRENT_CLOUD"] = cloud
        bearer = BearerTokenCredentialPolicy(credential, f"{self._manager}/.default")
        self._signed = PipelineClient(self._manager, per_retry_policies=[bearer], **options)
        self._unsigned = PipelineClient(self._manager, **options)
        self._is_signed_in = False
        self._secrets: set[str] = set()
        self._images: set[str] = set()

    def hide(self, secrets: Iterable[str]) -> None:
        """Add to the secrets that `shown` hides."""
        self._secrets = self._secrets.union(secrets)

    def shown(self, text: str) -> str:
        """Hide the secrets in text. Azure's errors may quote a request or a log's signed URL."""
        return Redactor(self._secrets | secrets_in({"text": text})).text(text)

    def region(self) -> str:
        return str(self._workspace.location)

    def compute(self, name: str) -> Compute | None:
        return self._call_or_none(lambda: _compute_from(self._sdk.compute.get(name)))

    def compute_names(self) -> list[str]:
        return self._call(lambda: [compute.name for compute in self._sdk.compute.list()])

    def ensure_environment(self, image: str) -> None:
        """Register the image as an Azure ML environment, unless it is registered already."""
        name, version = request.ENVIRONMENT, request.environment_version(image)
        if image not in self._images:
            self._create_if_missing(
                lambda: self._sdk.environments.get(name, version),
                lambda: self._sdk.environments.create_or_update(
                    Environment(name=name, version=version, image=image)
                ),
            )
            self._images.add(image)

    def create(self, body: Mapping[str, Json]) -> None:
        """Create the job, unless one of that name exists."""
        self._create_if_missing(
            lambda: self._sdk.jobs.get(body["name"]),
            lambda: self._sdk.jobs.create_or_update(_command_job_from(body)),
        )

    def job(self, name: str) -> JobSummary | None:
        return self._call_or_none(lambda: _summary_from(self._sdk.jobs.get(name)))

    def tagged(self, key: str) -> list[JobSummary]:
        """Return the jobs that have a tag with this key."""
        jobs = self._call(
            lambda: list(self._sdk.jobs.list(tag=key, list_view_type=ListViewType.ALL))
        )
        # The SDK gives None for a job that it can't read.
        return [_summary_from(job) for job in jobs if job and key in (job.tags or ())]

    def cancel(self, name: str) -> None:
        """Cancel the job. A refusal is ignored if the job has ended or doesn't exist."""
        try:
            self._call(lambda: self._sdk.jobs.begin_cancel(name, polling=False))
        except ServiceError:
            if (job := self.job(name)) and not states.status_of(name, job.state).has_ended:
                raise

    def listed(self, path: str, version: str) -> list[Json]:
        """Return every item of a list in Resource Manager, or no items if Azure refuses."""
        items: list[Json] = []
        url = f"{self._manager}{path}?api-version={version}"
        try:
            while url:
                page = self._get_json(url)
                items += page.get("value") or []
                url = page.get("nextLink")
        except ServiceError:
            return []
        return items

    def details(self, name: str) -> dict[str, Json]:
        """Return the job's record in the run history, which has its error and its log files.

        The SDK's public calls only print these, and they block.
        """
        url = f"{self._history_url}/history/v1.0{self._location.id}/runs/{name}/details"
        return self._call_or_none(lambda: _send(self._signed, "GET", url).json()) or {}

    def size(self, url: str) -> int:
        """Return the size in bytes of the file at a signed URL, or 0 if it is missing."""
        reply = self._call_or_none(lambda: _send(self._unsigned, "HEAD", url))
        return 0 if reply is None else int(reply.headers["Content-Length"])

    def read(self, url: str, start: int, end: int) -> bytes:
        """Return the bytes from `start` up to `end` of the file at a signed URL."""
        if start >= end:
            return b""
        span = {"Range": f"bytes={start}-{end - 1}"}
        return bytes(self._call(lambda: _send(self._unsigned, "GET", url, span)).content)

    @cached_property
    def _workspace(self) -> Any:
        return self._call(lambda: self._sdk.workspaces.get(self._location.workspace))

    @cached_property
    def _history_url(self) -> str:
        """The base URL of the workspace's run history API."""
        url = self._workspace.discovery_url
        return str(self._call(lambda: _send(self._unsigned, "GET", url).json())["api"]).rstrip("/")

    def _get_json(self, url: str) -> Json:
        return self._call(lambda: _send(self._signed, "GET", url).json())

    def _call_once(self, call: Callable[[], T]) -> T:
        with _translating_errors(self.shown, self._is_signed_in):
            result = call()
        self._is_signed_in = True
        return result

    def _call(self, call: Callable[[], T]) -> T:
        return retry(lambda: self._call_once(call))

    def _call_or_none(self, call: Callable[[], T]) -> T | None:
        return _unless_missing(lambda: self._call(call))

    def _create_if_missing(self, find: Callable[[], object], create: Callable[[], object]) -> None:
        """Call `create` unless `find` finds the object.

        Every try searches first, because the previous try may have arrived, or be about to.
        """
        try:
            retry(lambda: _unless_missing(lambda: self._call_once(find)) or self._call_once(create))
        except ServiceError:
            if not self._call_or_none(find):
                raise


def _command_job_from(body: Mapping[str, Json]) -> Any:
    """Convert a job's REST JSON to the SDK's entity.

    The SDK doesn't accept JSON. It turns this entity back into `body` when it sends it.
    """
    job = body["properties"]
    resources, distribution = job["resources"], job.get("distribution")
    limits, identity = job.get("limits"), job.get("identity")
    return command(
        name=body["name"],
        display_name=job["displayName"],
        experiment_name=job["experimentName"],
        tags=job["tags"],
        command=job["command"],
        environment=job["environmentId"],
        environment_variables=job.get("environmentVariables"),
        compute=job.get("computeId"),
        instance_count=resources["instanceCount"],
        instance_type=resources.get("instanceType"),
        shm_size=resources.get("shmSize"),
        job_tier=job.get("queueSettings", {}).get("jobTier"),
        distribution=distribution
        and TensorFlowDistribution(worker_count=distribution["workerCount"]),
        timeout=limits and int(limits["timeout"].strip("PTS")),
        identity=identity and ManagedIdentityConfiguration(client_id=identity.get("clientId")),
    )


def _summary_from(job: Any) -> JobSummary:
    created = job.creation_context and job.creation_context.created_at
    state = getattr(job.status, "value", job.status)
    limit = job.limits and job.limits.timeout
    return JobSummary(job.name, state, created.timestamp() if created else 0, limit)


def _compute_from(entity: Any) -> Compute:
    is_instance = entity.type == "computeinstance"
    max_nodes = 1 if is_instance else getattr(entity, "max_instances", None)
    return Compute(getattr(entity, "size", None), max_nodes)


def _credential(authority: str | None) -> Any:
    try:
        return DefaultAzureCredential(authority=authority)
    except ValueError as error:
        cause = str(error).rstrip(".")
        raise InputError(f"Azure's sign-in is set up wrongly: {cause}. Fix that setting.") from None


def _unless_missing(call: Callable[[], T]) -> T | None:
    """Return the call's result, or None if Azure answers 404."""
    try:
        return call()
    except ServiceError as refusal:
        if refusal.status == 404:
            return None
        raise


def _send(client: Any, method: str, url: str, headers: dict[str, str] | None = None) -> Any:
    # Ask for a stream. Otherwise azure-core would parse part of a log as if it were whole.
    reply = client.send_request(HttpRequest(method, url, headers=headers), stream=True)
    reply.read()
    reply.raise_for_status()
    return reply


@contextmanager
def _translating_errors(shown: Callable[[str], str], was_signed_in: bool) -> Iterator[None]:
    """Turn Azure's errors into Tunery's. `shown` hides the secrets in their text."""
    try:
        yield
    except (json.JSONDecodeError, JobParsingError):
        raise TransientError("Azure's reply could not be read") from None
    except AzureError as error:
        status = getattr(error, "status_code", None)
        text = shown(_COLOUR.sub("", _error_text(error)))
        quote = " ".join(text.split())[:_MAX_QUOTE_LENGTH].rstrip(".")
        if isinstance(error, MlException):
            raise InputError(f"Azure ML's SDK refuses: {quote}. {_DEFAULT_FIX}") from None
        if isinstance(error, ClientAuthenticationError) and status is None:
            raise _sign_in_error(was_signed_in) from None
        if status is None or status < 400 or status in (408, 429) or status >= 500:
            headers = getattr(getattr(error, "response", None), "headers", None)
            raise TransientError(quote, retry_after(headers)) from None
        raise ServiceError(
            f"Azure refuses: {quote}. {_FIXES.get(status, _DEFAULT_FIX)}", status
        ) from None


def _reject_empty_reply(reply: Any) -> None:
    """Raise a transient error for a reply that lacks its body, which the SDK can't handle."""
    response = reply.http_response
    needs_body = response.status_code < 300 and reply.http_request.method in ("GET", "PUT")
    if needs_body and response.text().strip() in ("", "{}"):
        raise TransientError("Azure's reply was empty")


def _sign_in_error(was_signed_in: bool) -> Exception:
    """Return the error for a failed sign-in. It is transient if an earlier sign-in worked."""
    if was_signed_in:
        # The token service may only be down for a while, which must not end a sweep.
        return OSError("the Azure sign-in could not be renewed. If this lasts, run `az login`")
    return InputError(
        "no Azure credential works here. Run `az login`, or set AZURE_TENANT_ID, AZURE_CLIENT_ID "
        "and AZURE_CLIENT_SECRET to a service principal's."
    )


def _error_text(error: AzureError) -> str:
    if isinstance(error, HttpResponseError) and error.error and error.error.message:
        return str(error.error.message)
    return str(error.message)
