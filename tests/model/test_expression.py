"""Parsing and evaluating expressions over a config."""

import pickle
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.model.errors import InputError
from tunery.model.expression import Expression, Inactive

VALUES = {"a": 6, "b": 4, "kind": "resnet", "widths": [8, 16], "model.width": 64, "off": None}


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("a + b * 2 - -1", 15),
        ("[a / b, a // b, a % b, b ** 2, b ** -1]", [1.5, 1, 2, 16, 0.25]),
        ("1 < b < a <= 6", True),
        ("1 < a < b", False),
        ("kind in ['vgg', 'resnet'] and a not in (1, 2)", True),
        ("not a or b", 4),
        ("2 if model.width > 32 else 1", 2),
        ("widths[-1] + len(widths) + sum(widths)", 42),
        ("widths == (8, 16)", True),
        ("[min(a, b), max(widths), abs(b - a), round(2.567, 1), int(2.9)]", [4, 16, 2, 2.6, 2]),
        ("[true, false, null, True, None]", [True, False, None, True, None]),
        ("off == null", True),
        ("  a > 1\n and b > 1\n", True),
    ],
)
def test_results(text, result):
    assert Expression(text).evaluate(VALUES) == result


def test_names_are_dotted_and_leave_out_functions_and_words():
    assert Expression("max(model.width, b, max) > b or true").names == ("model.width", "b", "max")


def test_values_may_be_nested():
    assert Expression("a.b.c + d.e.f").evaluate({"a": {"b.c": 1}, "d.e": {"f": 2}}) == 3


def test_a_missing_name_is_inactive_once_it_is_read():
    expression = Expression("gone.away if a > 1 else 0")
    assert expression.evaluate({"a": 1}) == 0
    with pytest.raises(Inactive) as caught:
        expression.evaluate({"a": 2})
    assert caught.value.name == "gone.away"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a valid expression"),
        ("a = 1", "not a valid expression"),
        ("a && b", "not a valid expression"),
        ("a\0", "not a valid expression"),
        ("a ^ 2 > 1", "'a ^ 2' is not allowed"),
        ("a is None", "not allowed"),
        ("kind.upper()", "not allowed"),
        ("'a'.__class__", "not allowed"),
        ("[x for x in widths]", "not allowed"),
        ("max(*widths)", "not allowed"),
        ("max(widths, key=a)", "not allowed"),
        ("1j", "not allowed"),
        ("rond(a)", "Did you mean 'round'?"),
        ("len()", "can't take 0 arguments"),
        ("-" * 500 + "a", "nested too deeply"),
        ("(" * 1000 + "a" + ")" * 1000, "not a valid expression"),
        ("a+" * 6000 + "a", "characters long"),
        (len, "must be text"),
    ],
    ids=lambda value: str(value)[:30].replace("\0", ""),
)
def test_what_is_outside_the_language_is_refused(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Expression(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a / (b - 4)", "'a / (b - 4)' can't be worked out for a = 6, b = 4: division by zero"),
        ("kind > 1", "kind = 'resnet'"),
        ("widths[2]", "index out of range"),
        ("9 ** 9 ** 9", "too large"),
        ("10 ** 300 * 10 ** 300", "too large"),
        ("'a' * 10 ** 9", "'a' is not a number"),
        ("widths * 10 ** 9", "is not a number"),
        ("round(a, -10 ** 9)", "can't be rounded"),
        ("(-a) ** 0.5", "not a real number"),
    ],
)
def test_errors_name_the_expression_and_its_values(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Expression(text).evaluate(VALUES)


@given(
    st.recursive(
        st.sampled_from(["a", "kind", "widths", "off", "0", "-2.5", "999"]),
        lambda inner: (
            st.builds(
                "({} {} {})".format,
                inner,
                st.sampled_from(["+", "*", "/", "%", "**", "<", "in", "and", ","]),
                inner,
            )
            | st.builds("{}({})".format, st.sampled_from(["min", "sum", "round", "int"]), inner)
        ),
    )
)
def test_the_only_exception_is_an_input_error(text):
    with suppress(InputError):
        Expression(text).evaluate(VALUES)


def test_it_can_be_pickled():
    assert pickle.loads(pickle.dumps(Expression("a + 1"))).evaluate(VALUES) == 7
