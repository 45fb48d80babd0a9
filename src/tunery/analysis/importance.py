"""How much each parameter mattered: what a forest fitted to the trials loses without it."""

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
_ABSENT = object()

_FEWEST_SCORES = 4
_MOST_TRIALS = 1200
_PROBES = 2000
_NEIGHBOURS = 3
_EVEN_WEIGHT = 0.1


class Column(NamedTuple):
    parameter: str
    shares: list[float]
    """Where each value is among the parameter's draws, from 0 to 1. NaN where there is none.

    One that an edit has left outside the space is below 0 or above 1.
    """
    is_ordered: bool


def columns_of(space: Mapping[str, Json], configs: Sequence[Config]) -> Iterator[Column]:
    """A constant has no column, and a list has one for each of its places."""
    for name, entry in parse_space(space).items():
        yield from _columns(entry, name, _members(configs, name))


def _columns(entry: object, name: str, values: list[Json], named: bool = True) -> Iterator[Column]:
    """Inside a list, the members of a group have no names of their own."""
    match entry:
        case dict():
            for key, member in split_group(entry)[0].items():
                inner = f"{name}.{key}" if named else name
                yield from _columns(member, inner, _members(values, key), named)
        case Repeat():
            lists = [value if isinstance(value, list) else [] for value in values]
            for place in range(min(max(map(len, lists)), _MOST_ITEMS)):
                items = [each[place] if place < len(each) else _ABSENT for each in lists]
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
    return [group.get(key, _ABSENT) if isinstance(group, dict) else _ABSENT for group in groups]


def _numbers(
    domain: Interval | Lattice | Gaussian | Skewed | Rounded, values: list[Json]
) -> list[float]:
    numbers = sorted({value for value in values if type(value) in (int, float)})
    middle, shares, last = domain.quantile(0.5), {}, 0.0
    low, high = (0.0, math.inf) if isinstance(domain, Gaussian) else (domain.low, domain.high)
    for rank, number in enumerate(numbers):
        if (share := domain.share(number)) is not None:
            last = share
        elif low < number < high:
            share = last  # It is between two of today's steps.
        else:
            share = rank / len(numbers) + (1.001 if number > middle else -1)
        shares[number] = share
    return [shares[value] if type(value) in (int, float) else math.nan for value in values]


def _choices(options: Categorical, values: list[Json]) -> list[float]:
    shares = {config_key(value): options.share_at(at) for at, value in enumerate(options.values)}
    shares[_ABSENT] = math.nan
    return [shares.setdefault(config_key(value), 1 + len(shares) / 1000) for value in values]


def importance_of(trials: Sequence[TrialState], spec: Spec) -> dict[str, float]:
    """Shares of the first objective that sum to 1, by dotted name and largest first.

    Empty if too few trials have a score, or if no parameter made a difference.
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
    weights = _room_around(shares, rng)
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


def _has_outcome(trial: TrialState, spec: Spec) -> bool:
    """One that is under way, or was stopped before its first report, says nothing yet."""
    if spec.objective is None or trial.status in ("pending", "running"):
        return False
    return trial.status == "failed" or spec.objective.metric in trial.metrics


def _sample(trials: list[TrialState]) -> list[TrialState]:
    """The first are always kept, since a search that learns may never look as widely again."""
    if len(trials) <= _MOST_TRIALS:
        return trials
    first = _MOST_TRIALS // 4
    return trials[:first] + Random(0).sample(trials[first:], _MOST_TRIALS - first)


def _room_around(shares: Floats, rng: np.random.Generator) -> Floats:
    """The part of the space that each trial stands for, which is little where a search crowded."""
    points = np.where(np.isnan(shares), rng.random(shares.shape), shares)
    points += rng.normal(0, 1e-3, points.shape)  # Equal configs share their room.
    distances = cdist(rng.random((_PROBES, points.shape[1])), points, "sqeuclidean")
    nearest = distances.argpartition(_NEIGHBOURS, axis=1)[:, :_NEIGHBOURS]
    room = np.bincount(nearest.ravel(), minlength=len(points)) / nearest.size
    weights: Floats = (1 - _EVEN_WEIGHT) * room + _EVEN_WEIGHT / len(points)
    return weights


def _filled(column: Floats, rng: np.random.Generator) -> Floats:
    """An inactive parameter gets another trial's value, so that it can't betray its condition."""
    known = column[~np.isnan(column)]
    drawn = rng.choice(known, len(column)) if len(known) else 0.0
    return np.where(np.isnan(column), drawn, column)


def _ranks(trials: Sequence[TrialState], spec: Spec, weights: Floats) -> Floats:
    """The weight of the trials that did better. Those that failed or diverged tie for last."""
    loss = spec.objectives[0].loss
    keys: list[tuple[float, ...]] = [
        (*rank_tier(trial, spec), loss(trial.score)) for trial in trials
    ]
    keys = [key[:1] if key[0] else key for key in keys]
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    place_of = np.array([places[key] for key in keys])
    tied = np.bincount(place_of, weights)
    ranks: Floats = (tied.cumsum() - tied / 2)[place_of]
    return ranks
