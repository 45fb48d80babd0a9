"""How much each parameter mattered: what a forest fitted to the trials loses without it."""

from collections.abc import Sequence
from random import Random

import numpy as np
from scipy.spatial.distance import cdist

from tunery.analysis.columns import columns_of
from tunery.model.spec import Spec
from tunery.model.standings import tier
from tunery.model.trials import TrialState
from tunery.numerics.forest import Floats, reliance

_FEWEST_SCORES = 4
_MOST_TRIALS = 1200
_PROBES = 2000
_NEIGHBOURS = 3
_EVEN_WEIGHT = 0.1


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
    found = reliance(x, y, weights, unordered, list(groups.values()), rng)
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
    keys: list[tuple[float, ...]] = [(*tier(trial, spec), loss(trial.score)) for trial in trials]
    keys = [key[:1] if key[0] else key for key in keys]
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    place_of = np.array([places[key] for key in keys])
    tied = np.bincount(place_of, weights)
    ranks: Floats = (tied.cumsum() - tied / 2)[place_of]
    return ranks
