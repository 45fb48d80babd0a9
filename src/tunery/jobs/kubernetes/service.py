"""The Kubernetes job service, which runs each job as a Kubernetes Job.

This file also has the checks before a submission, and the reading of pods' logs.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from typing import Any, ClassVar, NamedTuple

from tunery.jobs.containers import ContainerService
from tunery.jobs.kubernetes import entrypoint, manifests
from tunery.jobs.kubernetes.cluster import ClusterClient, KubernetesError, is_quota_only_in_use
from tunery.jobs.kubernetes.manifests import Manifests, check_patch, patched
from tunery.jobs.kubernetes.states import PendingExplainer, status_of
from tunery.jobs.service import Job, JobStatus, seconds_of
from tunery.model.errors import InputError, under
from tunery.model.values import Json

_LOG_TAIL_LINES = 1000
_SPOT_GRACE = 15
"""The seconds that GKE leaves the pods of a Spot node that it takes back."""

_REQUIRED_PERMISSIONS = [
    *((verb, "jobs") for verb in ("create", "get", "list", "delete")),
    ("list", "pods"),
    ("get", "pods/log"),
    ("list", "events"),
]
_FIXES = {
    "quota": "Ask for less, or have the quota raised: `kubectl describe quota` shows it.",
    "must specify": "Give that in `resources`, or under the container in `pod`.",
    "serviceaccount": "Check `service_account`: `kubectl get serviceaccounts` lists them.",
    "podsecurity": "Give that `securityContext` in `pod`.",
    "unknown field": "Check `pod` and `tolerations` against `kubectl explain pod.spec`.",
}
"""Advice for a refusal, by words in its message. The last match wins."""


class LogPosition(NamedTuple):
    """How far a pod's log has been read.

    A log can only be requested from a whole second on. So this holds that second, and the number of
    lines from it on that were already read.
    """

    second: str = ""
    lines: int = 0


Cursor = dict[str, LogPosition]
"""The position in each pod's log, by the pod's name."""


@dataclass(kw_only=True)
class Kubernetes(ContainerService):
    """A `JobService` for a Kubernetes cluster. docs/kubernetes.md describes its arguments."""

    title: ClassVar[str] = "Kubernetes"

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    service_account: str | None = None
    pull_secrets: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=dict)
    node_selector: dict[str, str | None] = field(default_factory=dict)
    tolerations: list[dict[str, str | int]] = field(default_factory=list)
    pod: dict[str, Any] = field(default_factory=dict)
    notice: str | float | None = None
    start_timeout: str | float = 300
    keep: str | float = "3d"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._start_timeout = seconds_of(self, "start_timeout")
        self._keep = seconds_of(self, "keep")
        for key, kind, names in (
            ("namespace", "Namespace", [self.namespace] if self.namespace else []),
            ("pull_secrets", "Secret", self.pull_secrets),
            ("secrets", "Secret", self.secrets),
        ):
            with under(key):
                for name in names:
                    manifests.check_name(name, kind)
        with under("node_selector"):
            manifests.check_labels(self.node_selector)
        with under("pod"):
            check_patch(self.pod)
        self._cluster = ClusterClient(self.kubeconfig, self.context, self.namespace)
        self._active: dict[str, set[str]] = defaultdict(set)
        """The jobs last seen unfinished, by group. One that vanishes was deleted."""
        self._awaited_at: dict[str, float] = {}

    @property
    def default_notice(self) -> float:
        return _SPOT_GRACE - entrypoint.MARGIN if self.spot else super().default_notice

    def request(self, job: Job) -> Json:
        return self._manifests(job).shown()

    def warnings(self, job: Job) -> list[str]:
        labels = self._manifests(job).pod["spec"].get("nodeSelector", {})
        return [
            f"Only nodes labelled {key}={value} will do, as on GKE. On another cluster, set that "
            "key to null in `node_selector`."
            for key, value in labels.items()
            if key.startswith(manifests.GKE) and key not in self.node_selector
        ]

    def check(self, job: Job) -> None:
        objects, cluster = self._manifests(job), self._cluster
        _check_permissions(cluster, objects)
        _dry_run_all(cluster, objects)
        # A later process must find the jobs, whichever context is current by then.
        self.context, self.namespace = cluster.context, cluster.namespace
        for key in ("secrets", "pull_secrets"):
            for name in _missing_secrets(cluster, getattr(self, key)):
                raise InputError(
                    f"the namespace {cluster.namespace} has no Secret {name}. Make it with "
                    "`kubectl create secret`.",
                    (key,),
                )

    def submit(self, job: Job) -> str:
        """Create the job's objects, and return its name.

        The Job is created first, so that its Secret always has an owner. Its pod waits for the
        Secret.
        """
        objects = self._manifests(job)
        new = self._create(objects.job)
        uid = (new or self._cluster.get("jobs", job.name))["metadata"]["uid"]
        owners = [{"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": uid}]
        try:
            for manifest in objects.owned:
                self._create(patched(manifest, {"metadata": {"ownerReferences": owners}}))
        except (InputError, OSError):
            if new:
                with suppress(OSError):
                    self._cluster.delete("jobs", job.name)
            raise
        self._active[job.group].add(job.name)
        return job.name

    def statuses(self, group: str) -> list[JobStatus]:
        cluster, selector = self._cluster, f"{manifests.GROUP_LABEL}={group}"
        jobs = cluster.list("jobs", labelSelector=selector)
        jobs.sort(key=lambda job: job["metadata"]["creationTimestamp"])
        pods = defaultdict(list)
        for pod in cluster.list("pods", labelSelector=selector) if jobs else ():
            for owner in pod["metadata"].get("ownerReferences", ()):
                pods[owner["uid"]].append(pod)
        events = cache(lambda reason: cluster.list("events", fieldSelector=f"reason={reason}"))
        explainer = PendingExplainer(events, self._start_timeout, self._awaited_at)
        found = [status_of(job, pods[job["metadata"]["uid"]], explainer) for job in jobs]
        gone = sorted(self._active[group] - {job.name for job in found})
        self._active[group] = {job.name for job in found if not job.has_ended}
        return [JobStatus(name, name, "cancelled", "it was deleted") for name in gone] + found

    def logs(self, job: JobStatus, folder: str | None) -> str:
        return _read_log_tail(self._cluster, job.id)

    def follow(self, job: JobStatus, folder: str | None, cursor: Any = None) -> tuple[str, Any]:
        return _read_new_logs(self._cluster, job.id, cursor or {})

    def cancel(self, jobs: Sequence[JobStatus]) -> None:
        for job in jobs:
            self._cluster.delete("jobs", job.id)

    def _create(self, manifest: Json) -> Json | None:
        """Create the object and return it.

        Return None if it exists, as it does after a reply was lost.
        """
        try:
            return self._cluster.create(manifest)
        except KubernetesError as refusal:
            if refusal.status == 409 and "already exists" in str(refusal):
                return None
            if refusal.status == 409 or is_quota_only_in_use(str(refusal)):
                raise
            raise _explain_refusal(self._cluster, manifest, refusal) from None

    def _manifests(self, job: Job) -> Manifests:
        if job.chief and job.chief != (job.resources, job.machine):
            raise InputError(
                "all the replicas of a Kubernetes job are alike. Give the chief and the workers "
                "the same machine."
            )
        with under("labels"):
            manifests.check_labels(labels := self.labels_of(job))
        labels[manifests.GROUP_LABEL] = job.group
        common = _without_empty({"labels": labels, "annotations": self.annotations})
        metadata = _without_empty({"name": job.name, "namespace": self.namespace, **common})
        annotations = manifests.eviction_annotations(self.spot) | self.annotations
        template = {"metadata": common | {"annotations": annotations}, "spec": self._pod_spec(job)}
        spec = manifests.job_spec(job, template, self.time_limit, self._keep)
        return Manifests(
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec},
            manifests.secret(metadata, self.variables_of(job)),
            manifests.service(metadata, job),
        )

    def _pod_spec(self, job: Job) -> Json:
        if account := job.service_account or self.service_account:
            with under("service_account"):
                manifests.check_name(account, "ServiceAccount")
        container = manifests.container(
            job, self.settings, self.variables_of(job), self.secrets
        ) | {
            "image": self.image_of(job),
            "imagePullPolicy": "Always",  # A tag may have been built anew.
            "resources": manifests.resource_spec(job.resources),
        }
        nodes = manifests.node_selector(job.resources, self.machine_of(job.machine), self.spot)
        spec = {
            "containers": [container],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": math.ceil(self.settings.notice) + entrypoint.MARGIN,
            "serviceAccountName": account,
            "imagePullSecrets": [{"name": name} for name in self.pull_secrets],
            "nodeSelector": patched(nodes, self.node_selector),
            "tolerations": manifests.tolerations(job.resources, self.spot) + self.tolerations,
            "subdomain": manifests.subdomain(job),
        }
        return manifests.with_shared_memory(patched(_without_empty(spec), self.pod))


def _without_empty(fields: dict[str, Json]) -> dict[str, Json]:
    return {key: value for key, value in fields.items() if value}


def _check_permissions(cluster: ClusterClient, manifests: Manifests) -> None:
    needed = _REQUIRED_PERMISSIONS + [
        ("create", f"{owned['kind'].lower()}s") for owned in manifests.owned
    ]
    if missing := [" ".join(action) for action in needed if not cluster.allows(*action)]:
        raise InputError(
            f"in the namespace {cluster.namespace} of {cluster}, you may not "
            f"{', '.join(missing)}. Check `namespace` and `context`, or ask for a Role with that."
        )


def _dry_run_all(cluster: ClusterClient, manifests: Manifests) -> None:
    """Have the cluster validate the job's objects, and its pod if the user may create pods."""
    for manifest in (manifests.job, *manifests.owned):
        _dry_run(cluster, manifest)
    # Quotas, limit ranges, service accounts and security standards are applied to pods, not Jobs.
    if cluster.allows("create", "pods"):
        metadata = manifests.pod["metadata"] | {"name": manifests.job["metadata"]["name"]}
        pod = {"apiVersion": "v1", "kind": "Pod", **manifests.pod, "metadata": metadata}
        _dry_run(cluster, pod, count=manifests.job["spec"].get("parallelism", 1))


def _dry_run(cluster: ClusterClient, manifest: Json, count: int = 1) -> None:
    """Raise if the cluster would refuse `count` such objects even with its quota unused."""
    try:
        cluster.create(manifest, is_dry=True)
    except KubernetesError as refusal:
        if refusal.status != 409 and not is_quota_only_in_use(str(refusal), count):
            raise _explain_refusal(cluster, manifest, refusal) from None


def _missing_secrets(cluster: ClusterClient, names: list[str]) -> Iterator[str]:
    """Yield the names of the Secrets that don't exist.

    A dry run of creating a Secret shows whether it exists, so this needs no permission to read
    Secrets.
    """
    for name in names:
        try:
            secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
            cluster.create(secret, is_dry=True)
        except KubernetesError:
            continue
        yield name


def _explain_refusal(
    cluster: ClusterClient, manifest: Json, refusal: KubernetesError
) -> InputError:
    cause = str(refusal).rstrip(".")
    if refusal.status == 404 and cause.startswith("namespaces"):
        return InputError(
            f"{cluster} has no namespace {cluster.namespace}. `kubectl get namespaces` lists them.",
            ("namespace",),
        )
    fixes = (fix for word, fix in reversed(_FIXES.items()) if word in cause.lower())
    fix = next(fixes, "Check `resources` and the arguments for Kubernetes.")
    return InputError(f"Kubernetes refuses the {manifest['kind']}: {cause}. {fix}")


def _read_log_tail(cluster: ClusterClient, job: str) -> str:
    """Return the end of the log of each of the job's pods."""
    query = {"tailLines": str(_LOG_TAIL_LINES)}
    return "".join(
        _join_with_rank(pod, _log_lines(cluster, pod, query)) for pod in _started_pods(cluster, job)
    )


def _read_new_logs(cluster: ClusterClient, job: str, cursor: Cursor) -> tuple[str, Cursor]:
    """Return the lines that the job's pods logged after `cursor`, and the next cursor."""
    text, cursor = "", dict(cursor)
    for pod in _started_pods(cluster, job):
        name = pod["metadata"]["name"]
        position = cursor.get(name, LogPosition())
        query = {"timestamps": "true"} | ({"sinceTime": position.second} if position.second else {})
        stamped = [
            pair for line in _log_lines(cluster, pod, query) if (pair := _split_timestamp(line))
        ]
        if new := stamped[position.lines :]:
            text += _join_with_rank(pod, [line for _, line in new])
            last = new[-1][0]
            cursor[name] = LogPosition(last, sum(second >= last for second, _ in stamped))
    return text, cursor


def _started_pods(cluster: ClusterClient, job: str) -> list[Json]:
    """Return the job's pods that have started, oldest first."""
    pods = cluster.list("pods", labelSelector=f"{manifests.JOB_LABEL}={job}")
    pods.sort(key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]))
    return [pod for pod in pods if pod["status"].get("phase") != "Pending"]


def _log_lines(cluster: ClusterClient, pod: Json, query: dict[str, str]) -> list[str]:
    """Return the lines of a pod's log, without a running pod's unfinished last line.

    A pod or node that is gone gives no lines and no error, so that the other pods are still read.
    """
    with suppress(OSError):
        text = cluster.log(pod["metadata"]["name"], query | {"container": manifests.CONTAINER})
        *whole, rest = text.split("\n")
        return [*whole, rest] if rest and pod["status"].get("phase") != "Running" else whole
    return []


def _split_timestamp(line: str) -> tuple[str, str] | None:
    """Split a log line into its time, in whole seconds, and its text.

    Return None for a message from the kubelet, as when the container has been removed.
    """
    stamp, _, text = line.partition(" ")
    with suppress(ValueError):
        return f"{datetime.fromisoformat(stamp).astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}", text
    return None


def _join_with_rank(pod: Json, lines: list[str]) -> str:
    """Join the lines, with the replica's rank before each if the job has several replicas."""
    rank = pod["metadata"].get("annotations", {}).get(manifests.RANK_ANNOTATION)
    return "".join(f"{line}\n" if rank is None else f"[{rank}] {line}\n" for line in lines)
