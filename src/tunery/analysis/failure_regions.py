"""Says why trials fail, and finds the part of the space in which they do.

A region is one condition, such as `lr >= 0.1`, or two together. The evidence is a Bayes factor that
is averaged over all the regions that were considered, so trying many of them gains nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, logsumexp

from tunery.analysis.axes import Axis, axes_of, value_text
from tunery.analysis.evidence import Evidence
from tunery.analysis.findings import Finding
from tunery.analysis.outcomes import group_failures
from tunery.model.units import counted
from tunery.model.values import Json
from tunery.numerics.effects import Floats

Mask = NDArray[np.bool_]

_MOST_CAUSES = 4
_MOST_TRIALS = 2000
_MOST_CONDITIONS = 400
_MOST_CUTS = 30
_LEAST_FACTOR = 20
"""The Bayes factor that a region needs, times the number of causes."""
_INSIDE, _OUTSIDE, _ANYWHERE = (2, 0.7), (0.3, 3), (0.7, 2)
"""The beta priors of the rate of failure: in a region, outside it, and if there is none."""
_PAIR_PRIOR = 0.25
_LONGEST_REASON = 120


class _Condition(NamedTuple):
    """A comparison of one parameter with a value, and the trials that meet it."""

    axis: Axis
    relation: str
    value: Json
    holds: Mask


def on_failures(evidence: Evidence) -> Iterator[Finding]:
    """Yield a finding for each of the commonest causes of failure."""
    trials = evidence.settled
    causes = _causes(evidence)
    if not causes:
        if trials:
            yield Finding("failures", "none", "No trial failed or diverged.")
        return
    sample = trials[:: -(-len(trials) // _MOST_TRIALS)]
    axes = axes_of(evidence.spec.space, [trial.config for trial in sample])
    cuts = int(np.clip(_MOST_CONDITIONS // (2 * len(axes) or 1), 4, _MOST_CUTS))
    conditions = [condition for axis in axes for condition in _conditions(axis, cuts)]
    ids, shown = np.array([trial.id for trial in sample]), causes[:_MOST_CAUSES]
    for cause, failed in shown:
        text = f"{len(failed):,} of {counted(len(trials), 'trial')} {cause}."
        numbers = {"cause": cause, "failed": len(failed), "trials": len(trials), "first": failed[0]}
        is_failed = np.isin(ids, failed)
        if region := _region(conditions, is_failed, _LEAST_FACTOR * len(shown)):
            yield _on_region(text, numbers, region, is_failed, len(sample) < len(trials))
        elif 2 < len(failed) < len(trials):
            text += f" No part of the space stands out. The first is trial {failed[0]}."
            yield Finding("failures", "unknown", text, numbers)
        else:
            yield Finding("failures", "unknown", f"{text} See trial {failed[0]}.", numbers)
    if rest := sum(len(failed) for _, failed in causes[_MOST_CAUSES:]):
        text = f"{counted(rest, 'more trial')} failed for other causes."
        yield Finding("failures", "unknown", text, {"failed": rest})


def _causes(evidence: Evidence) -> list[tuple[str, list[int]]]:
    """Return the words for each cause and its trials' ids, the commonest first."""
    causes = {
        "diverged to NaN or infinity": [t.id for t in evidence.settled if evidence.has_diverged(t)]
    }
    for reason, ids in group_failures(evidence.settled):
        line = reason.partition("\n")[0].rstrip(".")
        if "may have run out of memory" in reason:
            cause = "were killed, perhaps for lack of memory"
        elif any(
            sign in reason.lower() for sign in ("out of memory", "memoryerror", "resourceexhausted")
        ):
            cause = "ran out of memory"
        else:
            cause = f"failed ({line[:_LONGEST_REASON]}{'...' * (len(line) > _LONGEST_REASON)})"
        causes[cause] = sorted([*causes.get(cause, ()), *ids])
    return sorted(((cause, ids) for cause, ids in causes.items() if ids), key=lambda c: -len(c[1]))


def _conditions(axis: Axis, most_cuts: int) -> Iterator[_Condition]:
    if axis.numbers is None:
        for level in np.argsort(-np.bincount(axis.levels[axis.levels >= 0]))[:most_cuts]:
            yield _Condition(axis, "==", axis.values[level], axis.levels == level)
        return
    tried = np.unique(axis.numbers[axis.levels >= 0])
    for cut in np.unique(np.linspace(0, len(tried) - 1, most_cuts + 2)[1:-1].astype(int)):
        yield _Condition(axis, "<=", tried[cut], axis.numbers <= tried[cut])
        yield _Condition(axis, ">=", tried[cut + 1], axis.numbers >= tried[cut + 1])


def _region(conditions: list[_Condition], is_failed: Mask, least_factor: float) -> list[_Condition]:
    """Return the conditions under which trials fail, or none if chance could explain them."""
    if not conditions or not 1 < is_failed.sum() < len(is_failed):
        return []
    holds = np.array([condition.holds for condition in conditions], dtype=np.float32)
    failing = holds[:, is_failed]
    factors = _log_factors(
        (holds @ holds.T).astype(float), (failing @ failing.T).astype(float), is_failed
    )
    # Each parameter has the same prior, however many conditions it gives.
    _, owners, counts = np.unique(
        [c.axis.name for c in conditions], return_inverse=True, return_counts=True
    )
    prior = -np.log(counts[owners] * len(counts))
    singles = factors.diagonal() + prior + np.log(1 - _PAIR_PRIOR)
    pairs = factors + prior + prior[:, None] + np.log(_PAIR_PRIOR)
    pairs[owners == owners[:, None]] = -np.inf
    alone, together = logsumexp(singles), logsumexp(pairs)
    if np.logaddexp(alone, together) < np.log(least_factor):
        return []
    needs_two = together > alone + np.log(_LEAST_FACTOR)
    best = divmod(int(pairs.argmax()), len(pairs)) if needs_two else (int(singles.argmax()),)
    inside = np.all([conditions[at].holds for at in best], axis=0)
    return [_tightened(conditions[at], inside & is_failed) for at in best]


def _log_factors(inside: Floats, failed: Floats, is_failed: Mask) -> Floats:
    """Return the log Bayes factors of regions, from their counts of trials and of failures."""

    def evidence(prior: tuple[float, float], count: Json, failures: Json) -> Floats:
        found: Floats = betaln(prior[0] + failures, prior[1] + count - failures) - betaln(*prior)
        return found

    count, failures = len(is_failed), int(is_failed.sum())
    apart = evidence(_INSIDE, inside, failed) + evidence(
        _OUTSIDE, count - inside, failures - failed
    )
    is_worse = failed * count > failures * inside
    return np.where(is_worse, apart - evidence(_ANYWHERE, count, failures), -np.inf)


def _tightened(condition: _Condition, is_failed: Mask) -> _Condition:
    """Move a condition's value to the nearest failure."""
    if (numbers := condition.axis.numbers) is None:
        return condition
    is_above = condition.relation == ">="
    edge = float(numbers[is_failed].min() if is_above else numbers[is_failed].max())
    return condition._replace(value=edge, holds=numbers >= edge if is_above else numbers <= edge)


def _on_region(
    text: str, numbers: dict[str, Json], region: list[_Condition], is_failed: Mask, is_sample: bool
) -> Finding:
    inside = np.all([condition.holds for condition in region], axis=0)
    there, elsewhere = is_failed[inside], is_failed[~inside]
    where = " and ".join(f"{c.axis.label} {c.relation} {value_text(c.value)}" for c in region)
    text += (
        f" {'In a sample, that' if is_sample else 'That'} happened to {there.sum():,} of the "
        f"{len(there):,} with {where}, and to {elsewhere.sum() or 'none'} of the other "
        f"{len(elsewhere):,}."
    )
    conditions = [
        {"parameter": c.axis.name, "relation": c.relation, "value": c.value} for c in region
    ]
    numbers |= {"region": conditions, "rate": float(there.mean())}
    return Finding("failures", "failure_region", text, numbers)
