"""Compiling a space, with its groups, conditions, lists and constraints."""

import json
import pickle
import subprocess
import sys
from collections import OrderedDict
from random import Random

import numpy as np
import pytest

from tunery.model.errors import InputError
from tunery.model.values import revive
from tunery.space.grid import Grid
from tunery.space.parameters import Choice, Files, Float, Int, Normal, Repeat, Value
from tunery.space.space import Space


def configs(mapping, constraints=()):
    return list(Grid(Space(mapping, constraints)))


def test_short_forms():
    space = Space(
        {
            "a": ["x", "y"],
            "b": range(3),
            "c": np.array([0.5, 1.5]),
            "model": {"none": None, "head": {"n": np.int64(3)}, "float": [0, 1]},
            "shape": Value((2, 2)),
        }
    )
    assert space.names == ("a", "b", "c", "model.none", "model.head.n", "model.float", "shape")
    assert space.paths[4] == ("model", "head", "n")
    assert space.groups == ("model", "model.head")
    assert (space.dimensions, space.finite) == (4, True)
    assert json.dumps(space.decode([0.9, 0.5, 0.0, 0.9])) == json.dumps(
        {
            "a": "y",
            "b": 1,
            "c": 0.5,
            "model": {"none": None, "head": {"n": 3}, "float": 1},
            "shape": [2, 2],
        }
    )


def test_an_empty_space_has_one_config():
    assert Space({}).decode([]) == {}
    assert configs({}) == [{}]


@pytest.mark.parametrize("entry", [Float(0, 1, count=3), Normal(0, 1, step=1)])
def test_not_finite(entry):
    assert not Space({"a": [1, 2], "b": Repeat({"c": entry}, 2)}).finite


def test_configs_share_nothing_with_the_space():
    space = Space({"a": [[1], [2]], "b": Value({"c": []})})
    for make in (
        lambda: space.decode([0.0]),
        lambda: space.complete({"a": [1]}, [0.0]),
        lambda: next(iter(Grid(space))),
    ):
        config = make()
        config["a"].append(9)
        config["b"]["c"].append(9)
        assert make() == {"a": [1], "b": {"c": []}}


def test_classes_and_functions_stand_as_text():
    space = Space(
        {"kind": [OrderedDict, {"f": [json.loads]}], "n": Value(1, when={"kind": OrderedDict})}
    )
    assert space.decode([0.0]) == {"kind": "collections:OrderedDict", "n": 1}
    assert revive(space.decode([0.9]), space.objects) == {"kind": {"f": [json.loads]}}


def test_files_are_sorted_and_matched_in_full():
    listed = {"d/*": ["d/b.csv", "d/a.csv.bak", "d/a.csv"], "e/*": []}
    space = Space({"f": Files("d/*", match=r".*\.csv")}, list_files=listed.get)
    assert list(Grid(space)) == [{"f": "d/a.csv"}, {"f": "d/b.csv"}]
    with pytest.raises(InputError, match=r"space\.f: no file matches 'e/\*'"):
        Space({"f": Files("e/*")}, list_files=listed.get)
    with pytest.raises(InputError, match="whole path"):
        Space({"f": Files("d/*", match=r"a\.csv")}, list_files=listed.get)


def test_a_condition_may_name_a_later_parameter():
    space = Space({"momentum": Float(0, 1, when={"optimizer": "sgd"}), "optimizer": ["sgd", "x"]})
    assert list(space.decode([0.25, 0]).items()) == [("momentum", 0.25), ("optimizer", "sgd")]
    assert space.decode([0.25, 0.9]) == {"optimizer": "x"}


def test_every_part_of_a_mapping_must_hold():
    found = configs({"a": [1, True, 3], "b": [0, 1], "c": Value(0, when={"a": [1, 3], "b": 1})})
    assert [repr((each["a"], each["b"])) for each in found if "c" in each] == ["(1, 1)", "(3, 1)"]


def test_names_resolve_to_siblings_then_outwards():
    inner = {"sibling": Value(0, when="k == 2"), "outer": Value(0, when="top and other.k == 3")}
    mapping = {"k": 1, "top": True, "g": {"k": 2, "h": inner}, "other": {"k": Value(3, when="k")}}
    assert configs(mapping)[0]["g"]["h"] == {"sibling": 0, "outer": 0}


def test_naming_an_inactive_parameter_makes_inactive_and_empty_groups_go():
    mapping = {"a": [0, 1], "b": Value(1, when="a"), "g": {"c": Value(1, when="a == 0 or b")}}
    assert configs(mapping) == [{"a": 0}, {"a": 1, "b": 1, "g": {"c": 1}}]


def test_when_in_a_group_is_its_condition_unless_it_holds_a_parameter():
    assert configs({"a": [0, 1], "g": {"when": {"a": 1}, "a": 5}}) == [
        {"a": 0},
        {"a": 1, "g": {"a": 5}},
    ]
    assert configs({"g": {"when": ["noon"]}}) == [{"g": {"when": "noon"}}]


def test_a_condition_may_look_inside_a_joint_choice():
    mapping = {"opt": [{"name": "sgd"}, "off"], "m": Value(1, when={"opt.name": "sgd"})}
    assert configs(mapping) == [{"opt": {"name": "sgd"}, "m": 1}, {"opt": "off"}]


def test_each_place_in_a_repeat_has_its_own_coordinate():
    space = Space({"widths": Repeat(Int(0, 9), "layers"), "layers": Int(0, 3)})
    assert space.dimensions == 4
    assert space.decode([0.15, 0.25, 0.35, 0.5]) == {"widths": [1, 2], "layers": 2}
    assert space.decode([0.15, 0.25, 0.35, 0.0]) == {"widths": [], "layers": 0}


def test_a_repeated_group_sees_its_own_members_and_those_outside():
    layer = {"n": Int(1, 2), "sizes": Repeat(7, "n"), "norm": Value(True, when="deep and n > 1")}
    space = Space({"layers": Repeat(layer, 2), "deep": [True, False]})
    assert (space.names, space.groups, space.dimensions) == (("layers", "deep"), (), 3)
    assert space.decode([0.0, 0.9, 0.0])["layers"] == [
        {"n": 1, "sizes": [7]},
        {"n": 2, "sizes": [7, 7], "norm": True},
    ]


def test_a_repeat_is_inactive_with_its_length():
    mapping = {"a": [0, 1], "n": Value(2, when="a"), "xs": Repeat(Repeat(5, "n"), 1)}
    assert configs(mapping) == [{"a": 0}, {"a": 1, "n": 2, "xs": [[5, 5]]}]


def test_constraints():
    space = Space(
        {"model": {"width": Int(1, 64)}, "heads": Int(1, 8, when="model.width > 8")},
        ["model.width % heads == 0", "model.width > 1"],
    )
    assert space.allows({"model": {"width": 12}, "heads": 4})
    assert not space.allows({"model": {"width": 12}, "heads": 5})
    assert space.allows({"model": {"width": 7}})
    assert not space.allows({"model": {"width": 1}})


def test_an_error_in_evaluating_a_constraint_names_its_key():
    with pytest.raises(InputError, match=r"constraints\[1\]: '1 / a' .* a = 0"):
        Space({"a": [0, 1]}, ["a < 5", "1 / a"]).allows({"a": 0})


@pytest.mark.parametrize(
    ("mapping", "place", "message"),
    [
        ([1], "", "must be a mapping"),
        ({1: [1, 2]}, "", "must be text"),
        ({"g": {"": 1}}, "g", "not empty"),
        ({"g": {"a": (0, 1)}}, "g/a", r"Value.*Choice.*Float"),
        ({"a": [64, 64]}, "a", r"Value.*Choice.*Float"),
        ({"a": []}, "a", "nothing to choose"),
        ({"a": {1, 2}}, "a", "Use a list"),
        ({"g": {}}, "g", "no members"),
        ({"g": {"when": "noon"}}, "g", "no members"),
        ({"when": "a", "a": 1}, "when", "whole space"),
        ({"a.b": 1, "a": {"b": 2}}, "a/b", "two entries"),
        ({"a": {"b": {"c": 2}}, "a.b": 1}, "a.b", "two entries"),
        ({"a": object()}, "a", "not a parameter.*Value"),
        ({"layers": 1, "b": Value(1, when="layer > 1")}, "b/when", "Did you mean 'layers'"),
        ({"a": ["sgd"], "b": Value(1, when="a == sgd")}, "b/when", "in quotes"),
        ({"a": ["sgd"], "b": Value(1, when={"a": "SGD"})}, "b/when", "never.*mean 'sgd'"),
        ({"a": Int(1, 3), "b": Value(1, when={"a": 4})}, "b/when", "never.*from 1 to 3"),
        ({"a": [1, 0], "b": Value(1, when={"a": True})}, "b/when", "never"),
        ({"a": [1], "b": Value(1, when={"a": []})}, "b/when", "never"),
        ({"a": [{"name": 1}], "b": Value(1, when="a.nmae")}, "b/when", "mean 'a.name'"),
        ({"a": Repeat(1, 2), "b": Value(1, when={"a": 1})}, "b/when", "is a list"),
        ({"a": Value(1, when="a")}, "a/when", "a -> a"),
        ({"a": Value(1, when="b"), "b": Value(1, when="a")}, "b/when", "a -> b -> a"),
        ({"a": Value(1, when="b"), "b": Value(1, when="zzz")}, "b/when", "unknown"),
        ({"xs": Repeat({"a": Value(1, when="zzz")}, 2)}, "xs/repeat/a/when", "unknown"),
        ({"xs": Repeat(1, "n")}, "xs/times", "unknown"),
        ({"n": Float(1, 3, step=1), "xs": Repeat(1, "n")}, "xs/times", "Make it an Int"),
        ({"n": Int(-1, 3), "xs": Repeat(1, "n")}, "xs/times", "Make it an Int"),
        ({"n": Int(1, 10**9), "xs": Repeat(1, "n")}, "xs/times", "Shorten"),
    ],
)
def test_mistakes_name_their_key(mapping, place, message):
    with pytest.raises(InputError, match=message) as caught:
        Space(mapping)
    assert caught.value.key == ("space", *filter(None, place.split("/")))


@pytest.mark.parametrize("constraint", ["b > 1", "a >", "1 > 2", lambda config: True])
def test_mistakes_in_constraints_name_their_key(constraint):
    with pytest.raises(InputError) as caught:
        Space({"a": [1, 2]}, ["a > 0", constraint])
    assert caught.value.key == ("constraints", 1)


def test_it_can_be_pickled():
    space = Space({"a": Choice([1, 2]), "b": Normal(0, 1, when="a > 0")}, ["b < 9"])
    point = [Random(0).random()] * 2
    assert pickle.loads(pickle.dumps(space)).decode(point) == space.decode(point)


def test_it_loads_no_numeric_library():
    code = "import sys, tunery.searchers.sampling; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
