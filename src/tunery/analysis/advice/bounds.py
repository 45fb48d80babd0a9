"""The best values of a parameter sit at an end of its range, and scores still improve there."""

import math
from collections.abc import Iterator, Mapping
from statistics import median

from tunery.analysis.advice.evidence import correlated, normal_scores
from tunery.model.configs import flatten
from tunery.model.spec import Spec
from tunery.model.standings import is_proven
from tunery.model.trials import TrialState
from tunery.model.units import format_number
from tunery.space.notation import parse_space
from tunery.space.parameters import Float, Int, split_group

_LEAST_TRIALS = 20
_TOP = 5
# Distances are shares of the range, on the parameter's own scale.
_ON_THE_BOUND = 0.02
_AT_THE_END = 0.1
_NEAR = 0.25
_SURE = 2.5
"""Standard errors."""


def at_bounds(ranked: list[TrialState], lost: list[TrialState], spec: Spec) -> Iterator[str]:
    """`lost` have failed or have no score. They count as the worst."""
    for path, parameter in _ranges(parse_space(spec.space)):
        name = ".".join(path)
        values = [flatten(trial.config, [path]).get(name) for trial in (*ranked, *lost)]
        inside = [
            (trial, value)
            for trial, value in zip((*ranked, *lost), values, strict=True)
            if isinstance(value, int | float) and parameter.low <= value <= parameter.high
        ]
        trials, top = [trial for trial, _ in inside], [value for _, value in inside[:_TOP]]
        if len(trials) < _LEAST_TRIALS or trials[0] is not next(iter(ranked), None):
            continue
        for bound, end, verb in _open_ends(parameter):
            distances = [_distance(value, bound, parameter) for _, value in inside]
            if _gains_at_the_end(trials, distances, name, spec):
                least, most = format_number(min(top)), format_number(max(top))
                spread = least if least == most else f"from {least} to {most}"
                yield (
                    f"The best {_TOP} of {len(trials):,} trials have {name} {spread}, at the {end} "
                    f"end of its range ({format_number(parameter.low)} to "
                    f"{format_number(parameter.high)}), and scores still improve toward it. If you "
                    f"can, {verb} that bound and run again with more `trials`."
                )


def _ranges(
    group: Mapping[str, object], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Float | Int]]:
    for name, entry in group.items():
        if isinstance(entry, dict):
            yield from _ranges(split_group(entry)[0], (*path, name))
        elif isinstance(entry, Float | Int):
            yield (*path, name), entry


def _open_ends(parameter: Float | Int) -> Iterator[tuple[float, str, str]]:
    """Most likely nothing lies below 0, below a count of 1, or above a share of 1."""
    if parameter.low != 0 and not (isinstance(parameter, Int) and parameter.low == 1):
        yield parameter.low, "lower", "lower"
    if parameter.high not in (0, 1):
        yield parameter.high, "upper", "raise"


def _distance(value: float, bound: float, parameter: Float | Int) -> float:
    scale = math.log if parameter.log else float
    return abs(scale(value) - scale(bound)) / (scale(parameter.high) - scale(parameter.low) or 1)


def _gains_at_the_end(
    trials: list[TrialState], distances: list[float], name: str, spec: Spec
) -> bool:
    """The trials are in order, best first."""
    levels = sorted(set(distances))
    if len(levels) < 3 or max(distances[0], median(distances[:_TOP])) > _AT_THE_END:
        return False
    # Early stopping favours quick starters, so those that were trained in full have a veto.
    proven = [d for trial, d in zip(trials, distances, strict=True) if is_proven(trial, spec)]
    if len(proven) < _TOP or correlated(proven, range(len(proven))) < 0:
        return False
    from tunery.analysis.advice.slopes import certainty_of_slope

    places = range(len(trials))
    losses = normal_scores(places, places)
    # A search that piles its trials on the bound leaves too few beside it to show a slope there.
    piled = sum(distance <= _ON_THE_BOUND for distance in distances)
    is_pile = 3 * piled > len(trials) and distances[0] <= _ON_THE_BOUND and levels[1] < _NEAR
    near = 1.0 if is_pile else max(_NEAR, levels[1])
    return certainty_of_slope(trials, losses, distances, near, name, spec) >= _SURE
