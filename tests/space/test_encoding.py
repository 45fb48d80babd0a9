"""Mapping values and configs back to coordinates, and scaling and reconciling them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.model.seeds import uniform_point
from tunery.model.values import flatten
from tunery.space.parameters import Choice, Files, Float, Int, Normal, Repeat, Value
from tunery.space.space import Space

DISCRETE = [
    Int(-3, 9, step=4),
    Int(1, 1000, log=True),
    Float(0, 1, step=1 / 11),
    Float(0.1, 2, step=0.1, log=True),
    Normal(0, 2, step=0.5),
    Normal(0, 1, step=0.5, log=True),
    Choice(["a", None, {"b": [1]}], weights=[1, 20, 3]),
]
CONTINUOUS = [Float(-1, 3), Float(1e-5, 0.1, log=True), Normal(3, 2), Normal(0, 1, log=True)]
NETWORK = Space(
    {
        "momentum": Float(0, 1, step=0.1, when={"optimizer": "sgd"}),
        "optimizer": ["adam", "sgd"],
        "model": {
            "name": "mlp",
            "depth": Int(1, 3),
            "layers": Repeat(
                {"kind": ["dense", "conv"], "size": Int(1, 5, when={"kind": "conv"})}, times="depth"
            ),
        },
    }
)


def domain(parameter):
    return Space({"x": parameter}).coordinates[0]


@pytest.mark.parametrize("parameter", CONTINUOUS, ids=repr)
def test_share_undoes_quantile(parameter):
    scalar = domain(parameter)
    for share in (0, 0.01, 0.5, 0.93, 1 - 2**-53):
        assert scalar.share(scalar.quantile(share)) == pytest.approx(share, abs=1e-9)
        assert 0 <= scalar.share(scalar.quantile(share)) < 1


@pytest.mark.parametrize("parameter", DISCRETE, ids=repr)
def test_a_discrete_value_has_the_middle_of_its_cell(parameter):
    scalar = domain(parameter)
    draws = [((index + 0.5) / 500, scalar.quantile((index + 0.5) / 500)) for index in range(500)]
    for _, value in (draws[0], draws[250], draws[-1]):
        cell = [share for share, drawn in draws if drawn == value]
        assert scalar.share(value) == pytest.approx((cell[0] + cell[-1]) / 2, abs=0.003)
        assert scalar.quantile(scalar.share(value)) == value


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        (Float(0, 1), 1.5),
        (Float(0, 1), "a"),
        (Float(0, 1), None),
        (Int(0, 8, step=2), 3),
        (Int(0, 8), True),
        (Normal(0, 1, log=True), 0),
        (Choice([0, 1]), True),
    ],
)
def test_a_value_outside_the_domain_has_no_share(parameter, value):
    assert domain(parameter).share(value) is None


@pytest.mark.parametrize(
    ("parameter", "value", "grown", "shrunk"),
    [
        (Float(0, 10), 2.0, 2.4, 1.6),
        (Float(0, 10), 0.1, 0.12, 0.08),
        (Float(1.9, 2.1), 2.0, 2.1, 1.9),
        (Float(0, 1), 7, 1.0, 1.0),
        (Int(0, 100), 10, 12, 8),
        (Int(0, 100), 1, 2, 0),
        (Int(-9, 9), 0, 1, -1),
        (Int(-9, 9), -1, -2, 0),
        (Int(1, 2), 2, 2, 1),
        (Int(5, 9), 1, 5, 5),
        (Int(32, 512, step=32), 64, 96, 32),
        (Int(0, 100, step=10), 11, 20, 10),
        (Float(0, 1, step=0.1), 0.2, 0.3, 0.1),
        (Float(0, 1, step=1 / 11), 1 / 11, 2 / 11, 0.0),
        (Normal(0, 1), -2.0, -2.4, -1.6),
        (Normal(0, 1, step=0.5), 0.5, 1.0, 0.0),
        (Normal(0, 1, step=0.5, log=True), 0.5, 1.0, 0.5),
        (Choice(["s", "m", "l"]), "m", "l", "s"),
        (Choice(["s", "m", "l"]), "s", "m", "s"),
    ],
)
def test_scaling(parameter, value, grown, shrunk):
    scalar = domain(parameter)
    assert repr((scalar.scaled(value, 1.2), scalar.scaled(value, 0.8))) == repr((grown, shrunk))


@given(st.sampled_from(DISCRETE + CONTINUOUS), st.floats(0, 0.999), st.floats(1e-300, 1e308))
def test_scaling_stays_in_the_domain_and_a_factor_of_1_does_nothing(parameter, share, factor):
    scalar = domain(parameter)
    value = scalar.quantile(share)
    assert scalar.scaled(value, 1.0) == value
    assert scalar.share(scalar.scaled(value, factor)) is not None


def test_only_choices_without_an_order_are_categories():
    space = Space(
        {
            "a": Choice(list("xyz"), weights=[1, 2, 5]),
            "b": Choice([1, 2], ordered=True),
            "c": Value(1),
            "d": Files("*"),
            "e": Repeat({"f": Int(1, 2), "g": [True, False]}, times=2),
        },
        list_files=lambda pattern: list("pqrs"),
    )
    assert space.categories == (3, 0, 4, 0, 2, 0, 2)
    weighted = space.coordinates[0]
    assert [weighted.share_at(index) for index in range(3)] == pytest.approx(
        [1 / 16, 1 / 4, 11 / 16]
    )
    assert [weighted.index_at(share) for share in (0, 0.12, 0.13, 0.38, 1)] == [0, 0, 1, 2, 2]


def test_a_config_survives_encoding_and_reconciling():
    for position in range(50):
        config = NETWORK.decode(uniform_point(0, "test", position, NETWORK.dimensions))
        assert NETWORK.decode(NETWORK.encode(config)) == config
        assert NETWORK.reconcile(flatten(config, NETWORK.paths), point=[]) == config


def test_inactive_and_unused_coordinates_are_none():
    config = {
        "momentum": 0.5,
        "optimizer": "adam",
        "model": {"depth": 2, "layers": [{"kind": "dense"}, {"kind": "conv", "size": 3}]},
    }
    assert NETWORK.encode(config) == [None, 0.25, 0.5, 0.25, None, 0.75, 0.5, None, None]


def test_a_config_from_before_an_edit_is_encoded_as_far_as_it_goes():
    space = Space(
        {"n": Int(1, 2), "x": Float(0, 1, when="n > 1"), "w": Repeat(Float(0, 1), times="n")}
    )
    assert space.encode({"n": 3, "x": 0.5, "w": [0.1, 7, 0.3], "old": 1}) == [None, 0.5, 0.1, None]
    assert space.encode({"n": "two", "x": 0.5, "w": 0.1}) == [None] * 4


def test_reconciling_drops_the_inactive_and_draws_the_missing():
    point = [0.99] * NETWORK.dimensions
    values = {"optimizer": "adam", "momentum": 0.5, "model.depth": 1, "unknown": 1}
    assert NETWORK.reconcile(values, point) == {
        "optimizer": "adam",
        "model": {"name": "mlp", "depth": 1, "layers": [{"kind": "conv", "size": 5}]},
    }
    assert NETWORK.reconcile({"optimizer": "sgd"}, point)["momentum"] == 1.0
    assert NETWORK.reconcile({"optimizer": "sgd", "momentum": None}, point)["momentum"] is None


@pytest.mark.parametrize(("n", "items"), [(1, [7]), (3, [7, 8, 0.3]), (4, [7, 8, 0.3, 0.5])])
def test_reconciling_cuts_or_fills_a_list(n, items):
    space = Space({"n": Int(1, 3), "w": Repeat(Float(0, 1), times="n")})
    assert space.reconcile({"n": n, "w": [7, 8]}, [0, 0.1, 0.2, 0.3]) == {"n": n, "w": items}
