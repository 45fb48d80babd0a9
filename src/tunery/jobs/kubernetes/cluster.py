"""The client that the Kubernetes service uses to call one namespace of one cluster.

It loads the credentials, retries transient errors, and explains the other errors.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tunery.model.errors import InputError, not_installed, unknown
from tunery.model.values import Json
from tunery.storage.service_calls import TransientError, retry, retry_after

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
"""The file in which a pod finds the name of its namespace."""


PAGE = 500
"""How many objects one request lists."""
_TIMEOUTS = (5, 40)
"""Seconds to connect, and to wait for an answer."""


_QUOTA_EXCEEDED = re.compile(r"exceeded quota: \S+, requested: (\S+), used: \S+, limited: (\S+)")


class ClusterConnection(NamedTuple):
    """The SDK's client for a cluster, and the settings that it was loaded with."""

    client: Any
    """The SDK's `DynamicClient`, which takes and gives plain JSON."""
    server: str
    context: str | None
    namespace: str


class KubernetesError(OSError):
    """A request that the cluster understood and refused. `status` is the HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ClusterClient:
    """A client for the Kubernetes API, limited to one namespace. It connects on first use."""

    def __init__(self, kubeconfig: str | None, context: str | None, namespace: str | None) -> None:
        self._kubeconfig, self.context, self._namespace = kubeconfig, context, namespace
        self._connection: ClusterConnection | None = None
        self._has_answered = False

    @property
    def namespace(self) -> str:
        return self._namespace or self._connected().namespace

    def __str__(self) -> str:
        connection = self._connected()
        return connection.server + (f" (context {self.context})" if self.context else "")

    def create(self, manifest: Json, is_dry: bool = False) -> Json:
        """Create the object and return it. With `is_dry`, the cluster only validates it."""
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if is_dry else {})
        return self._call("POST", self._path(f"{manifest['kind'].lower()}s"), query, manifest)

    def get(self, resource: str, name: str) -> Json:
        return self._call("GET", self._path(resource, name), {})

    def list(self, resource: str, **selectors: str) -> list[Json]:
        items: list[Json] = []
        query = {**selectors, "limit": str(PAGE)}
        while True:
            page = self._call("GET", self._path(resource), query)
            items += page.get("items") or []
            if not (token := page["metadata"].get("continue")):
                return items
            query["continue"] = token

    def delete(self, resource: str, name: str) -> None:
        """Delete the object and all that it owns. A missing object is no error.

        By default, deleting a Job would leave its pods running.
        """
        try:
            self._call("DELETE", self._path(resource, name), {"propagationPolicy": "Background"})
        except KubernetesError as refusal:
            if refusal.status != 404:
                raise

    def log(self, pod: str, query: Mapping[str, str]) -> str:
        """Return the pod's log. This is not retried, because its node may be gone for good."""
        return self._call_once("GET", self._path("pods", pod, "log"), query).decode(
            errors="replace"
        )

    def allows(self, verb: str, resource: str) -> bool:
        """Return True if the user has permission for this action in the namespace."""
        resource, _, subresource = resource.partition("/")
        attributes = {
            "namespace": self.namespace,
            "verb": verb,
            "group": "batch" if resource == "jobs" else "",
            "resource": resource,
            "subresource": subresource,
        }
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = self._call("POST", path, {}, {"spec": {"resourceAttributes": attributes}})
        return bool(review["status"]["allowed"])

    def _path(self, resource: str, *rest: str) -> str:
        api = "/apis/batch/v1" if resource == "jobs" else "/api/v1"
        return "/".join([api, "namespaces", self.namespace, resource, *rest])

    def _connected(self) -> ClusterConnection:
        if self._connection is None:
            self._connection = connect(self._kubeconfig, self.context)
            # Pin the context, because the user may switch to another while the sweep runs.
            self.context = self._connection.context
            self._namespace = self._namespace or self._connection.namespace
        return self._connection

    def _call(self, method: str, path: str, query: Mapping[str, str], body: Json = None) -> Json:
        """Send a request, retry transient errors, and return the reply's JSON."""
        answer = retry(lambda: self._call_once(method, path, query, body))
        try:
            return json.loads(answer)
        except ValueError:
            raise OSError(f"{self} does not answer as Kubernetes does") from None

    def _call_once(
        self, method: str, path: str, query: Mapping[str, str], body: Json = None
    ) -> bytes:
        client = self._connected().client
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        options = {"query_params": [*query.items()], "_request_timeout": _TIMEOUTS}
        try:
            answer: bytes = client.request(method, path, body, serialize=False, **options).data
        except ApiException as error:
            raise self._translate_error(error) from None
        except HTTPError as error:
            # If the cluster has never answered, its address is probably wrong. Don't retry.
            kind = TransientError if self._has_answered else OSError
            raise kind(f"{self} does not answer: {_root_cause_text(error)}") from None
        self._has_answered = True
        return answer

    def _translate_error(self, error: Any) -> Exception:
        """Turn the SDK's `ApiException` into the error to raise."""
        status, message = error.status, str(error.reason).strip()
        with suppress(ValueError, TypeError, KeyError):
            message = json.loads(error.body)["message"]
        if status in (408, 429) or status >= 500:
            return TransientError(
                f"{self} answered {status}: {message}", retry_after(error.headers)
            )
        if status == 401 or '"system:anonymous"' in message:
            cause = f"{self} does not accept your credentials. Log in to it again."
        elif status == 0:
            cause = f"no secure connection to {self} can be made. Renew its kubeconfig: {message}"
        else:
            return KubernetesError(status, message)
        self._connection = None  # The kubeconfig may have been renewed by the next call.
        return OSError(cause) if self._has_answered else InputError(" ".join(cause.split()))


def connect(kubeconfig: str | None, context: str | None) -> ClusterConnection:
    """Load the credentials from a kubeconfig, or from the pod that this process runs in.

    This may run the kubeconfig's login command, but it doesn't contact the cluster.
    """
    if find_spec("kubernetes") is None:
        raise not_installed("the Kubernetes client", "kubernetes")
    from kubernetes import client, dynamic

    settings = client.Configuration()
    files = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    if any(os.path.exists(os.path.expanduser(file)) for file in files.split(os.pathsep)):
        context, namespace = _from_kubeconfig(settings, files, context)
    elif "KUBERNETES_SERVICE_HOST" in os.environ and not (kubeconfig or context):
        namespace = _from_pod(settings)
    else:
        raise InputError(
            f"there is no kubeconfig at {files}. Get one for your cluster, and name it with "
            "`kubeconfig` or KUBECONFIG."
        )
    settings.retries = False
    # Every path is known, so the SDK need not discover the API.
    api = dynamic.DynamicClient(client.ApiClient(settings), discoverer=lambda *_: None)
    return ClusterConnection(api, settings.host, context, namespace)


def _from_kubeconfig(settings: Any, files: str, context: str | None) -> tuple[str, str]:
    """Fill in the SDK's `settings`, and return the context's name and its namespace."""
    from kubernetes.config import kube_config

    try:
        merged = kube_config.KubeConfigMerger(files).config
        contexts = {entry["name"]: entry["context"].value for entry in merged.value["contexts"]}
        if not (name := context or merged.safe_get("current-context")):
            raise InputError(
                f"{files} has no current context. Set `context` to one of: {', '.join(contexts)}."
            )
        if name not in contexts:
            raise InputError(unknown("context", name, contexts), ("context",))
        kube_config.load_kube_config(files, name, settings)
    except InputError:
        raise
    except Exception:
        # The SDK's messages quote the file, keys and all.
        raise InputError(
            f"the kubeconfig {files} is damaged, or names a file that is missing. "
            "`kubectl version` says more."
        ) from None
    return name, contexts[name].get("namespace") or "default"


def _from_pod(settings: Any) -> str:
    """Fill in the SDK's `settings` from this pod's service account, and return its namespace."""
    from kubernetes import config

    try:
        config.load_incluster_config(settings)
        return _OWN_NAMESPACE.read_text().strip()
    except (config.ConfigException, OSError):
        raise InputError(
            "this pod has no service account's token, and no kubeconfig. Set its "
            "`automountServiceAccountToken` to true."
        ) from None


def _root_cause_text(error: BaseException) -> str:
    """Return the message of the error's root cause."""
    while cause := error.__cause__:
        error = cause
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def is_quota_only_in_use(refusal: str, count: int = 1) -> bool:
    """Return True if a refusal is about a quota that is large enough, but is in use.

    In that case, `count` objects like the refused one will be accepted once others have ended.
    """
    from kubernetes.utils import parse_quantity

    if not (match := _QUOTA_EXCEEDED.search(refusal)):
        return "status unknown for quota" in refusal
    requested, limited = (
        dict(re.findall(r"([^,=]+)=([^,]+)", amounts)) for amounts in match.groups()
    )
    return all(
        parse_quantity(amount) * count <= parse_quantity(limited[name])
        for name, amount in requested.items()
    )
