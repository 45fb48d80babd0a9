"""The arguments of the parameter classes, and the errors for bad ones."""

import enum
import pickle
import re
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest

from tunery.model.errors import InputError
from tunery.space.parameters import Choice, Files, Float, Int, Normal, Repeat, Value


def endless_list():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Float(1, 0), "Swap them"),
        (lambda: Float(nan, 1), "finite"),
        (lambda: Float(0, inf), "finite"),
        (lambda: Float(-1e308, 1e308), "too wide"),
        (lambda: Float(False, True), "must be a number"),
        (lambda: Float("1e-3", 1), "without quotes"),
        (lambda: Float(0, 1, log=True), "log: a log scale needs a lower bound above 0"),
        (lambda: Float(1, 2, log="no"), "log: must be true or false"),
        (lambda: Float(0, 1, step=0), "step: the step must be above 0"),
        (lambda: Float(0, 1, step=2), "wider than the whole range"),
        (lambda: Float(0, 1, step=1e-30), "can't tell"),
        (lambda: Float(0, 1, count=1), "at least 2"),
        (lambda: Float(0, 1, count=2.5), "whole number"),
        (lambda: Int(0.5, 3), "whole number"),
        (lambda: Int(0, 10**400), "finite"),
        (lambda: Int(0, 3, step=0.5), "whole number"),
        (lambda: Normal(0, 0), "above 0"),
        (lambda: Normal(1000, 100, log=True), "natural logarithm"),
        (lambda: Choice([]), "at least one"),
        (lambda: Choice("abc"), "must be a list"),
        (lambda: Choice({1, 2}), "no order"),
        (lambda: Choice(range(10**30)), "Use Int"),
        (lambda: Choice([1, 2, 1]), "twice"),
        (lambda: Choice([(1, 2), [1, 2]]), "twice"),
        (lambda: Choice([1, 2], weights=[1]), "one for each choice"),
        (lambda: Choice([1, 2], weights=[1, 0]), "above 0"),
        (lambda: Choice([{"lr": Float(0, 1)}]), "a parameter of its own"),
        (lambda: Value(endless_list()), "nested"),
        (lambda: Files(""), "must be a glob"),
        (lambda: Files("*", match="*.csv"), "match: '*.csv' is not a regular expression"),
        (lambda: Repeat([1, 2], -1), "0 or more"),
        (lambda: Repeat([1, 2], 1.5), "whole number"),
        (lambda: Repeat((1, 2), 2), "tuple"),
        (lambda: Repeat(Int(1, 2, when="a"), 2), "beside `times`"),
        (lambda: Value(1, when={}), "not a condition"),
        (lambda: Value(1, when=True), "not a condition"),
        (lambda: Value(1, when="true"), "not a condition"),
        (lambda: Value(1, when="a >"), "when: 'a >' is not a valid expression"),
    ],
)
def test_bad_arguments_are_refused_at_once(build, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build()


@pytest.mark.parametrize(
    "text",
    [
        "Float(1e-05, 0.1, log=True, count=5)",
        "Int(0, 10, step=2, when='a > 1')",
        "Normal(0.0, 1.0)",
        "Choice([1, True, None], weights=[1, 2, 3], ordered=True)",
        "Files('*.csv', match='a.*')",
        "Repeat({'width': Int(1, 4)}, 'layers')",
        "Value([1, 1], when={'a': ['x', 'y']})",
    ],
)
def test_repr_is_how_it_is_written(text):
    parameter = eval(text)
    assert repr(parameter) == text
    assert pickle.loads(pickle.dumps(parameter)) == parameter


def test_arguments_become_plain():
    colour = enum.Enum("Colour", {"RED": "red"}, type=str)
    choice = Choice([np.int64(1), np.bool_(True), (np.float32(0.5),), Path("a/b"), colour.RED])
    assert repr(choice) == "Choice([1, True, (0.5,), 'a/b', <Colour.RED: 'red'>])"
    assert repr(Int(np.int32(1), 1e3)) == "Int(1, 1000)"


def test_a_parameter_does_not_change():
    values, when = [[1], [2]], {"a": [1]}
    choice = Choice(values, when=when)
    values[0].append(9)
    when["a"].append(9)
    assert choice == Choice([[1], [2]], when={"a": [1]})
    with pytest.raises(AttributeError):
        choice.ordered = True
