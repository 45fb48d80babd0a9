"""Checks of permissions and quotas, made before a job is submitted to Vertex AI.

Vertex AI has no dry run, so these checks call other APIs. Those may be disabled or closed to the
user. A check then passes, and any problem shows when the job is submitted.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from tunery.jobs.service import ServiceError
from tunery.jobs.vertex.account import QUOTA_FIX, GoogleAccount, call_once
from tunery.jobs.vertex.request import TYPES, WorkerPool
from tunery.model.errors import InputError

_API = "aiplatform.googleapis.com"
_QUOTA_NAMES = {
    "NVIDIA_TESLA_T4": "nvidia_t4_gpus",
    "NVIDIA_TESLA_P4": "nvidia_p4_gpus",
    "NVIDIA_TESLA_P100": "nvidia_p100_gpus",
    "NVIDIA_TESLA_V100": "nvidia_v100_gpus",
    "NVIDIA_TESLA_A100": "nvidia_a100_gpus",
    "NVIDIA_A100_80GB": "nvidia_a100_80gb_gpus",
    "NVIDIA_L4": "nvidia_l4_gpus",
    "NVIDIA_H100_80GB": "nvidia_h100_gpus",
    "NVIDIA_H100_MEGA_80GB": "nvidia_h100_mega_gpus",
    "NVIDIA_H200_141GB": "nvidia_h200_gpus",
    "NVIDIA_B200": "nvidia_b200_gpus",
    "TPU_V2": "tpu_v2",
    "TPU_V3": "tpu_v3",
    "TPU_V5_LITEPOD": "tpu_v5e",
    "TPU_V6E": "tpu_v6e",
}


def require_permissions(account: GoogleAccount, permissions: Sequence[str], role: str) -> None:
    """Raise if the user lacks any of the permissions. The error suggests asking for `role`."""
    project = f"{account.address('cloudresourcemanager')}/v3/projects/{account.project}"
    if missing := _missing_permissions(account, project, permissions):
        raise InputError(
            f"you lack {', '.join(missing)} in project {account.project}. Ask its owner for the "
            f"role {role}."
        )


def require_acting_as(account: GoogleAccount, address: str) -> None:
    """Raise if the user may not run jobs as the service account with this address."""
    resource = f"{account.address('iam')}/v1/projects/-/serviceAccounts/{address}"
    if _missing_permissions(account, resource, ["iam.serviceAccounts.actAs"]):
        raise InputError(
            f"you lack iam.serviceAccounts.actAs on {address}. Check the address, or ask for the "
            "role roles/iam.serviceAccountUser on it.",
            ("service_account",),
        )


def require_quota(
    account: GoogleAccount, region: str, pools: Sequence[WorkerPool], is_spot: bool
) -> None:
    """Raise if a quota is too small for even one job.

    Vertex AI queues a job whose quota is merely in use.
    """
    needs: Counter[str] = Counter()
    for machine, replicas in pools:
        if name := _QUOTA_NAMES.get(machine.accelerator or ""):
            needs[name] += machine.devices * replicas
        if machine.type.startswith("n1-") and (shape := TYPES.get(machine.type)):
            needs["cpus"] += shape.cores * replicas
    for name, need in needs.items():
        metric = f"{_API}/custom_model_training_{'preemptible_' * is_spot}{name}"
        if (limit := _quota_limit(account, metric, region)) is not None and 0 <= limit < need:
            raise InputError(
                f"a job needs {need} of the quota {metric}, and project {account.project} has "
                f"{limit} in {region}. {QUOTA_FIX}"
            )


def _missing_permissions(
    account: GoogleAccount, resource: str, permissions: Sequence[str]
) -> list[str]:
    """Return the permissions that the user is known to lack on the resource."""
    body = {"permissions": list(permissions)}
    if (
        reply := _try_request(account, "POST", f"{resource}:testIamPermissions", json=body)
    ) is None:
        return []
    return [name for name in permissions if name not in reply.get("permissions", ())]


def _quota_limit(account: GoogleAccount, metric: str, region: str) -> int | None:
    """Return the quota's limit in the region, or None if it is unknown.

    A negative limit means unlimited.
    """
    project = f"{account.address('serviceusage')}/v1beta1/projects/{account.project}"
    url = f"{project}/services/{_API}/consumerQuotaMetrics/{quote(metric, safe='')}"
    reply = _try_request(account, "GET", url) or {}
    # A limit of 0 is left out, and one with no region holds for the regions that have none.
    limits = {
        bucket.get("dimensions", {}).get("region"): int(bucket.get("effectiveLimit", 0))
        for limit in reply.get("consumerQuotaLimits", ())
        for bucket in limit.get("quotaBuckets", ())
    }
    return limits.get(region, limits.get(None))


def _try_request(account: GoogleAccount, method: str, url: str, **options: Any) -> Any:
    """Send a request and return the reply's JSON, or None if it fails."""
    try:
        return call_once("check the project", lambda: account.send(method, url, **options))
    except (ServiceError, OSError):
        return None
