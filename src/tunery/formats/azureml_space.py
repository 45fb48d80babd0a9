"""Azure ML's parameter expressions, in the native notation."""

import math
import re

from tunery.formats.azureml_section import Section
from tunery.formats.exponents import powers
from tunery.formats.translation import Translation
from tunery.model.configs import merge_repeats
from tunery.model.errors import InputError
from tunery.model.values import Json
from tunery.space.plain import brief

_CONTINUOUS = ("uniform", "loguniform", "normal", "lognormal")
_TYPES = ("choice", "randint", *_CONTINUOUS, *(f"q{name}" for name in _CONTINUOUS))
_IN_A_GRID = ("choice", "randint", "quniform", "qloguniform")
_NAME = re.compile(r"[\w.-]+")


def read_space(job: Section, base: float, is_grid: bool, into: Translation) -> None:
    """`base` is that of the logarithmic types' exponents."""
    key, space = job.key_of("search_space"), {}
    for name, written in job.named("search_space").items():
        if not _NAME.fullmatch(name):
            raise InputError("a name may hold only letters, digits and `_`.", (*key, name))
        expression = Section(written, (*key, name))
        kind = expression.word("type", _TYPES)
        if is_grid and kind not in _IN_A_GRID:
            raise InputError(
                f"a grid can't take every value of a {kind}. Make it a choice, or set "
                "`sampling_algorithm: random`.",
                expression.key_of("type"),
            )
        space[name] = _parameter(expression, kind, base, into)
        into.origins["space", name] = expression.key
    if not space:
        raise InputError("there is nothing to tune. Add a parameter under `search_space`.", key)
    into.put("space", space, key)


def _parameter(expression: Section, kind: str, base: float, into: Translation) -> Json:
    if kind == "choice":
        return _choice(expression)
    if kind == "randint":
        expression.allow("type", "upper")
        last = expression.whole("upper", least=1) - 1
        return {"int": [0, last]} if last else 0
    is_rounded, is_log, is_normal = kind.startswith("q"), "log" in kind, kind.endswith("normal")
    names = ("mu", "sigma") if is_normal else ("min_value", "max_value")
    expression.allow("type", *names, *["q"] * is_rounded)
    first, second = map(expression.number, names)
    if is_normal:
        expression.positive("sigma")
    elif first >= second:
        raise InputError(f"`min_value` must be below `max_value`, unlike {first}.", expression.key)
    if is_log and is_normal:
        first, second = first * math.log(base), second * abs(math.log(base))
    elif is_log:
        first, second = _powers(expression, base, (first, second), into)
    parameter: dict[str, Json] = {"normal" if is_normal else "float": [first, second]}
    if is_log:
        parameter["log"] = True
    if is_rounded:
        parameter["round"] = expression.positive("q")
    return parameter


def _powers(
    expression: Section, base: float, exponents: tuple[float, float], into: Translation
) -> list[float]:
    low, high = exponents
    mend = "Give the logarithms of the values that you want."
    if low > 0:
        mend = (
            f"For {low} to {high}, give {math.log(low, base):.4g} and {math.log(high, base):.4g}."
        )
    return powers(exponents, into, expression.key, subject="the bounds", mend=mend, base=base)


def _choice(expression: Section) -> Json:
    expression.allow("type", "values")
    values, key = expression.require("values"), expression.key_of("values")
    if not isinstance(values, list) or not values:
        raise InputError(f"must be a list such as [16, 32], not {brief(values)}.", key)
    for index, value in enumerate(values):
        for name, member in value.items() if isinstance(value, dict) else ():
            if isinstance(member, dict) and str(member.get("type")).lower() in _TYPES:
                raise InputError(
                    "a parameter inside a choice is not supported. Move it up to `search_space`; "
                    "in a converted file, `when` can tie it to one choice.",
                    (*key, index, name),
                )
    distinct, weights = merge_repeats(values)
    if len(distinct) == len(values):
        return {"choice": values}
    return {"choice": distinct, "weights": weights}
