"""Gaussian process regression with a Matérn 5/2 kernel, and its acquisition functions.

Inputs are the rows of an array. A column holds numbers in about [0, 1] or, where `is_category`
says so, labels that are either equal or a distance of 1 apart. Outputs should have a variance of
about 1. `kernel` is an array of the kernel's parameters, as logarithms: a length scale for each
column, the variance, and the noise.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dpotrf, dpotri, dtrtri
from scipy.optimize import minimize
from scipy.special import ndtr

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]

# The prior's length scale is this times the root of the dimensions, since that is how the distance
# between two points grows.
_USUAL_LENGTH = 0.35
_USUAL_NOISE = 0.05
_LEAST_NOISE = 1e-4
_MOST_EVALUATIONS = 15
"""How often one fit may compute the likelihood. A first fit gets twice as many."""

_DIRECTIONS = 16
"""How many random directions `FrontGain` uses."""


def fit_kernel(inputs: Array, is_category: Mask, outputs: Array, earlier: Array | None) -> Array:
    """Fit the kernel's parameters to the data, and return them.

    The optimizer takes only a few steps toward the most probable parameters. It starts from
    `earlier`, the result of an earlier fit, or else from the prior's.
    """
    dimensions = inputs.shape[1]
    usual = np.log([*[_USUAL_LENGTH * math.sqrt(dimensions)] * dimensions, 1, _USUAL_NOISE])
    prior_deviation = np.array([*[1.0] * dimensions, 1, 1.5])

    def negative_log_posterior(kernel: Array) -> tuple[float, Array]:
        misfit, gradient = _misfit(kernel, inputs, is_category, outputs)
        offset = (kernel - usual) / prior_deviation
        return misfit + offset @ offset / 2, gradient + offset / prior_deviation

    found: Array = minimize(
        negative_log_posterior,
        usual if earlier is None else earlier,
        jac=True,
        method="L-BFGS-B",
        bounds=[*[(-4, 4)] * dimensions, (-3, 4), (math.log(_LEAST_NOISE), 1)],
        options={"maxfun": _MOST_EVALUATIONS * (1 + (earlier is None)), "ftol": 1e-4},
    ).x
    return found


class Posterior:
    """The Gaussian process given the data.

    `inputs` may have more rows than `outputs`. The extra rows are points whose results are not yet
    known, such as running trials. They lower the variance nearby, and leave the mean as it is.
    """

    def __init__(self, kernel: Array, inputs: Array, is_category: Mask, outputs: Array) -> None:
        self._lengths, (self._variance, noise) = np.exp(kernel[:-2]), np.exp(kernel[-2:])
        self._is_category = is_category
        covariance = self._variance * self._correlation(inputs, inputs)
        # This is the inverse of the Cholesky factor. It makes the outputs uncorrelated, or white.
        whitening = dtrtri(_factor(covariance, noise), lower=1)[0]
        # The inverse factor of a leading block is the leading block of the inverse factor.
        known = whitening[: len(outputs), : len(outputs)]
        ones, white = known.sum(axis=1), known @ outputs
        self._constant_mean = ones @ white / (ones @ ones)
        self._weights = known.T @ (white - self._constant_mean * ones)
        self.fitted: Array = outputs - noise * self._weights
        """The outputs without their noise."""
        # Single precision halves the time of a forecast, and is ample for comparing candidates.
        self._inputs = inputs.astype(np.float32)
        self._whitening = (self._variance * whitening.T).astype(np.float32)

    def forecast(self, inputs: Array) -> tuple[Array, Array]:
        """Return the mean and the standard deviation at each input."""
        cross = self._correlation(inputs.astype(np.float32), self._inputs)
        white = cross @ self._whitening
        mean = self._constant_mean + self._variance * (
            cross[:, : len(self._weights)] @ self._weights
        )
        variance = self._variance - np.einsum("ij,ij->i", white, white)
        return mean, np.sqrt(np.maximum(variance, 1e-6, dtype=float))

    def _correlation(self, left: NDArray[np.floating], right: NDArray[np.floating]) -> Array:
        distances = _distances(left, right, self._is_category, self._lengths.astype(left.dtype))
        correlation: Array = (1 + distances + distances**2 / 3) * np.exp(-distances)
        return correlation


def _distances(
    left: NDArray[np.floating], right: NDArray[np.floating], is_category: Mask, lengths: Array
) -> Array:
    """Return the distance between each pair of rows, in length scales and times the root of 5."""
    here, there = ((rows - 0.5) * ~is_category / lengths for rows in (left, right))
    squares = here @ (-2 * there.T) + (here**2).sum(axis=1)[:, None] + (there**2).sum(axis=1)
    for column in np.flatnonzero(is_category):
        squares += (left[:, column, None] != right[:, column]) * lengths[column] ** -2
    # The ceiling keeps the kernel clear of numbers near underflow, which are very slow.
    distances: Array = np.sqrt(5 * np.clip(squares, 0, 100, out=squares))
    return distances


def _factor(covariance: Array, noise: float) -> Array:
    """Return the lower Cholesky factor of a covariance with the noise added."""
    lower: Array = dpotrf(covariance + noise * np.eye(len(covariance)), lower=1)[0]
    return lower


def _misfit(kernel: Array, inputs: Array, is_category: Mask, outputs: Array) -> tuple[float, Array]:
    """Return the negative log likelihood about the best constant mean, and its gradient."""
    lengths, (variance, noise) = np.exp(kernel[:-2]), np.exp(kernel[-2:])
    distances = _distances(inputs, inputs, is_category, lengths)
    decay = variance * np.exp(-distances)
    slope = (1 + distances) * decay
    covariance = slope + distances**2 / 3 * decay
    lower = _factor(covariance, noise)
    half = dpotri(lower, lower=1)[0]  # The lower triangle of the covariance's inverse.
    inverse = half + np.tril(half, -1).T
    centred = outputs - inverse.sum(axis=0) @ outputs / inverse.sum()
    weights = inverse @ centred

    # Each `by_` array is a derivative of the result, up to a factor: by the covariance's entries,
    # by the squared distances, and by the length scales.
    by_entry = (inverse - np.outer(weights, weights)) / 2
    by_square = by_entry * slope * (5 / 3)
    by_length = 2 * (by_square.sum(axis=1) @ inputs**2 - (by_square @ inputs * inputs).sum(axis=0))
    for column in np.flatnonzero(is_category):
        by_length[column] = by_square[inputs[:, column, None] != inputs[:, column]].sum()
    gradient = [*by_length / lengths**2, (by_entry * covariance).sum(), noise * by_entry.trace()]
    return weights @ centred / 2 + np.log(lower.diagonal()).sum(), np.array(gradient)


def log_expected_improvement(mean: Array, deviation: Array, best: float) -> Array:
    """Return the logarithm of how far each forecast is expected to fall below `best`."""
    gap = (best - mean) / deviation
    gain = gap * ndtr(gap) + np.exp(-(gap**2) / 2) / math.sqrt(math.tau)
    # Where no gain is left to tell candidates apart, the nearest miss wins.
    result: Array = np.log(deviation * np.maximum(gain, 1e-200)) + 1e-6 * gap
    return result


class FrontGain:
    """Estimates how much hypervolume a point would add to the Pareto front of `losses`.

    It compares how far the point and the front reach from the worst corner, along random directions
    (Golovin and Zhang, 2020). That takes no longer for many objectives than for two.
    """

    def __init__(self, losses: Array, rng: np.random.Generator) -> None:
        self._corner = losses.max(axis=0) + 0.1
        directions = np.abs(rng.normal(size=(_DIRECTIONS, losses.shape[1]))) + 1e-9
        self._directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        self._front = self._reach(losses).max(axis=0)

    def __call__(self, losses: Array) -> Array:
        """Return the estimated gain for each row of `losses`."""
        gains = self._reach(losses) - self._front
        # Where none would add anything, the nearest miss wins.
        result: Array = np.maximum(gains, 0).mean(axis=1) + 1e-3 * gains.max(axis=1)
        return result

    def _reach(self, losses: Array) -> Array:
        """Return how far each point reaches from the worst corner, along each direction."""
        reach: Array = ((self._corner - losses)[:, None, :] / self._directions).min(axis=2)
        return reach
