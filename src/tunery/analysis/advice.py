"""Advice on a sweep's results, which the dashboard shows.

There are three kinds: the best trials lie at a bound of a range, early ranks say little of late
ones, or the best trials differ by less than their noise. Each is given only on clear statistical
evidence. Start at `advice_on`.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from random import Random
from statistics import NormalDist, StatisticsError, correlation, fmean, median, mode
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunery.analysis.history import curve_of
from tunery.analysis.importance import columns_of
from tunery.analysis.outcomes import best_trials
from tunery.model.ranking import is_proven
from tunery.model.spec import Spec
from tunery.model.trials import Curve, TrialState
from tunery.model.units import format_number
from tunery.model.values import Json, Step, flatten
from tunery.space.notation import parse_space
from tunery.space.parameters import Float, Int, split_group

if TYPE_CHECKING:
    from tunery.engine.sweep_state import SweepState


History = Callable[[int], list[dict[str, Json]]]
"""Gives a trial's history, from its id."""
Sample = Sequence[Sequence[float]]
"""For each of some trials that reached a step, its losses at the steps up to that one."""

# For the advice on bounds.
_LEAST_TRIALS = 20
_BOUNDS_TOP = 5
"""How many of the best trials must lie near the bound."""
# Distances are shares of the range, on the parameter's own scale.
_ON_THE_BOUND = 0.02
_AT_THE_END = 0.1
_NEAR = 0.25
_SLOPE_STANDARD_ERRORS = 2.5
"""How clearly scores must improve toward the bound, in standard errors of the slope."""
_MOST_LEVELS = 8
"""The most values of another choice whose effects are controlled for."""

# For the advice on early ranks.
_LEAST_PAIRS = 20
_MOST_HISTORIES = 100
_MOST_ENTRIES = 50_000
"""The most history entries that are read for each step that is looked at."""
_MOST_RUNGS = 2
"""The most steps between the early one and the late one that are looked at."""
_WEAK = 0.3
"""A correlation below this is reported."""
_USEFUL = 0.6
"""A correlation this high must be ruled out first."""
_RANK_STANDARD_ERRORS = 2.0
"""The standard errors by which it must be ruled out."""
_LEAST_SPREAD = 1e-6

# For the advice on noise.
_NOISE_TOP = 3
"""How many of the best trials are compared with the noise."""
_MEASURED = 10
"""The noise is measured on this many of the best, because bad configs are often noisier."""
_LEAST_STEPS = 10
_MOST_STEPS = 50
_ZIGZAG = -0.3
"""Successive bends of a curve correlate by -2/3 in pure noise, and positively in a smooth one."""


def advice_on(sweep_state: "SweepState", history: History) -> list[str]:
    """Return the advice on a sweep, as sentences. It reads at most a few hundred histories.

    There is none for several objectives. Nor is there any for a population, whose members are
    copies of one another and have had many configs.
    """
    spec = sweep_state.spec
    if len(spec.objectives) != 1 or sweep_state.children:
        return []
    settled = [trial for trial in sweep_state.trials if trial.status not in ("pending", "running")]
    sound = [trial for trial in settled if trial.status != "failed" and trial.score is not None]
    unscored = [trial for trial in settled if trial.status == "failed" or trial.score is None]
    ranked = best_trials(sound, spec, len(sound))
    return [
        *at_bounds(ranked, unscored, spec),
        *misleading_early_ranks(sound, spec, history),
        *within_noise(ranked, spec, history),
    ]


def at_bounds(ranked: list[TrialState], unscored: list[TrialState], spec: Spec) -> Iterator[str]:
    """Yield advice for each bound of a range toward which the scores still improve.

    `ranked` has the best trial first. The `unscored` trials failed or have no score, and count as
    the worst.
    """
    for path, parameter in _ranges(parse_space(spec.space)):
        name = ".".join(path)
        values = [flatten(trial.config, [path]).get(name) for trial in (*ranked, *unscored)]
        inside = [
            (trial, value)
            for trial, value in zip((*ranked, *unscored), values, strict=True)
            if isinstance(value, int | float) and parameter.low <= value <= parameter.high
        ]
        trials, top = [trial for trial, _ in inside], [value for _, value in inside[:_BOUNDS_TOP]]
        if len(trials) < _LEAST_TRIALS or trials[0] is not next(iter(ranked), None):
            continue
        for bound, end, verb in _open_ends(parameter):
            distances = [_distance(value, bound, parameter) for _, value in inside]
            if _gains_at_the_end(trials, distances, name, spec):
                least, most = format_number(min(top)), format_number(max(top))
                spread = least if least == most else f"from {least} to {most}"
                yield (
                    f"The best {_BOUNDS_TOP} of {len(trials):,} trials "
                    f"have {name} {spread}, at the {end} "
                    f"end of its range ({format_number(parameter.low)} to "
                    f"{format_number(parameter.high)}), and scores still improve toward it. If you "
                    f"can, {verb} that bound and run again with more `trials`."
                )


def _ranges(
    group: Mapping[str, object], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Float | Int]]:
    """Yield the path and the parameter of each range in a group, at any depth."""
    for name, entry in group.items():
        if isinstance(entry, dict):
            yield from _ranges(split_group(entry)[0], (*path, name))
        elif isinstance(entry, Float | Int):
            yield (*path, name), entry


def _open_ends(parameter: Float | Int) -> Iterator[tuple[float, str, str]]:
    """Yield each bound that could be moved, with the words for its end and for moving it.

    Most likely nothing lies below 0, below a count of 1, or above a share of 1.
    """
    if parameter.low != 0 and not (isinstance(parameter, Int) and parameter.low == 1):
        yield parameter.low, "lower", "lower"
    if parameter.high not in (0, 1):
        yield parameter.high, "upper", "raise"


def _distance(value: float, bound: float, parameter: Float | Int) -> float:
    """Return how far a value is from a bound, as a share of the range."""
    scale = math.log if parameter.log else float
    return abs(scale(value) - scale(bound)) / (scale(parameter.high) - scale(parameter.low) or 1)


def _gains_at_the_end(
    trials: list[TrialState], distances: list[float], name: str, spec: Spec
) -> bool:
    """Tell whether scores clearly improve toward a bound. The trials are in order, best first."""
    levels = sorted(set(distances))
    if len(levels) < 3 or max(distances[0], median(distances[:_BOUNDS_TOP])) > _AT_THE_END:
        return False
    # Early stopping favours quick starters, so those that were trained in full have a veto.
    proven = [d for trial, d in zip(trials, distances, strict=True) if is_proven(trial, spec)]
    if len(proven) < _BOUNDS_TOP or _correlation(proven, range(len(proven))) < 0:
        return False

    ranks = range(len(trials))
    losses = _normal_scores(ranks, ranks)
    # A search that piles its trials on the bound leaves too few beside it to show a slope there.
    piled = sum(distance <= _ON_THE_BOUND for distance in distances)
    is_pile = 3 * piled > len(trials) and distances[0] <= _ON_THE_BOUND and levels[1] < _NEAR
    near = 1.0 if is_pile else max(_NEAR, levels[1])
    return (
        _certainty_of_slope(trials, losses, distances, near, name, spec) >= _SLOPE_STANDARD_ERRORS
    )


def _certainty_of_slope(
    trials: Sequence[TrialState],
    losses: Sequence[float],
    distances: Sequence[float],
    near: float,
    parameter: str,
    spec: Spec,
) -> float:
    """Return the slope of the loss over the distances from 0 to `near`, in standard errors.

    It is a linear regression that controls for the other parameters and the trials' order.
    """
    loss, distance = np.array(losses), np.array(distances)
    others = [
        column - column.mean() for column in _other_causes(trials, parameter, spec) if column.std()
    ]
    others.sort(key=lambda cause: -abs(cause @ loss) / np.linalg.norm(cause))
    farther = [np.maximum(distance - knot, 0) for knot in (near, (near + 1) / 2)]
    rest = np.column_stack([np.ones_like(loss), *farther, *others[: len(loss) // 4]])
    both = np.column_stack([np.minimum(distance, near), loss])
    weights, _, rank, _ = np.linalg.lstsq(rest, both)
    cause, effect = (both - rest @ weights).T
    if (spread := cause @ cause) < 1e-12:
        return 0.0
    slope = cause @ effect / spread
    variance = np.sum((effect - slope * cause) ** 2) / (len(loss) - rank - 1) / spread
    return float(slope / np.sqrt(variance + 1e-24))


def _other_causes(
    trials: Sequence[TrialState], parameter: str, spec: Spec
) -> Iterator[NDArray[np.float64]]:
    """Yield the regression's columns for what else could explain the losses."""
    # A search that learns gets better with time, and drifts in what doesn't matter meanwhile.
    age = np.log([trial.id for trial in trials])
    yield from (age, (age - age.mean()) ** 2)
    for column in columns_of(spec.space, [trial.config for trial in trials]):
        if column.parameter == parameter:
            continue
        shares = np.array(column.shares)
        yield np.isnan(shares).astype(float)
        if column.is_ordered:
            known = np.nan_to_num(shares, nan=0.5)
            best = known[0]
            yield from (known, (known - best) ** 2, np.abs(known - best))
        else:
            yield from (
                (shares == level).astype(float) for level in np.unique(shares)[:_MOST_LEVELS]
            )


def misleading_early_ranks(trials: list[TrialState], spec: Spec, history: History) -> Iterator[str]:
    """Yield advice if the trials' ranks at an early step say little of their late ranks."""
    if spec.clock != "step" or not spec.max_steps or spec.length or len(trials) < _LEAST_PAIRS:
        return
    cuts = [trial.step for trial in trials if trial.status != "completed"]
    stops_early = spec.scheduler.name != "fifo" and bool(cuts)
    early = mode(cuts) if stops_early else math.ceil(spec.max_steps / 9)
    late = sorted(trial.step for trial in trials)[-_LEAST_PAIRS]
    if late < 2 * early:
        return
    between = Counter(cut for cut in cuts if early < cut < late).most_common(_MOST_RUNGS)
    steps = [early, *sorted(step for step, _ in between), late]
    samples = [list(_losses_at(steps[: n + 1], trials, spec, history)) for n in range(len(steps))]
    if min(map(len, samples)) < _LEAST_PAIRS:
        return

    estimate = correlation_among_all(samples, _RANK_STANDARD_ERRORS)
    if estimate is None or estimate.likely >= _WEAK or estimate.at_most >= _USEFUL:
        return
    first, last = format_number(early), format_number(late)
    fix = (
        f"Good trials may have been stopped. Next time, set `min_steps` above {first}, or "
        "`scheduler` to fifo."
        if stops_early
        else "Stopping trials that early would lose good ones."
    )
    yield (
        f"Ranks at step {first} say little of ranks at step {last}: their correlation is about "
        f"{estimate.likely:.2f}, judging by {len(samples[-1])} trials. {fix}"
    )


def _losses_at(
    steps: Sequence[Step], trials: list[TrialState], spec: Spec, history: History
) -> Iterator[list[float]]:
    """Yield the losses at these steps, for a sample of the trials that reached the last one."""
    reached = [trial for trial in trials if trial.step >= steps[-1]]
    objective, entries_read = spec.objectives[0], 0
    for trial in Random(0).sample(reached, min(len(reached), _MOST_HISTORIES)):
        entries = history(trial.id)
        values = curve_of(entries, objective.metric)
        scores = [_score_at(step, values, spec) for step in steps]
        if None not in scores:
            yield [objective.loss(score) for score in scores]
        if (entries_read := entries_read + len(entries)) > _MOST_ENTRIES:
            return


def _score_at(step: Step, values: dict[Step, float], spec: Spec) -> float | None:
    """Return the score that a scheduler saw at a step, or None if the curve ends before it."""
    curve = Curve(spec.objectives[0], spec.score)
    for reached, value in values.items():
        if spec.score != "last":
            curve.add(reached, value)
        if reached >= step:
            return value if spec.score == "last" else curve.score
    return None


class _Estimate(NamedTuple):
    """An estimate of a correlation, and an upper bound on it."""

    likely: float
    at_most: float


def correlation_among_all(samples: Sequence[Sample], errors: float) -> _Estimate | None:
    """Estimate the correlation of the first step with the last, had no trial been stopped.

    `samples` has a sample for each step. The upper bound allows for `errors` standard errors.
    Return None if the samples vary too little.
    """
    latest = [[losses[-1] for losses in sample] for sample in samples]
    if any(len(set(losses)) < 2 for losses in latest):
        return None
    # Row n has step n as a sum of independent causes, of which each step brings in one.
    weights, margin = np.eye(len(samples)), math.inf
    for n, sample in enumerate(samples[1:], 1):
        scores = np.array(list(map(_normal_scores, zip(*sample, strict=True), latest)))
        scores -= scores.mean(axis=1, keepdims=True)
        causes = np.linalg.solve(weights[:n, :n], scores[:n]).T
        fitted, _, rank, _ = np.linalg.lstsq(causes, scores[n])
        if rank < n:
            return None
        spread = math.hypot(*(scores[n] - causes @ fitted)) / math.sqrt(len(sample) - n - 1)
        weights[n, : n + 1] = [*fitted, max(spread, _LEAST_SPREAD)]
        margin = errors * spread * math.hypot(*np.linalg.pinv(causes)[0])
    first, *later = map(float, weights[-1])
    return _Estimate(*(slope / math.hypot(slope, *later) for slope in (first, first + margin)))


def within_noise(ranked: list[TrialState], spec: Spec, history: History) -> Iterator[str]:
    """Yield advice if the best few trials differ by less than their noise."""
    best = list(islice((trial for trial in ranked if is_proven(trial, spec)), _MEASURED))
    if len(best) < _NOISE_TOP:
        return
    metric, top = spec.objectives[0].metric, best[:_NOISE_TOP]
    gap = abs((top[0].score or 0) - (top[-1].score or 0))
    ids = f"{', '.join(str(trial.id) for trial in top[:-1])} and {top[-1].id}"
    if spec.repeats > 1:
        if gap < (noise := _between_runs(best) * math.sqrt(2 / spec.repeats)):
            yield (
                f"The best {_NOISE_TOP} configs (those of trials "
                f"{ids}) differ by {gap:.2g} in {metric}, "
                f"and chance alone puts about {noise:.2g} between means of {spec.repeats} runs. "
                "Take them as tied, or raise `repeats`."
            )
    elif spec.score != "mean" and gap < (noise := _between_steps(top, metric, history)):
        yield (
            f"The best {_NOISE_TOP} trials ({ids}) differ by {gap:.2g} in {metric}, "
            "which jumps by about "
            f"{noise:.2g} from step to step. Take them as tied, or run their configs again with "
            "`repeats`."
        )


def _between_runs(configs: list[TrialState]) -> float:
    """Return the pooled standard deviation of the scores of each config's repeats."""
    gaps = [(run.score or 0) - (config.score or 0) for config in configs for run in config.pooled]
    return math.hypot(*gaps) / math.sqrt(len(gaps) - len(configs))


def _between_steps(trials: list[TrialState], metric: str, history: History) -> float:
    """Return the deviation around the trend late in training, or 0 for short or smooth curves."""
    deviations, zigzags = [], []
    for trial in trials:
        values = list(curve_of(history(trial.id), metric).values())
        if len(values) < _LEAST_STEPS:
            return 0.0
        tail = values[-min(max(len(values) // 2, 8), _MOST_STEPS) :]
        bends = _differences(_differences(tail))
        # The median passes over a single jump, as when the learning rate is cut.
        deviations.append(median(map(abs, bends)) / 0.6745 / math.sqrt(6))
        zigzags.append(_correlation(bends[:-1], bends[1:]))
    return median(deviations) if fmean(zigzags) < _ZIGZAG else 0.0


def _differences(values: list[float]) -> list[float]:
    return [after - before for before, after in pairwise(values)]


def _normal_scores(values: Sequence[float], among: Sequence[float]) -> list[float]:
    """Return each value's rank in `among` as a normal quantile, so that no outlier matters."""
    ordered, quantile = sorted(among), NormalDist().inv_cdf
    ranks = ((bisect_left(ordered, value) + bisect_right(ordered, value)) / 2 for value in values)
    return [quantile((rank + 0.5) / (len(ordered) + 1)) for rank in ranks]


def _correlation(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the correlation. If either is constant, return NaN, which fails every comparison."""
    try:
        return correlation(first, second)
    except StatisticsError:
        return math.nan
