"""What a search space is written with. Parameters only describe; a `Space` draws from them."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from typing import Any

from tunery.model.errors import InputError, under
from tunery.space import arguments
from tunery.space.expression import Expression
from tunery.space.plain import MAX_DEPTH, brief, import_path, native, plain, whole_number

When = str | Mapping[str, Any]


@dataclass(frozen=True, repr=False)
class Parameter:
    """The base of all parameters.

    `when` makes one conditional: `{"optimizer": "sgd"}`, `{"optimizer": ["sgd", "rmsprop"]}` or
    `"layers >= 3"`. Where the condition doesn't hold, the parameter is absent from the config.
    """

    when: When | None = field(default=None, kw_only=True)

    def _settle(self, **checked: object) -> None:
        """Keeps the arguments in their checked form."""
        for name, value in {**checked, "when": _condition(self.when)}.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        when, *own = fields(self)
        shown = []
        for argument in (*own, when):
            value = getattr(self, argument.name)
            if value is not argument.default:
                text = repr(list(value) if isinstance(value, tuple) else value)
                shown.append(text if argument.default is MISSING else f"{argument.name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class Float(Parameter):
    """A real number from `low` to `high`, both included.

    Args:
        log: Makes each factor of ten equally likely, as suits a learning rate.
        step: Allows only `low`, `low + step` and so on, as exact decimals.
        count: How many points a grid takes, from end to end. Other searches ignore it.
        round: Rounds each draw to the nearest multiple of this, even one outside the range. An
            int gives ints.
        beta: `(a, b)`, to draw from that beta distribution over the range.
        when: The condition under which the parameter is in the config.

    >>> Float(1e-5, 1e-1, log=True)
    Float(1e-05, 0.1, log=True)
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
        log = arguments.flag("log", self.log)
        low, high = arguments.bounds(self.low, self.high, log, arguments.real_number)
        step = arguments.step(self.step, arguments.real_number, span=high - low)
        if step is not None and step < math.ulp(max(-low, high)):
            raise InputError(f"floats can't tell steps of {step} apart. Drop `step`.", ("step",))
        self._settle(low=low, high=high, log=log, step=step, count=arguments.count(self.count))
        self._settle(round=arguments.unit(self.round), beta=arguments.beta(self.beta))
        arguments.refuse_together(self, ("round", "beta"), ("step", "count"))


@dataclass(frozen=True, repr=False)
class Int(Parameter):
    """A whole number from `low` to `high`, both included.

    Args:
        log: Makes each factor of ten equally likely, instead of each number.
        step: Allows only `low`, `low + step` and so on.
        count: How many points a grid takes at most, instead of all. Other searches ignore it.
        when: The condition under which the parameter is in the config.

    >>> Int(32, 512, step=32)
    Int(32, 512, step=32)
    """

    low: int
    high: int
    _: KW_ONLY
    log: bool = False
    step: int | None = None
    count: int | None = None

    def __post_init__(self) -> None:
        log = arguments.flag("log", self.log)
        low, high = arguments.bounds(self.low, self.high, log, whole_number)
        step = arguments.step(self.step, whole_number, span=high - low)
        self._settle(low=low, high=high, log=log, step=step, count=arguments.count(self.count))


@dataclass(frozen=True, repr=False)
class Normal(Parameter):
    """A real number from a bell curve, without bounds.

    Args:
        log: Gives `exp` of the draw, so `mean` and `sd` are those of the natural logarithm.
        step: Rounds to a multiple of this. With `log`, the least value is one step.
        round: Like `step`, but a draw may round to 0, and an int gives ints.
        when: The condition under which the parameter is in the config.
    """

    mean: float
    sd: float
    _: KW_ONLY
    log: bool = False
    step: float | None = None
    round: float | None = None

    def __post_init__(self) -> None:
        log = arguments.flag("log", self.log)
        mean = arguments.real_number(self.mean, "the mean")
        sd = arguments.real_number(self.sd, "the standard deviation")
        if sd <= 0:
            raise InputError(f"the standard deviation must be above 0, not {sd}.")
        reach = abs(mean) + 9 * sd  # No float below 1 is a quantile further out than this.
        if reach > (700 if log else 1e308):
            raise InputError(
                "some draws wouldn't fit a float. Give a smaller mean or standard deviation: "
                "with `log`, they are those of the value's natural logarithm."
            )
        step = arguments.step(self.step, arguments.real_number, span=math.inf)
        self._settle(mean=mean, sd=sd, log=log, step=step, round=arguments.unit(self.round))
        arguments.refuse_together(self, ("round",), ("step",))


@dataclass(frozen=True, repr=False)
class Choice(Parameter):
    """One of `values`. A bare list in a space means the same.

    A value is anything that JSON can hold, a class or a function. A dict is one joint choice.

    Args:
        weights: The relative odds of each value. Grids ignore them.
        ordered: Says that neighbours in the list are alike, as "small" and "medium" are.
        when: The condition under which the parameter is in the config.

    >>> Choice(["adam", "sgd"], weights=[3, 1])
    Choice(['adam', 'sgd'], weights=[3, 1])
    """

    values: Iterable[Any]
    _: KW_ONLY
    weights: Sequence[float] | None = None
    ordered: bool = False

    def __post_init__(self) -> None:
        values = tuple(_fixed(value) for value in arguments.choices(self.values))
        if (place := arguments.first_repeat(values)) is not None:
            raise InputError(
                f"{brief(values[place])} is among the choices twice. Give it once, and use "
                "`weights` to make it likelier."
            )
        self._settle(
            values=values,
            weights=arguments.weights(self.weights, len(values)),
            ordered=arguments.flag("ordered", self.ordered),
        )


@dataclass(frozen=True, repr=False)
class Files(Parameter):
    """One of the paths that the glob `pattern` matches when the sweep starts.

    Args:
        match: A regular expression that the whole path must match too.
        when: The condition under which the parameter is in the config.
    """

    pattern: str | os.PathLike[str]
    _: KW_ONLY
    match: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str | os.PathLike) or not self.pattern:
            raise InputError(
                f"the pattern must be a glob, such as 'data/*.csv', not {brief(self.pattern)}."
            )
        if self.match is not None:
            with under("match"):
                arguments.regex(self.match)
        self._settle(pattern=os.fspath(self.pattern))


@dataclass(frozen=True, repr=False)
class Repeat(Parameter):
    """A list of independent draws of `parameter`, which is anything that a space can hold.

    Args:
        times: The list's length: a number, or the name of an integer parameter.
        when: The condition under which the list is in the config.

    >>> space = {"layers": Int(1, 4), "widths": Repeat([64, 128, 256], times="layers")}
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
        self._settle(parameter=item, times=times)


@dataclass(frozen=True, repr=False)
class Value(Parameter):
    """A constant. It keeps a list from being read as a choice, and a dict as a group.

    Args:
        when: The condition under which the constant is in the config.

    >>> Value([64, 64])
    Value([64, 64])
    """

    value: Any

    def __post_init__(self) -> None:
        self._settle(value=_fixed(self.value))


Group = dict[str, Any]
"""Entries by name, and perhaps the group's own condition under `when`."""
Entry = Parameter | Group


def as_entry(written: object, depth: int = 0) -> Entry:
    """Spells out the short forms: a list is a `Choice`, a dict a group, and the rest a `Value`."""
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
        raise _ambiguous(f"the tuple {brief(written)} could mean several things")
    if isinstance(written, list) and arguments.first_repeat(_fixed(written)) is not None:
        raise _ambiguous(f"{brief(written)} repeats an item, so it is probably not a choice")
    return Choice(written) if isinstance(written, list | range) else Value(written)


def as_group(written: Mapping[Any, object], depth: int = 0) -> Group:
    if depth > MAX_DEPTH:
        raise InputError(f"groups are nested more than {MAX_DEPTH} deep. Make the space flatter.")
    members, when = split_group(written)
    group: Group = {} if when is None else {"when": _condition(when)}
    for name, member in members.items():
        if not isinstance(name, str) or not name:
            raise InputError(f"a name must be text and not empty, unlike {brief(name)}. Rename it.")
        with under(name):
            group[name] = as_entry(member, depth)
    return group


def split_group(group: Mapping[str, Any]) -> tuple[dict[str, Any], When | None]:
    """A group's members and its condition. A `when` that holds anything else is a member."""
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
            return dict(_fixed(when))
        raise InputError(
            f"{brief(when)} is not a condition on another parameter. Write a mapping such as "
            "{'optimizer': 'sgd'}, or an expression such as 'layers >= 3'."
        )


def _fixed(value: object) -> Any:
    """A checked copy of a value, with its classes and functions left in place."""
    return plain(value, _recordable)


def _recordable(value: object) -> object:
    if isinstance(value, Parameter):
        raise InputError(
            f"{value} is inside a value, where nothing is tuned. Make it a parameter of its own, "
            "with `when` if it belongs to one choice, or use Repeat for a list of draws."
        )
    import_path(value)
    return value
