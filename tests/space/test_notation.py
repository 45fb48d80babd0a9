"""Converting a space between its Python form and the notation of sweep files."""

import json
from random import Random

import pytest

from tunery.model.errors import InputError
from tunery.space.notation import parse_space
from tunery.space.parameters import Choice, Files, Float, Int, Normal, Repeat, Value
from tunery.space.space import Space

FORMS = [
    ({"float": [1e-5, 0.1], "log": True, "count": 5}, Float(1e-5, 0.1, log=True, count=5)),
    ({"int": [0, 8], "step": 2, "when": "n > 1"}, Int(0, 8, step=2, when="n > 1")),
    ({"normal": [0, 1], "step": 0.5}, Normal(0, 1, step=0.5)),
    (["a", None], Choice(["a", None])),
    ({"choice": [{"float": [0, 1]}, [1]]}, Choice([{"float": [0, 1]}, [1]])),
    (
        {"choice": [1, 2], "weights": [2, 1], "ordered": True},
        Choice([1, 2], weights=[2, 1], ordered=True),
    ),
    ({"files": "*.csv", "match": "a.*"}, Files("*.csv", match="a.*")),
    ({"repeat": {"group": {"w": [1, 2]}}, "times": "n"}, Repeat({"w": [1, 2]}, "n")),
    ({"repeat": [1, 2], "times": 0}, Repeat([1, 2], 0)),
    ("text", Value("text")),
    (False, Value(False)),
    ({"value": None}, Value(None)),
    ({"value": [1, 1], "when": {"n": [1, 2]}}, Value([1, 1], when={"n": [1, 2]})),
    ({"group": {"float": [0, 1]}}, {"float": Choice([0, 1])}),
    ({"group": {"a": 1}, "when": {"n": 2}}, {"a": Value(1), "when": {"n": 2}}),
    ({"group": {"when": {"value": "noon"}}}, {"when": Value("noon")}),
]


def space_of(mapping):
    return Space(mapping, list_files=lambda pattern: ["a.csv", "b.csv"])


@pytest.mark.parametrize(("written", "parsed"), FORMS)
def test_parsing_and_describing_are_inverses(written, parsed):
    assert parse_space({"x": written}) == {"x": parsed}
    assert space_of({"n": Int(1, 3), "x": parsed}).describe()["x"] == written


def test_a_description_draws_the_same_configs():
    space = space_of(
        {"n": Int(1, 3), "int": [int, {"f": len}], "y": Value(1, when={"int": int})}
        | {f"x{place}": parsed for place, (_, parsed) in enumerate(FORMS)}
    )
    again = space_of(parse_space(json.loads(json.dumps(space.describe()))))
    assert again.describe() == space.describe()
    rng = Random(0)
    for _ in range(20):
        point = [rng.random() for _ in range(space.dimensions)]
        assert again.decode(point) == space.decode(point)


def test_when_in_a_plain_group_is_its_condition():
    written = {"g": {"when": {"value": 3}, "a": 1}}
    assert parse_space(written) == {"g": {"when": {"value": 3}, "a": Value(1)}}


@pytest.mark.parametrize(
    "group",
    [
        {"init": [0, 1]},
        {"norm": [1, 2]},
        {"file": "data.csv"},
        {"groups": [1, 2]},
        {"repeats": 3},
        {"step": 10, "count": 2},
        {"mean": 0.5, "std": 0.2},
        {"type": "adam"},
        {"min": [0, 1], "max": [5, 9]},
        {"values": [1, 2], "keys": [3, 4]},
    ],
)
def test_ordinary_groups_are_left_alone(group):
    assert list(parse_space({"g": group})["g"]) == list(group)


@pytest.mark.parametrize(
    ("written", "below", "message"),
    [
        ({"flaot": [0, 1]}, "flaot", "Did you mean 'float'.*{group:"),
        ({"Int": ["1", "5"], "lgo": True}, "Int", "Did you mean 'int'"),
        ({"chioce": ["a"]}, "chioce", "Did you mean 'choice'"),
        ({"file": "*.csv"}, "file", "Did you mean 'files'"),
        ({"repeats": [1, 2], "times": 2}, "", "{repeat: .*{group:"),
        ({"float": [0, 1], "lgo": True}, "lgo", "Did you mean 'log'.*{group:"),
        ({"choice": [1, 2], "log": True}, "log", "weights, ordered, when"),
        ({"min": 0, "max": 1}, "", r"{float: \[0, 1\]}.*{group:"),
        ({"distribution": "uniform", "low": 0, "high": 1}, "", "a range is written"),
        ({"distribution": "normal", "mu": 0, "sigma": 1}, "", "{normal:"),
        ({"values": [1, 2]}, "values", r"\[a, b, c\].*{group:"),
        ({"loguniform": [1, 2]}, "loguniform", "log: true"),
        ({"float": [0, 1], "int": [0, 1]}, "int", "at once.*{group:"),
        ({"float": ["1e-3", 1]}, "", "without quotes"),
        ({"float": [0, 1, 2]}, "float", r"\[low, high\]"),
        ({"float": [0, 1], "log": True}, "log", "above 0"),
        ({"choice": "a"}, "", "must be a list"),
        ({"repeat": 3}, "", "needs `times`"),
        ({"repeat": {"int": [2, 1]}, "times": 2}, "repeat", "Swap"),
        (None, "", "{value: null}"),
        ({}, "", "no members"),
        ([1, 1], "", "{value:"),
        ([{"name": "sgd", "lr": {"float": [0, 1]}}], "", "inside a choice"),
        ({"a": {"b": None}}, "a/b", "no value"),
        ({"group": {"a": None}}, "group/a", "no value"),
        ({"group": 3}, "group", "mapping of parameters"),
        ({"group": {"a": 1}, "when": [1]}, "when", "must be a mapping"),
        ({"group": {"a": 1, "when": "b"}, "when": "c"}, "when", "Keep one"),
        ({1: 2}, "", "must be text"),
    ],
)
def test_likely_mistakes_are_caught(written, below, message):
    with pytest.raises(InputError, match=message) as caught:
        parse_space({"x": written})
    assert caught.value.key == ("space", "x", *filter(None, below.split("/")))


@pytest.mark.parametrize("data", [None, [], "lr"])
def test_a_space_is_a_mapping(data):
    with pytest.raises(InputError, match="space: must be a mapping"):
        parse_space(data)


def test_endless_nesting_is_refused():
    data = {}
    data["again"] = data
    with pytest.raises(InputError, match="nested"):
        parse_space(data)
