"""Measures how far a sweep's early values can be trusted to tell its final ones.

Trust is the correlation between two rungs' values. Each is estimated from the trials that have
reached both, and from a prior that matters while those are few.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunery.forecasts.observations import Losses

Array = NDArray[np.float64]

# Before any evidence, the log of the correlation falls by this much for each factor of e in steps.
_USUAL_DECAY = 0.145
_DECAY_GROWTH = 0.3
"""The power by which that decay is faster early in a training."""
_PRIOR_DEVIATION = 0.73
"""The prior's standard deviation, in the log of the decay."""
_GRID = np.linspace(-3.3, 3.3, 13)
"""The offsets from the prior's log decay at which the posterior is evaluated."""
_SHARED = 0.36
"""The share of a later rung's deviation from the prior that is expected at the rung before it."""
_FROM_EARLIER_SWEEPS = 0.75
"""The weight in the prior of the decay that earlier sweeps found."""
# Trials that reach a later rung were chosen for being alike, which hides some of the correlation.
_SELECTION = 0.45
# More trials than this add no certainty, since the searcher makes them resemble each other.
_MOST_EVIDENCE = 40
_PESSIMISM = 0.6
"""How many standard deviations the cautious estimate is below the likely one."""
_FASTEST_DECAY = 2.0

_CURVES_FOR_NOISE = 13
_POINTS_FOR_NOISE = 70
_LEAST_POINTS = 5


class Trust(NamedTuple):
    """For each rung, the correlation of its values with those of the next rung or the end."""

    likely: list[float]
    cautious: list[float]


def measure_trust(
    scores: Array, shares: Sequence[float], boost: float, earlier: Sequence[tuple[float, float]]
) -> Trust:
    """Estimate the correlations from the last rung back to the first.

    Args:
        scores: A row for each trial and a column for each share, with NaN where it is unknown.
        shares: The share of a training at each rung, and 1 for the end.
        boost: How much slower than usual the decay is expected to be, as a log.
        earlier: Shares, each with the correlation with the end that earlier sweeps found there.
    """
    end = len(shares) - 1
    counts, spreads, correlations = _pairwise(scores)
    to_end, trust, surprise = np.zeros(end + 1), Trust([0.0] * end, [0.0] * end), 0.0
    for rung in reversed(range(end)):
        usual = _usual_decay(shares[rung], shares[rung + 1], boost, earlier)
        logs = math.log(usual) + _SHARED * surprise + _GRID
        later = slice(rung + 1, None)
        expected = np.exp(to_end[later] - to_end[rung + 1] - np.exp(logs)[:, None])
        evidence = (counts[rung, later], spreads[rung, later], correlations[rung, later])
        fit = _log_likelihood(expected, *evidence).sum(axis=1) - (_GRID / _PRIOR_DEVIATION) ** 2 / 2
        weights = np.exp(fit - fit.max())
        weights /= weights.sum()
        mean = weights @ logs
        variance = weights @ (logs - mean) ** 2
        decay = min(math.exp(mean + variance / 2), _FASTEST_DECAY)
        to_end[rung], surprise = to_end[rung + 1] + decay, mean - math.log(usual)
        trust.likely[rung] = math.exp(-decay)
        trust.cautious[rung] = math.exp(-math.exp(mean + _PESSIMISM * math.sqrt(variance)))
    return trust


def _usual_decay(
    share: float, later: float, boost: float, earlier: Sequence[tuple[float, float]]
) -> float:
    """Return the prior's fall in log correlation between two shares of a training."""
    middle = math.sqrt(share * later)
    usual: float = _USUAL_DECAY * math.log(later / share) * (0.3 / middle) ** _DECAY_GROWTH
    usual *= math.exp(-boost)
    if not earlier or share < earlier[0][0] / 2:
        return usual
    shares, correlations = np.log([*earlier, (1, 1)]).T
    low, high = np.interp(np.log([share, later]), shares, correlations)
    # The usual decay is careful already, so distrust from another task adds only a little.
    found: float = min(max(high - low, usual / 30), usual * 1.3)
    return float(found**_FROM_EARLIER_SWEEPS * usual ** (1 - _FROM_EARLIER_SWEEPS))


def _pairwise(scores: Array) -> tuple[Array, Array, Array]:
    """Return for each two columns their common rows, the first's variance, and the correlation."""
    known = (~np.isnan(scores)).astype(float)
    values = np.nan_to_num(scores)
    counts, sums = known.T @ known, values.T @ known
    means = sums / np.maximum(counts, 1)
    squares = (values**2).T @ known - sums * means
    is_usable = (counts >= 2) & (squares > 1e-6) & (squares.T > 1e-6)
    scale = np.sqrt(np.where(is_usable, squares * squares.T, 1))
    correlations = np.clip((values.T @ values - sums * means.T) / scale, -1, 0.9999)
    variances = np.where(is_usable, squares / np.maximum(counts - 1, 1), 1)
    return counts * is_usable, variances, correlations


def _log_likelihood(expected: Array, counts: Array, variances: Array, found: Array) -> Array:
    """Return how well each expected correlation explains the one found, by Fisher's density."""
    kept = np.minimum(variances, 1) ** _SELECTION
    among = expected * np.sqrt(kept / (expected**2 * kept + 1 - expected**2))
    trials = np.minimum(counts, _MOST_EVIDENCE)
    fit = (trials - 1) / 2 * np.log1p(-(among**2)) - (trials - 1.5) * np.log1p(-among * found)
    return np.where(counts > 0, fit, 0)


def measure_noise(curves: Sequence[Losses]) -> float:
    """Return 0 for smooth curves and 1 for those whose steps are mostly noise.

    It counts how often the gap between two trials changes direction. Noise that all trials share,
    as from the same batches, doesn't change their order, and so doesn't count.
    """
    usable = [curve.values for curve in curves if len(curve.values) >= _LEAST_POINTS]
    latest = usable[-_CURVES_FOR_NOISE:]
    table = np.full((len(latest), _POINTS_FOR_NOISE), np.nan)
    for row, values in zip(table, latest, strict=True):
        row[: len(values)] = values[:_POINTS_FOR_NOISE]
    with np.errstate(invalid="ignore", over="ignore"):
        directions = np.nan_to_num(np.sign(np.diff(np.diff(table, axis=0), axis=1)))
    turns = -directions[:, 1:] * directions[:, :-1]
    # Pure noise turns at two steps in three. The added counts make it a half with no evidence.
    return float(np.clip(3 * (turns.sum() + 1) / (np.abs(turns).sum() + 6), 0, 1))
