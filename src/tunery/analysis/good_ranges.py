"""Says which parameters matter, and which of their values are good."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from tunery.analysis.axes import Axis, rounded, value_text
from tunery.analysis.evidence import FEWEST_TRIALS, Evidence, ScoreModel
from tunery.analysis.findings import Finding, listed
from tunery.analysis.history import schedule_of
from tunery.model.units import counted, format_number
from tunery.model.values import Json, flatten
from tunery.numerics.effects import Indices

_CLOSE = 0.15
"""A value is good if it is this close to the best, as a share of the parameter's whole effect."""
_OUTSIDE = 0.05
"""The probability that the best value is beyond either end of the good range."""
_SMALL_SWEEP = 50


def on_parameters(evidence: Evidence) -> Iterator[Finding]:
    """Yield a finding for each parameter that matters, the strongest first, and one on the rest."""
    if evidence.is_population and evidence.leaders:
        yield _on_schedule(evidence)
    if not evidence.models:
        yield Finding("parameters", "unknown", _why_no_model(evidence))
    for model in evidence.models:
        sizes = {at: float(np.ptp(draws.mean(axis=0))) for at, draws in model.profiles.items()}
        for at in sorted(sizes, key=lambda at: -sizes[at]):
            yield _on_one(evidence, model, at)
        if others := [axis.name for at, axis in enumerate(model.axes) if at not in sizes]:
            yield _on_the_rest(evidence, model, others)


def _why_no_model(evidence: Evidence) -> str:
    scores = [trial.score for trial in evidence.scored if trial.parent is None]
    if len(scores) > 1 and len(set(scores)) == 1:
        return (
            f"All {len(scores):,} scores are {format_number(scores[0])}. Check that the parameters "
            "reach the training."
        )
    if len(scores) >= FEWEST_TRIALS:
        return "Too few different configs have a score to tell which parameters matter."
    return (
        f"With {counted(len(scores), 'scored trial')}, it is too early to tell which parameters "
        f"matter. That takes at least {FEWEST_TRIALS}, and usually 20 or more."
    )


def good_levels(model: ScoreModel, at: int) -> Indices:
    """Return the levels that are close to the best or may be the best, and the best trial's."""
    axis, draws = model.axes[at], model.profiles[at]
    means, bests = draws.mean(axis=0), draws.argmin(axis=1)
    is_good = means <= means.min() + _CLOSE * np.ptp(means)
    is_good[axis.levels[model.ranked_with(axis)[0]]] = True
    if not axis.is_ordered:
        return np.flatnonzero(
            is_good | (np.bincount(bests, minlength=len(means)) > 2 * _OUTSIDE * len(bests))
        )
    is_good[np.quantile(bests, [_OUTSIDE, 1 - _OUTSIDE], method="nearest")] = True
    good = np.flatnonzero(is_good)
    return np.arange(good[0], good[-1] + 1)


def _on_one(evidence: Evidence, model: ScoreModel, at: int) -> Finding:
    axis, good = model.axes[at], good_levels(model, at)
    numbers: dict[str, Json] = {
        "parameter": axis.name,
        "metric": model.objective.metric,
        "probability": round(float(model.effects.probabilities[at]), 3),
    }
    if axis.numbers is None:
        numbers["values"] = [axis.values[level] for level in good]
        where = f"at {listed([value_text(value) for value in numbers['values']], 'or')}"
    else:
        low, high = _short_value(axis, good[0]), _short_value(axis, good[-1])
        numbers |= {"low": low, "high": high}
        where = f"from {value_text(low)} to {value_text(high)}"
        where = f"at {value_text(low)}" if low == high else where
    text = f"{axis.label} matters{for_metric(evidence, model)}, "
    if len(good) == len(axis.values):
        text += "but its best value is not clear. That may depend on the other parameters."
    else:
        text += f"and does well {where}.{_comparison(model, axis, good)}"
    return Finding("parameters", "matters", text, numbers)


def for_metric(evidence: Evidence, model: ScoreModel) -> str:
    """Return the words that name a model's objective, if the sweep has several."""
    return f" for {model.objective.metric}" if evidence.spec.objectives[1:] else ""


def _short_value(axis: Axis, level: int) -> Json:
    """Return a level's value without the digits that are finer than the levels."""
    value, is_end = axis.values[level], level in (0, len(axis.values) - 1)
    if isinstance(value, int) or is_end or axis.numbers is None or value in axis.numbers:
        return value
    return rounded(value, (value - axis.values[level - 1]) / 2)


def _comparison(model: ScoreModel, axis: Axis, good: Indices) -> str:
    """Return a sentence that compares the trials at the good levels with the others."""
    inside = np.isin(axis.levels, good)
    outside = ~inside & (axis.levels >= 0)
    # A sample favours the best trials, so its counts and medians would mislead.
    if model.is_sample or not outside.any():
        return ""
    is_full = model.is_complete & np.isfinite(model.losses)
    if is_full[inside | outside].all():
        there, elsewhere = (median(model.losses[side].tolist()) for side in (inside, outside))
        first, second = (format_number(model.objective.score(n)) for n in (there, elsewhere))
        text = f" The median {model.objective.metric} is {first} there, and {second} elsewhere."
        return text if there < elsewhere and first != second else ""
    # Trials that stopped at different steps have no scores in common, but they do have ranks.
    is_better = np.argsort(model.order) < len(model.order) / 2
    if is_better[inside].mean() <= is_better[outside].mean():
        return ""
    return (
        f" {is_better[inside].sum()} of {counted(int(inside.sum()), 'trial')} there ranked in the "
        f"better half, against {is_better[outside].sum()} of {outside.sum()} elsewhere."
    )


def _on_the_rest(evidence: Evidence, model: ScoreModel, names: list[str]) -> Finding:
    count, metric = len(model.trials), model.objective.metric
    trials = f"a sample of {count} trials" if model.is_sample else f"{count} trials"
    if model.has_signal:
        text = f"No clear effect{for_metric(evidence, model)} was found for {listed(names, 'or')}."
        text += f" A small one would not show in {trials}." * (
            count < _SMALL_SWEEP or model.is_sample
        )
    else:
        text = f"In {trials}, no parameter has an effect on {metric} that stands out from chance."
        text += " More trials may show one." * (count < _SMALL_SWEEP)
    numbers = {"parameters": names, "metric": metric, "trials": count}
    return Finding("parameters", "unknown", text, numbers)


def _on_schedule(evidence: Evidence) -> Finding:
    """Say how the winner of a population changed its config."""
    entries = schedule_of(evidence.leaders[0], evidence.sweep_state.trials)
    first, last = (flatten(entries[at]["config"], evidence.spec.paths) for at in (0, -1))
    moves = [
        f"{name} went from {value_text(first[name])} to {value_text(value)}"
        for name, value in last.items()
        if first.get(name, value) != value
    ]
    text = f"In the winner's training, {listed(moves)}." if moves else "The winner kept its config."
    text += " Only the first members of a population are independent, so only they are compared."
    return Finding("parameters", "schedule", text, {"first": first, "last": last})
