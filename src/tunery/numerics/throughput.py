"""Fits the model of a step's time in `goodput.py` to the timings of an elastic trial."""

import math
from collections.abc import Iterable, Sequence

from scipy.optimize import least_squares

from tunery.numerics.goodput import Comparison, StepTime

# One replica's step is about 1. What has not been tried is taken to be cheap, and so gets tried.
OPTIMISTIC_PRIOR = StepTime(0.02, 1.0, 0.01, 0.001, 0.03, 0.002, 1.1)
_NOISE = 0.05
"""The standard deviation of the logarithm of one step's time."""
_MISFIT = 0.02
"""The error that remains however many steps are timed."""
_BOUND = 20.0
"""The limit on the size of each parameter's logarithm."""


def fit_step_time(comparisons: Sequence[Comparison], prior: StepTime, spread: float) -> StepTime:
    """Return the model with the least squared log error on the comparisons.

    Each parameter's logarithm is expected to be about `spread` from the prior's. Comparisons have
    no unit, so neither has the result. Only its ratios mean anything.
    """
    if not comparisons:
        return prior
    centre = _encode(prior)
    weights = [
        1 / math.sqrt(_NOISE**2 / comparison.steps + _MISFIT**2) for comparison in comparisons
    ]

    def residuals(point: Sequence[float]) -> list[float]:
        model = _decode(point)
        errors = (
            weight * (math.log(after.under(model) / before.under(model)) - log_ratio)
            for (before, after, log_ratio, _), weight in zip(comparisons, weights, strict=True)
        )
        return [*errors, *((at - mean) / spread for at, mean in zip(point, centre, strict=True))]

    return _decode(least_squares(residuals, centre, method="lm", ftol=1e-3).x)


def _encode(model: StepTime) -> list[float]:
    """Return the model as unbounded numbers for the optimizer. `_decode` converts them back.

    With any such numbers, several nodes cost more than one, and the overlap is between 1 and 10.
    """
    positive = (
        model.compute_base,
        model.local_base,
        model.local_slope,
        model.remote_base - model.local_base,
        model.remote_slope - model.local_slope,
        (model.overlap - 1) / (10 - model.overlap),
    )
    return [math.log(max(value, math.exp(-_BOUND))) for value in positive]


def _decode(point: Iterable[float]) -> StepTime:
    compute, base, slope, further_base, further_slope, odds = (
        math.exp(min(max(value, -_BOUND), _BOUND)) for value in point
    )
    overlap = 1 + 9 * odds / (1 + odds)
    return StepTime(compute, 1.0, base, slope, base + further_base, slope + further_slope, overlap)
