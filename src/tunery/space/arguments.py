"""Checks of the arguments that parameters take. Each gives the argument in its plain form."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import TypeVar

from tunery.model.configs import config_key
from tunery.model.errors import InputError, under
from tunery.space.plain import Objects, brief, native, number, whole_number

_MAX_CHOICES = 1_000_000
_Number = TypeVar("_Number", int, float)


def real_number(value: object, what: str) -> float:
    return float(number(value, what))


def flag(name: str, value: object) -> bool:
    value = native(value)
    if not isinstance(value, bool):
        raise InputError(f"must be true or false, not {brief(value)}.", (name,))
    return value


def bounds(
    low: object, high: object, log: bool, read: Callable[[object, str], _Number]
) -> tuple[_Number, _Number]:
    least, most = read(low, "the lower bound"), read(high, "the upper bound")
    if least > most:
        raise InputError(f"the lower bound {least} is above the upper bound {most}. Swap them.")
    if least == most:
        raise InputError(f"both bounds are {least}. Widen the range, or write the constant alone.")
    if math.isinf(float(most) - float(least)):
        raise InputError("the range is too wide to draw from. Narrow it.")
    if log and least <= 0:
        raise InputError(
            f"a log scale needs a lower bound above 0, not {least}. Raise the bound (give the "
            "values themselves, not their exponents), or drop `log`.",
            ("log",),
        )
    return least, most


def step(value: object, read: Callable[[object, str], _Number], span: float) -> _Number | None:
    if value is None:
        return None
    with under("step"):
        size = read(value, "the step")
        if size <= 0:
            raise InputError(f"the step must be above 0, not {size}.")
        if size > span and not math.isclose(size, span):
            raise InputError(f"a step of {size} is wider than the whole range. Make it smaller.")
    return size


def unit(value: object) -> int | float | None:
    """It keeps its type, which the rounded values then have."""
    if value is None:
        return None
    with under("round"):
        if (size := number(value, "the unit to round to")) <= 0:
            raise InputError(f"the unit to round to must be above 0, not {size}.")
    return size


def beta(value: object) -> tuple[float, ...] | None:
    if value is None:
        return None
    with under("beta"):
        pair = native(value)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"must be [a, b], the distribution's two shapes, not {brief(pair)}.")
        shapes = tuple(real_number(shape, "a shape") for shape in pair)
        if not 1e-6 <= min(shapes) <= max(shapes) <= 1e9:
            raise InputError(f"a and b must be above 0 (from 1e-6 to 1e9), not {list(shapes)}.")
    return shapes


def refuse_together(parameter: object, some: Sequence[str], others: Sequence[str]) -> None:
    for one, other in product(some, others):
        if getattr(parameter, one) is not None and getattr(parameter, other) is not None:
            raise InputError(f"`{one}` and `{other}` don't go together. Keep one.", (one,))


def count(value: object) -> int | None:
    if value is None:
        return None
    with under("count"):
        points = whole_number(value, "the number of grid points")
        if points < 2:
            raise InputError(f"a grid has both ends, so it needs at least 2 points, not {points}.")
    return points


def choices(values: object) -> list[object]:
    values = native(values)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"the choices must be a list, such as [a, b], not {brief(values)}.")
    if isinstance(values, set | frozenset):
        raise InputError("a set has no order, so a seeded sweep wouldn't repeat. Use a list.")
    if isinstance(values, range) and values[_MAX_CHOICES:]:
        raise InputError(f"{values} has over {_MAX_CHOICES:,} values to choose among. Use Int.")
    if not (listed := list(values)):
        raise InputError(
            "there is nothing to choose among. Give at least one value. For a constant empty "
            "list write Value([]), or {value: []} in a file."
        )
    return listed


def first_repeat(values: Sequence[object]) -> int | None:
    """The place of the first value that equals an earlier one."""
    objects = Objects()
    first_places: dict[object, int] = {}
    for place, value in enumerate(values):
        if first_places.setdefault(config_key(objects.record(value)), place) != place:
            return place
    return None


def weights(value: object, choice_count: int) -> tuple[float, ...] | None:
    if value is None:
        return None
    with under("weights"):
        listed = native(value)
        if not isinstance(listed, list | tuple | range) or len(listed) != choice_count:
            raise InputError(
                f"must be a list of {choice_count} numbers, one for each choice, not "
                f"{brief(listed)}."
            )
        odds = tuple(number(weight, "a weight") for weight in listed)
        if min(odds) <= 0:
            raise InputError(
                f"a weight must be above 0, not {min(odds)}. To rule a choice out, remove it."
            )
    return odds


def regex(value: object) -> None:
    if not isinstance(value, str):
        raise InputError(f"must be a regular expression, as text, not {brief(value)}.")
    try:
        re.compile(value)
    except re.error as error:
        raise InputError(
            f"{value!r} is not a regular expression: {error}. Unlike in a glob, any text is '.*'."
        ) from None
