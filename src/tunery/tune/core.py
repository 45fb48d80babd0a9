"""Provides the few calls of Ray's core that a tuning program makes, such as `ray.init`.

No Ray is started. `init` only notes where trials are to run, and within which limits.
"""

import os
import sys
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from typing import Any

from tunery.executors.local.machine import capacity
from tunery.model.errors import not_installed
from tunery.tune import _aliases
from tunery.tune._refusals import UsageError, not_supported, refuse_others
from tunery.worker.sharing import share

__all__ = [
    "ObjectRef",
    "available_resources",
    "cluster_resources",
    "get",
    "get_gpu_ids",
    "init",
    "is_initialized",
    "put",
    "shutdown",
]

_HARMLESS = """
    configure_logging dashboard_host dashboard_port ignore_reinit_error include_dashboard local_mode
    log_to_driver logging_config logging_format logging_level namespace object_store_memory
    object_spilling_directory _memory _metrics_export_port _node_ip_address _plasma_directory
    _redis_password _redis_username _system_config _temp_dir
"""
"""The arguments of `init` that concern only Ray's own processes and display."""


@dataclass
class Cluster:
    """What `init` was given."""

    address: str | None = None
    limits: dict[str, float] = field(default_factory=dict)
    """The amounts that all running trials together may use, by Ray's names."""
    runtime_env: dict[str, Any] = field(default_factory=dict)
    dashboard_url: None = None

    @property
    def address_info(self) -> dict[str, str | None]:
        return {"address": self.address, "webui_url": None}

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *error: object) -> None:
        shutdown()


_cluster: Cluster | None = None


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    resources: dict[str, float] | None = None,
    runtime_env: dict[str, Any] | None = None,
    **others: Any,
) -> Cluster:
    """Limit the resources that trials use. With an `address`, run them on that Ray cluster."""
    global _cluster
    refuse_others("ray.init", others, _HARMLESS)
    if _cluster is not None:
        if others.get("ignore_reinit_error"):
            return _cluster
        raise RuntimeError("ray.init was called twice. Call ray.shutdown() in between.")
    address = address or os.environ.get("RAY_ADDRESS") or None
    address = None if address == "local" else address
    if address and PathFinder.find_spec("ray", sys.path) is None:
        raise not_installed(f"The address {address!r} is that of a Ray cluster, and Ray", "ray")
    runtime_env = dict(runtime_env or {})
    if not address:
        # These say which code to send to other machines. On this one, trials import it in place.
        refuse_others(
            "`runtime_env` without an address", runtime_env, "env_vars working_dir excludes"
        )
    amounts = {"CPU": num_cpus, "GPU": num_gpus, **(resources or {})}
    _cluster = Cluster(address, {k: v for k, v in amounts.items() if v is not None}, runtime_env)
    return _cluster


def current_cluster() -> Cluster:
    """Return what `init` was given. If it was not called, call it, as Ray Tune does."""
    real = None if _aliases.are_installed() else sys.modules.get("ray")
    if real and getattr(real, "is_initialized", bool)():
        print(
            "The real Ray was imported first, so what its `ray.init` was given does not apply to "
            "these trials. To make it apply, make `import tunery.ray` the program's first line.",
            file=sys.stderr,
        )
    return _cluster or init()


def shutdown() -> None:
    """Forget what `init` was given."""
    global _cluster
    _cluster = None


def is_initialized() -> bool:
    return _cluster is not None


def cluster_resources() -> dict[str, float]:
    """Return the resources of this machine, or the limits that `init` was given."""
    cluster, machine = _cluster or Cluster(), capacity()
    if cluster.address:
        raise UsageError(not_supported("asking a cluster for its resources"))
    amounts = {"CPU": machine.cpus, "GPU": len(machine.devices), "memory": machine.memory}
    return {name: float(amount) for name, amount in (amounts | cluster.limits).items() if amount}


available_resources = cluster_resources


def get_gpu_ids() -> list[int | str]:
    """Return the GPUs that this trial was given."""
    names = filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return [int(name) if name.isdecimal() else name for name in names]


class ObjectRef:
    """A handle to data that is sent once to each machine, as `put` returns it."""

    def __init__(self, value: Any) -> None:
        self._shared = share(value)

    def get(self) -> Any:
        return self._shared.get()


def put(value: Any) -> ObjectRef:
    """Wrap large data, so that trials share it."""
    return ObjectRef(value)


def get(references: ObjectRef | list[ObjectRef], *, timeout: float | None = None) -> Any:
    """Return the data behind a handle from `put`, or behind each of a list of them."""
    return [get(each) for each in references] if isinstance(references, list) else references.get()
