"""Domains that reshape the draws of another: `beta` and `round`."""

import math
import sys
from fractions import Fraction

from tunery.model.errors import InputError
from tunery.space.decimals import SLACK, exact, steps_to_product
from tunery.space.domains import Axis, Bell, Interval, Scalar
from tunery.space.parameters import Float, Normal
from tunery.space.plain import number

_HALF = Fraction(1, 2)


class Skewed(Scalar):
    """A `Float` whose draws follow a beta distribution over its range."""

    def __init__(self, interval: Interval, shape: tuple[float, float]) -> None:
        self._interval, self._shape = interval, shape
        self.low, self.high = interval.low, interval.high

    def quantile(self, share: float) -> float:
        from scipy.special import betaincinv  # Slow to import, and few spaces need it.

        return self._interval.quantile(float(betaincinv(*self._shape, share)))

    def _share(self, accepted: float) -> float:
        from scipy.special import betainc

        return float(betainc(*self._shape, self._interval._share(accepted)))

    def scaled(self, value: float, factor: float) -> float:
        return self._interval.scaled(value, factor)

    def accept(self, given: object) -> float:
        return self._interval.accept(given)

    def axis(self, every_value: bool) -> Axis:
        raise InputError("a grid can't take every number in a range. Add `round`, or drop `beta`.")


class Rounded(Scalar):
    """Draws that go to the nearest multiple of `unit`, even one outside their bounds."""

    def __init__(self, draws: Interval | Skewed | Bell, unit: float) -> None:
        self._draws, self._unit = draws, exact(unit)
        self._kind, self.reach = type(unit), draws.reach
        if isinstance(draws, Bell):
            self._least = 0.0 if draws.log else -sys.float_info.max / 2
            self._most = sys.float_info.max / 2
        else:
            self._least, self._most, self.finite = draws.low, draws.high, True
        # A multiple that only a bound itself would round to is never drawn.
        self._first = math.floor(exact(self._least) / self._unit + _HALF)
        self._last = math.ceil(exact(self._most) / self._unit - _HALF)
        self.low, self.high = self._value(self._first), self._value(self._last)

    def quantile(self, share: float) -> float:
        return self._value(round(Fraction(self._draws.quantile(share)) / self._unit))

    def _share(self, accepted: float) -> float:
        middle = exact(accepted)
        return sum(self._cdf(float(middle + side * self._unit / 2)) for side in (-1, 1)) / 2

    def scaled(self, value: float, factor: float) -> float:
        return self._value(steps_to_product(value, factor, Fraction(0), self._unit))

    def accept(self, given: object) -> float:
        value = number(given, "the value")
        multiple = exact(value) / self._unit
        nearest = self._value(round(multiple))
        if abs(exact(nearest) / self._unit - multiple) > SLACK and nearest != value:
            raise InputError(f"{value} is never drawn. The nearest value is {nearest}.")
        return nearest

    def axis(self, every_value: bool) -> Axis:
        if not self.finite:
            return self._draws.axis(every_value)
        multiples = range(self._first, self._last + 1)
        return Axis(self._last - self._first + 1, lambda: map(self._value, multiples))

    def _value(self, multiple: int) -> float:
        return self._kind(min(max(multiple, self._first), self._last) * self._unit)

    def _cdf(self, value: float) -> float:
        if self._least < value < self._most:
            return self._draws._share(value)
        return 0.0 if value <= self._least else 1.0


def shaped(parameter: Float | Normal) -> Interval | Bell | Skewed | Rounded:
    """The domain of a `Normal`, or of a `Float` without a step."""
    draws: Interval | Bell | Skewed
    if isinstance(parameter, Normal):
        draws = Bell(parameter)
    elif parameter.beta:
        draws = Skewed(Interval(parameter), (parameter.beta[0], parameter.beta[1]))
    else:
        draws = Interval(parameter)
    return draws if parameter.round is None else Rounded(draws, parameter.round)
