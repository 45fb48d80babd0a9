"""Arithmetic on numbers as they were written, so that 2.0 times 1.2 is 2.4 and no neighbour."""

import math
from collections.abc import Iterator
from fractions import Fraction

# The share of a step that is put down to rounding, so that 0.1 + 0.2 is on a step of 0.1.
SLACK = Fraction(1, 10**9)


def exact(value: float) -> Fraction:
    """The decimal that was written, rather than the binary fraction nearest to it."""
    return Fraction(repr(value))


def spread(low: Fraction, high: Fraction, count: int, log: bool) -> Iterator[Fraction]:
    yield low
    if log:
        start, gap = math.log(low), (math.log(high) - math.log(low)) / (count - 1)
        for index in range(1, count - 1):
            # Twelve digits drop the noise that would make 0.001 into 0.0010000000000000002.
            point = float(f"{math.exp(start + index * gap):.12g}")
            yield min(max(Fraction(point), low), high)
    else:
        exact_gap = (high - low) / (count - 1)
        for index in range(1, count - 1):
            yield low + index * exact_gap
    yield high


def clipped(value: Fraction, low: float, high: float) -> float:
    """The nearest float within the bounds, even to a value that would overflow."""
    return low if value < low else high if value > high else float(value)


def steps_to_product(value: float, factor: float, origin: Fraction, step: Fraction) -> int:
    """The steps from `origin` to `value * factor`. Rounding never takes it back to `value`."""
    start = (exact(value) - origin) / step
    nearest = round((exact(value) * exact(factor) - origin) / step)
    if factor == 1:
        return nearest
    if (factor > 1) == (value >= 0):
        return max(nearest, math.floor(start + SLACK) + 1)
    return min(nearest, math.ceil(start - SLACK) - 1)
