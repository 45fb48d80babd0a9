"""Detects, for the summary, that the best score of a sweep is partly luck.

It looks for noise in three places: between the repeats of a config, between the steps of a curve,
and between nearly equal configs. The last can't tell noise from a rugged function. It runs at the
end of every sweep, so it reads little and imports no numerical library.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import combinations, pairwise
from statistics import median, stdev

from tunery.analysis.history import Reports, curve_of, history_of
from tunery.engine.standings import by_score
from tunery.model.spec import Spec
from tunery.model.trials import TrialState
from tunery.model.values import Json, config_key, flatten

_CURVES_READ = 5
_LEAST_STEPS = 6
_MOST_STEPS = 40
_LEAST_TURNS = 0.55
"""Under pure noise, three in four bends of a curve are the reverse of the bend before."""
_BEND_PER_DEVIATION = 0.6745 * math.sqrt(6)
"""The median size of a second difference of Gaussian noise, in standard deviations."""
_WITHIN_REACH = 3
"""Noise matters if the runner-up is within this many standard deviations of the best."""
_MOST_COMPARED = 60
_LEAST_NEIGHBOURS = 10
_NEAR = 0.08
"""Configs are neighbours if each value's rank differs by less than this share of the trials."""
_LEAST_ROUGHNESS = 0.85
"""Scores are noisy if neighbours differ by this share of what any two good trials differ by."""


def is_partly_luck(trials: Sequence[TrialState], spec: Spec, reports: Reports) -> bool:
    """Return True if the scores are noisy enough for the best of them to be too good."""
    ranked = by_score(trials, spec, 2 * _MOST_COMPARED)
    if spec.objective is None or len(ranked) < 2:
        return False
    completed = [trial for trial in ranked if trial.status == "completed"] or ranked[:1]
    if spec.repeats > 1:
        noise = _noise_of_repeats(completed[:_CURVES_READ])
    else:
        noise = _noise_of_curves(ranked[:_CURVES_READ], spec, reports)
    gap = min(abs((trial.score or 0) - (ranked[0].score or 0)) for trial in ranked[1:])
    if gap < _WITHIN_REACH * noise:
        return True
    return spec.repeats == 1 and _do_neighbours_differ(completed[: len(completed) // 2], spec)


def _noise_of_repeats(pooled: Sequence[TrialState]) -> float:
    """Return the usual standard deviation of a config's mean."""
    runs = ([run.score or 0.0 for run in trial.pooled] for trial in pooled)
    return median([stdev(own) / math.sqrt(len(own)) for own in runs if len(own) > 1] or [0.0])


def _noise_of_curves(trials: Sequence[TrialState], spec: Spec, reports: Reports) -> float:
    """Return the standard deviation of the later steps' values, or 0 if the curves are smooth."""
    assert spec.objective is not None
    sizes: list[float] = []
    turns: list[bool] = []
    for trial in trials:
        if not (trial.trend and trial.trend.rises):
            continue  # Its curve never got worse, so there is no need to read it.
        values = [*curve_of(history_of(trial, reports(trial.id)), spec.objective.metric).values()]
        if len(values) >= _LEAST_STEPS:
            values = values[len(values) // 3 :][-_MOST_STEPS:]
            slopes = [after - before for before, after in pairwise(values)]
            bends = [after - before for before, after in pairwise(slopes)]
            sizes += map(abs, bends)
            turns += (before * after < 0 for before, after in pairwise(bends))
    if len(turns) < _LEAST_STEPS or sum(turns) < _LEAST_TURNS * len(turns):
        return 0.0
    steps = trials[0].trend.count + 1 if spec.score == "mean" and trials[0].trend else 1
    return median(sizes) / _BEND_PER_DEVIATION / math.sqrt(steps)


def _do_neighbours_differ(trials: Sequence[TrialState], spec: Spec) -> bool:
    """Return True if nearly equal configs score about as differently as any two of `trials`."""
    if len(trials) < _LEAST_NEIGHBOURS:
        return False
    configs = [flatten(trial.config, spec.paths) for trial in trials]
    columns = [_places([config.get(".".join(path)) for config in configs]) for path in spec.paths]
    near, every = [], []
    for one, other in combinations(range(len(trials)), 2):
        every.append(difference := abs((trials[one].score or 0) - (trials[other].score or 0)))
        if all(abs(column[one] - column[other]) < _NEAR for column in columns):
            near.append(difference)
    return len(near) >= _LEAST_NEIGHBOURS and median(near) > _LEAST_ROUGHNESS * median(every) > 0


def _places(values: Sequence[Json]) -> list[float]:
    """Return each number's rank as a share. Other values are 1 or more apart unless equal."""
    if all(type(value) in (int, float) for value in values):
        ordered = sorted(values)
        ranks = (bisect_left(ordered, v) + bisect_right(ordered, v) for v in values)
        return [rank / 2 / len(values) for rank in ranks]
    keys = list(map(config_key, values))
    return [float(keys.index(key)) for key in keys]
