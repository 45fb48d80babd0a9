"""Converting a resource request to a Ray bundle, and checking that a cluster can hold it.

A bundle is Ray's term for the resources that one replica reserves. Ray jobs and the Ray executor
both use this module.
"""

import math
from collections.abc import Mapping, Sequence

from tunery.model.resources import Request
from tunery.model.units import counted, format_size

Amounts = Mapping[str, float]
"""The amount of each resource, by Ray's name for it. Memory is in bytes."""

OWN_RESOURCES = {"CPU": "cpus", "GPU": "gpus", "memory": "memory", "TPU": "tpus"}
"""Ray's built-in resources, each with the field of `Request` that asks for it."""


def bundle_for(shape: Request, custom: Amounts) -> dict[str, float]:
    """Return the bundle for one replica, including the user's custom Ray resources."""
    built_in = {name: getattr(shape, kind) for name, kind in OWN_RESOURCES.items()}
    return {name: float(amount) for name, amount in {**built_in, **custom}.items() if amount}


def describe(bundle: Amounts, replicas: int = 1) -> str:
    """Put a bundle into words, such as "2 replicas of 4 CPUs and 1 GPU"."""
    amounts = " and ".join(_describe_amount(name, amount) for name, amount in bundle.items())
    return amounts if replicas == 1 else f"{replicas} replicas of {amounts}"


def why_unschedulable(
    bundle: Amounts, replicas: int, nodes: Sequence[Amounts], asker: str = "a trial"
) -> str | None:
    """Return why the nodes could not hold the replicas even when idle, or None if they could."""
    if not (nodes := [node for node in nodes if node.get("CPU")]):
        return f"{asker} asks for {describe(bundle, replicas)}, and no Ray node has a CPU"
    for name, amount in bundle.items():
        if amount > (maximum := max(node.get(name, 0) for node in nodes)):
            largest = format_size(maximum) if name == "memory" else f"{maximum:g}"
            wanted = _describe_amount(name, amount)
            return f"{asker} asks for {wanted}, and the largest Ray node has {largest}"
    capacity = sum(_count_fitting(bundle, node) for node in nodes)
    if capacity >= replicas:
        return None
    shortage = (
        f"the Ray cluster has room for {capacity}" if capacity else "no one Ray node has all that"
    )
    return f"{asker} asks for {describe(bundle, replicas)}, and {shortage}"


def _count_fitting(bundle: Amounts, node: Amounts) -> int:
    """Return how many copies of the bundle fit on an idle node."""

    def count(name: str, amount: float) -> int:
        available = node.get(name, 0)
        if name == "GPU" and amount < 1:  # A fraction of a GPU can't span two devices.
            return int(available) * math.floor(1 / amount + 1e-6)
        return math.floor(available / amount + 1e-6)

    return min(count(name, amount) for name, amount in bundle.items())


def _describe_amount(name: str, amount: float) -> str:
    if name == "memory":
        return f"{format_size(amount)} of memory"
    return counted(amount, name) if name in OWN_RESOURCES else f"{amount:g} of {name!r}"
