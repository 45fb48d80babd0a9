"""The formulas with which the default scheduler rates a trial: expected improvement per cost.

A gap is how far a trial's forecast is behind the value to beat, on the forecasts' standard scale.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

_LEAST_COST = 0.005
"""The least that a stage costs, in trainings."""
_FAR_BEHIND = 4
"""The standard deviations beyond which the expected improvement is approximated."""


class Stage(NamedTuple):
    """The training between two rungs."""

    cost: float
    """The cost in trainings."""
    variance: float
    """The variance of the change that the stage makes to the forecast."""


def chance_of(limit: float) -> float:
    """Return the probability that a standard normal value is below `limit`."""
    return math.erfc(-limit / math.sqrt(2)) / 2


def log_improvement(gap: float, variance: float) -> float:
    """Return the log of the expected improvement, for a forecast that is `gap` behind the best."""
    deviation = math.sqrt(variance + 1e-6)
    behind = gap / deviation
    log_density = -(behind**2) / 2 - math.log(math.tau) / 2
    if behind > _FAR_BEHIND:  # The exact form would cancel to zero.
        return math.log(deviation / behind**2) + log_density
    return math.log(deviation * (math.exp(log_density) - behind * chance_of(-behind)))


def rate(gap: float, stages: Sequence[Stage]) -> float:
    """Return the log of the expected improvement for each training of expected cost.

    A trial pays for a later stage only if it looks no less promising then than it does now. That
    makes this close to its Gittins index.
    """
    variance = sum(stage.variance for stage in stages) + 1e-6
    cost, chance, revealed = 0.0, 1.0, 1e-9
    for stage in stages:
        cost += chance * max(stage.cost, _LEAST_COST)
        revealed += stage.variance
        allowed = gap * math.sqrt(max(1 - revealed / variance, 0))
        chance = min(chance, chance_of((allowed - gap) / math.sqrt(revealed)))
    return log_improvement(gap, variance) - math.log(cost)
