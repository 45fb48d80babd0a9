"""The values that each kind of parameter draws, and their odds."""

import math
import statistics
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.space.parameters import Choice, Float, Int, Normal
from tunery.space.space import Space

ALMOST_ONE = 1 - 2**-53
shares = st.floats(0, 1, exclude_max=True) | st.sampled_from([0.0, ALMOST_ONE])


def draws(parameter, count=6000):
    space = Space({"x": parameter})
    return [space.decode([(index + 0.5) / count])["x"] for index in range(count)]


def odds(values):
    return {value: count / len(values) for value, count in Counter(values).items()}


def equal_odds(values):
    return pytest.approx({value: 1 / len(values) for value in values}, abs=1e-3)


@pytest.mark.parametrize(
    ("parameter", "values"),
    [
        (Int(-1, 2), [-1, 0, 1, 2]),
        (Int(1, 10, step=4), [1, 5, 9]),
        (Float(0.1, 0.3, step=0.1), [0.1, 0.2, 0.3]),
        (Float(-0.15, 1, step=0.3), [-0.15, 0.15, 0.45, 0.75]),
        (Float(0, 1, step=1 / 11), [k / 11 for k in range(12)]),
        (Int(1, 3, count=2), [1, 2, 3]),
        (Choice(["a", None, 2.5]), ["a", None, 2.5]),
    ],
)
def test_values_are_exact_and_equally_likely(parameter, values):
    found = odds(draws(parameter))
    assert found == equal_odds(values)
    assert list(map(type, found)) == list(map(type, values))


def test_a_float_is_uniform():
    assert odds([math.floor(x) for x in draws(Float(-2, 2))]) == equal_odds([-2, -1, 0, 1])


@pytest.mark.parametrize(
    "parameter",
    [Float(1, 1000, log=True), Int(1, 999, log=True), Float(1, 999.5, step=0.5, log=True)],
)
def test_on_a_log_scale_each_decade_is_equally_likely(parameter):
    assert odds([math.floor(math.log10(x)) for x in draws(parameter)]) == equal_odds([0, 1, 2])


def test_weights():
    assert odds(draws(Choice(["a", "b"], weights=[3, 1]))) == {"a": 0.75, "b": 0.25}


@pytest.mark.parametrize(("log", "undo"), [(False, float), (True, math.log)])
def test_a_normal_has_its_mean_and_sd(log, undo):
    values = [undo(x) for x in draws(Normal(-3, 2, log=log))]
    assert (statistics.fmean(values), statistics.stdev(values)) == pytest.approx((-3, 2), abs=0.01)


def test_a_normal_on_a_step():
    assert set(draws(Normal(0.3, 0.05, step=0.1))) == {0.1, 0.2, 0.3, 0.4, 0.5}
    assert min(draws(Normal(0, 3, log=True, step=0.5))) == 0.5


@st.composite
def ranges(draw):
    log = draw(st.booleans())
    if draw(st.booleans()):
        low, span = draw(st.integers(1 if log else -(10**20), 10**20)), draw(st.integers(1, 10**20))
        return Int(low, low + span, log=log, step=draw(st.none() | st.integers(1, span)))
    low, span = draw(st.floats(1e-9 if log else -1e3, 1e3)), draw(st.floats(1e-3, 1e3))
    step = draw(st.none() | st.floats(1e-3, 0.9).map(lambda part: part * span))
    return Float(low, low + span, log=log, step=step)


@given(ranges(), shares, shares)
def test_draws_are_in_range_in_order_and_accepted_back(parameter, one, other):
    space = Space({"x": parameter})
    less, more = (space.decode([share]) for share in sorted([one, other]))
    assert parameter.low <= less["x"] <= more["x"] <= parameter.high
    assert space.complete(more, [0.5]) == more


@pytest.mark.parametrize("share", [0.0, ALMOST_ONE])
def test_a_normal_is_finite_at_the_edges(share):
    assert 0 < Space({"x": Normal(0, 70, log=True)}).decode([share])["x"] < math.inf
