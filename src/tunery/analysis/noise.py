"""Says how noisy the scores are, and whether the best trials are tied."""

import math
from collections.abc import Hashable, Iterator
from itertools import pairwise
from statistics import StatisticsError, correlation, fmean, median
from typing import NamedTuple

from tunery.analysis.confirmation import Confirmation
from tunery.analysis.evidence import Evidence, loss_of
from tunery.analysis.findings import Finding, listed, roughly
from tunery.model.ranking import is_proven
from tunery.model.trials import TrialState
from tunery.model.values import Json, Step, config_key

_NOISE_TOP = 3
"""How many of the best trials are compared with the noise."""
_MEASURED = 10
"""The noise is measured on this many of the best configs, because bad ones are often noisier."""
_LEAST_STEPS = 10
_MOST_STEPS = 50
_ZIGZAG = -0.3
"""Successive bends of a curve correlate by -2/3 in pure noise, and positively in a smooth one."""


class Noise(NamedTuple):
    """The standard deviation of a good config's score."""

    deviation: float
    freedom: int
    """The degrees of freedom among runs of the same config, or 0 if it is from step to step."""


def noise_of(evidence: Evidence) -> Noise | None:
    """Measure the noise between runs, or else between steps. Return None if neither shows it."""
    spec, runs = evidence.spec, dict[Hashable, list[float]]()
    for trial in evidence.scored:
        if trial.status == "completed" and trial.parent is None:
            key = trial.stage, config_key(trial.config)
            runs.setdefault(key, []).append(loss_of(trial.score, spec.objectives[0]))
    groups = list(runs.values())
    if evidence.confirmation and evidence.confirmation.winner:
        scores = (finalist.scores for finalist in evidence.confirmation.finalists)
        groups = [
            [loss_of(n, spec.objectives[0]) for n in each if n is not None] for each in scores
        ]
    if repeated := sorted((each for each in groups if each[1:]), key=fmean)[:_MEASURED]:
        gaps = [loss - fmean(losses) for losses in repeated for loss in losses]
        freedom = len(gaps) - len(repeated)
        return Noise(math.hypot(*gaps) / math.sqrt(freedom), freedom)
    if spec.score == "mean" or not (top := _finalists(evidence)):
        return None
    deviation = _between_steps([evidence.losses_of(trial) for trial in top])
    return Noise(deviation, 0) if deviation else None


def _finalists(evidence: Evidence) -> list[TrialState]:
    return [trial for trial in evidence.leaders if is_proven(trial, evidence.spec)][:_NOISE_TOP]


def on_noise(evidence: Evidence) -> Iterator[Finding]:
    """Yield the size of the noise, and whether the best few trials differ by less than it."""
    spec, noise, top = evidence.spec, noise_of(evidence), _finalists(evidence)
    metric = spec.objectives[0].metric
    can_confirm = not (spec.target.is_unknown or spec.target.is_outside)
    measure = "`tunery confirm`" if can_confirm else "A rerun on several seeds"
    if noise is None:
        text = f"No config ran twice, so the noise is unknown. {measure} measures it."
        yield Finding("noise", "unknown", text)
        return
    numbers: dict[str, Json] = {"deviation": noise.deviation}
    if noise.freedom:
        text = f"Between runs of one config, {metric} has a standard deviation of "
        text += f"{roughly(noise.deviation)}."
        text = text if noise.deviation else f"Runs of one config gave the same {metric}."
        yield Finding("noise", "between_runs", text, numbers)
    else:
        text = (
            f"Late in the best trials, {metric} has a noise of about "
            f"{roughly(noise.deviation)} from step to step. "
            f"Runs with other seeds may differ by more. {measure} measures that."
        )
        yield Finding("noise", "between_steps", text, numbers)
    if evidence.confirmation and evidence.confirmation.winner:
        yield from _on_finalists(evidence.confirmation)
        return
    if len(top) < _NOISE_TOP or spec.objectives[1:] or evidence.is_population:
        return
    gap = abs((top[0].score or 0) - (top[-1].score or 0))
    chance = noise.deviation * (math.sqrt(2 / spec.repeats) if noise.freedom else 1)
    if gap < chance:
        ids = [trial.id for trial in top]
        text = (
            f"The best {_NOISE_TOP} configs (trials {listed(list(map(str, ids)))}) differ by "
            f"{roughly(gap)} in {metric}, and chance alone gives about {roughly(chance)}. "
            "Take them as tied."
        )
        yield Finding("noise", "tied", text, {"trials": ids, "gap": gap, "chance": chance})


def _on_finalists(confirmation: Confirmation) -> Iterator[Finding]:
    """Yield whether the fresh runs tell the winner from the other finalists."""
    if confirmation.has_identical_runs or not confirmation.rivals:
        return
    if ids := [rival.trial for rival in confirmation.rivals if not rival.is_beaten]:
        names = listed([f"trial {id}" for id in ids], "or")
        text = f"The fresh runs can't tell the winner from {names}. Take them as tied."
        yield Finding("noise", "tied", text, {"trials": [confirmation.finalists[0].trial, *ids]})
    else:
        yield Finding("noise", "clear_winner", "The winner beats every other finalist.")


def _between_steps(curves: list[dict[Step, float]]) -> float:
    """Return the deviation around the trend late in training, or 0 for short or smooth curves."""
    if min(map(len, curves)) < _LEAST_STEPS:
        return 0.0
    bends = [_late_bends(list(curve.values())) for curve in curves]
    if not fmean(_correlation(each[:-1], each[1:]) for each in bends) < _ZIGZAG:
        return 0.0
    own = median(map(_deviation, bends))
    gaps = [[a[step] - b[step] for step in a if step in b] for a, b in pairwise(curves)]
    if not gaps or min(map(len, gaps)) < _LEAST_STEPS:
        return own
    # Jumps that all trials share, as from the same batches, don't change their order.
    unshared = median(_deviation(_late_bends(gap)) for gap in gaps) / math.sqrt(2)
    return unshared if unshared < own / 2 else own


def _late_bends(values: list[float]) -> list[float]:
    return _differences(_differences(values[-min(max(len(values) // 2, 8), _MOST_STEPS) :]))


def _deviation(bends: list[float]) -> float:
    # The median passes over a single jump, as when the learning rate is cut.
    return median(map(abs, bends)) / 0.6745 / math.sqrt(6)


def _differences(values: list[float]) -> list[float]:
    return [after - before for before, after in pairwise(values)]


def _correlation(first: list[float], second: list[float]) -> float:
    """Return the correlation. If either is constant, return NaN, which fails every comparison."""
    try:
        return correlation(first, second)
    except StatisticsError:
        return math.nan
