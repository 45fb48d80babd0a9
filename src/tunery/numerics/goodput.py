"""Goodput: the samples that are trained per second, weighted by how much each one teaches.

A larger batch raises the throughput, but each of its samples teaches less. Elastic trials use the
product to choose their replicas and batch size. The model is that of Pollux (Qiao et al., 2021).

`phi` is the gradient noise scale in samples, `m0` the first global batch and `m` the present one.
Trials import this module too, so it uses only the standard library.
"""

from collections.abc import Callable
from typing import NamedTuple

_CANDIDATES = 50
_WORTH_CHANGING = 1.05


def efficiency(phi: float, m0: float, m: float) -> float:
    """Return what a sample teaches in a batch of `m`, as a share of what it does in `m0`."""
    return (phi + m0) / (phi + m)


def gain(phi: float, m0: float, m: float) -> float:
    """Return how many updates of `m0` one of `m` is worth. It also scales the learning rate."""
    return efficiency(phi, m0, m) * m / m0


class StepTime(NamedTuple):
    """A model of the seconds that one update takes: computing, and then exchanging gradients.

    Each part has a fixed `_base`, and a `_slope` that is multiplied by a count.
    """

    compute_base: float
    compute_slope: float
    """The time for each sample of a replica's batch."""
    local_base: float = 0.0
    local_slope: float = 0.0
    """The time for each replica after the second, where all are on one node."""
    remote_base: float = 0.0
    remote_slope: float = 0.0
    """The same where the replicas are on several nodes."""
    overlap: float = 1.0
    """At 1 the gradients are exchanged after computing, and at 10 almost wholly during it."""

    def seconds(self, replicas: int, nodes: int, m: float, accumulation: int = 0) -> float:
        """Return the time of an update, with `accumulation` more passes before the exchange."""
        compute = self.compute_base + self.compute_slope * m / replicas / (accumulation + 1)
        if replicas == 1:
            network = 0.0
        elif nodes == 1:
            network = self.local_base + self.local_slope * (replicas - 2)
        else:
            network = self.remote_base + self.remote_slope * (replicas - 2)
        last: float = (compute**self.overlap + network**self.overlap) ** (1 / self.overlap)
        return accumulation * compute + last


class Layout(NamedTuple):
    """How a trial runs: its replicas, their nodes and its batch size."""

    replicas: int
    nodes: int
    """2 stands for several."""
    batch: float = 1.0
    """The global batch, as a multiple of the first one."""

    def under(self, model: StepTime) -> float:
        """Return the time for a fixed number of samples. The model's unit is the first batch."""
        return model.seconds(self.replicas, self.nodes, self.batch) / self.batch


class Comparison(NamedTuple):
    """How a trial's step time differed between two layouts, over about so many `steps`."""

    before: Layout
    after: Layout
    log_ratio: float
    steps: float


def goodput(phi: float, m0: float, m: float, seconds: float) -> float:
    """Return the useful samples per second, where an update of `m` takes `seconds`."""
    return m / seconds * efficiency(phi, m0, m)


def best_batch(phi: float, m0: int, m: int, most: int, seconds: Callable[[int], float]) -> int:
    """Return the batch from `m0` to `most` with the best goodput, or `m` if that is within 5%.

    `seconds` gives the time of an update with a global batch.
    """

    def worth(batch: int) -> float:
        return goodput(phi, m0, batch, seconds(batch))

    ratio = max(most, m0) / m0
    candidates = {round(m0 * ratio ** (index / (_CANDIDATES - 1))) for index in range(_CANDIDATES)}
    best = max(sorted(candidates), key=worth)
    return m if m0 <= m <= most and worth(best) <= _WORTH_CHANGING * worth(m) else best
