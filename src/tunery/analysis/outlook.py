"""Says whether more trials, or longer ones, are likely to give a better score."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from tunery.analysis.evidence import FEWEST_TRIALS, Evidence, loss_of
from tunery.analysis.findings import Finding, roughly
from tunery.analysis.noise import noise_of
from tunery.analysis.outcomes import pareto_trials
from tunery.model.trials import TrialState
from tunery.model.units import counted
from tunery.model.values import config_key

_WORTHWHILE = 0.05
"""A gain counts if it is this share of the gap between the best score and a typical early one."""
_TRIALS_PER_PARAMETER = 16
"""With this many and no clear effect, more trials are unlikely to show one."""
_LEAST_STEPS = 8
_PARTS = 8
"""The second half of a curve is cut into at most this many parts, and each must improve."""
_LEAST_FALL = 0.005


def on_budget(evidence: Evidence, earlier: Sequence[Finding]) -> Iterator[Finding]:
    """Yield whether to run more trials, and whether to train longer. `earlier` has the bounds."""
    if any(finding.kind == "move_bound" for finding in earlier):
        text = "Moving the bounds is likely to gain more than further trials in these ranges."
        yield Finding("budget", "move_bounds_first", text)
    elif _is_exhausted(evidence):
        text = "Every config has been tried, so there is nothing left to search."
        yield Finding("budget", "enough", text)
    elif not evidence.is_population:
        yield _on_more_trials(evidence)
    if not evidence.spec.stage:  # Otherwise the best trial has already been trained longer.
        yield from _on_longer_training(evidence)


def _is_exhausted(evidence: Evidence) -> bool:
    spec = evidence.spec
    if evidence.is_population or spec.expected is None or len(evidence.settled) < spec.expected:
        return False
    return spec.trials is None or spec.expected < spec.trials


def _on_more_trials(evidence: Evidence) -> Finding:
    trials, objective = evidence.scored, evidence.spec.objectives[0]
    if not any(model.has_signal for model in evidence.models):
        text = "There is too little evidence to say whether more trials would help."
        if evidence.models and len(trials) >= _TRIALS_PER_PARAMETER * len(evidence.models[0].axes):
            text = "Nothing suggests that more trials would find a better config in these ranges."
        return Finding("budget", "unknown", text)
    if trials[0].stage != trials[-1].stage:
        text = "The trials differ in length, so their scores don't show the search's progress."
        return Finding("budget", "unknown", text)
    first, last = trials[: 3 * len(trials) // 4], trials[3 * len(trials) // 4 :]
    latest = f"The last {counted(len(last), 'trial')}"
    if evidence.spec.objectives[1:]:
        front = pareto_trials(trials, evidence.spec)
        new = sum(trial.id >= last[0].id for trial in front)
        text = f"{latest} gave {new} of the {len(front)} on the Pareto front."
        return Finding("budget", "unknown", text, {"new": new})
    before, whole = _final_losses(evidence, first), _final_losses(evidence, trials)
    if not before or len(whole) < FEWEST_TRIALS:
        text = (
            f"With {counted(len(whole), 'config')} trained in full, it is too early to say that "
            "the search has levelled off."
        )
        return Finding("budget", "unknown", text)
    best, _, third = sorted(whole)[:3]
    gain, noise = min(before) - best, noise_of(evidence)
    chance = 2 * noise.deviation / math.sqrt(evidence.spec.repeats) if noise else 0
    small = _WORTHWHILE * (median(whole[:FEWEST_TRIALS]) - best)
    numbers = {"trials": len(last), "gain": gain, "gap_to_third": third - best}
    text = f"{latest} improved the best {objective.metric} by {roughly(gain)}"
    text = text if gain else f"{latest} found nothing better"
    # A recent gain doesn't foretell another, and a search that only stalls often improves again.
    # One whose best scores also agree seldom does.
    if gain <= max(chance, 2 * small) and third - best <= small:
        text += (
            f", and the best three are within {roughly(third - best)}. More trials are unlikely "
            "to gain much."
        )
        return Finding("budget", "enough", text, numbers)
    text += (
        f", and the best three differ by {roughly(third - best)}. The search has not levelled "
        "off, but it is not clear whether more trials would help."
    )
    return Finding("budget", "unknown", text, numbers)


def _final_losses(evidence: Evidence, trials: list[TrialState]) -> list[float]:
    """Return the mean loss of each config that trained in full, in the order of the trials."""
    runs: dict[object, list[float]] = {}
    for trial in trials:
        if trial.status == "completed" or evidence.spec.score == "best":
            loss = loss_of(trial.score, evidence.spec.objectives[0])
            runs.setdefault(config_key(trial.config), []).append(loss)
    return [fmean(losses) for losses in runs.values() if len(losses) >= evidence.spec.repeats]


def _on_longer_training(evidence: Evidence) -> Iterator[Finding]:
    """Yield a finding if the best trial improved steadily up to its end."""
    curve = evidence.losses_of(best := evidence.leaders[0])
    if best.status != "completed" or len(curve) < _LEAST_STEPS:
        return
    late = list(curve.values())[len(curve) // 2 - 2 :]
    size = -(-len(late) // _PARTS)
    means = [fmean(late[max(end - size, 0) : end]) for end in range(len(late), 0, -size)]
    fall = means[len(means) // 2] - means[0]
    if means == sorted(set(means)) and fall > _LEAST_FALL * abs(means[0]):
        steps = list(curve)
        span = steps[-1] - steps[-1 - size * (len(means) // 2)]
        text = (
            f"The best trial was still improving at its end, by about {roughly(fall)} over its "
            f"last {counted(span, 'step')}. Longer training may help."
        )
        yield Finding("budget", "longer_training", text, {"gain": fall, "steps": span})
