"""Non-dominated sorting with numpy, to rank trials on several objectives.

An array has a row for each trial and a column of losses for each objective. The work grows with the
square of the rows, so callers keep to a few hundred. Only `first_front` takes more.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]


def fronts(losses: Array) -> Indices:
    """Return each row's front: 0 if no other dominates it, 1 if only those do, and so on."""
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


def first_front(rows: Sequence[Sequence[float]]) -> Iterator[int]:
    """Yield the indices of the rows that no other dominates. The rows must be distinct.

    The work grows with the number of rows times the size of the front.
    """
    losses = np.array(rows, dtype=float)
    # In this order none dominates an earlier one, and the first ones dominate the most.
    ranks = sum(np.unique(column, return_inverse=True)[1] for column in losses.T)
    left = np.argsort(ranks, kind="stable")
    columns = np.ascontiguousarray(losses[left].T)
    while len(left):
        yield int(left[0])
        is_free = (columns[:, 1:] < columns[:, :1]).any(axis=0)
        left, columns = left[1:], columns[:, 1:]
        if not is_free.all():
            left, columns = left[is_free], columns.compress(is_free, axis=1)


def pareto_order(losses: Array, numbers: Indices | None = None) -> Indices:
    """Return the rows' indices, best first, in the order of NSGA-II (Deb et al., 2002).

    Rows are sorted by front. Within a front, the ends and the least crowded rows come first.
    `numbers` is the result of `fronts`, if the caller has it already.
    """
    numbers = fronts(losses) if numbers is None else numbers
    crowding_distance = np.zeros(len(losses))
    for column in losses.T:
        # Gaps are measured in ranks, which neither units nor a diverged run can distort.
        ranks = np.unique(column, return_inverse=True)[1]
        order = np.lexsort((ranks, numbers))
        gaps = np.where(np.diff(numbers[order]) == 0, np.diff(ranks[order]), np.inf)
        crowding_distance[order] += (
            np.append(gaps, np.inf)[: len(order)] + np.append(np.inf, gaps)[: len(order)]
        )
    return np.lexsort((-crowding_distance, numbers))
