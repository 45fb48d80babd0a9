"""Finds the bounds of ranges toward which the scores still improve, and where to move them."""

import math
import re
from collections.abc import Iterator

import numpy as np

from tunery.analysis.axes import Axis, axes_of, rounded, value_text
from tunery.analysis.evidence import Evidence, ScoreModel
from tunery.analysis.findings import Finding
from tunery.analysis.good_ranges import for_metric
from tunery.numerics.effects import Floats
from tunery.space.parameters import Choice, Float, Int

# Distances are shares of the range, on the parameter's own scale.
_SAME = 0.02
_AT_THE_END = 0.1
_NEAR = 0.2
_PROBABLE = 0.6
"""The least probability that the best value is at the end."""
_AGAINST = -0.3
"""Below this correlation of rank with distance, scores get worse toward the bound."""
_TOP = 3
_MOST_TRIALS = 2000

_MAY_PASS_ONE = re.compile(
    r"(^|[._-])(lr|learning_?rate|c|l2|weight_?decay|wd|reg_\w+|temperature|coeff?|scale|norm|clip)$",
    re.IGNORECASE,
)
"""The names that are known not to be a share, a probability or a decay."""
_ONLY_LABELS = re.compile(r"(^|[._-])(seed|fold|split|id|index|random_state)$", re.IGNORECASE)


def on_bounds(evidence: Evidence) -> Iterator[Finding]:
    """Yield a finding for each bound at which the best values lie."""
    if evidence.is_population:
        return  # Its best values change as it trains, and its mutations may leave the ranges.
    seen = set()
    for model in evidence.models:
        for at, axis in enumerate(model.axes):
            for is_upper in (False, True) if _ends_of(axis) else ():
                if (at, is_upper) not in seen and _gains_toward(model, at, is_upper):
                    seen.add((at, is_upper))
                    yield _on_bound(evidence, model, axis, is_upper)


def _ends_of(axis: Axis) -> tuple[float, float] | None:
    """Return the bounds of a range or of a choice among numbers, or None for anything else."""
    parameter = axis.parameter
    if axis.numbers is None or _ONLY_LABELS.search(axis.name):
        return None
    if isinstance(parameter, Choice):
        return min(parameter.values), max(parameter.values)
    return (parameter.low, parameter.high) if isinstance(parameter, Float | Int) else None


def _inward(axis: Axis, is_upper: bool) -> Floats:
    """Return each level's distance from a bound. It is negative outside an edited range."""
    ends = _ends_of(axis)
    assert ends
    distances: Floats = axis.positions - np.interp(ends[is_upper], axis.values, axis.positions)
    return -distances if is_upper else distances


def _gains_toward(model: ScoreModel, at: int, is_upper: bool) -> bool:
    """Tell whether the best trials are at a bound, and the model expects the best value there."""
    axis = model.axes[at]
    inward, rows = _inward(axis, is_upper), model.ranked_with(axis)
    distances = inward[axis.levels[rows]]
    top = distances[:_TOP]
    is_few = len(axis.values) <= 1 / _AT_THE_END
    if top[0] > (0 if is_few else _NEAR) or (not is_few and np.median(top) > 2 * _NEAR):
        return False
    # The search has already looked between the best trials and the bound, and found worse.
    if top.min() > 0 and np.sum(distances < top.min() - _SAME) >= _TOP:
        return False
    # Early stopping favours quick starters, so those that were trained in full have a veto.
    full = distances[model.is_complete[rows]]
    has_veto = 2 < len(full) < len(rows) and np.ptp(full) > _SAME
    if has_veto and np.corrcoef(full, np.arange(len(full)))[0, 1] < _AGAINST:
        return False
    if not model.matters(at):
        return False
    draws = model.profiles[at]
    is_at_end = np.mean(inward[draws.argmin(axis=1)] <= _AT_THE_END) >= _PROBABLE
    return bool(is_at_end and inward[draws.mean(axis=0).argmin()] <= _AT_THE_END / 3)


def _on_bound(evidence: Evidence, model: ScoreModel, axis: Axis, is_upper: bool) -> Finding:
    ends = _ends_of(axis)
    assert ends
    assert axis.numbers is not None
    end, bound = "upper" if is_upper else "lower", ends[is_upper]
    numbers = {"parameter": axis.name, "metric": model.objective.metric, "end": end, "bound": bound}
    # An edit may have cut off the best trial's value.
    best = float(axis.numbers[model.ranked_with(axis)[0]])
    is_beyond = (best > bound if is_upper else best < bound) and not getattr(
        axis.parameter, "round", None
    )
    text = (
        f"{axis.name} is best{for_metric(evidence, model)} {'beyond' if is_beyond else 'at'} the "
        f"{end} end of its range "
        f"({value_text(ends[0])} to {value_text(ends[1])})"
    )
    if (moved := moved_bound(axis.name, axis.parameter, is_upper)) is None:
        return Finding(
            "bounds", "at_limit", f"{text}, which looks like its natural limit.", numbers
        )
    if _fails_toward(evidence, axis, is_upper):
        text += ", but trials also fail there. Mend that before you move the bound."
        return Finding("bounds", "at_failures", text, numbers)
    action = f"{'Raise' if is_upper else 'Lower'} that bound to"
    action = "Add the value" if isinstance(axis.parameter, Choice) else action
    if is_beyond and not getattr(axis.parameter, "step", None):
        is_choice = isinstance(axis.parameter, Choice)
        moved = type(moved)(best if is_choice else (max if is_upper else min)(moved, best))
    text += ", and scores still improve toward it" * (not is_beyond)
    text += f". {action} {value_text(moved)}."
    return Finding("bounds", "move_bound", text, numbers | {"to": moved})


def _fails_toward(evidence: Evidence, axis: Axis, is_upper: bool) -> bool:
    """Return True if trials fail or diverge near a bound, and more often than elsewhere."""
    trials = evidence.settled[:: -(-len(evidence.settled) // _MOST_TRIALS)]
    is_failed = np.array([t.status == "failed" or evidence.has_diverged(t) for t in trials])
    if not is_failed.any():
        return False
    for whole in axes_of(evidence.spec.space, [trial.config for trial in trials]):
        if whole.path == axis.path:
            distances = _inward(whole, is_upper)[whole.levels[whole.levels >= 0]]
            failed = is_failed[whole.levels >= 0]
            elsewhere = failed[distances > _NEAR]
            usual = elsewhere.mean() if len(elsewhere) else 0
            nearest = (
                failed[distances <= reach] for reach in (distances.min(), _AT_THE_END, _NEAR)
            )
            return any(len(near) and near.mean() > 2 * usual for near in nearest)
    return False


def moved_bound(name: str, parameter: object, is_upper: bool) -> float | None:
    """Return where a bound should go, or None if it is probably at a natural limit.

    No bound crosses 0, and no count goes below 1. A bound below 1 stays below it, as a share or a
    decay must, unless the name is of a parameter that is known to have no such limit.
    """
    if isinstance(parameter, Choice):
        inner, bound = sorted(parameter.values, reverse=not is_upper)[-2:]
        is_whole = all(type(value) is int for value in parameter.values)
        step, gaps = None, np.diff(sorted(parameter.values))
        is_even = np.allclose(gaps, gaps[0], atol=0) or inner * bound <= 0
        wanted = 2 * bound - inner if is_even else bound * bound / inner
    else:
        assert isinstance(parameter, Float | Int)
        low, high, is_whole = parameter.low, parameter.high, isinstance(parameter, Int)
        bound, sign = (high, 1) if is_upper else (low, -1)
        step = parameter.step or getattr(parameter, "round", None)
        # Counts move less far, because they often set what a trial costs.
        if parameter.log:
            wanted = bound * min(max(high / low, 3), 4 if is_whole else 100) ** sign
        else:
            wanted = bound + sign * (high - low) * (1 if is_whole else 2)

    # Among counts, -1 usually means no limit. A range of 0 to 1 is a switch.
    is_switch = isinstance(parameter, Int) and (parameter.low, parameter.high) == (0, 1)
    if bound == 0 or is_switch or (is_whole and bound == -1):
        return None
    if wanted * bound <= 0:
        wanted = bound / 10
    if is_upper and 0 < bound <= 1 and not is_whole and not _MAY_PASS_ONE.search(name):
        wanted = min(wanted, 1 - (1 - bound) / (2 if bound < 0.9 else 10))
    if step:
        wanted = float(f"{bound + step * math.trunc(round((wanted - bound) / step, 9)):.12g}")
    elif is_whole:
        wanted = math.copysign(max(abs(round(wanted)), 1), wanted)
    elif wanted != bound:
        wanted = rounded(wanted, min(abs(wanted - bound), abs(wanted), abs(1 - wanted) or 1) / 8)
    if wanted == bound or not math.isfinite(wanted):
        return None
    return int(wanted) if is_whole else float(wanted)
