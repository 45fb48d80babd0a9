"""Fitting how a step's time depends on its replicas, their nodes and its batch."""

import math
from collections.abc import Iterable, Sequence

from scipy.optimize import least_squares

from tunery.numerics.goodput import Comparison, StepTime

# One replica's step is about 1. What has not been tried is taken to be cheap, and so gets tried.
OPTIMISTIC_PRIOR = StepTime(0.02, 1.0, 0.01, 0.001, 0.03, 0.002, 1.1)
_NOISE = 0.05
"""Of the logarithm of one step's time."""
_MISFIT = 0.02
"""What remains however many steps are timed."""
_BOUND = 20.0


def fit_step_time(comparisons: Sequence[Comparison], prior: StepTime, spread: float) -> StepTime:
    """The least squared log error, with each parameter's logarithm about `spread` from the prior's.

    Comparisons have no unit, so neither has the result: only its ratios mean anything.
    """
    if not comparisons:
        return prior
    centre = _encode(prior)
    weights = [1 / math.sqrt(_NOISE**2 / each.steps + _MISFIT**2) for each in comparisons]

    def residuals(point: Sequence[float]) -> list[float]:
        model = _decode(point)
        errors = (
            weight * (math.log(after.under(model) / before.under(model)) - log_ratio)
            for (before, after, log_ratio, _), weight in zip(comparisons, weights, strict=True)
        )
        return [*errors, *((at - mean) / spread for at, mean in zip(point, centre, strict=True))]

    return _decode(least_squares(residuals, centre, method="lm", ftol=1e-3).x)


def _encode(model: StepTime) -> list[float]:
    """Several nodes cost what one does, and more. The overlap stays between 1 and 10."""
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
