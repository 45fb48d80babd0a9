"""Flattening, comparing and copying configs."""

import json

from hypothesis import given
from hypothesis import strategies as st

from tunery.model.values import config_key, flatten, revive

values = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 0.5, "", "a", "1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


def test_flatten_keeps_active_parameters_and_whole_joint_choices():
    config = {"model": {"width": 8, "head": {"kind": "mlp"}}, "seed": None}
    paths = [("model", "width"), ("model", "head"), ("model", "gone"), ("a", "b"), ("seed",)]
    assert flatten(config, paths) == {"model.width": 8, "model.head": {"kind": "mlp"}, "seed": None}


def test_flatten_takes_a_config_from_before_a_parameter_became_a_group():
    assert flatten({"model": "small"}, [["model", "s"]]) == {}


def test_a_key_ignores_order_but_not_the_type_of_a_number():
    assert config_key({"a": 1, "b": [2.0]}) == config_key({"b": [2.0], "a": 1})
    assert len({config_key({"a": [value]}) for value in (1, 1.0, True)}) == 3
    assert config_key({"a": [True]}) != config_key({"a": [1]})
    assert config_key({"a": {}}) != config_key({"a": []})


@given(values, values)
def test_keys_are_equal_just_where_the_json_is(one, other):
    same = json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
    assert len({config_key(one), config_key(other)}) == (1 if same else 2)


def test_revive_puts_objects_into_a_copy():
    config = {"kind": "builtins:int", "steps": [{"f": "builtins:int"}, "other:text"]}
    revived = revive(config, {"builtins:int": int})
    assert revived == {"kind": int, "steps": [{"f": int}, "other:text"]}
    assert config["steps"][0] == {"f": "builtins:int"}
