"""Calculate and compare in expressions as on paper, so that 0.1 + 0.2 is 0.3.

A number with few digits was written by someone, and becomes an exact fraction. A number with many
digits, such as a third or a draw from a range, is already rounded. It stays a float, and is equal
to whatever differs from it only by rounding.
"""

import math
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

from tunery.model.values import Json
from tunery.space.plain import brief

Number = Any
"""An int, a float or a Fraction, whose mixed arithmetic type checkers can't follow."""
NUMBERS = (int, float, Fraction)

_ROUNDING = 1e-13
_MOST_BITS = 2048
_MOST_EXACT_EXPONENT = 64


class Undecided(Exception):
    """The result depends on a value of which only the bounds are known."""


@dataclass(frozen=True, slots=True, eq=False)
class Bounds:
    """Stands for a number that has yet to be chosen."""

    low: float
    high: float

    def __bool__(self) -> bool:
        raise Undecided

    def __eq__(self, other: object) -> bool:
        raise Undecided


def as_written(value: Json) -> Any:
    """Return `value` with exact fractions in place of its short decimals."""
    if type(value) is float:
        return _fraction(value) if float(f"{value:.12g}") == value else value
    if type(value) is list:
        return [as_written(item) for item in value]
    if type(value) is dict:
        return {name: as_written(item) for name, item in value.items()}
    return value


@lru_cache(maxsize=4096)
def _fraction(value: float) -> Number:
    return Fraction(repr(value)) if math.isfinite(value) else value


def as_json(value: Any) -> Json:
    """Undo `as_written`."""
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    return float(value) if type(value) is Fraction else value


def calculate(operation: Callable[..., Any], *operands: Any) -> Any:
    """Apply `operation` to numbers. The result must fit a float, which bounds time and memory."""
    for operand in operands:
        if type(operand) is Bounds:
            return _bounds_of(operation, operands)
        if not isinstance(operand, NUMBERS):
            raise TypeError(f"{brief(as_json(operand))} is not a number")
    result = operation(*operands)
    if type(result) is complex:
        raise ValueError("the result is not a real number")
    if not abs(rounded := float(result)) <= sys.float_info.max:
        raise OverflowError
    is_long = type(result) is Fraction and result.denominator.bit_length() > _MOST_BITS
    return rounded if is_long else result


def add(left: Number, right: Number) -> Number:
    total = left + right
    # What is left when two rounded numbers cancel out is only their error.
    return 0.0 if type(total) is float and abs(total) <= _ROUNDING * abs(left) else total


def subtract(left: Number, right: Number) -> Number:
    return add(left, -right)


def divide(left: Number, right: Number) -> Number:
    if not right:
        raise ZeroDivisionError("division by zero")
    return Fraction(left, right) if type(left) is type(right) is int else left / right


def floor_divide(left: Number, right: Number) -> int:
    return int(_snapped(divide(left, right)) // 1)


def remainder(left: Number, right: Number) -> Number:
    return subtract(left, right * floor_divide(left, right))


def power(base: Number, exponent: Number) -> Any:
    rounded = float(base) ** float(exponent)  # Overflows at once where exact numbers would not.
    if type(base) is int and type(exponent) is int and exponent >= 0:
        return base**exponent
    if type(base) is float or exponent % 1 or abs(exponent) > _MOST_EXACT_EXPONENT:
        return rounded
    return Fraction(base) ** int(exponent)


def total(items: Any) -> Any:
    result = 0
    for item in items:
        result = calculate(add, result, item)
    return result


def whole(value: Any) -> int:
    return int(_snapped(value))


def rounded(value: Any, digits: int | None = None) -> Any:
    if digits is not None and abs(digits) > sys.float_info.max_10_exp:
        raise ValueError(f"a number can't be rounded to {digits} digits")
    return as_written(round(value, digits))


def _snapped(value: Any) -> Any:
    return round(value) if type(value) is float and not subtract(value, round(value)) else value


def compare(test: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    """Apply a comparison, under which a float is equal to a number within its rounding."""
    if type(left) is Bounds or type(right) is Bounds:
        return _compare_bounds(test, left, right)
    has_float = type(left) is float or type(right) is float
    if has_float and isinstance(left, NUMBERS) and isinstance(right, NUMBERS):
        return test(subtract(left, right), 0)
    return test(left, right)


def is_among(item: Any, among: Any) -> bool:
    if isinstance(among, list):
        return any(compare(operator.eq, item, each) for each in among)
    return item in among


def _bounds_of(operation: Callable[..., Any], operands: tuple[Any, ...]) -> Bounds:
    """Bound a result by its corners, for the operations whose extremes are there."""
    if len(operands) == 2:
        left, right = map(_ends, operands)
        is_safe_division = operation is divide and right[0] * right[1] > 0
        if is_safe_division or operation in (add, subtract, operator.mul):
            corners = [float(operation(a, b)) for a in left for b in right]
            return Bounds(min(corners), max(corners))
    raise Undecided


def _compare_bounds(test: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    (least, most), (low, high) = _ends(left), _ends(right)
    slack = 1e-9 * max(map(abs, (least, most, low, high)))
    if most + slack < low:
        return test(0, 1)
    if high + slack < least:
        return test(1, 0)
    raise Undecided


def _ends(value: Any) -> tuple[float, float]:
    if type(value) is Bounds:
        return value.low, value.high
    if not isinstance(value, NUMBERS):
        raise Undecided
    return float(value), float(value)
