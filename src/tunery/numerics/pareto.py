"""Ordering rows of losses, one column for each objective, where lower is better in each.

The work grows with the square of the rows, so callers keep to a few hundred.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]


def fronts(losses: Array) -> Indices:
    """For each row, 0 if no other dominates it, 1 if only those do, and so on."""
    no_worse = np.ones((len(losses),) * 2, dtype=bool)
    for column in losses.T:
        no_worse &= column[:, None] <= column
    dominates = no_worse & ~no_worse.T
    above = dominates.sum(axis=0)
    numbers = np.zeros(len(losses), dtype=np.intp)
    number = 0
    while (front := above == 0).any():
        numbers[front] = number
        above -= dominates[front].sum(axis=0) + front
        number += 1
    return numbers


def pareto_order(losses: Array) -> Indices:
    """The rows best first: by front, and within one the ends and the loneliest first (NSGA-II)."""
    numbers = fronts(losses)
    room = np.zeros(len(losses))
    for column in losses.T:
        # Gaps are measured in ranks, which neither units nor a diverged run can distort.
        ranks = np.unique(column, return_inverse=True)[1]
        order = np.lexsort((ranks, numbers))
        gaps = np.where(np.diff(numbers[order]) == 0, np.diff(ranks[order]), np.inf)
        room[order] += np.append(gaps, np.inf)[: len(order)] + np.append(np.inf, gaps)[: len(order)]
    return np.lexsort((-room, numbers))
