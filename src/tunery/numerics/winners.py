"""Estimates what the best of several noisy configs is worth, and whether it beats the others.

Each function takes a table of losses. It has a row for each config, the winner's first, and a
column for each seed. There are few seeds, and the noise may be skewed and differ between rows.
`benchmarks/confirming.py` compares the estimate with others, and measures the intervals' coverage.
"""

import math
from collections.abc import Sequence
from statistics import median

CONFIDENCE = 0.95
_OUTLIER_SPREADS = 10
"""A loss is an outlier if it is this many median deviations above the winner's worst."""
_ROUNDING = 1e-3
"""Differences are the same if they vary by less than this share of the noise, as in float32."""

Interval = tuple[float, float]
Table = Sequence[Sequence[float]]


def mean_of(values: Sequence[float]) -> float:
    return math.fsum(value / len(values) for value in values)


def winner_estimate(table: Table) -> float:
    """Return the winner's expected loss.

    The least of several means is too low. So it is averaged with the others, each weighted by how
    likely its gap would be if the two configs were equal. A clear winner keeps its own mean.
    The result is never worse than the winner's worst run, however badly a rival once did.
    """
    best = mean_of(table[0])
    gaps, weights = [0.0], [1.0]
    for row in _without_outliers(table)[1:]:
        differences = _differences(table[0], row)
        gap, error = mean_of(differences), _deviation(differences) / math.sqrt(len(row))
        if error and gap >= 0:
            gaps.append(gap)
            weights.append(math.exp(-(min(gap / error, 30) ** 2) / 2))
    correction = math.fsum(g * w for g, w in zip(gaps, weights, strict=True)) / sum(weights)
    return min(best + correction, max(table[0]))


def winner_interval(table: Table, estimate: float) -> Interval:
    """Return the interval around the winner's estimate."""
    return _interval(table, 0, estimate)


def mean_interval(table: Table, row: int) -> Interval:
    """Return the interval of one row's mean, with no correction for its rank."""
    return _interval(table, row, mean_of(table[row]))


def advantage_interval(table: Table, row: int) -> Interval:
    """Return the interval of how much higher a row's loss is than the winner's, seed by seed.

    The intervals hold for all pairs of rows at once, since any row could have been the winner.
    """
    differences = _differences(table[0], table[row])
    # Rounded scores may differ by the same amount on a few seeds, by chance.
    deviation, own = _deviation(differences), _deviation(table[0])
    deviation = own if deviation < _ROUNDING * own else deviation
    tail = (1 - CONFIDENCE) / (len(table) * (len(table) - 1))
    return _around(mean_of(differences), deviation, len(differences), tail)


def typical_deviation(table: Table) -> float:
    """Return the standard deviation of one run, pooled over the rows."""
    return math.hypot(*map(_deviation, _without_outliers(table))) / math.sqrt(len(table))


def _interval(table: Table, row: int, estimate: float) -> Interval:
    """Return the interval of a row's expected loss.

    A config's few runs often miss its bad seeds, and so it seems steadier than it is. For the bad
    end, its noise is therefore taken to be at least that of a typical row. Other rows' bad seeds
    don't suggest that it is better than it seems, so the good end uses its own noise.
    """
    own, typical = _deviation(table[row]), typical_deviation(table)
    count, tail = len(table[row]), (1 - CONFIDENCE) / 2
    low, _ = _around(mean_of(table[row]), own or typical, count, tail)
    _, high = _around(estimate, max(own, typical), count, tail)
    return low, high


def _without_outliers(table: Table) -> Table:
    """Cap the rivals' losses, so that one run that blew up can't move the winner's figures far."""
    losses = [loss for row in table for loss in row]
    middle = median(losses)
    spread = median(abs(loss - middle) for loss in losses)
    cap = max(table[0]) + max(_OUTLIER_SPREADS * spread, abs(mean_of(table[0])))
    return [[min(loss, cap) for loss in row] for row in table]


def _differences(winner: Sequence[float], rival: Sequence[float]) -> list[float]:
    return [other - own for own, other in zip(winner, rival, strict=True)]


def _deviation(values: Sequence[float]) -> float:
    if min(values) == max(values):
        return 0.0
    mean = mean_of(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def _around(centre: float, deviation: float, count: int, tail: float) -> Interval:
    """Return Student's interval for a mean of `count` values, with `tail` beyond each end."""
    from scipy.special import stdtrit  # Imported late, since most sweeps confirm nothing.

    half = float(stdtrit(count - 1, 1 - tail)) * deviation / math.sqrt(count)
    return centre - half, centre + half
