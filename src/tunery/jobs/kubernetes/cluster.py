"""Calls to one namespace of one cluster, with failures sorted into the passing and the lasting."""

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
from tunery.storage.retrying import TransientError, retry, retry_after

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ClusterConnection(NamedTuple):
    client: Any
    """The SDK's `DynamicClient`, which takes and gives plain JSON."""
    server: str
    context: str | None
    namespace: str


def connect(kubeconfig: str | None, context: str | None) -> ClusterConnection:
    """It reads files, and may run the kubeconfig's login command. The cluster isn't asked."""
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
    from kubernetes.config import kube_config

    try:
        merged = kube_config.KubeConfigMerger(files).config
        contexts = {each["name"]: each["context"].value for each in merged.value["contexts"]}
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
    from kubernetes import config

    try:
        config.load_incluster_config(settings)
        return _OWN_NAMESPACE.read_text().strip()
    except (config.ConfigException, OSError):
        raise InputError(
            "this pod has no service account's token, and no kubeconfig. Set its "
            "`automountServiceAccountToken` to true."
        ) from None


PAGE = 500
_TIMEOUTS = (5, 40)
"""Seconds to connect, and to wait for an answer."""


class KubernetesError(OSError):
    """The cluster understood, and said no."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ClusterClient:
    """Making one contacts nothing."""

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
        """With all that it owns. Left to itself, a Job would leave its pods running."""
        try:
            self._call("DELETE", self._path(resource, name), {"propagationPolicy": "Background"})
        except KubernetesError as refusal:
            if refusal.status != 404:
                raise

    def log(self, pod: str, query: Mapping[str, str]) -> str:
        """It is tried once, since the pod's node may be gone for good."""
        return self._once("GET", self._path("pods", pod, "log"), query).decode(errors="replace")

    def allows(self, verb: str, resource: str) -> bool:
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
            # The user may switch to another while the sweep runs.
            self.context = self._connection.context
            self._namespace = self._namespace or self._connection.namespace
        return self._connection

    def _call(self, method: str, path: str, query: Mapping[str, str], body: Json = None) -> Json:
        answer = retry(lambda: self._once(method, path, query, body))
        try:
            return json.loads(answer)
        except ValueError:
            raise OSError(f"{self} does not answer as Kubernetes does") from None

    def _once(self, method: str, path: str, query: Mapping[str, str], body: Json = None) -> bytes:
        client = self._connected().client
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        options = {"query_params": [*query.items()], "_request_timeout": _TIMEOUTS}
        try:
            answer: bytes = client.request(method, path, body, serialize=False, **options).data
        except ApiException as error:
            raise self._translate_error(error) from None
        except HTTPError as error:
            # One that has never answered is more likely wrong than away, and is told at once.
            kind = TransientError if self._has_answered else OSError
            raise kind(f"{self} does not answer: {_innermost(error)}") from None
        self._has_answered = True
        return answer

    def _translate_error(self, error: Any) -> Exception:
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


def _innermost(error: BaseException) -> str:
    while cause := error.__cause__:
        error = cause
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


_EXCEEDED = re.compile(r"exceeded quota: \S+, requested: (\S+), used: \S+, limited: (\S+)")


def is_quota_only_in_use(refusal: str, count: int = 1) -> bool:
    """Whether `count` objects like the one refused would be let in once others have ended."""
    from kubernetes.utils import parse_quantity

    if not (match := _EXCEEDED.search(refusal)):
        return "status unknown for quota" in refusal
    requested, limited = (dict(re.findall(r"([^,=]+)=([^,]+)", each)) for each in match.groups())
    return all(
        parse_quantity(amount) * count <= parse_quantity(limited[name])
        for name, amount in requested.items()
    )
