"""Describes each tuned parameter as an axis with levels, on which the trials are placed."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from tunery.model.units import format_number
from tunery.model.values import Config, Json, config_key
from tunery.numerics.effects import Floats, Indices
from tunery.space.notation import parse_space
from tunery.space.parameters import Choice, Files, Float, Int, Normal, Repeat, split_group

_MOST_LEVELS = 81
_WIDEST_VALUE = 40
_ABSENT: Json = object()


@dataclass(frozen=True)
class Axis:
    """One parameter, and its values in some trials."""

    path: tuple[str, ...]
    parameter: object
    values: list[Json]
    """The value at each level. They are in order if the axis is."""
    positions: Floats
    """Each level's place from 0 to 1, on the parameter's own scale."""
    levels: Indices
    """Each trial's nearest level, or -1 if it lacks the parameter."""
    numbers: Floats | None = None
    """Each trial's exact value, or NaN. It is None unless the values are numbers in order."""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def label(self) -> str:
        """Return what sentences call it. A list of numbers is judged by its mean."""
        is_mean = isinstance(self.parameter, Repeat) and self.numbers is not None
        return f"the mean of {self.name}" if is_mean else self.name

    @property
    def is_ordered(self) -> bool:
        return self.numbers is not None or getattr(self.parameter, "ordered", False)


def axes_of(space: Mapping[str, Json], configs: Sequence[Config]) -> list[Axis]:
    """Return an axis for each parameter of the space that varies among the configs.

    An axis also covers the values that an edit has left outside the space.
    """
    axes = _axes_in(parse_space(space), (), list(configs))
    return [axis for axis in axes if len(np.unique(axis.levels[axis.levels >= 0])) > 1]


def _axes_in(
    group: Mapping[str, object], above: tuple[str, ...], configs: list[Json]
) -> Iterator[Axis]:
    for name, entry in group.items():
        path = (*above, name)
        values: list[Json] = [
            c.get(name, _ABSENT) if isinstance(c, dict) else _ABSENT for c in configs
        ]
        if isinstance(entry, dict):
            yield from _axes_in(split_group(entry)[0], path, values)
        elif isinstance(entry, Repeat) and any(map(_is_numeric_list, values)):
            means = [fmean(value) if _is_numeric_list(value) else _ABSENT for value in values]
            yield from _numeric_axis(path, entry, means)
        elif isinstance(entry, Float | Int | Normal) or is_numeric_choice(entry):
            yield from _numeric_axis(path, entry, values)
        elif isinstance(entry, Choice | Files | Repeat):
            yield from _choice_axis(path, entry, values)


def is_numeric_choice(entry: object) -> bool:
    """Return True for a choice among three or more numbers, which is then taken as a range."""
    return isinstance(entry, Choice) and _is_numeric_list(v := list(entry.values)) and len(v) > 2


def _is_numeric_list(value: Json) -> bool:
    return isinstance(value, list) and bool(value) and all(type(n) in (int, float) for n in value)


def _numeric_axis(path: tuple[str, ...], entry: object, values: list[Json]) -> Iterator[Axis]:
    numbers = np.array([v if type(v) in (int, float) else math.nan for v in values], dtype=float)
    is_known = np.isfinite(numbers)
    declared = list(entry.values) if isinstance(entry, Choice) else []
    if isinstance(entry, Float | Int):
        declared = [entry.low, entry.high]
    marks = np.unique(np.array([*declared, *numbers[is_known]], dtype=float))
    if len(marks) < 2:
        return
    is_log = getattr(entry, "log", False) and marks[0] > 0
    if not isinstance(entry, Choice) and (len(marks) > _MOST_LEVELS or _is_dense(entry)):
        marks = (np.geomspace if is_log else np.linspace)(marks[0], marks[-1], _MOST_LEVELS)
    elif len(marks) > _MOST_LEVELS:
        marks = marks[np.linspace(0, len(marks) - 1, _MOST_LEVELS).astype(int)]
    if isinstance(entry, Int):  # An edit may have left fractions at the ends.
        marks = np.unique([marks[0], *marks[1:-1].round().clip(marks[0], marks[-1]), marks[-1]])
    scaled = np.log(marks) if is_log else marks
    positions = (scaled - scaled[0]) / (scaled[-1] - scaled[0])
    if isinstance(entry, Choice):
        positions = np.linspace(0, 1, len(marks))
    nearest = np.searchsorted(marks[:-1] / 2 + marks[1:] / 2, numbers)
    is_whole = bool(declared) and all(type(value) is int for value in declared)
    shown = [int(mark) if is_whole and mark.is_integer() else mark for mark in marks.tolist()]
    yield Axis(path, entry, shown, positions, np.where(is_known, nearest, -1), numbers)


def _is_dense(entry: object) -> bool:
    """Return True if the parameter has values between any that were tried."""
    return isinstance(entry, Float | Int | Normal) and entry.step is None


def _choice_axis(path: tuple[str, ...], entry: object, values: list[Json]) -> Iterator[Axis]:
    tried = {config_key(value): value for value in values if value is not _ABSENT}
    declared = map(config_key, entry.values) if isinstance(entry, Choice) else ()
    keys = [key for key in dict.fromkeys([*declared, *tried]) if key in tried]
    if 1 < len(keys) <= 4 * _MOST_LEVELS:
        level_of = {key: level for level, key in enumerate(keys)}
        levels = np.array([level_of.get(config_key(value), -1) for value in values])
        yield Axis(path, entry, [tried[key] for key in keys], np.linspace(0, 1, len(keys)), levels)


def value_text(value: Json) -> str:
    """Format a parameter's value for a sentence."""
    if type(value) in (int, float):
        return f"{value:.6g}" if 0.99 < value < 1 else format_number(value)
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _WIDEST_VALUE else f"{text[: _WIDEST_VALUE - 3]}..."


def rounded(value: float, within: float) -> float:
    """Return the number with the fewest digits that is no further than `within` from `value`."""
    short = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return 0.0 if abs(value) < within else next(n for n in short if abs(n - value) <= within)
