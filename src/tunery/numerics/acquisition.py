"""How much a candidate promises, from a forecast of its losses. Higher is better."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

Array = NDArray[np.float64]

_TRUSTED_SHARE = 0.75
_POOR_SPAN = 0.5
_DIRECTIONS = 16


def tamed(losses: Array) -> Array:
    """With a variance of 1. The better ones keep their gaps, and the rest only their order.

    So a diverged or failed run can't distort a fit, and a tiny gain still looks tiny.
    """
    finite = losses[np.isfinite(losses)]
    limit = np.quantile(finite, _TRUSTED_SHARE, method="lower") if len(finite) else -math.inf
    is_poor, scaled = losses > limit, np.zeros(len(losses))
    # In halves, since the gap between two huge losses could overflow.
    if len(finite) and (span := limit / 2 - finite.min() / 2):
        scaled[~is_poor] = (losses[~is_poor] / 2 - limit / 2) / span
    _, places, counts = np.unique(losses[is_poor], return_inverse=True, return_counts=True)
    scaled[is_poor] = _POOR_SPAN * (np.cumsum(counts) - counts / 2)[places] / len(places)
    result: Array = (scaled - scaled.mean()) / (scaled.std() or 1)
    return result


def expected_improvement(mean: Array, deviation: Array, best: float) -> Array:
    gap = (best - mean) / deviation
    gain = gap * ndtr(gap) + np.exp(-(gap**2) / 2) / math.sqrt(math.tau)
    # Where no gain is left to tell candidates apart, the nearest miss wins.
    result: Array = np.log(deviation * np.maximum(gain, 1e-200)) + 1e-6 * gap
    return result


class FrontGain:
    """About how much hypervolume a point would add to the front of `losses`.

    It compares how far each reaches from the worst corner, along random directions (Golovin and
    Zhang, 2020), which takes no longer for many objectives than for two.
    """

    def __init__(self, losses: Array, rng: np.random.Generator) -> None:
        self._corner = losses.max(axis=0) + 0.1
        directions = np.abs(rng.normal(size=(_DIRECTIONS, losses.shape[1]))) + 1e-9
        self._directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        self._front = self._reach(losses).max(axis=0)

    def __call__(self, losses: Array) -> Array:
        gains = self._reach(losses) - self._front
        # Where none would add anything, the nearest miss wins.
        result: Array = np.maximum(gains, 0).mean(axis=1) + 1e-3 * gains.max(axis=1)
        return result

    def _reach(self, losses: Array) -> Array:
        reach: Array = ((self._corner - losses)[:, None, :] / self._directions).min(axis=2)
        return reach
