"""Says what the best trial gained over the baseline, and whether that is more than luck."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import stdtrit

from tunery.analysis.confirmation import Confirmation
from tunery.analysis.evidence import Evidence
from tunery.analysis.findings import Finding
from tunery.analysis.noise import noise_of
from tunery.analysis.outcomes import baseline_trial, best_trial, pareto_trials
from tunery.model.trials import TrialState
from tunery.model.units import counted, format_number
from tunery.model.values import Json, config_key

_DOUBT = 0.025
"""The probability with which chance alone may give a gain that is called real."""


def on_gain(evidence: Evidence) -> Iterator[Finding]:
    """Yield the best score, and how it compares with the baseline's."""
    if (confirmation := evidence.confirmation) and confirmation.winner:
        yield _on_confirmed(evidence, confirmation)
    else:
        yield _on_searched(evidence)
    best = best_trial(evidence.sweep_state.trials, evidence.spec)
    if best and best.origin == "longer":
        score = evidence.sweep_state.trial(best.id).score
        text = (
            f"Trial {best.id} trained the config of trial {best.source} longer, to step "
            f"{format_number(best.step)}, and reached {format_number(score)}. It is now the best."
        )
        yield Finding("gain", "longer", text, {"trial": best.id, "score": score})


def _on_confirmed(evidence: Evidence, confirmation: Confirmation) -> Finding:
    winner, metric = confirmation.finalists[0], evidence.spec.objectives[0].metric
    text = (
        f"The config of trial {winner.trial} won the confirmation, with {metric} "
        f"{format_number(confirmation.score)}{_within(confirmation.interval, confirmation)}."
    )
    numbers: dict[str, Json] = {"trial": winner.trial, "metric": metric}
    numbers |= {"score": confirmation.score, "interval": confirmation.interval}
    baseline = next((each for each in confirmation.finalists if each.is_baseline), None)
    if baseline is winner:
        return Finding("gain", "no_gain", f"{text} It is the baseline.", numbers)
    if baseline is None or baseline.difference is None:
        return Finding("gain", "no_baseline", f"{text} No baseline was confirmed with it.", numbers)
    gain = baseline.difference
    numbers |= {"baseline": baseline.trial, "baseline_score": baseline.mean, "gain": gain}
    text += (
        f" On the same seeds, it gained {gain:.4g}"
        f"{_within(baseline.difference_interval, confirmation)} over the baseline."
    )
    if baseline.is_beaten or (confirmation.has_identical_runs and gain > 0):
        return Finding("gain", "real_gain", text, numbers)
    return Finding("gain", "unknown", f"{text} That may be luck.", numbers)


def _within(interval: tuple[float, float] | None, confirmation: Confirmation) -> str:
    if interval is None:
        return ""
    low, high = map(format_number, interval)
    return f" ({confirmation.confidence:.0%} interval {low} to {high})"


def _on_searched(evidence: Evidence) -> Finding:
    spec, best = evidence.spec, evidence.leaders[0]
    objective = spec.objectives[0]
    title = f"the best{' on the first objective' * bool(spec.objectives[1:])}"
    title += " of the search" * (len(evidence.searched) < len(evidence.sweep_state.trials))
    text = f"Trial {best.id} is {title}, with {objective.metric} {format_number(best.score)}"
    text += f" as the mean of {len(best.pooled)} runs" * bool(best.pooled[1:])
    text += "." if best.status == "completed" else ", but it did not train in full."
    numbers: dict[str, Json] = {"trial": best.id, "metric": objective.metric, "score": best.score}
    if spec.objectives[1:]:
        front = [trial.id for trial in pareto_trials(evidence.scored, spec)]
        text += f" The Pareto front has {counted(len(front), 'trial')}."
        numbers["front"] = front
    baseline = baseline_trial(evidence.searched, spec)
    if baseline is None:
        text += " There is no baseline. To have one, give your current config as `initial`."
        return Finding("gain", "no_baseline", text, numbers)
    name = f"the baseline (trial {baseline.id})"
    if spec.is_baseline(best.config) and not best.parent:
        return Finding(
            "gain", "no_gain", f"{text} It is the baseline, and no trial beat it.", numbers
        )
    if baseline.status != "completed" or baseline.score is None:
        return Finding(
            "gain",
            "unknown",
            f"{text} The gain is unknown, because {name} has no final score.",
            numbers,
        )
    gain = objective.loss(baseline.score) - objective.loss(best.score)
    numbers |= {"baseline": baseline.id, "baseline_score": baseline.score, "gain": gain}
    if gain <= 0:
        return Finding("gain", "no_gain", f"{text} That is no better than {name}.", numbers)
    share = f" ({100 * gain / abs(baseline.score):.3g}%)" if baseline.score else ""
    text += (
        f" That is {gain:.4g}{share} better than {name}, which has {format_number(baseline.score)}."
    )
    if _beats_noise(evidence, gain, best, baseline):
        return Finding(
            "gain", "real_gain", f"{text} The gain is more than noise would give.", numbers
        )
    if _follows_trend(evidence, best, baseline):
        text += " Similar configs bear out a gain, though luck may add to its size."
        return Finding("gain", "real_gain", text, numbers)
    text += " The trials don't show whether that is more than luck."
    return Finding("gain", "unknown", text, numbers)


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
