"""Measures how much each input matters to an output, for `analysis/importance.py`.

It fits extremely randomized trees (Geurts et al., 2006), each to a part of the rows. It then
replaces some columns with the values of other rows, and measures how much worse the trees predict
the rows that they never saw. All trees grow together, a level at a time, so that numpy does the
work.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_DEEPEST = 14
_MOST_CANDIDATES = 16
"""The most columns that are tried for one split."""
_SHARE_SEEN = 0.75
"""The share of the rows that each tree is fitted to."""
# Few rows get more trees, which they need and can afford.
_ROWS_IN_ALL = 40_000
_FEWEST_TREES, _MOST_TREES = 24, 400


class _Level(NamedTuple):
    """The nodes at one depth, of all trees."""

    mean: Floats
    column: Indices
    threshold: Floats
    left: Indices
    """The left child's index in the next level, or -1 for a leaf. The right child follows it."""


def forest_importance(
    x: Floats,
    y: Floats,
    weights: Floats,
    unordered: Sequence[int],
    groups: Sequence[Sequence[int]],
    rng: np.random.Generator,
) -> Floats:
    """Return, for each group of columns, how much of `y` depends on it, alone or with others.

    The `unordered` columns hold whole numbers from 0. `weights` sum to 1, and say how much each row
    counts, both as a case to predict and as a source of other values.
    """
    count = len(y)
    trees = int(np.clip(_ROWS_IN_ALL // count, _FEWEST_TREES, _MOST_TREES))
    shuffled = rng.permuted(np.tile(np.arange(count), (trees, 1)), axis=1)
    seen, unseen = np.split(shuffled, [int(count * _SHARE_SEEN)], axis=1)
    views = np.stack([_with_order(x, y, rows, unordered) for rows in seen])

    def rows_of(chosen: Indices) -> tuple[Floats, Indices]:
        tree = np.repeat(np.arange(trees), chosen.shape[1])
        return views[tree, chosen.ravel()], tree

    levels = _grow(*rows_of(seen), y[seen.ravel()], rng)
    cases, tree = rows_of(unseen)
    donors, _ = rows_of(rng.choice(count, unseen.shape, p=weights))
    truth, weight = y[unseen.ravel()], weights[unseen.ravel()]
    before = _predict(levels, cases, tree)
    harm, change = np.zeros((2, len(groups)))
    for index, columns in enumerate(groups):
        kept = cases[:, columns]
        cases[:, columns] = donors[:, columns]
        after = _predict(levels, cases, tree)
        cases[:, columns] = kept
        harm[index] = weight @ ((after - truth) ** 2 - (before - truth) ** 2)
        change[index] = weight @ (after - before) ** 2
    # Only chance makes a harm negative, which tells how much of the others is chance.
    harm -= np.sqrt(np.mean(harm[harm < 0] ** 2)) if harm.min() < 0 else 0
    # A handful of rows may predict nothing of each other. The trees still tell what they used.
    found: Floats = np.maximum(harm, 0) if harm.max() > 0 else change
    return found


def _with_order(x: Floats, y: Floats, seen: Indices, unordered: Sequence[int]) -> Floats:
    """Return `x` with each category replaced by the rank of its mean `y` among the rows `seen`."""
    view = x.copy()
    for column in unordered:
        codes = x[:, column].astype(np.intp)
        size = codes.max() + 1
        totals = np.bincount(codes[seen], y[seen], size) + y[seen].mean()
        means = totals / (np.bincount(codes[seen], minlength=size) + 1)
        view[:, column] = means.argsort(kind="stable").argsort()[codes]
    return view


def _grow(x: Floats, node: Indices, y: Floats, rng: np.random.Generator) -> list[_Level]:
    """Grow all trees, and return their levels.

    `node` is each row's tree at first. The rows are kept in the order of their nodes.
    """
    levels: list[_Level] = []
    rows = np.arange(len(y))
    while len(rows):
        sizes = np.bincount(node)
        starts, nodes = sizes.cumsum() - sizes, np.arange(len(sizes))
        mean = np.bincount(node, y[rows]) / sizes
        # One random cut in each candidate column, of which the best is taken.
        columns = rng.random((len(sizes), x.shape[1])).argsort(axis=1)[:, :_MOST_CANDIDATES]
        values = x[rows[:, None], columns[node]]
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        cuts = low + rng.random(low.shape) * (high - low)
        is_right = values > cuts[node]
        right = np.add.reduceat(is_right, starts, dtype=np.intp)
        excess = np.add.reduceat(is_right * (y[rows] - mean[node])[:, None], starts)
        balance = right * (sizes[:, None] - right)
        gains = np.where(balance > 0, excess**2 / np.maximum(balance, 1), 0)
        best = gains.argmax(axis=1)
        splits = (gains[nodes, best] > 1e-18) & (len(levels) < _DEEPEST)
        left = np.where(splits, 2 * (splits.cumsum() - 1), -1)
        levels.append(_Level(mean, columns[nodes, best], cuts[nodes, best], left))

        goes_on = splits[node]
        child = (left[node] + is_right[np.arange(len(rows)), best[node]])[goes_on]
        order = child.argsort(kind="stable")
        rows, node = rows[goes_on][order], child[order]
    return levels


def _predict(levels: Sequence[_Level], x: Floats, node: Indices) -> Floats:
    """Return each row's prediction, from the tree that `node` gives for it."""
    predicted = np.empty(len(x))
    rows = np.arange(len(x))
    for level in levels:
        predicted[rows] = level.mean[node]
        goes_on = level.left[node] >= 0
        rows, node = rows[goes_on], node[goes_on]
        node = level.left[node] + (x[rows, level.column[node]] > level.threshold[node])
    return predicted
