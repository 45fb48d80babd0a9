"""The calls that are made of Azure, each tried again after a passing fault."""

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
from tunery.storage.retrying import TransientError, retry, retry_after


class JobSummary(NamedTuple):
    name: str
    state: str | None
    created: float
    limit: float | None


class Compute(NamedTuple):
    size: str | None
    max_nodes: int | None


def _command_job_from(body: Mapping[str, Json]) -> Any:
    """The SDK takes no REST JSON, so this is the entity from which it makes `body` again."""
    job = body["properties"]
    resources, spread = job["resources"], job.get("distribution")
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
        distribution=spread and TensorFlowDistribution(worker_count=spread["workerCount"]),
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


T = TypeVar("T")

SECONDS_TO_ANSWER = 60.0
# Resource Manager, and where to sign in if that is not azure-identity's default.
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


class AzureClient:
    def __init__(self, place: AzureWorkspace, cloud: str, endpoint: str | None) -> None:
        usual, authority = _CLOUDS[cloud]
        self._location, self._manager = place, (endpoint or usual).rstrip("/")
        credential = _credential(authority)
        where: dict[str, Any] = {"cloud": cloud}
        if endpoint:
            # The SDK keeps the first cloud of each name, so the name is the address.
            where = {"cloud": endpoint, "cloud_metadata": dict.fromkeys(_ENDPOINTS, endpoint)}
        # The SDK's own retries would send a job again without looking for it.
        options = {
            "retry_policy": RetryPolicy.no_retries(),
            "connection_timeout": SECONDS_TO_ANSWER,
            "read_timeout": SECONDS_TO_ANSWER,
        }
        own = {"enable_telemetry": False, "raw_response_hook": _reject_empty_reply}
        self._sdk = MLClient(credential, *place, **own, **where, **options)
        # The SDK has put the name there, and a child process would look it up on the internet.
        os.environ["AZUREML_CURRENT_CLOUD"] = cloud
        bearer = BearerTokenCredentialPolicy(credential, f"{self._manager}/.default")
        self._signed = PipelineClient(self._manager, per_retry_policies=[bearer], **options)
        self._unsigned = PipelineClient(self._manager, **options)
        self._is_signed_in = False
        self._secrets: set[str] = set()
        self._images: set[str] = set()

    def hide(self, secrets: Iterable[str]) -> None:
        self._secrets = self._secrets.union(secrets)

    def shown(self, text: str) -> str:
        """Azure's errors may quote a request, or a log's signed address."""
        return Redactor(self._secrets | secrets_in({"text": text})).text(text)

    def region(self) -> str:
        return str(self._workspace.location)

    def compute(self, name: str) -> Compute | None:
        return self._call_or_none(lambda: _compute_from(self._sdk.compute.get(name)))

    def compute_names(self) -> list[str]:
        return self._call(lambda: [each.name for each in self._sdk.compute.list()])

    def ensure_environment(self, image: str) -> None:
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
        self._create_if_missing(
            lambda: self._sdk.jobs.get(body["name"]),
            lambda: self._sdk.jobs.create_or_update(_command_job_from(body)),
        )

    def job(self, name: str) -> JobSummary | None:
        return self._call_or_none(lambda: _summary_from(self._sdk.jobs.get(name)))

    def tagged(self, key: str) -> list[JobSummary]:
        jobs = self._call(
            lambda: list(self._sdk.jobs.list(tag=key, list_view_type=ListViewType.ALL))
        )
        # The SDK gives None for a job that it can't read.
        return [_summary_from(job) for job in jobs if job and key in (job.tags or ())]

    def cancel(self, name: str) -> None:
        try:
            self._call(lambda: self._sdk.jobs.begin_cancel(name, polling=False))
        except ServiceError:
            if (job := self.job(name)) and not states.status_of(name, job.state).has_ended:
                raise

    def listed(self, path: str, version: str) -> list[Json]:
        """All the pages of a list in Resource Manager, or nothing if it may not be read."""
        items: list[Json] = []
        url = f"{self._manager}{path}?api-version={version}"
        try:
            while url:
                page = self._json(url)
                items += page.get("value") or []
                url = page.get("nextLink")
        except ServiceError:
            return []
        return items

    def details(self, name: str) -> dict[str, Json]:
        """A job's error and log files. The SDK's public calls only print these, and block."""
        url = f"{self._history}/history/v1.0{self._location.id}/runs/{name}/details"
        return self._call_or_none(lambda: _send(self._signed, "GET", url).json()) or {}

    def size(self, url: str) -> int:
        reply = self._call_or_none(lambda: _send(self._unsigned, "HEAD", url))
        return 0 if reply is None else int(reply.headers["Content-Length"])

    def read(self, url: str, start: int, end: int) -> bytes:
        if start >= end:
            return b""
        span = {"Range": f"bytes={start}-{end - 1}"}
        return bytes(self._call(lambda: _send(self._unsigned, "GET", url, span)).content)

    @cached_property
    def _workspace(self) -> Any:
        return self._call(lambda: self._sdk.workspaces.get(self._location.workspace))

    @cached_property
    def _history(self) -> str:
        url = self._workspace.discovery_url
        return str(self._call(lambda: _send(self._unsigned, "GET", url).json())["api"]).rstrip("/")

    def _json(self, url: str) -> Json:
        return self._call(lambda: _send(self._signed, "GET", url).json())

    def _once(self, call: Callable[[], T]) -> T:
        with _translating_errors(self.shown, self._is_signed_in):
            result = call()
        self._is_signed_in = True
        return result

    def _call(self, call: Callable[[], T]) -> T:
        return retry(lambda: self._once(call))

    def _call_or_none(self, call: Callable[[], T]) -> T | None:
        return _unless_missing(lambda: self._call(call))

    def _create_if_missing(self, look: Callable[[], object], make: Callable[[], object]) -> None:
        """Each try looks first, since the one before may have arrived, or be about to."""
        try:
            retry(lambda: _unless_missing(lambda: self._once(look)) or self._once(make))
        except ServiceError:
            if not self._call_or_none(look):
                raise


def _credential(authority: str | None) -> Any:
    try:
        return DefaultAzureCredential(authority=authority)
    except ValueError as error:
        cause = str(error).rstrip(".")
        raise InputError(f"Azure's sign-in is set up wrongly: {cause}. Mend it.") from None


def _unless_missing(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except ServiceError as refusal:
        if refusal.status == 404:
            return None
        raise


def _send(client: Any, method: str, url: str, headers: dict[str, str] | None = None) -> Any:
    # As a stream, or azure-core would parse a part of a log as it would the whole.
    reply = client.send_request(HttpRequest(method, url, headers=headers), stream=True)
    reply.read()
    reply.raise_for_status()
    return reply


_MAX_QUOTE_LENGTH = 600
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_DEFAULT_FIX = "Check `resources` and the arguments for `azureml`."
_FIXES = {
    401: "Run `az login`, with `--tenant` if the subscription is in another tenant.",
    403: "Ask for the role AzureML Data Scientist, and check the workspace's network rules.",
    404: "Check `subscription`, `resource_group` and `workspace`.",
}


@contextmanager
def _translating_errors(shown: Callable[[str], str], was_signed_in: bool) -> Iterator[None]:
    try:
        yield
    except (json.JSONDecodeError, JobParsingError):
        raise TransientError("Azure's reply could not be read") from None
    except AzureError as error:
        status = getattr(error, "status_code", None)
        said = " ".join(shown(_COLOUR.sub("", _error_text(error))).split())[
            :_MAX_QUOTE_LENGTH
        ].rstrip(".")
        if isinstance(error, MlException):
            raise InputError(f"Azure ML's SDK refuses: {said}. {_DEFAULT_FIX}") from None
        if isinstance(error, ClientAuthenticationError) and status is None:
            raise _no_token(was_signed_in) from None
        if status is None or status < 400 or status in (408, 429) or status >= 500:
            headers = getattr(getattr(error, "response", None), "headers", None)
            raise TransientError(said, retry_after(headers)) from None
        raise ServiceError(
            f"Azure refuses: {said}. {_FIXES.get(status, _DEFAULT_FIX)}", status
        ) from None


def _reject_empty_reply(reply: Any) -> None:
    """A hook for replies. The SDK stumbles over one that should have a body and has none."""
    response = reply.http_response
    needs_body = response.status_code < 300 and reply.http_request.method in ("GET", "PUT")
    if needs_body and response.text().strip() in ("", "{}"):
        raise TransientError("Azure's reply was empty")


def _no_token(was_signed_in: bool) -> Exception:
    if was_signed_in:
        # The token service may only be away, which must not end a sweep.
        return OSError("the Azure sign-in could not be renewed. If this lasts, run `az login`")
    return InputError(
        "no Azure credential works here. Run `az login`, or set AZURE_TENANT_ID, AZURE_CLIENT_ID "
        "and AZURE_CLIENT_SECRET to a service principal's."
    )


def _error_text(error: AzureError) -> str:
    if isinstance(error, HttpResponseError) and error.error and error.error.message:
        return str(error.error.message)
    return str(error.message)
