"""The domain of each kind of parameter: its values, in a form that is quick to draw from.

A domain maps a share, which is a number in [0, 1), to a value, and back. The compiler makes one for
each parameter, and searchers work with the shares.
"""

import math
import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, groupby
from typing import NamedTuple

from tunery.model.choices import is_same, recorded
from tunery.model.errors import InputError, nearest
from tunery.model.expression import Values
from tunery.model.user_values import number, short_repr, whole_number
from tunery.model.values import Json, config_key, copied, numeric_key
from tunery.space.parameters import Float, Int, Normal

# The share of a step that is put down to rounding, so that 0.1 + 0.2 is on a step of 0.1.
SLACK = Fraction(1, 10**9)

Point = Sequence[float]
_LAST_SHARE = 1 - 2**-53
_MOST_POINTS_COUNTED = 10_000

_HALF = Fraction(1, 2)


class Axis(NamedTuple):
    """A parameter's values in a grid. `size` is None if they are too many to count."""

    size: int | None
    values: Callable[[], Iterator[Json]]


class Scalar(ABC):
    """The domain of a parameter that has no others inside it."""

    dimensions = 1
    """The number of coordinates that it uses in a point."""
    finite = False
    categories = 0
    """How many values there are, if they have no order."""
    needs: frozenset[str] = frozenset()
    reach = (0.0, _LAST_SHARE)
    """The range of shares that a searcher may aim for."""

    def decode(self, point: Point, offset: int, values: Values) -> Json:
        """Return the value for the point's coordinate at `offset`."""
        return self.quantile(point[offset])

    def share(self, value: Json) -> float | None:
        """Return the share that `quantile` maps to `value`, or None if it is outside the domain.

        A discrete value has a range of shares, and gets the middle one.
        """
        try:
            return min(self._share(self.accept(value)), _LAST_SHARE)
        except InputError:
            return None

    @abstractmethod
    def _share(self, accepted: Json) -> float: ...

    @abstractmethod
    def scaled(self, value: Json, factor: float) -> Json:
        """Return `value * factor`, within the domain. A discrete value moves at least one step."""

    @abstractmethod
    def quantile(self, share: float) -> Json:
        """Return the value that `share` of all draws come before, for a share in [0, 1)."""

    @abstractmethod
    def accept(self, candidate: object) -> Json:
        """Return the candidate in the form of a draw. Raise `InputError` if it can't be drawn."""

    @abstractmethod
    def axis(self, every_value: bool) -> Axis:
        """Return the values that a grid takes. Raise `InputError` if there is no such list.

        With `every_value`, the parameter's `count` is ignored.
        """


class Interval(Scalar):
    """The domain of a `Float` without a step."""

    def __init__(self, parameter: Float) -> None:
        self.low, self.high = parameter.low, parameter.high
        self.log, self._count = parameter.log, parameter.count
        self._start = math.log(self.low) if self.log else self.low
        self._width = (math.log(self.high) if self.log else self.high) - self._start

    def quantile(self, share: float) -> float:
        if not 0 < share < _LAST_SHARE:
            return self.high if share else self.low  # Exactly, since a search may pick an end.
        position = self._start + share * self._width
        return min(max(math.exp(position) if self.log else position, self.low), self.high)

    def _share(self, accepted: float) -> float:
        return ((math.log(accepted) if self.log else accepted) - self._start) / self._width

    def scaled(self, value: float, factor: float) -> float:
        return clipped(exact(value) * exact(factor), self.low, self.high)

    def accept(self, candidate: object) -> float:
        value = float(number(candidate, "the value"))
        if not self.low <= value <= self.high:
            raise _outside(value, self.low, self.high)
        return value

    def axis(self, every_value: bool) -> Axis:
        count = self._count
        if count is None or every_value:
            raise InputError(
                "a grid can't take every number in a range. Add `count` (how many points) or "
                "`step`, or use another search."
            )
        low, high = exact(self.low), exact(self.high)
        return Axis(count, lambda: map(float, spread(low, high, count, self.log)))


class Lattice(Scalar):
    """The domain of an `Int`, or a `Float` with a step: `low + k * step` for k below `size`."""

    finite = True

    def __init__(self, parameter: Float | Int) -> None:
        self.whole = isinstance(parameter, Int)
        self.log, self._count = parameter.log, parameter.count
        self._low, self._step = exact(parameter.low), exact(parameter.step or 1)
        span = exact(parameter.high) - self._low
        steps = round(span / self._step)
        if not self.whole and abs(span / self._step - steps) < SLACK:
            self._step = span / steps  # A step of 1/11 is meant to reach the end.
        self.size = span // self._step + 1
        # Whole numerators make each value exact, at a fraction of the cost of a Fraction.
        self._scale = math.lcm(self._low.denominator, self._step.denominator)
        self._first, self._stride = int(self._low * self._scale), int(self._step * self._scale)
        self.low, self.high = self.value_at(0), self.value_at(self.size - 1)
        if self.log:
            self._steps_to_low = float(self._low / self._step)
            self._log_width = math.log1p(self.size / self._steps_to_low)

    def nearest(self, value: float) -> float:
        """Return the value that is nearest to a number between `low` and `high`."""
        return self.value_at(round((exact(value) - self._low) / self._step))

    def quantile(self, share: float) -> float:
        if self.log:  # Each value has the odds of the stretch from it to the next.
            index = self._steps_to_low * math.expm1(share * self._log_width)
        else:
            index = share * self.size
        return self.value_at(min(int(index), self.size - 1))

    def _share(self, accepted: float) -> float:
        index = self._index(accepted)
        if not self.log:
            return (index + 0.5) / self.size
        edges = (math.log1p(edge / self._steps_to_low) for edge in (index, index + 1))
        return sum(edges) / 2 / self._log_width

    def scaled(self, value: float, factor: float) -> float:
        index = steps_to_product(value, factor, self._low, self._step)
        return self.value_at(min(max(index, 0), self.size - 1))

    def accept(self, candidate: object) -> float:
        value = (
            whole_number(candidate, "the value") if self.whole else number(candidate, "the value")
        )
        index = self._index(value)
        if 0 <= index < self.size and self._is_at(index, value):
            return self.value_at(index)
        if not self.low <= value <= self.high:
            raise _outside(value, self.low, self.high)
        raise _off_step(value, self.value_at(index))

    def axis(self, every_value: bool) -> Axis:
        count = self._count
        if count is None or every_value or (count >= self.size and not self.log):
            return Axis(self.size, lambda: map(self.value_at, range(self.size)))

        def values() -> Iterator[float]:
            points = spread(self._low, self._low + (self.size - 1) * self._step, count, self.log)
            return (self.value_at(index) for index, _ in groupby(map(self._nearest, points)))

        if not self.log:
            return Axis(count, values)
        return Axis(sum(1 for _ in values()) if count <= _MOST_POINTS_COUNTED else None, values)

    def value_at(self, index: int) -> float:
        numerator = self._first + index * self._stride
        return numerator if self.whole else numerator / self._scale

    def _index(self, value: float) -> int:
        return round((exact(value) - self._low) / self._step)

    def _is_at(self, index: int, value: float) -> bool:
        return abs(value - self.value_at(index)) <= (0 if self.whole else self._step * SLACK)

    def _nearest(self, point: Fraction) -> int:
        below = self._low // self._step  # Counted from zero, a tie goes to the even number.
        return round((point - self._low) / self._step + below) - below


class Gaussian(Scalar):
    """The domain of a `Normal`."""

    reach = (0.001, 0.999)

    def __init__(self, parameter: Normal) -> None:
        from statistics import NormalDist  # Slow to import, and few spaces need it.

        self._curve = NormalDist(parameter.mean, parameter.sd)
        self.log = parameter.log
        self._step = exact(parameter.step) if parameter.step else None
        self._least = (parameter.step or sys.float_info.min) if self.log else -sys.float_info.max

    def quantile(self, share: float) -> float:
        value = self._curve.inv_cdf(max(share, 2**-53))
        return self._rounded(math.exp(value) if self.log else value)

    def _share(self, accepted: float) -> float:
        half = float(self._step or 0) / 2
        # The least value also takes all of the draws below it.
        below = 0.0 if accepted <= self._least else self._cdf(accepted - half)
        return (below + self._cdf(accepted + half)) / 2

    def scaled(self, value: float, factor: float) -> float:
        if self._step is None:
            return clipped(exact(value) * exact(factor), self._least, sys.float_info.max)
        steps = steps_to_product(value, factor, Fraction(0), self._step)
        return clipped(steps * self._step, self._least, sys.float_info.max)

    def accept(self, candidate: object) -> float:
        value = float(number(candidate, "the value"))
        if self.log and value <= 0:
            raise InputError(f"{value} is not on a log scale. Give a value above 0.")
        rounded = self._rounded(value)
        if self._step and abs(value - rounded) > self._step * SLACK:
            raise _off_step(value, rounded)
        return rounded

    def axis(self, every_value: bool) -> Axis:
        raise InputError(
            "a normal distribution has no ends, so it has no grid. Use a range with `count` or "
            "`step`, or another search."
        )

    def _cdf(self, value: float) -> float:
        return self._curve.cdf(math.log(value) if self.log else value)

    def _rounded(self, value: float) -> float:
        if self._step is None:
            return value
        steps = round(Fraction(value) / self._step)
        return float((max(steps, 1) if self.log else steps) * self._step)


class Categorical(Scalar):
    """The domain of a `Choice` or of `Files`. `given` has the user's own form of each value."""

    finite = True

    def __init__(
        self,
        values: Sequence[Json],
        weights: Sequence[float] | None = None,
        ordered: bool = False,
        given: Sequence[object] = (),
    ) -> None:
        self.values = values
        self._objects = [pair for pair in zip(given, values, strict=False) if not is_same(*pair)]
        self.categories = 0 if ordered else len(values)
        self._indices = {config_key(value): index for index, value in enumerate(values)}
        self._by_number = {numeric_key(value): value for value in reversed(values)}
        heaviest = max(weights or [1])
        odds = [weight / heaviest for weight in weights] if weights else [1.0] * len(values)
        self._edges = [0.0, *accumulate(odds)]

    def index_at(self, share: float) -> int:
        """Return the index in `values` of the choice that a share maps to."""
        return bisect_right(self._edges, share * self._edges[-1], hi=len(self.values)) - 1

    def share_at(self, index: int) -> float:
        """Return the middle of the shares that map to an index in `values`."""
        return (self._edges[index] + self._edges[index + 1]) / 2 / self._edges[-1]

    def quantile(self, share: float) -> Json:
        return copied(self.values[self.index_at(share)])

    def _share(self, accepted: Json) -> float:
        return self.share_at(self._indices[config_key(accepted)])

    def scaled(self, value: Json, factor: float) -> Json:
        """Return the next choice for a factor above 1, and the previous one for a factor below."""
        index = self._indices[config_key(self.accept(value))] + (factor > 1) - (factor < 1)
        return copied(self.values[min(max(index, 0), len(self.values) - 1)])

    def accept(self, candidate: object) -> Json:
        for given, form in self._objects:
            if is_same(given, candidate):
                return copied(form)
        value = recorded(candidate)
        if (key := config_key(value)) in self._indices:
            return copied(self.values[self._indices[key]])
        if (key := numeric_key(value)) in self._by_number:  # JSON may give 1 for 1.0.
            return copied(self._by_number[key])
        texts = [option for option in self.values if isinstance(option, str)]
        if isinstance(value, str) and (match := nearest(value, texts)):
            raise InputError(
                f"{short_repr(value)} is not among the choices. Did you mean {match!r}?"
            )
        raise InputError(
            f"{short_repr(value)} is not among the choices. "
            f"Use one of {short_repr(list(self.values))}."
        )

    def axis(self, every_value: bool) -> Axis:
        return Axis(len(self.values), lambda: iter(self.values))


class Constant(Categorical):
    """The domain of a `Value`. It uses no coordinate."""

    dimensions = 0

    def __init__(self, value: Json) -> None:
        super().__init__([value])

    def decode(self, point: Point, offset: int, values: Values) -> Json:
        return copied(self.values[0])


class Skewed(Scalar):
    """The domain of a `Float` whose draws follow a beta distribution over its range."""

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

    def accept(self, candidate: object) -> float:
        return self._interval.accept(candidate)

    def axis(self, every_value: bool) -> Axis:
        raise InputError("a grid can't take every number in a range. Add `round`, or drop `beta`.")


class Rounded(Scalar):
    """Another domain's draws, rounded to a multiple of `unit`, even one outside its bounds."""

    def __init__(self, draws: Interval | Skewed | Gaussian, unit: float) -> None:
        self._draws, self._unit = draws, exact(unit)
        self._kind, self.reach = type(unit), draws.reach
        if isinstance(draws, Gaussian):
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

    def accept(self, candidate: object) -> float:
        value = number(candidate, "the value")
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


def shaped(parameter: Float | Normal) -> Interval | Gaussian | Skewed | Rounded:
    """Return the domain of a `Normal`, or of a `Float` without a step."""
    draws: Interval | Gaussian | Skewed
    if isinstance(parameter, Normal):
        draws = Gaussian(parameter)
    elif parameter.beta:
        draws = Skewed(Interval(parameter), (parameter.beta[0], parameter.beta[1]))
    else:
        draws = Interval(parameter)
    return draws if parameter.round is None else Rounded(draws, parameter.round)


def exact(value: float) -> Fraction:
    """Return the decimal that was written, rather than the binary fraction nearest to it."""
    return Fraction(repr(value))


def spread(low: Fraction, high: Fraction, count: int, log: bool) -> Iterator[Fraction]:
    """Yield `count` evenly spaced points from `low` to `high`, on a linear or a log scale."""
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
    """Return the nearest float within the bounds, even for a value that would overflow."""
    return low if value < low else high if value > high else float(value)


def steps_to_product(value: float, factor: float, origin: Fraction, step: Fraction) -> int:
    """Return the number of steps from `origin` to `value * factor`.

    Unless the factor is 1, rounding never takes the result back to `value`.
    """
    start = (exact(value) - origin) / step
    nearest = round((exact(value) * exact(factor) - origin) / step)
    if factor == 1:
        return nearest
    if (factor > 1) == (value >= 0):
        return max(nearest, math.floor(start + SLACK) + 1)
    return min(nearest, math.ceil(start - SLACK) - 1)


def _outside(value: float, low: float, high: float) -> InputError:
    return InputError(f"{value} is out of range. Give a value from {low} to {high}.")


def _off_step(value: float, closest: float) -> InputError:
    return InputError(f"{value} is between two steps. The nearest value is {closest}.")
