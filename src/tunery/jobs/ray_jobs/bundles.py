"""A request in Ray's terms, and whether some nodes could meet it."""

import math
from collections.abc import Mapping, Sequence

from tunery.model.resources import Request
from tunery.model.units import counted, format_size

Amounts = Mapping[str, float]

OWN_RESOURCES = {"CPU": "cpus", "GPU": "gpus", "memory": "memory", "TPU": "tpus"}


def bundle_for(shape: Request, custom: Amounts) -> dict[str, float]:
    own = {name: getattr(shape, kind) for name, kind in OWN_RESOURCES.items()}
    return {name: float(amount) for name, amount in {**own, **custom}.items() if amount}


def describe(bundle: Amounts, replicas: int = 1) -> str:
    each = " and ".join(_amount(name, amount) for name, amount in bundle.items())
    return each if replicas == 1 else f"{replicas} replicas of {each}"


def why_unschedulable(
    bundle: Amounts, replicas: int, nodes: Sequence[Amounts], asker: str = "a trial"
) -> str | None:
    """Why these nodes could not meet the request even if they were idle, if so."""
    if not (nodes := [node for node in nodes if node.get("CPU")]):
        return f"{asker} asks for {describe(bundle, replicas)}, and no Ray node has a CPU"
    for name, amount in bundle.items():
        if amount > (maximum := max(node.get(name, 0) for node in nodes)):
            has = format_size(maximum) if name == "memory" else f"{maximum:g}"
            return f"{asker} asks for {_amount(name, amount)}, and the largest Ray node has {has}"
    places = sum(_places(bundle, node) for node in nodes)
    if places >= replicas:
        return None
    there = f"the Ray cluster has room for {places}" if places else "no one Ray node has all that"
    return f"{asker} asks for {describe(bundle, replicas)}, and {there}"


def _places(bundle: Amounts, node: Amounts) -> int:
    def count(name: str, amount: float) -> int:
        has = node.get(name, 0)
        if name == "GPU" and amount < 1:  # A share lies within one device.
            return int(has) * math.floor(1 / amount + 1e-6)
        return math.floor(has / amount + 1e-6)

    return min(count(name, amount) for name, amount in bundle.items())


def _amount(name: str, amount: float) -> str:
    if name == "memory":
        return f"{format_size(amount)} of memory"
    return counted(amount, name) if name in OWN_RESOURCES else f"{amount:g} of {name!r}"
