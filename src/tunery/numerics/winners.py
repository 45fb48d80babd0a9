"""Estimates what the best of several noisy configs is worth, and whether it beats the others.

Each function takes a table of losses. It has a row for each config, the winner's first, and a
column for each seed.
"""

import math
from collections.abc import Sequence
from statistics import stdev

CONFIDENCE = 0.95

Interval = tuple[float, float]
Table = Sequence[Sequence[float]]


def mean_of(values: Sequence[float]) -> float:
    return math.fsum(value / len(values) for value in values)


def winner_estimate(table: Table) -> float:
    return mean_of(table[0])


def winner_interval(table: Table) -> Interval:
    return mean_interval(table, 0)


def mean_interval(table: Table, row: int) -> Interval:
    return _interval(table[row])


def advantage_interval(table: Table, row: int) -> Interval:
    return _interval([other - own for own, other in zip(table[0], table[row], strict=True)])


def _interval(values: Sequence[float]) -> Interval:
    from scipy.special import stdtrit

    count, mean = len(values), mean_of(values)
    half = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * stdev(values) / math.sqrt(count)
    return mean - half, mean + half
