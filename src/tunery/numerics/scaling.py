"""Puts losses on scales that a diverged or failed run can't distort, before a model is fitted."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_TRUSTED_SHARE = 0.75
"""The share of the finite losses, best first, whose gaps are kept."""
_POOR_SPAN = 0.5
"""The span that the other losses are spread over, as a share of the span of the better ones."""


def robust_scaled(losses: Array) -> Array:
    """Scale losses to a variance of 1. The better ones keep their gaps, and the rest their order.

    So a diverged or failed run can't distort a fit, and a tiny gain still looks tiny.
    """
    finite = np.sort(losses[np.isfinite(losses)])
    limit = finite[int(_TRUSTED_SHARE * (len(finite) - 1))] if len(finite) else -math.inf
    is_poor, scaled = losses > limit, np.zeros(len(losses))
    # In halves, since the gap between two huge losses could overflow.
    if len(finite) and (span := limit / 2 - finite[0] / 2):
        scaled[~is_poor] = (losses[~is_poor] / 2 - limit / 2) / span
    poor = losses[is_poor]
    scaled[is_poor] = _POOR_SPAN * _doubled_ranks(poor) / 2 / len(poor)
    result: Array = (scaled - scaled.mean()) / (scaled.std() or 1)
    return result


def normal_scores(losses: Array) -> Array:
    """Replace each loss with the standard normal value of the same rank. Ties stay tied."""
    return standardized(_normal_quantiles(len(losses))[_doubled_ranks(losses) - 1])


def standardized(values: Array) -> Array:
    """Shift and scale values to a mean of 0 and a sample variance of 1, if any of them differ."""
    centred = values - values.sum() / len(values)
    spread = math.sqrt(centred @ centred / max(len(values) - 1, 1))
    return centred / spread if spread > 1e-9 else np.zeros(len(values))


def _doubled_ranks(values: Array) -> NDArray[np.intp]:
    """Return 1, 3, 5 and so on in the order of the values. Equal ones get their mean."""
    ordered = np.sort(values)
    return ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")


@lru_cache(maxsize=512)
def _normal_quantiles(count: int) -> Array:
    return np.array([NormalDist().inv_cdf(rank / (2 * count)) for rank in range(1, 2 * count)])
