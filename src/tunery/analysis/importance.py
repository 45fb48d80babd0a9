"""Estimates how much each parameter mattered to the objective. Start at `importance_of`.

A forest is fitted to the trials' ranks (see `numerics/forest.py`). A parameter's importance is how
much worse the forest predicts without it. Each trial is weighted by the part of the space that it
stands for, so that a search which crowded into one region doesn't bias the result.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from tunery.model.ranking import rank_tier
from tunery.model.spec import Spec
from tunery.model.trials import TrialState
from tunery.model.values import Config, Json, config_key
from tunery.numerics.forest import Floats, forest_importance
from tunery.space.domains import Categorical, Gaussian, Interval, Lattice, Rounded, Skewed, shaped
from tunery.space.notation import parse_space
from tunery.space.parameters import Choice, Files, Float, Int, Normal, Repeat, split_group

_MOST_ITEMS = 16
"""The most items of a list that get columns."""
_ABSENT = object()

_FEWEST_SCORES = 4
_MOST_TRIALS = 1200
_PROBES = 2000
"""How many random points measure the part of the space that each trial stands for."""
_NEIGHBOURS = 3
"""Each such point counts for this many of the nearest trials."""
_EVEN_WEIGHT = 0.1
"""The share of the weight that is spread evenly over all trials."""


def importance_of(trials: Sequence[TrialState], spec: Spec) -> dict[str, float]:
    """Return each parameter's importance to the first objective, by dotted name, largest first.

    The values sum to 1. The result is empty if too few trials have a score, or if no parameter made
    a difference.
    """
    judged = _sample([trial for trial in trials if _has_outcome(trial, spec)])
    scores = sum(trial.score is not None and trial.status != "failed" for trial in judged)
    if scores < _FEWEST_SCORES:
        return {}
    columns = list(columns_of(spec.space, [trial.config for trial in judged]))
    if not columns:
        return {}
    rng = np.random.default_rng(0)
    shares = np.array([column.shares for column in columns]).T
    weights = _space_weights(shares, rng)
    x = np.column_stack([_filled(column, rng) for column in shares.T])
    unordered = [index for index, column in enumerate(columns) if not column.is_ordered]
    for index in unordered:
        x[:, index] = np.unique(x[:, index], return_inverse=True)[1]
    groups: dict[str, list[int]] = {}
    for index, column in enumerate(columns):
        groups.setdefault(column.parameter, []).append(index)

    y = _ranks(judged, spec, weights)
    found = forest_importance(x, y, weights, unordered, list(groups.values()), rng)
    if np.ptp(y) == 0 or found.sum() == 0:
        return {}
    named = zip(groups, (found / found.sum()).tolist(), strict=True)
    return dict(sorted(named, key=lambda pair: -pair[1]))


class Column(NamedTuple):
    """One parameter's values in all trials, as numbers."""

    parameter: str
    shares: list[float]
    """Each value's quantile in the parameter's distribution, or NaN if it is inactive.

    A value that an edit has left outside the space is below 0 or above 1.
    """
    is_ordered: bool


def columns_of(space: Mapping[str, Json], configs: Sequence[Config]) -> Iterator[Column]:
    """Yield a column for each parameter. A constant has none, and a list has one for each item."""
    for name, entry in parse_space(space).items():
        yield from _columns(entry, name, _members(configs, name))


def _columns(entry: object, name: str, values: list[Json], named: bool = True) -> Iterator[Column]:
    """Yield the columns of one entry of the space.

    `named` is false inside a list, where the members of a group have no names of their own.
    """
    match entry:
        case dict():
            for key, member in split_group(entry)[0].items():
                inner = f"{name}.{key}" if named else name
                yield from _columns(member, inner, _members(values, key), named)
        case Repeat():
            lists = [value if isinstance(value, list) else [] for value in values]
            for index in range(min(max(map(len, lists)), _MOST_ITEMS)):
                items = [members[index] if index < len(members) else _ABSENT for members in lists]
                yield from _columns(entry.parameter, name, items, named=False)
        case Float(step=None) | Normal():
            yield Column(name, _numbers(shaped(entry), values), True)
        case Float() | Int():
            yield Column(name, _numbers(Lattice(entry), values), True)
        case Choice() if len(choices := list(entry.values)) > 1:
            options = Categorical(choices, entry.weights, entry.ordered)
            yield Column(name, _choices(options, values), entry.ordered)
        case Files():
            # The glob may match other files by now, or none.
            used = sorted({value for value in values if isinstance(value, str)})
            yield Column(name, _choices(Categorical(used), values), False)


def _members(groups: Sequence[Json], key: str) -> list[Json]:
    """Return the value at `key` in each group, or `_ABSENT`."""
    return [group.get(key, _ABSENT) if isinstance(group, dict) else _ABSENT for group in groups]


def _numbers(
    domain: Interval | Lattice | Gaussian | Skewed | Rounded, values: list[Json]
) -> list[float]:
    """Return the `Column.shares` of a numeric parameter's values."""
    numbers = sorted({value for value in values if type(value) in (int, float)})
    middle, shares, last = domain.quantile(0.5), {}, 0.0
    low, high = (0.0, math.inf) if isinstance(domain, Gaussian) else (domain.low, domain.high)
    for rank, number in enumerate(numbers):
        if (share := domain.share(number)) is not None:
            last = share
        elif low < number < high:
            share = last  # It is between two of the current steps.
        else:
            share = rank / len(numbers) + (1.001 if number > middle else -1)
        shares[number] = share
    return [shares[value] if type(value) in (int, float) else math.nan for value in values]


def _choices(options: Categorical, values: list[Json]) -> list[float]:
    """Return the `Column.shares` of a choice's values."""
    shares = {config_key(value): options.share_at(at) for at, value in enumerate(options.values)}
    shares[_ABSENT] = math.nan
    return [shares.setdefault(config_key(value), 1 + len(shares) / 1000) for value in values]


def _has_outcome(trial: TrialState, spec: Spec) -> bool:
    """Tell whether the trial has failed, or has reported the objective and is not under way."""
    if spec.objective is None or trial.status in ("pending", "running"):
        return False
    return trial.status == "failed" or spec.objective.metric in trial.metrics


def _sample(trials: list[TrialState]) -> list[TrialState]:
    """Return at most `_MOST_TRIALS` trials.

    The first ones are always kept, because a search that learns may never look as widely again.
    """
    if len(trials) <= _MOST_TRIALS:
        return trials
    first = _MOST_TRIALS // 4
    return trials[:first] + Random(0).sample(trials[first:], _MOST_TRIALS - first)


def _space_weights(shares: Floats, rng: np.random.Generator) -> Floats:
    """Return each trial's weight: the share of the space that is nearest to it."""
    points = np.where(np.isnan(shares), rng.random(shares.shape), shares)
    points += rng.normal(0, 1e-3, points.shape)  # Equal configs share their weight.
    distances = cdist(rng.random((_PROBES, points.shape[1])), points, "sqeuclidean")
    nearest = distances.argpartition(_NEIGHBOURS, axis=1)[:, :_NEIGHBOURS]
    volume = np.bincount(nearest.ravel(), minlength=len(points)) / nearest.size
    weights: Floats = (1 - _EVEN_WEIGHT) * volume + _EVEN_WEIGHT / len(points)
    return weights


def _filled(column: Floats, rng: np.random.Generator) -> Floats:
    """Fill inactive values with other trials' values, so that they don't reveal their condition."""
    known = column[~np.isnan(column)]
    drawn = rng.choice(known, len(column)) if len(known) else 0.0
    return np.where(np.isnan(column), drawn, column)


def _ranks(trials: Sequence[TrialState], spec: Spec, weights: Floats) -> Floats:
    """Return for each trial the weight of those that did better. Failed and NaN trials tie last."""
    loss = spec.objectives[0].loss
    keys: list[tuple[float, ...]] = [
        (*rank_tier(trial, spec), loss(trial.score)) for trial in trials
    ]
    keys = [key[:1] if key[0] else key for key in keys]
    rank_by_key = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    rank_of = np.array([rank_by_key[key] for key in keys])
    tied = np.bincount(rank_of, weights)
    ranks: Floats = (tied.cumsum() - tied / 2)[rank_of]
    return ranks
