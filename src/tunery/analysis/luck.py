"""Says how noisy the scores are, and how much of the gain over the baseline may be luck."""

import math
from collections.abc import Hashable, Iterator
from itertools import pairwise
from statistics import StatisticsError, correlation, fmean, median
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from tunery.analysis.evidence import Evidence, History
from tunery.analysis.findings import Finding, listed
from tunery.analysis.history import curve_of
from tunery.analysis.outcomes import baseline_trial, pareto_trials
from tunery.model.ranking import is_proven
from tunery.model.trials import TrialState
from tunery.model.units import counted, format_number
from tunery.model.values import Json, config_key

_DOUBT = 0.025
"""The probability with which chance alone may give a gain that is called real."""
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
            runs.setdefault(config_key(trial.config), []).append(
                spec.objectives[0].loss(trial.score)
            )
    if repeated := sorted((each for each in runs.values() if each[1:]), key=fmean)[:_MEASURED]:
        gaps = [loss - fmean(losses) for losses in repeated for loss in losses]
        freedom = len(gaps) - len(repeated)
        return Noise(math.hypot(*gaps) / math.sqrt(freedom), freedom)
    if spec.score == "mean" or not (top := _finalists(evidence)):
        return None
    deviation = _between_steps(top, spec.objectives[0].metric, evidence.history)
    return Noise(deviation, 0) if deviation else None


def _finalists(evidence: Evidence) -> list[TrialState]:
    return [trial for trial in evidence.leaders if is_proven(trial, evidence.spec)][:_NOISE_TOP]


def on_noise(evidence: Evidence) -> Iterator[Finding]:
    """Yield the size of the noise, and whether the best few trials differ by less than it."""
    spec, noise, top = evidence.spec, noise_of(evidence), _finalists(evidence)
    metric = spec.objectives[0].metric
    if noise is None:
        text = "No config ran twice, so the noise is unknown. `tunery confirm` measures it."
        yield Finding("noise", "unknown", text)
        return
    numbers: dict[str, Json] = {"deviation": noise.deviation}
    if noise.freedom:
        text = f"Runs of one config differ in {metric} with a standard deviation of {noise.deviation:.2g}."
        text = text if noise.deviation else f"Runs of one config gave the same {metric}."
        yield Finding("noise", "between_runs", text, numbers)
    else:
        text = (
            f"Late in the best trials, {metric} jumps by about {noise.deviation:.2g} from step to "
            "step. Runs with other seeds may differ by more, which `tunery confirm` measures."
        )
        yield Finding("noise", "between_steps", text, numbers)
    if len(top) < _NOISE_TOP or spec.objectives[1:] or evidence.is_population:
        return
    gap = abs((top[0].score or 0) - (top[-1].score or 0))
    chance = noise.deviation * (math.sqrt(2 / spec.repeats) if noise.freedom else 1)
    if gap < chance:
        ids = [trial.id for trial in top]
        text = (
            f"The best {_NOISE_TOP} configs (trials {listed(list(map(str, ids)))}) differ by {gap:.2g} "
            f"in {metric}, and chance alone gives about {chance:.2g}. Take them as tied."
        )
        yield Finding("noise", "tied", text, {"trials": ids, "gap": gap, "chance": chance})


def on_gain(evidence: Evidence) -> Iterator[Finding]:
    """Yield the best score, and how it compares with the baseline's."""
    spec, best = evidence.spec, evidence.leaders[0]
    objective = spec.objectives[0]
    text = f"Trial {best.id} is the best, with {objective.metric} {format_number(best.score)}"
    text += "." if best.status == "completed" else ", but it did not train in full."
    numbers: dict[str, Json] = {"trial": best.id, "metric": objective.metric, "score": best.score}
    if spec.objectives[1:]:
        front = [trial.id for trial in pareto_trials(evidence.scored, spec)]
        text = text.replace("the best,", "the best on the first objective,", 1)
        text += f" The Pareto front has {counted(len(front), 'trial')}."
        numbers["front"] = front
    baseline = baseline_trial(evidence.sweep_state.trials, spec)
    if baseline is None:
        text += " There is no baseline. To have one, give your current config as `initial`."
        yield Finding("gain", "no_baseline", text, numbers)
        return
    name = f"the baseline (trial {baseline.id})"
    if spec.is_baseline(best.config) and not best.parent:
        yield Finding(
            "gain", "no_gain", f"{text} It is the baseline, and no trial beat it.", numbers
        )
        return
    if baseline.status != "completed" or baseline.score is None:
        yield Finding(
            "gain",
            "unknown",
            f"{text} The gain is unknown, because {name} has no final score.",
            numbers,
        )
        return
    gain = objective.loss(baseline.score) - objective.loss(best.score)
    numbers |= {"baseline": baseline.id, "baseline_score": baseline.score, "gain": gain}
    if gain <= 0:
        yield Finding("gain", "no_gain", f"{text} That is no better than {name}.", numbers)
        return
    share = f" ({100 * gain / abs(baseline.score):.3g}%)" if baseline.score else ""
    text += (
        f" That is {gain:.4g}{share} better than {name}, which has {format_number(baseline.score)}."
    )
    if _beats_noise(evidence, gain, best, baseline):
        yield Finding(
            "gain", "real_gain", f"{text} The gain is more than noise would give.", numbers
        )
    elif _follows_trend(evidence, best, baseline):
        text += " Similar configs bear out a gain, though luck may add to its size."
        yield Finding("gain", "real_gain", text, numbers)
    else:
        text += " The trials don't show whether that is more than luck."
        yield Finding("gain", "unknown", text, numbers)


def _beats_noise(evidence: Evidence, gain: float, best: TrialState, baseline: TrialState) -> bool:
    """Test the gain against the noise between runs, allowing for the choice of the best config."""
    noise = noise_of(evidence)
    if noise is None or noise.freedom < 2:
        return False
    rivals = max(len({config_key(trial.config) for trial in evidence.scored}) - 1, 1)
    error = noise.deviation * math.sqrt(sum(1 / (len(t.pooled) or 1) for t in (best, baseline)))
    return bool(gain > error * stdtrit(noise.freedom, 1 - _DOUBT / rivals))


def _follows_trend(evidence: Evidence, best: TrialState, baseline: TrialState) -> bool:
    """Return True if the model of the first objective is sure that the best config is better."""
    for model in evidence.models[:1]:
        rows = {config_key(trial.config): row for row, trial in enumerate(model.trials)}
        pair = [rows.get(config_key(trial.config)) for trial in (best, baseline)]
        if model.objective == evidence.spec.objective and None not in pair and model.has_signal:
            draws = model.effects.at_rows(np.array(pair))
            return bool(np.mean(draws[:, 0] >= draws[:, 1]) < _DOUBT)
    return False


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


def _correlation(first: list[float], second: list[float]) -> float:
    """Return the correlation. If either is constant, return NaN, which fails every comparison."""
    try:
        return correlation(first, second)
    except StatisticsError:
        return math.nan
