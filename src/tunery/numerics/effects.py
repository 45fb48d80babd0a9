"""Finds which inputs affect an output, and how, by averaging over Gaussian processes.

Each input is either absent from the kernel, or has one of a few strengths and length scales. The
kernel is the product of `1 + strength * k` over the inputs, with each `k` centred, so it holds main
effects and interactions (Durrande et al., 2013). Gibbs sampling visits the plausible kernels.

The evidence is a Bayes factor. Unlike a permutation test, that keeps its meaning when each row's
inputs were chosen by looking at the earlier outputs, as a search does.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_STRENGTHS = (0.02, 0.08, 0.3, 1.0)
_LENGTHS = (0.25, 1.0)
_NOISES = np.geomspace(0.004, 2, 10)
_DRIFTS = np.array([0, 0.1, 0.5])
"""The strengths of a trend over the rows' order, which must not be credited to an input."""
_DRIFT_PRIOR = np.log([0.8, 0.1, 0.1])
_EXPECTED_INPUTS = 1.0
"""The prior odds of an input are this over the number of inputs, which allows for testing many."""
_WORK = 4e7
"""About how many matrix entries are factored in all. It sets the number of passes."""
_FEWEST_PASSES, _MOST_PASSES = 7, 24
_WARM_UP = 3
_MOST_KERNELS = 8
_DRAWS = 50
"""The draws from the posterior under each kernel."""


class Input(NamedTuple):
    """One input, which takes one of a fixed set of levels in each row."""

    levels: Indices
    """Each row's level, or -1 where the input is absent."""
    positions: Floats
    """Where each level is, from 0 to 1."""
    is_ordered: bool


class _Kernel(NamedTuple):
    """One sampled kernel, with what is needed to predict from it."""

    tables: list[Floats]
    """Each input's factor between any two levels."""
    precision: Floats
    weights: Floats
    scale: float


class Effects:
    """The posterior over how `inputs` affect `output`, which should be about normal.

    The rows must be in the order in which they were observed.

    Attributes:
        probabilities: For each input, the probability that it has an effect.
    """

    def __init__(self, inputs: Sequence[Input], output: Floats) -> None:
        self._inputs, self._output = inputs, output - output.mean()
        self._rng = np.random.default_rng(0)
        self._options = [_options_of(each) for each in inputs]
        self._kernels: list[_Kernel] = []
        with threadpool_limits(1):  # Threads slow small matrices down.
            self.probabilities = self._sample()

    def _sample(self) -> Floats:
        """Run the Gibbs sampler, keep some kernels, and return `probabilities`."""
        rows, count = len(self._output), len(self._inputs)
        work = sum(map(len, self._options)) * (rows + 30) ** 2
        passes = int(np.clip(_WORK / work, _FEWEST_PASSES, _MOST_PASSES))
        kept = set(np.linspace(_WARM_UP, passes - 1, _MOST_KERNELS).astype(int).tolist())
        identity, trend = np.eye(rows), _centred(_matern(np.linspace(0, 1, rows), 1.0))
        # All inputs start in the kernel, or two that matter only together would never enter it.
        chosen = [3] * count
        factors = [self._between_rows(at, self._options[at][3]) for at in range(count)]
        noise, drift, found = 0.1, 0.0, np.zeros((passes, count))
        for turn in range(passes):
            rest = noise * identity + drift * trend
            for at, options in enumerate(self._options):
                others = math.prod(f for n, f in enumerate(factors) if n != at and chosen[n])
                candidates = self._between_rows(at, options)
                prior = np.full(len(options), _EXPECTED_INPUTS / count / (len(options) - 1))
                prior[0] = 1
                chosen[at], odds = self._choose(candidates * others + rest, np.log(prior))
                factors[at], found[turn, at] = candidates[chosen[at]].copy(), 1 - odds[0]
            signal = np.prod(factors, axis=0)
            noisy = signal + drift * trend + _NOISES[:, None, None] * identity
            noise = _NOISES[self._choose(noisy, np.zeros(len(_NOISES)))[0]]
            drifting = signal + noise * identity + _DRIFTS[:, None, None] * trend
            drift = _DRIFTS[pick := self._choose(drifting, _DRIFT_PRIOR)[0]]
            if turn in kept:
                self._keep(chosen, drifting[pick])
        probabilities: Floats = found[_WARM_UP:].mean(axis=0)
        return probabilities

    def _between_rows(self, at: int, tables: Floats) -> Floats:
        levels = self._inputs[at].levels
        return tables.take(levels, axis=-1).take(levels, axis=-2)

    def _choose(self, covariances: Floats, log_prior: Floats) -> tuple[int, Floats]:
        """Draw one of the covariances by its posterior. Return it, and all the probabilities."""
        fit = _log_evidence(covariances, self._output) + log_prior
        odds = np.exp(fit - fit.max())
        odds /= odds.sum()
        return int(self._rng.choice(len(odds), p=odds)), odds

    def _keep(self, chosen: list[int], covariance: Floats) -> None:
        precision = np.linalg.inv(covariance).astype(float)
        weights = precision @ self._output
        tables = [options[pick] for options, pick in zip(self._options, chosen, strict=True)]
        scale = math.sqrt(weights @ self._output / (len(weights) - 1))
        self._kernels.append(_Kernel(tables, precision, weights, scale))

    def profile(self, at: int, rows: Indices) -> Floats:
        """Return draws of the output at each level of one input, one draw to a line.

        The other inputs are as in `rows`, averaged.
        """
        draws = []
        for kernel in self._kernels:
            others = self._product(kernel, rows, leaving_out=at).mean(axis=0)
            table = kernel.tables[at][:-1]
            cross = table[:, self._inputs[at].levels] * others
            draws.append(self._draw(kernel, cross, table[:, :-1] * others[rows].mean()))
        return np.concatenate(draws)

    def at_rows(self, rows: Indices) -> Floats:
        """Return draws of the output at these rows without its noise, one draw to a line."""
        crosses = ((kernel, self._product(kernel, rows)) for kernel in self._kernels)
        return np.concatenate([self._draw(k, cross, cross[:, rows]) for k, cross in crosses])

    def _product(self, kernel: _Kernel, rows: Indices, leaving_out: int = -1) -> Floats:
        """Return the kernel between `rows` and all rows."""
        whole = np.ones((len(rows), len(self._output)))
        for at, (table, each) in enumerate(zip(kernel.tables, self._inputs, strict=True)):
            if at != leaving_out:
                whole *= table[np.ix_(each.levels[rows], each.levels)]
        return whole

    def _draw(self, kernel: _Kernel, cross: Floats, prior: Floats) -> Floats:
        covariance = prior - cross @ kernel.precision @ cross.T
        factor = np.linalg.cholesky(covariance + 1e-6 * prior.max() * np.eye(len(prior)))
        white = self._rng.standard_normal((_DRAWS, len(prior)))
        draws: Floats = cross @ kernel.weights + kernel.scale * white @ factor.T
        return draws


def _options_of(each: Input) -> Floats:
    """Return the factors that an input may have between its levels. The first is for no effect.

    The last line and column are for level -1.
    """
    size = len(each.positions)
    is_smooth = each.is_ordered and size > 2
    shapes = [_matern(each.positions, n) for n in _LENGTHS] if is_smooth else [np.eye(size)]
    options = np.ones((1 + len(shapes) * len(_STRENGTHS), size + 1, size + 1))
    for option, (shape, strength) in zip(options[1:], product(shapes, _STRENGTHS), strict=True):
        option[:size, :size] += strength * _centred(shape)
    return options


def _matern(positions: Floats, length: float) -> Floats:
    distances = np.abs(positions[:, None] - positions) * math.sqrt(3) / length
    correlations: Floats = (1 + distances) * np.exp(-distances)
    return correlations


def _centred(kernel: Floats) -> Floats:
    """Return the kernel of functions with a mean of 0 and a variance of 1."""
    means = kernel.mean(axis=0)
    centred: Floats = kernel - means - means[:, None] + means.mean()
    return centred / float(centred.diagonal().mean())


def _log_evidence(covariances: Floats, output: Floats) -> Floats:
    """Return the log likelihood under each covariance, whatever the output's mean and scale."""
    rows = len(output)
    # Factoring with two more lines also solves for them, which numpy can't otherwise do in bulk.
    bordered = np.zeros((len(covariances), rows + 2, rows + 2))
    bordered[:, :rows, :rows] = covariances
    bordered[:, rows:, :rows] = np.ones(rows), output
    bordered[:, rows:, rows:] = 1e12 * np.eye(2)
    factors = np.linalg.cholesky(bordered)
    ones, white = factors[:, rows, :rows], factors[:, rows + 1, :rows]
    mass = (ones**2).sum(axis=1)
    misfit = (white**2).sum(axis=1) - (ones * white).sum(axis=1) ** 2 / mass
    volume = np.log(factors.diagonal(axis1=1, axis2=2)[:, :rows]).sum(axis=1)
    evidence: Floats = -volume - np.log(mass) / 2 - (rows - 1) / 2 * np.log(misfit)
    return evidence
