"""The public classes that a search space is written with, and the checks on their arguments.

A parameter only describes its values. `Space` compiles the parameters, and draws from them.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from enum import Enum
from itertools import product
from typing import Any, TypeVar

from tunery.model.choices import as_given, recorded, recorded_choices
from tunery.model.errors import InputError, under
from tunery.model.expression import Expression
from tunery.model.user_values import (
    MAX_DEPTH,
    native,
    number,
    short_repr,
    whole_number,
)
from tunery.model.values import config_key

When = str | Mapping[str, Any]

Group = dict[str, Any]
"""Entries by name, and perhaps the group's own condition under `when`."""

_MAX_CHOICES = 1_000_000
_Number = TypeVar("_Number", int, float)


@dataclass(frozen=True, repr=False)
class Parameter:
    """The base of all parameters.

    `when` makes one conditional: `{"optimizer": "sgd"}`, `{"optimizer": ["sgd", "rmsprop"]}` or
    `"layers >= 3"`. Where the condition doesn't hold, the parameter is absent from the config.
    """

    when: When | None = field(default=None, kw_only=True)

    def _set_checked(self, **checked: object) -> None:
        """Replace the frozen fields with their checked values, and check `when`."""
        for name, value in {**checked, "when": _condition(self.when)}.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        when, *arguments = fields(self)
        shown = []
        for argument in (*arguments, when):
            value = getattr(self, argument.name)
            if value is not argument.default:
                text = repr(list(value) if isinstance(value, tuple) else value)
                shown.append(text if argument.default is MISSING else f"{argument.name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class Float(Parameter):
    """A real number from `low` to `high`, both included.

    Args:
        low: The lower bound.
        high: The upper bound.
        log: Makes each factor of ten equally likely, as suits a learning rate.
        step: Allows only `low`, `low + step` and so on, as exact decimals.
        count: How many points a grid takes, from end to end. Other searches ignore it.
        round: Rounds each draw to the nearest multiple of this, even one outside the range. An
            int gives ints.
        beta: `(a, b)`, to draw from that beta distribution over the range.
        when: The condition under which the parameter is in the config.

    Raises:
        TuneryError: If an argument is invalid, such as a `low` of 0 with `log`.

    Example:
        ```python
        space = {"lr": tn.Float(1e-5, 1e-1, log=True), "dropout": tn.Float(0, 0.5, step=0.1)}
        ```
    """

    low: float
    high: float
    _: KW_ONLY
    log: bool = False
    step: float | None = None
    count: int | None = None
    round: float | None = None
    beta: Sequence[float] | None = None

    def __post_init__(self) -> None:
        log = _check_flag("log", self.log)
        low, high = check_bounds(self.low, self.high, log, real_number)
        step = _check_step(self.step, real_number, span=high - low)
        if step is not None and step < math.ulp(max(-low, high)):
            raise InputError(f"floats can't tell steps of {step} apart. Drop `step`.", ("step",))
        self._set_checked(low=low, high=high, log=log, step=step, count=_check_count(self.count))
        self._set_checked(round=_check_unit(self.round), beta=_check_beta(self.beta))
        refuse_together(self, ("round", "beta"), ("step", "count"))


@dataclass(frozen=True, repr=False)
class Int(Parameter):
    """A whole number from `low` to `high`, both included.

    Args:
        low: The lower bound.
        high: The upper bound.
        log: Makes each factor of ten equally likely, instead of each number.
        step: Allows only `low`, `low + step` and so on.
        count: How many points a grid takes at most, instead of all. Other searches ignore it.
        when: The condition under which the parameter is in the config.

    Raises:
        TuneryError: If an argument is invalid, such as a `low` that is above `high`.

    Example:
        ```python
        space = {"layers": tn.Int(1, 4), "width": tn.Int(32, 512, step=32)}
        ```
    """

    low: int
    high: int
    _: KW_ONLY
    log: bool = False
    step: int | None = None
    count: int | None = None

    def __post_init__(self) -> None:
        log = _check_flag("log", self.log)
        low, high = check_bounds(self.low, self.high, log, whole_number)
        step = _check_step(self.step, whole_number, span=high - low)
        self._set_checked(low=low, high=high, log=log, step=step, count=_check_count(self.count))


@dataclass(frozen=True, repr=False)
class Normal(Parameter):
    """A real number from a normal distribution, without bounds.

    Args:
        mean: The mean.
        sd: The standard deviation, which must be above 0.
        log: Gives `exp` of the draw, so `mean` and `sd` are those of the natural logarithm.
        step: Rounds to a multiple of this. With `log`, the least value is one step.
        round: Like `step`, but a draw may round to 0, and an int gives ints.
        when: The condition under which the parameter is in the config.

    Raises:
        TuneryError: If an argument is invalid, or both `step` and `round` are given.

    Example:
        ```python
        space = {"bias": tn.Normal(0, 0.1), "lr": tn.Normal(-7, 1, log=True)}
        ```
    """

    mean: float
    sd: float
    _: KW_ONLY
    log: bool = False
    step: float | None = None
    round: float | None = None

    def __post_init__(self) -> None:
        log = _check_flag("log", self.log)
        mean = real_number(self.mean, "the mean")
        sd = real_number(self.sd, "the standard deviation")
        if sd <= 0:
            raise InputError(f"the standard deviation must be above 0, not {sd}.")
        reach = abs(mean) + 9 * sd  # No float below 1 is a quantile further out than this.
        if reach > (700 if log else 1e308):
            raise InputError(
                "some draws wouldn't fit a float. Give a smaller mean or standard deviation: "
                "with `log`, they are those of the value's natural logarithm."
            )
        step = _check_step(self.step, real_number, span=math.inf)
        self._set_checked(mean=mean, sd=sd, log=log, step=step, round=_check_unit(self.round))
        refuse_together(self, ("round",), ("step",))


@dataclass(frozen=True, repr=False)
class Choice(Parameter):
    """One of `values`. A bare list in a space means the same.

    Args:
        values: The values to choose among. Each may be any object, and the trial gets it as it
            was given. A dict is one choice, which sets several values together.
        weights: The relative odds of each value. Grids ignore them.
        ordered: Says that neighbours in the list are alike, as "small" and "medium" are.
        when: The condition under which the parameter is in the config.

    Raises:
        TuneryError: If there are no values, or a value is repeated.

    Example:
        ```python
        space = {
            "optimizer": tn.Choice(["adam", "sgd"], weights=[3, 1]),
            "nesterov": tn.Choice([True, False], when={"optimizer": "sgd"}),
        }
        ```
    """

    values: Iterable[Any]
    _: KW_ONLY
    weights: Sequence[float] | None = None
    ordered: bool = False

    def __post_init__(self) -> None:
        values = tuple(_checked_value(value) for value in check_choices(self.values))
        if (index := first_repeat(values)) is not None:
            raise InputError(
                f"{short_repr(values[index])} is among the choices twice. Give it once, and use "
                "`weights` to make it likelier."
            )
        self._set_checked(
            values=values,
            weights=_check_weights(self.weights, len(values)),
            ordered=_check_flag("ordered", self.ordered),
        )


@dataclass(frozen=True, repr=False)
class Files(Parameter):
    """One of the paths that a glob matches when the sweep starts.

    Args:
        pattern: A glob of local files, or of URLs in cloud storage. `**` matches any folders.
        match: A regular expression that the whole path must match too.
        when: The condition under which the parameter is in the config.

    Raises:
        TuneryError: If `pattern` is empty, or `match` is not a regular expression.

    Example:
        ```python
        space = {"data": tn.Files("data/**/*.csv", match=".*(north|south).*")}
        ```
    """

    pattern: str | os.PathLike[str]
    _: KW_ONLY
    match: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str | os.PathLike) or not self.pattern:
            raise InputError(
                f"the pattern must be a glob, such as 'data/*.csv', not {short_repr(self.pattern)}."
            )
        if self.match is not None:
            with under("match"):
                check_regex(self.match)
        self._set_checked(pattern=os.fspath(self.pattern))


@dataclass(frozen=True, repr=False)
class Repeat(Parameter):
    """A list of independent draws of one parameter.

    Args:
        parameter: What each item is drawn from. It is anything that a space can hold.
        times: The list's length: a number, or the name of an integer parameter.
        when: The condition under which the list is in the config.

    Raises:
        TuneryError: If `times` is negative, or `parameter` has a `when` of its own.

    Example:
        ```python
        space = {"layers": tn.Int(1, 4), "widths": tn.Repeat([64, 128, 256], times="layers")}
        ```
    """

    parameter: Any
    times: int | str

    def __post_init__(self) -> None:
        with under("repeat"):
            item = as_entry(self.parameter)
            if (item.when if isinstance(item, Parameter) else split_group(item)[1]) is not None:
                raise InputError(
                    "a list can't have absent items. Put `when` beside `times` instead.", ("when",)
                )
        times = self.times
        if not isinstance(times, str):
            with under("times"):
                if (times := whole_number(times, "a length that isn't a parameter's name")) < 0:
                    raise InputError(f"a list's length must be 0 or more, not {times}.")
        self._set_checked(parameter=item, times=times)


@dataclass(frozen=True, repr=False)
class Value(Parameter):
    """A constant. It keeps a list from being read as a choice, and a dict as a group.

    Args:
        value: The constant, which may be any object.
        when: The condition under which the constant is in the config.

    Raises:
        TuneryError: If the value has a parameter inside it.

    Example:
        ```python
        space = {"widths": tn.Value([64, 64]), "lr": tn.Float(1e-5, 1e-1, log=True)}
        ```
    """

    value: Any

    def __post_init__(self) -> None:
        self._set_checked(value=_checked_value(self.value))


Entry = Parameter | Group


def as_entry(written: object, depth: int = 0) -> Entry:
    """Expand a short form: a list becomes a `Choice`, a dict a group, and the rest a `Value`."""
    if isinstance(written, Parameter):
        return written
    if isinstance(written, Mapping):
        if not split_group(written)[0]:
            raise InputError(
                "the group has no members. Remove it, or for a constant empty mapping write "
                "Value({}), or {value: {}} in a file."
            )
        return as_group(written, depth + 1)
    written = native(written)
    if isinstance(written, tuple):
        raise _ambiguous(f"the tuple {short_repr(written)} could mean several things")
    if isinstance(written, list) and first_repeat(_checked_value(written)) is not None:
        raise _ambiguous(f"{short_repr(written)} repeats an item, so it is probably not a choice")
    if isinstance(written, list | range):
        return Choice(written)
    if isinstance(written, set | frozenset):
        check_choices(written)
    # Another library's distribution would otherwise be passed on as a constant.
    if not (written is None or isinstance(written, int | float | str | os.PathLike | Enum)) and (
        not hasattr(written, "__name__")
    ):
        raise InputError(
            f"{short_repr(written)} is not a parameter. Use Float, Int, Choice or the like. "
            "To give every trial this object, write Value(...)."
        )
    return Value(written)


def as_group(written: Mapping[Any, object], depth: int = 0) -> Group:
    """Check a group, and expand the short forms of its members."""
    if depth > MAX_DEPTH:
        raise InputError(f"groups are nested more than {MAX_DEPTH} deep. Make the space flatter.")
    members, when = split_group(written)
    group: Group = {} if when is None else {"when": _condition(when)}
    for name, member in members.items():
        if not isinstance(name, str) or not name:
            raise InputError(
                f"a name must be text and not empty, unlike {short_repr(name)}. Rename it."
            )
        with under(name):
            group[name] = as_entry(member, depth)
    return group


def split_group(group: Mapping[str, Any]) -> tuple[dict[str, Any], When | None]:
    """Return a group's members, and its condition or None.

    A `when` that holds neither text nor a mapping is an ordinary member.
    """
    members = dict(group)
    return members, members.pop("when") if isinstance(group.get("when"), str | Mapping) else None


def _ambiguous(cause: str) -> InputError:
    return InputError(
        f"{cause}. Write Value([...]) for a constant list, Choice([...]) for one of its items, or "
        "Float(low, high) for a range. In a file: {value: [...]}, {choice: [...]}, {float: [...]}."
    )


def _condition(when: object) -> When | None:
    with under("when"):
        if when is None or (isinstance(when, str) and Expression(when).names):
            return when
        if isinstance(when, Mapping) and when:
            return dict(_checked_value(when))
        raise InputError(
            f"{short_repr(when)} is not a condition on another parameter. Write a mapping such as "
            "{'optimizer': 'sgd'}, or an expression such as 'layers >= 3'."
        )


def _checked_value(value: object) -> Any:
    """Return a checked copy of a value, with its tuples and objects left in place."""
    copy = as_given(value, _refuse_parameter)
    recorded(copy)
    return copy


def _refuse_parameter(value: object) -> None:
    if isinstance(value, Parameter):
        raise InputError(
            f"{value} is inside a value, where nothing is tuned. Make it a parameter of its own, "
            "with `when` if it belongs to one choice, or use Repeat for a list of draws."
        )


def real_number(value: object, what: str) -> float:
    return float(number(value, what))


def _check_flag(name: str, value: object) -> bool:
    value = native(value)
    if not isinstance(value, bool):
        raise InputError(f"must be true or false, not {short_repr(value)}.", (name,))
    return value


def check_bounds(
    low: object, high: object, log: bool, read: Callable[[object, str], _Number]
) -> tuple[_Number, _Number]:
    """Check the bounds of a range, and return them as `read` converts them."""
    least, most = read(low, "the lower bound"), read(high, "the upper bound")
    if least > most:
        raise InputError(f"the lower bound {least} is above the upper bound {most}. Swap them.")
    if math.isinf(float(most) - float(least)):
        raise InputError("the range is too wide to draw from. Narrow it.")
    if log and least <= 0:
        raise InputError(
            f"a log scale needs a lower bound above 0, not {least}. Raise the bound (give the "
            "values themselves, not their exponents), or drop `log`.",
            ("log",),
        )
    return least, most


def _check_step(
    value: object, read: Callable[[object, str], _Number], span: float
) -> _Number | None:
    if value is None:
        return None
    with under("step"):
        size = read(value, "the step")
        if size <= 0:
            raise InputError(f"the step must be above 0, not {size}.")
        if size > span > 0 and not math.isclose(size, span):
            raise InputError(f"a step of {size} is wider than the whole range. Make it smaller.")
    return size


def _check_unit(value: object) -> int | float | None:
    """Check the argument `round`. It keeps its type, which the rounded values then have."""
    if value is None:
        return None
    with under("round"):
        if (size := number(value, "the unit to round to")) <= 0:
            raise InputError(f"the unit to round to must be above 0, not {size}.")
    return size


def _check_beta(value: object) -> tuple[float, ...] | None:
    if value is None:
        return None
    with under("beta"):
        pair = native(value)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(
                f"must be [a, b], the distribution's two shapes, not {short_repr(pair)}."
            )
        shapes = tuple(real_number(shape, "a shape") for shape in pair)
        if not 1e-6 <= min(shapes) <= max(shapes) <= 1e9:
            raise InputError(f"a and b must be above 0 (from 1e-6 to 1e9), not {list(shapes)}.")
    return shapes


def refuse_together(parameter: object, some: Sequence[str], others: Sequence[str]) -> None:
    """Raise `InputError` if one of the arguments `some` is set along with one of `others`."""
    for one, other in product(some, others):
        if getattr(parameter, one) is not None and getattr(parameter, other) is not None:
            raise InputError(f"`{one}` and `{other}` don't go together. Keep one.", (one,))


def _check_count(value: object) -> int | None:
    if value is None:
        return None
    with under("count"):
        points = whole_number(value, "the number of grid points")
        if points < 2:
            raise InputError(f"a grid has both ends, so it needs at least 2 points, not {points}.")
    return points


def check_choices(values: object) -> list[object]:
    """Return the values of a choice as a list. They must be ordered, and not empty."""
    values = native(values)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"the choices must be a list, such as [a, b], not {short_repr(values)}.")
    if isinstance(values, set | frozenset):
        raise InputError("a set has no order, so a seeded sweep wouldn't repeat. Use a list.")
    if isinstance(values, range) and values[_MAX_CHOICES:]:
        raise InputError(f"{values} has over {_MAX_CHOICES:,} values to choose among. Use Int.")
    if not (listed := list(values)):
        raise InputError(
            "there is nothing to choose among. Give at least one value. For a constant empty "
            "list write Value([]), or {value: []} in a file."
        )
    return listed


def first_repeat(values: Sequence[object]) -> int | None:
    """Return the index of the first value that equals an earlier one, or None if all differ."""
    first_indices: dict[object, int] = {}
    for index, value in enumerate(recorded_choices(values)):
        if first_indices.setdefault(config_key(value), index) != index:
            return index
    return None


def _check_weights(value: object, choice_count: int) -> tuple[float, ...] | None:
    if value is None:
        return None
    with under("weights"):
        listed = native(value)
        if not isinstance(listed, list | tuple | range) or len(listed) != choice_count:
            raise InputError(
                f"must be a list of {choice_count} numbers, one for each choice, not "
                f"{short_repr(listed)}."
            )
        odds = tuple(number(weight, "a weight") for weight in listed)
        if min(odds) <= 0:
            raise InputError(
                f"a weight must be above 0, not {min(odds)}. To rule a choice out, remove it."
            )
    return odds


def check_regex(value: object) -> None:
    if not isinstance(value, str):
        raise InputError(f"must be a regular expression, as text, not {short_repr(value)}.")
    try:
        re.compile(value)
    except re.error as error:
        raise InputError(
            f"{value!r} is not a regular expression: {error}. Unlike in a glob, any text is '.*'."
        ) from None
