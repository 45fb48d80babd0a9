"""Builds the space to search next, from the findings on a sweep."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace

from tunery.analysis.axes import Axis, rounded, value_text
from tunery.analysis.evidence import Evidence
from tunery.analysis.findings import Finding
from tunery.analysis.outcomes import best_trials
from tunery.model.spec import Spec
from tunery.model.values import Json, flatten
from tunery.space.literals import with_literals
from tunery.space.notation import parse_space
from tunery.space.parameters import Choice, Float, Int

_MARGIN = 0.15
"""What is kept on each side of the good range, as a share of the old range."""
_LEAST_CUT = 0.1
_MOSTLY_FAILS = 0.8


def next_space(
    evidence: Evidence, findings: Sequence[Finding]
) -> tuple[dict[str, Json], list[str]]:
    """Return the space in its Python form, and a sentence on each change."""
    space: dict[str, Json] = parse_space(with_literals(evidence.spec.space, evidence.spec.literals))
    changes = []
    for axis in evidence.models[0].axes if evidence.models else ():
        own = [each for each in findings if each.numbers.get("parameter") == axis.name]
        moves = {f.numbers["end"]: f.numbers["to"] for f in own if f.kind == "move_bound"}
        reasons = [f"scores improved toward the {end} bound" for end in moves]
        old = axis.parameter
        if isinstance(old, Choice) and moves:
            new: object = _with_values(old, list(moves.values()))
            change = f"gains {' and '.join(map(value_text, moves.values()))}"
        elif isinstance(old, Float | Int):
            low, high, why = _narrowed(evidence, axis, old, findings)
            low, high = moves.get("lower", low), moves.get("upper", high)
            if (low, high) == (old.low, old.high):
                continue
            reasons += why if low > old.low or high < old.high else []
            new = replace(old, low=low, high=high)
            change = (
                f"is now {value_text(low)} to {value_text(high)}, in place of "
                f"{value_text(old.low)} to {value_text(old.high)}"
            )
        else:
            continue
        group = space
        for key in axis.path[:-1]:
            group = group[key]
        group[axis.path[-1]] = new
        changes.append(f"{axis.name} {change}, because {', and '.join(reasons)}.")
    return space, changes


def _with_values(choice: Choice, added: list[float]) -> Choice:
    """Return a choice among numbers with more of them, each as likely as the likeliest."""
    weights = list(choice.weights or [1.0 for _ in choice.values])
    pairs = [*zip(choice.values, weights, strict=True), *((n, max(weights)) for n in added)]
    values, odds = zip(*sorted(pairs), strict=True)
    return replace(choice, values=values, weights=odds if choice.weights else None)


def _narrowed(
    evidence: Evidence, axis: Axis, old: Float | Int, findings: Sequence[Finding]
) -> tuple[float, float, list[str]]:
    """Return a range without the ends that are clearly poor or failing, and the reasons."""
    spec = evidence.spec
    if evidence.is_population or _is_referred_to(axis, spec):
        return old.low, old.high, []
    scale, unscale = (math.log, math.exp) if old.log else (float, float)
    start, end = scale(old.low), scale(old.high)
    low, high, width, reasons = start, end, end - start, []
    # What is poor for one objective, or early in a training, may be good for another or later.
    is_safe = len(spec.objectives) == 1 and all(f.kind != "misleading" for f in findings)
    for finding in findings:
        numbers = finding.numbers
        if finding.kind == "matters" and numbers["parameter"] == axis.name and is_safe:
            if not old.low <= numbers["low"] <= numbers["high"] <= old.high:
                continue  # An edit has already cut off some of the good values.
            least, most = scale(numbers["low"]), scale(numbers["high"])
            margins = least - _MARGIN * width, most + _MARGIN * width
            if margins[0] > start + _LEAST_CUT * width or margins[1] < end - _LEAST_CUT * width:
                low, high = max(low, margins[0]), min(high, margins[1])
                good = dict.fromkeys(value_text(numbers[key]) for key in ("low", "high"))
                reasons.append(
                    f"it did well {'from' if len(good) > 1 else 'at'} {' to '.join(good)}"
                )
        elif finding.kind == "failure_region" and numbers["rate"] >= _MOSTLY_FAILS:
            first, *others = numbers["region"]
            if (
                first["parameter"] == axis.name
                and not others
                and old.low <= first["value"] <= old.high
            ):
                is_above = first["relation"] == ">="
                edge = scale(first["value"]) + (-1 if is_above else 1) * width / 50
                low, high = (low, min(high, edge)) if is_above else (max(low, edge), high)
                reasons.append(f"trials failed at {first['relation']} {value_text(first['value'])}")

    def short(scaled: float) -> float:
        return rounded(unscale(scaled), unscale(scaled) - unscale(scaled - width / 60))

    ends = [old.low if low <= start else short(low), old.high if high >= end else short(high)]
    if not reasons:
        return old.low, old.high, []
    if step := old.step or (1 if isinstance(old, Int) else None):
        steps = (round((value - old.low) / step) for value in ends)
        on_steps = [type(old.low)(round(old.low + count * step, 12)) for count in steps]
        ends = [on_steps[0], old.high if high >= end else on_steps[1]]
    # The next sweep starts from the winner, and compares with the baseline.
    # After a confirmation or longer runs, the winner may not be the best of the search.
    winners = [*evidence.leaders[:1], *best_trials(evidence.sweep_state.trials, spec, 1)]
    configs = [*(trial.config for trial in winners), *spec.initial[: spec.has_baseline]]
    needed = [flatten(config, [axis.path]).get(axis.name) for config in configs]
    kept = [*ends, *(value for value in needed if isinstance(value, int | float))]
    least, most = max(min(kept), old.low), min(max(kept), old.high)
    if (least, most) != tuple(ends) and spec.has_baseline and needed[-1] in (least, most):
        reasons[-1:] = [f"{reason} (the range still holds the baseline)" for reason in reasons[-1:]]
    return (least, most, reasons) if low < high and least < most else (old.low, old.high, [])


def _is_referred_to(axis: Axis, spec: Spec) -> bool:
    """Return True if a condition or a constraint names the parameter, and so may need its ends."""
    word = re.compile(rf"(?<!\w){re.escape(axis.path[-1])}(?!\w)")
    return any(map(word.search, [*spec.constraints, *_conditions_in(spec.space)]))


def _conditions_in(data: Json) -> list[str]:
    if not isinstance(data, dict):
        return []
    own = [json.dumps(data["when"], ensure_ascii=False)] if "when" in data else []
    return own + [text for member in data.values() for text in _conditions_in(member)]
