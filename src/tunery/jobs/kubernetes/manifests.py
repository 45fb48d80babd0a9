"""Building and checking the manifests of one job: a Job, and the Secret and Service it owns.

Nothing here contacts the cluster.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tunery.jobs.kubernetes import entrypoint
from tunery.jobs.service import Job, Machine, ServiceSettings
from tunery.jobs.supervision import PEERS
from tunery.model.errors import InputError
from tunery.model.launched_job import RANK
from tunery.model.resources import Request
from tunery.model.secrets import Redactor, secrets_in, shown_variables
from tunery.model.values import Json

_PEER_PORT = 2222
# This limits the pods that fail with no exit status, as when a node rejects them.
_MAX_FAILED_STARTS = 6


GKE = "cloud.google.com/"
"""The prefix of the node labels of Google Kubernetes Engine."""

_GPU, _TPU, _SPOT = "nvidia.com/gpu", "google.com/tpu", f"{GKE}gke-spot"
# GKE's names for accelerators. The rest differ from Vertex AI's only in case and dashes.
_ACCELERATORS = {
    "tpu-v4-pod": "tpu-v4-podslice",
    "tpu-v5-litepod": "tpu-v5-lite-podslice",
    "tpu-v5e": "tpu-v5-lite-podslice",
    "tpu-v6e": "tpu-v6e-slice",
}
# GKE needs a topology for every TPU. On one machine, these have a default by number of chips.
_FLAT_TPUS = ("tpu-v5-lite-podslice", "tpu-v6e-slice")
_TOPOLOGIES = {1: "1x1", 4: "2x2", 8: "2x4"}


_SET_BY_TUNERY = "Tunery decides this. Remove it."
_RESERVED = {
    "spec": "give the pod's spec itself, with keys such as `volumes` and `containers`.",
    "metadata": "give `labels` and `annotations` beside `pod`.",
    "activeDeadlineSeconds": "give `time` beside `pod`.",
    "terminationGracePeriodSeconds": "give `notice` beside `pod`.",
    **dict.fromkeys(("restartPolicy", "hostname", "subdomain"), _SET_BY_TUNERY),
}
"""The keys that the `pod` argument may not have, each with its error message."""


GROUP_LABEL = "tunery/group"
"""The label that a group's Jobs and pods are found by."""
JOB_LABEL = "batch.kubernetes.io/job-name"
RANK_ANNOTATION = "batch.kubernetes.io/job-completion-index"
CONTAINER = "main"
"""The name of the container that runs the job's command."""

_PART = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_NAME = rf"{_PART}(\.{_PART})*"
_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_WORD_RULE = "up to 63 letters, digits, `-`, `_` and `.`, with a letter or a digit at each end"


class Manifests(NamedTuple):
    """The objects of one job. Only variables need a Secret, and only replicas need a Service."""

    job: Json
    secret: Json | None
    service: Json | None

    @property
    def owned(self) -> list[Json]:
        """The objects that the cluster deletes along with the Job."""
        return [manifest for manifest in (self.secret, self.service) if manifest]

    @property
    def pod(self) -> Json:
        """The Job's pod template."""
        return self.job["spec"]["template"]

    def shown(self) -> Json:
        """Return all the objects as one Kubernetes List, with secrets hidden."""
        variables = self.secret["stringData"] if self.secret else {}
        secret = self.secret and self.secret | {"stringData": shown_variables(variables)}
        [container] = self.pod["spec"]["containers"]
        hidden = secrets_in(variables, container["args"]) | secrets_in(_plain_variables(container))
        items = [manifest for manifest in (self.job, secret, self.service) if manifest]
        return Redactor(hidden).value({"apiVersion": "v1", "kind": "List", "items": items})


def container(
    job: Job, settings: ServiceSettings, variables: Mapping[str, str], secrets: Sequence[str]
) -> Json:
    """Return the container's name, command and environment.

    `variables` reach it through the job's Secret, and `secrets` names the user's own Secrets.
    Kubernetes expands `$(VAR)` in a command, so `$` is escaped there. It leaves the values from a
    Secret alone.
    """
    defaults = {"PYTHONUNBUFFERED": "1"}
    if gpus := math.ceil(job.resources.gpus or 0):
        # A container's GPUs count from 0. This spares the image a need for `nvidia-smi`.
        defaults["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    env: list[Json] = [
        {"name": name, "value": value} for name, value in defaults.items() if name not in variables
    ]
    if (replicas := job.resources.replicas) > 1:
        hosts = (f"{job.name}-{rank}.{subdomain(job)}" for rank in range(replicas))
        rank = {"fieldRef": {"fieldPath": f"metadata.annotations['{RANK_ANNOTATION}']"}}
        env += [
            {"name": RANK, "valueFrom": rank},
            {"name": PEERS, "value": ",".join(f"{host}:{_PEER_PORT}" for host in hosts)},
        ]
    command = [*settings.python, "-P", "-m", entrypoint.__name__, f"{settings.notice:g}"]
    sources = [*secrets, job.name] if variables else secrets
    return {
        "name": CONTAINER,
        "command": [word.replace("$", "$$") for word in command],
        "args": [word.replace("$", "$$") for word in job.argv],
        "env": env,
        "envFrom": [{"secretRef": {"name": name}} for name in sources],
    }


def job_spec(job: Job, template: Json, time_limit: float | None, keep: float) -> Json:
    """Return the Job's spec, in which only a disruption can make it replace a pod.

    `time_limit` is in seconds. So is `keep`, the time for which a finished Job is kept.
    """
    on_disruption = "Ignore" if job.is_restartable else "FailJob"
    rules = [
        {
            "action": on_disruption,
            "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
        },
        {
            "action": on_disruption,
            "onExitCodes": _exit_code_rule("In", entrypoint.TERMINATED_STATUS),
        },
        {"action": "FailJob", "onExitCodes": _exit_code_rule("NotIn", 0)},
    ]
    spec = {
        "backoffLimit": _MAX_FAILED_STARTS if job.is_restartable else 0,
        "podFailurePolicy": {"rules": rules},
        "podReplacementPolicy": "Failed",  # Don't replace a pod while it is still saving.
        "ttlSecondsAfterFinished": math.ceil(keep),
        "template": template,
    }
    if time_limit:
        spec["activeDeadlineSeconds"] = math.ceil(time_limit)
    if (replicas := job.resources.replicas) > 1:
        spec |= {"completionMode": "Indexed", "completions": replicas, "parallelism": replicas}
    return spec


def secret(metadata: Json, variables: Mapping[str, str]) -> Json | None:
    """Return the Secret that holds the job's variables, or None if there are none."""
    body = {"metadata": metadata, "immutable": True, "stringData": dict(variables)}
    return {"apiVersion": "v1", "kind": "Secret", **body} if variables else None


def service(metadata: Json, job: Job) -> Json | None:
    """Return the Service that gives each replica a DNS name, or None for a single replica."""
    if not (name := subdomain(job)):
        return None
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {JOB_LABEL: job.name},
        "ports": [{"name": "peers", "port": _PEER_PORT}],
    }
    body = {"metadata": metadata | {"name": name}, "spec": spec}
    return {"apiVersion": "v1", "kind": "Service", **body}


def subdomain(job: Job) -> str | None:
    """Return the name of the job's Service, or None for a single replica.

    It has a prefix because a Service's name must begin with a letter.
    """
    return f"peers-{job.name}" if job.resources.replicas > 1 else None


def _exit_code_rule(operator: str, status: int) -> Json:
    return {"containerName": CONTAINER, "operator": operator, "values": [int(status)]}


def _plain_variables(container: Json) -> dict[str, str]:
    """Return the variables in the container's `env`, where `pod` may have put anything."""
    match container:
        case {"env": [*entries]}:
            named = (entry for entry in entries if isinstance(entry, dict))
            return {str(entry.get("name")): str(entry.get("value", "")) for entry in named}
    return {}


def resource_spec(resources: Request) -> Json:
    """Return the container's requests and limits.

    CPUs get no limit, because that would throttle a trial while other cores are idle.
    """
    limits = {
        "memory": resources.memory,
        _GPU: math.ceil(resources.gpus or 0),
        _TPU: resources.tpus,
    }
    limited = {name: str(amount) for name, amount in limits.items() if amount}
    return {"requests": {"cpu": f"{round(resources.cpus * 1000)}m", **limited}, "limits": limited}


def node_selector(resources: Request, machine: Machine, is_spot: bool) -> dict[str, str]:
    """Return the labels that a node needs for this hardware, as GKE names them."""
    normalized = (machine.accelerator or "").lower().replace("_", "-")
    accelerator = _ACCELERATORS.get(normalized, normalized)
    if accelerator in ("tpu-v2", "tpu-v3"):
        raise InputError(
            f"{machine.accelerator} is a machine of Vertex AI. Name a TPU of the cluster's, such "
            "as TPU_V5_LITEPOD or tpu-v6e-slice, and count its chips.",
            ("accelerator",),
        )
    kind = "tpus" if accelerator.startswith("tpu") else "gpus"
    if accelerator and not getattr(resources, kind):
        raise InputError(
            f"none of {machine.accelerator} is asked for. Set `{kind}` in `resources`.",
            ("accelerator",),
        )
    is_one_machine = accelerator in _FLAT_TPUS and resources.replicas == 1
    topology = machine.topology or (_TOPOLOGIES.get(resources.tpus) if is_one_machine else None)
    labels = {
        "node.kubernetes.io/instance-type": machine.type,
        f"{GKE}gke-tpu-accelerator" if kind == "tpus" else f"{GKE}gke-accelerator": accelerator,
        f"{GKE}gke-tpu-topology": topology,
        _SPOT: "true" if is_spot else None,
    }
    return {key: value for key, value in labels.items() if value}


def tolerations(resources: Request, is_spot: bool) -> list[Json]:
    """Return tolerations for GPU, TPU and spot nodes, which are usually tainted."""
    taints = {_GPU: resources.gpus, _TPU: resources.tpus, _SPOT: is_spot}
    return [
        {"key": key, "operator": "Exists", "effect": "NoSchedule"}
        for key, is_wanted in taints.items()
        if is_wanted
    ]


def eviction_annotations(is_spot: bool) -> dict[str, str]:
    """Return the annotations that keep autoscalers from evicting a pod to save a node."""
    annotations = {"karpenter.sh/do-not-disrupt": "true"}
    if not is_spot:  # GKE Autopilot doesn't allow this one on Spot pods.
        annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "false"
    return annotations


def with_shared_memory(spec: Json) -> Json:
    """Return the pod's spec with a volume at /dev/shm, unless it has its own.

    A container's default of 64 MB is too little for PyTorch's data loaders.
    """
    match spec["containers"]:
        case [{"volumeMounts": [*mounts]}]:
            paths = (str(mount.get("mountPath")) for mount in mounts if isinstance(mount, dict))
            if "/dev/shm" in (path.rstrip("/") for path in paths):
                return spec
    if spec.get("hostIPC"):
        return spec
    volume = {"name": "tunery-shm", "emptyDir": {"medium": "Memory"}}
    mount = {"name": "tunery-shm", "mountPath": "/dev/shm"}
    container = {"name": CONTAINER, "volumeMounts": [mount]}
    return patched(spec, {"volumes": [volume], "containers": [container]})


def check_patch(patch: dict[str, Json]) -> None:
    """Raise if the user's `pod` argument changes something that Tunery controls."""
    for key in patch:
        if key in _RESERVED:
            raise InputError(_RESERVED[key], (key,))
    match patch.get("containers", []):
        case []:
            pass
        case [{"name": name, **container}] if name == CONTAINER:
            for key in ("command", "args", "image"):
                if key in container:
                    raise InputError(_SET_BY_TUNERY, ("containers", 0, key))
        case _:
            raise InputError(
                f"must be a list of one container, with `name: {CONTAINER}`. Put a sidecar in "
                "`initContainers` with `restartPolicy: Always`, so that it ends with the job.",
                ("containers",),
            )


def patched(base: Json, patch: Json) -> Json:
    """Return `base` with `patch` merged into it.

    None removes a key. An item of a list is merged into the item with the same name, or else
    appended.
    """
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {key: patched(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(base, list) and isinstance(patch, list):
        items, names = list(base), [_name(item) for item in base]
        for item in patch:
            if (name := _name(item)) and name in names:
                items[names.index(name)] = patched(items[names.index(name)], item)
            else:
                items.append(item)
        return items
    return patch


def _name(item: Json) -> Json:
    return item.get("name") if isinstance(item, dict) else None


def check_name(name: str, kind: str) -> None:
    """Raise unless `name` is a valid name for a Kubernetes object. `kind` is for the message."""
    if len(name) > 253 or not re.fullmatch(_NAME, name):
        # It may be a NAME=VALUE, whose value is a secret.
        shown = name.partition("=")[0]
        raise InputError(
            f"{shown!r} can't be the name of a Kubernetes {kind}. Give one of small letters, "
            f"digits and `-`, as `kubectl get {kind.lower()}` lists them."
        )


def check_labels(labels: Mapping[str, str | None]) -> None:
    for key, value in labels.items():
        if key == GROUP_LABEL:
            raise InputError("Tunery sets this label. Remove it.", (key,))
        if not re.fullmatch(f"({_NAME}/)?{_WORD}", key):
            raise InputError(f"{key!r} is no label. Give {_WORD_RULE}, after any `domain/`.")
        if value and not re.fullmatch(_WORD, value):
            raise InputError(f"{value!r} is no label's value. Give {_WORD_RULE}.", (key,))
