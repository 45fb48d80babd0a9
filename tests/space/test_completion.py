"""Completing a partial config with `Space.complete`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.model.errors import InputError
from tunery.model.values import flatten
from tunery.space.parameters import Choice, Float, Int, Normal, Repeat, Value
from tunery.space.space import Space

SPACE = Space(
    {
        "optimizer": ["adam", "sgd"],
        "momentum": Float(0, 1, step=0.1, when={"optimizer": "sgd"}),
        "nesterov": Choice([False, True], when="momentum >= 0.9"),
        "beta": Float(0, 1, when={"optimizer": "adam"}),
        "model": {"layers": Int(1, 4), "kind": [dict, list], "seed": 7},
        "blocks": Repeat({"width": Int(1, 8), "gate": Value(1, when="width > 4")}, "model.layers"),
        "noise": Normal(0, 1, log=True, step=0.5),
    }
)
ZEROS = [0.0] * SPACE.dimensions
points = st.lists(
    st.floats(0, 1, exclude_max=True), min_size=SPACE.dimensions, max_size=SPACE.dimensions
)


def test_keys_may_be_nested_or_dotted_and_the_rest_is_drawn():
    assert SPACE.complete({"model.layers": 2, "model": {"kind": list}}, ZEROS) == {
        "optimizer": "adam",
        "beta": 0.0,
        "model": {"layers": 2, "kind": "builtins:list", "seed": 7},
        "blocks": [{"width": 1}, {"width": 1}],
        "noise": 0.5,
    }


@pytest.mark.parametrize(
    ("name", "value", "result"),
    [
        ("beta", 1, "1.0"),
        ("beta", np.float64(0.5), "0.5"),
        ("momentum", 0.1 + 0.2, "0.3"),
        ("model.layers", 2.0, "2"),
        ("model.kind", "builtins:dict", "'builtins:dict'"),
    ],
)
def test_a_value_takes_the_form_of_a_draw(name, value, result):
    assert repr(flatten(SPACE.complete({name: value}, ZEROS), SPACE.paths)[name]) == result


def test_parents_are_picked_to_make_a_given_value_active():
    config = SPACE.complete({"nesterov": True, "blocks": [{"gate": 1}, {}, {"width": 2}]}, ZEROS)
    assert (config["optimizer"], config["model"]["layers"]) == ("sgd", 3)
    assert config["momentum"] >= 0.9
    assert config["blocks"][0]["width"] > 4


def test_one_pick_can_serve_two_children():
    space = Space(
        {"a": range(9), "b": Value(0, when={"a": [2, 5]}), "c": Value(0, when={"a": [4, 5]})}
    )
    assert space.complete({"b": 0, "c": 0}, [0.0]) == {"a": 5, "b": 0, "c": 0}


def test_a_parent_that_is_hard_to_pick_is_asked_for():
    space = Space({"a": Int(1, 10**6), "b": Value(0, when="a == 12345")})
    with pytest.raises(InputError, match=r"only when a == 12345\. Leave it out, or give a "):
        space.complete({"b": 0}, [0.0])


@pytest.mark.parametrize(
    ("partial", "key", "message"),
    [
        ([], (), "must be a mapping"),
        ({"optimiser": "sgd"}, ("optimiser",), "Did you mean 'optimizer'"),
        ({"model": {"layer": 1}}, ("model", "layer"), "Did you mean 'model.layers'"),
        ({"model": 3}, ("model",), "a group"),
        ({"model.seed": 7, "model": {"seed": 7}}, ("model", "seed"), "twice"),
        ({"model.seed": 8}, ("model.seed",), "not among"),
        ({"optimizer": "adamw"}, ("optimizer",), "Did you mean 'adam'"),
        ({"beta": 1.5}, ("beta",), "from 0.0 to 1.0"),
        ({"beta": "0.5"}, ("beta",), "must be a number"),
        ({"beta": True}, ("beta",), "must be a number"),
        ({"momentum": 0.26}, ("momentum",), "nearest value is 0.3"),
        ({"momentum": 2}, ("momentum",), "out of range"),
        ({"model.layers": 1.5}, ("model.layers",), "whole"),
        ({"noise": -1}, ("noise",), "above 0"),
        ({"noise": 0.7}, ("noise",), "nearest value is 0.5"),
        ({"optimizer": "adam", "momentum": 0.5}, ("momentum",), "only when optimizer is 'sgd'"),
        ({"momentum": 0.5, "beta": 0.5}, ("beta",), "only when optimizer is 'adam'"),
        ({"model.layers": 2, "blocks": [{}]}, ("blocks",), "length 2, since model.layers is 2"),
        ({"blocks": [{}, {"width": 9}]}, ("blocks", 1, "width"), "out of range"),
    ],
)
def test_values_outside_the_space_are_refused(partial, key, message):
    with pytest.raises(InputError, match=message) as caught:
        SPACE.complete(partial, ZEROS)
    assert caught.value.key == key


@given(points, points, st.sets(st.sampled_from(SPACE.names)))
def test_any_part_of_a_config_can_be_completed(point, other, names):
    config = SPACE.decode(point)
    assert SPACE.complete({}, point) == SPACE.complete(config, other) == config
    part = {name: value for name, value in flatten(config, SPACE.paths).items() if name in names}
    completed = flatten(SPACE.complete(part, other), SPACE.paths)
    assert {name: completed[name] for name in part} == part
