"""How much a candidate promises, from a forecast of its losses. Higher is better."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

Array = NDArray[np.float64]

_DIRECTIONS = 16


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
