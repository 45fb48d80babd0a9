"""Says what early stopping saved, and whether early ranks foretold late ones."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random
from statistics import NormalDist, mode
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from tunery.analysis.evidence import Evidence
from tunery.analysis.findings import Finding
from tunery.analysis.outcomes import savings_of
from tunery.model.ranking import scaled_steps
from tunery.model.units import counted, format_number
from tunery.model.values import Step

Sample = Sequence[Sequence[float]]
"""For each of some trials that reached a step, its losses at the steps up to that one."""

_PAIRS = (20, 6)
"""The late step is the last that this many trials reached: the first number, or else the second."""
_MOST_HISTORIES = 100
_MOST_ENTRIES = 50_000
"""The most history entries that are read for each step that is looked at."""
_MOST_RUNGS = 2
"""The most steps between the early one and the late one that are looked at."""
_WEAK = 0.3
_USEFUL = 0.6
"""Ranks mislead if their correlation is below `_WEAK` and surely below this, and the reverse."""
_CONFIDENCE = 0.97
_LEAST_SPREAD = 1e-6


def on_early_stopping(evidence: Evidence) -> Iterator[Finding]:
    """Yield the steps that were saved, and whether the early ranks could be trusted."""
    spec, trials = evidence.spec, evidence.scored
    if evidence.is_population:
        return
    cuts = [scaled_steps(trial, spec) for trial in trials if trial.status != "completed"]
    stops_early = spec.scheduler.name != "fifo" and bool(cuts)
    if savings := savings_of(evidence.settled, spec):
        saved = 1 - savings.ran / savings.would
        text = (
            f"Stopping {counted(len(cuts), 'trial')} early saved {saved:.0%} "
            f"of the steps: {savings.ran:,.0f} ran, in place of {savings.would:,.0f}."
        )
        numbers = {"stopped": len(cuts), "steps": savings.ran, "steps_without": savings.would}
        yield Finding("early_stopping", "savings", text, numbers)
    furthest = max((scaled_steps(trial, spec) for trial in trials), default=0)
    early = mode(cuts) if stops_early else math.ceil((spec.max_steps or furthest) / 9)
    has_length = spec.max_steps or spec.learns_length or stops_early
    if has_length and (finding := _on_ranks(evidence, early, cuts, stops_early)):
        yield finding
    elif stops_early:
        full = counted(len(trials) - len(cuts), "trial")
        text = f"With {full} trained in full, it is not known whether the right ones were stopped."
        yield Finding("early_stopping", "unknown", text)


def _on_ranks(
    evidence: Evidence, early: Step, cuts: list[Step], stops_early: bool
) -> Finding | None:
    """Compare the ranks at an early step with the late ones. Return None if too few have both."""
    reached = sorted(
        (scaled_steps(trial, evidence.spec) for trial in evidence.scored), reverse=True
    )
    lates = (reached[count - 1] for count in _PAIRS if count <= len(reached))
    if not (late := next((step for step in lates if step >= 2 * early), None)):
        return None
    between = Counter(cut for cut in cuts if early < cut < late).most_common(_MOST_RUNGS)
    steps = [early, *sorted(step for step, _ in between), late]
    samples = [list(_losses_at(steps[: n + 1], evidence)) for n in range(len(steps))]
    if (count := min(map(len, samples))) < _PAIRS[-1]:
        return None
    estimate = correlation_among_all(samples, stdtrit(count - len(steps), _CONFIDENCE))
    if estimate is None:
        return None

    first, last = format_number(early), format_number(late)
    how = f"their correlation is about {estimate.likely:.2f}, judging by {count} trials."
    if estimate.likely < _WEAK and estimate.at_most < _USEFUL:
        kind, text = (
            "misleading",
            f"Ranks at step {first} say little of ranks at step {last}: {how} ",
        )
        text += (
            f"Good trials may have been stopped. Next time, set `min_steps` above {first}, or "
            "`scheduler` to fifo."
            if stops_early
            else "Stopping trials that early would lose good ones."
        )
    elif estimate.likely >= _USEFUL and estimate.at_least >= _WEAK:
        kind, text = "trusted", f"Ranks at step {first} foretold those at step {last}: {how}"
        text += " Stopping poor trials early would have saved time." * (not stops_early)
    elif stops_early:
        kind = "unknown"
        text = (
            f"It is not clear how well ranks at step {first} foretold those at step {last}. Their "
            f"correlation is between {estimate.at_least:.1f} and {estimate.at_most:.1f}, judging "
            f"by {count} trials."
        )
    else:
        return None
    numbers = {
        "early_step": early,
        "late_step": late,
        "trials": count,
        "correlation": estimate.likely,
    }
    return Finding("early_stopping", kind, text, numbers | {"interval": list(estimate[1:])})


def _losses_at(steps: list[Step], evidence: Evidence) -> Iterator[list[float]]:
    """Yield the losses at these steps, for a sample of the trials that reached the last one."""
    spec, entries_read = evidence.spec, 0
    reached = [trial for trial in evidence.scored if scaled_steps(trial, spec) >= steps[-1]]
    for trial in Random(0).sample(reached, min(len(reached), _MOST_HISTORIES)):
        history = evidence.history(trial.id)
        scores = evidence.scores_at(trial, steps, spec.objectives[0])
        # A trial that reports only at its end has no early score.
        if None not in scores and (not steps[1:] or history[0]["step"] < steps[-1]):
            yield [spec.objectives[0].loss(score) for score in scores]
        if (entries_read := entries_read + len(history)) > _MOST_ENTRIES:
            return


class _Estimate(NamedTuple):
    """An estimate of a correlation, and bounds on it."""

    likely: float
    at_least: float
    at_most: float


def correlation_among_all(samples: Sequence[Sample], errors: float) -> _Estimate | None:
    """Estimate the correlation of the first step with the last, had no trial been stopped.

    `samples` has a sample for each step. The bounds allow for `errors` standard errors.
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
    slopes = (first, first - margin, first + margin)
    return _Estimate(*(slope / math.hypot(slope, *later) for slope in slopes))


def _normal_scores(values: Sequence[float], among: Sequence[float]) -> list[float]:
    """Return each value's rank in `among` as a normal quantile, so that no outlier matters."""
    ordered, quantile = sorted(among), NormalDist().inv_cdf
    ranks = ((bisect_left(ordered, value) + bisect_right(ordered, value)) / 2 for value in values)
    return [quantile((rank + 0.5) / (len(ordered) + 1)) for rank in ranks]
