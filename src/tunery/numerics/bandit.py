"""The Gaussian process bandit of PB2 (Parker-Holder et al., 2020). Start at `choose`.

It models how much a member's score gains over an interval. Its kernel trusts old intervals less
than recent ones, because the best parameters change during training. It picks the parameters with
the highest upper confidence bound on the gain.

Inputs are the rows of an array: the time, and then a point, all in about [0, 1]. The point is the
score at the start, followed by the parameters. Outputs should have a mean of 0 and a variance of
about 1.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_solve, cholesky
from scipy.optimize import minimize

Array = NDArray[np.float64]

MOST_ROWS = 1000
"""The most intervals that the model uses."""
_ROWS_FOR_KERNEL = 150
"""The kernel is fitted to this many of the latest intervals."""
_DRAWS = 100
_STARTS = 10
_FENCE = 10  # Interquartile ranges from the median, past which a value is an outlier.


class BanditRow(NamedTuple):
    """One member's interval of training."""

    time: float
    """The position on the scheduler's clock at which the interval began."""
    prior: float
    """The member's score at that time. Higher is better."""
    parameters: Sequence[float]
    """The member's parameters, as a point of the unit cube."""
    gain: float
    """The rise in its score, per unit of time."""


def choose(
    rows: Sequence[BanditRow],
    time: float,
    prior: float,
    pending: Sequence[Sequence[float]],
    seed: int,
) -> list[float]:
    """Return parameters in [0, 1) for a member that has the score `prior` at `time`.

    `pending` holds the parameters that were picked earlier and have no result yet. `rows` must not
    be empty. A NaN counts as the worst value.
    """
    latest = sorted(rows, key=lambda row: row.time)[-MOST_ROWS:]
    times = _normalised([*(row.time for row in latest), time])
    priors = _normalised([*(row.prior for row in latest), prior])
    inputs = np.column_stack([times[:-1], priors[:-1], [row.parameters for row in latest]])
    gains = _normalised([row.gain for row in latest])
    outputs = np.clip((gains - gains.mean()) / (gains.std() or 1), -2, 2)

    kernel = fit_kernel(inputs[-_ROWS_FOR_KERNEL:], outputs[-_ROWS_FOR_KERNEL:])
    now = [times[-1], priors[-1]]
    posterior = TimeVaryingPosterior(
        kernel, np.vstack([inputs, *([*now, *p] for p in pending)]), outputs
    )
    exploration = math.sqrt(0.2 + max(0, math.log(0.4 * len(latest))))
    draws = np.random.default_rng(seed).random((_DRAWS, len(latest[0].parameters)))
    return [float(share) for share in _UpperBound(posterior, now, exploration).peak(draws)]


class TimeVaryingKernel(NamedTuple):
    """A squared exponential kernel over the points, times `exp(-forgetting * |Δt|)`.

    The second factor is often written `(1 - ε) ** (|Δt| / 2)`. The rate `forgetting` is easier to
    fit on a log scale.
    """

    variance: float
    length: float
    forgetting: float
    noise: float

    def at(self, lags: Array, squares: Array) -> Array:
        """Return the covariance at these gaps in time and squared distances."""
        exponents = -self.forgetting * lags - squares / (2 * self.length**2)
        # Products of numbers near underflow are very slow, and change nothing.
        return self.variance * np.exp(np.maximum(exponents, -50))

    def factor(self, covariance: Array) -> Array:
        """Return the lower Cholesky factor of a covariance with the noise added."""
        noisy = covariance + self.noise * np.eye(len(covariance))
        lower: Array = cholesky(noisy, lower=True, overwrite_a=True, check_finite=False)
        return lower


_GUESS = TimeVaryingKernel(variance=1, length=0.5, forgetting=-np.log1p(-0.1) / 2, noise=0.1)
# The floor on the noise keeps the covariance well conditioned, even if all rows are the same.
_LEAST = TimeVaryingKernel(variance=0.05, length=0.03, forgetting=1e-3, noise=1e-3)
_MOST = TimeVaryingKernel(variance=10, length=2, forgetting=50, noise=2)
# How far each logarithm is expected to be from the guess, which matters while rows are few.
_PRIOR_DEVIATION = np.array(TimeVaryingKernel(variance=1, length=1, forgetting=3, noise=2))


def fit_kernel(inputs: Array, outputs: Array) -> TimeVaryingKernel:
    """Return the kernel that is most probable, given the outputs."""
    found = minimize(
        _negative_log_posterior,
        np.log(_GUESS),
        args=(*_separations(inputs, inputs), outputs),
        jac=True,
        method="L-BFGS-B",
        bounds=np.log([_LEAST, _MOST]).T,
        options={"maxfun": 30, "ftol": 1e-4},
    )
    return TimeVaryingKernel(*np.exp(found.x))


class Prediction(NamedTuple):
    """The forecast for each input. A slope is a row of derivatives by the point's coordinates."""

    mean: Array
    variance: Array
    mean_slope: Array
    variance_slope: Array


class TimeVaryingPosterior:
    """The Gaussian process given the data. Inputs past the last output only lower the variance."""

    def __init__(self, kernel: TimeVaryingKernel, inputs: Array, outputs: Array) -> None:
        self._kernel, self._inputs = kernel, inputs
        self._lower = kernel.factor(kernel.at(*_separations(inputs, inputs)))
        # The factor of a leading block is the leading block of the factor.
        known = len(outputs)
        self._weights = np.zeros(len(inputs))
        self._weights[:known] = cho_solve((self._lower[:known, :known], True), outputs)

    def forecast(self, inputs: Array) -> Prediction:
        cross = self._kernel.at(*_separations(inputs, self._inputs))
        solved = cho_solve((self._lower, True), cross.T, check_finite=False).T
        mean_terms, explained_terms = cross * self._weights, cross * solved
        return Prediction(
            mean=mean_terms.sum(axis=1),
            variance=self._kernel.variance - explained_terms.sum(axis=1),
            mean_slope=self._slope(mean_terms, inputs),
            variance_slope=-2 * self._slope(explained_terms, inputs),
        )

    def _slope(self, terms: Array, inputs: Array) -> Array:
        """Return the derivative of a sum that has a multiple of the kernel for each known input."""
        pull = terms @ self._inputs[:, 1:] - terms.sum(axis=1)[:, None] * inputs[:, 1:]
        slope: Array = pull / self._kernel.length**2
        return slope


def _separations(left: Array, right: Array) -> tuple[Array, Array]:
    """Return, for each pair of rows, the time between them and their squared distance."""
    here, there = left[:, 1:], right[:, 1:]
    squares = (here**2).sum(axis=1)[:, None] + (there**2).sum(axis=1) - 2 * here @ there.T
    return np.abs(left[:, :1] - right[:, 0]), squares


def _negative_log_posterior(
    logs: Array, lags: Array, squares: Array, outputs: Array
) -> tuple[float, Array]:
    """Return the negative log probability of the kernel with these logarithms, and its gradient."""
    kernel = TimeVaryingKernel(*np.exp(logs))
    covariance = kernel.at(lags, squares)
    lower = kernel.factor(covariance)
    inverse = cho_solve((lower, True), np.eye(len(outputs)), check_finite=False)
    weights = inverse @ outputs
    misfit = weights @ outputs / 2 + np.log(lower.diagonal()).sum()

    by_entry = (inverse - np.outer(weights, weights)) / 2
    by_exponent = by_entry * covariance
    gradient = TimeVaryingKernel(
        variance=by_exponent.sum(),
        length=(by_exponent * squares).sum() / kernel.length**2,
        forgetting=-(by_exponent * lags).sum() * kernel.forgetting,
        noise=by_entry.trace() * kernel.noise,
    )
    offset = (logs - np.log(_GUESS)) / _PRIOR_DEVIATION
    return misfit + offset @ offset / 2, np.array(gradient) + offset / _PRIOR_DEVIATION


class _UpperBound:
    """The mean gain plus `exploration` times its variance, for the time and score in `now`."""

    def __init__(
        self, posterior: TimeVaryingPosterior, now: Sequence[float], exploration: float
    ) -> None:
        self._posterior, self._now, self._exploration = posterior, now, exploration

    def peak(self, draws: Array) -> Array:
        """Return the highest point that gradient ascent finds from the best of `draws`."""
        starts = self._best(draws, _STARTS)

        # The climbs don't affect one another, so one on their sum does all of them at once.
        def depth(flat: Array) -> tuple[float, Array]:
            heights, slopes = self._at(flat.reshape(starts.shape))
            return -heights.sum(), -slopes.ravel()

        found = minimize(
            depth,
            starts.ravel(),
            jac=True,
            method="L-BFGS-B",
            bounds=[(0, 1 - 2**-53)] * starts.size,
            options={"maxfun": 40, "ftol": 1e-6},
        )
        return self._best(np.vstack([found.x.reshape(starts.shape), starts]), 1).ravel()

    def _best(self, points: Array, count: int) -> Array:
        return points[np.argsort(-self._at(points)[0], kind="stable")[:count]]

    def _at(self, points: Array) -> tuple[Array, Array]:
        """Return the bound at each point, and its gradient."""
        forecast = self._posterior.forecast(
            np.column_stack([np.tile(self._now, (len(points), 1)), points])
        )
        slopes = forecast.mean_slope + self._exploration * forecast.variance_slope
        # The first coordinate is the prior score, which can't be chosen.
        return forecast.mean + self._exploration * forecast.variance, slopes[:, 1:]


def _normalised(values: Sequence[float]) -> Array:
    """Scale values to [0, 1]. Outliers are clipped, or one diverged member would hide the rest."""
    scaled = np.nan_to_num(np.array(values, dtype=float), nan=-sys.float_info.max)
    scaled /= np.abs(scaled).max() or 1  # So that no difference overflows.
    lower, median, upper = np.quantile(scaled, [0.25, 0.5, 0.75])
    if reach := _FENCE * (upper - lower):
        scaled = np.clip(scaled, median - reach, median + reach)
    stretched: Array = (scaled - scaled.min()) / (np.ptp(scaled) or 1)
    return stretched
