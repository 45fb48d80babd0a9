"""Conversions between KerasTuner's `HyperParameters` and Tunery's spaces and configs.

It also reads Vizier's `study_config` into `HyperParameters`.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import keras_tuner
import msgspec
from keras_tuner.engine import hyperparameters as kinds
from msgspec import Struct

from tunery.model.errors import InputError, under
from tunery.space.parameters import Choice, Float, Int, Parameter, Value


def space_of(hyperparameters: Any) -> dict[str, Parameter]:
    """Convert `HyperParameters` to a space. Conditional scopes become `when` conditions."""
    space: dict[str, Parameter] = {}
    keys = _Keys(hyperparameters)
    for each in hyperparameters.space:
        when = {}
        for depth, condition in enumerate(each.conditions):
            parent = keys.of(condition.name, each.conditions[:depth])
            when[parent] = _matching_values(space.get(parent), condition.values)
        if all(when.values()):  # Otherwise it is never active.
            with under("hyperparameters", each.name):
                parameter = replace(_parameter(each), when=when or None)
            space[keys.of(each.name, each.conditions)] = parameter
    return space


def values_of(config: Mapping[str, Any], hyperparameters: Any) -> dict[str, Any]:
    """Return a config's values under KerasTuner's names."""
    keys = _Keys(hyperparameters)
    names = {keys.of(each.name, each.conditions): each.name for each in hyperparameters.space}
    return {names.get(key, key): value for key, value in config.items()}


def with_values(
    hyperparameters: Any,
    values: Mapping[str, Any],
    otherwise: Callable[[Any], Any] = lambda each: each.default,
) -> Any:
    """Copy `hyperparameters`, and set `values` in the copy.

    Each other active hyperparameter gets the value that `otherwise` returns for it.
    """
    copy = hyperparameters.copy()
    copy.values = dict(values)
    for each in copy.space:
        if each.name not in copy.values and copy.is_active(each):
            copy.values[each.name] = otherwise(each)
    return copy


class _Keys:
    """Gives each hyperparameter a unique key, since a name may have another range in each scope."""

    def __init__(self, hyperparameters: Any) -> None:
        self._counts = Counter(each.name for each in hyperparameters.space)

    def of(self, name: str, conditions: Sequence[Any]) -> str:
        if self._counts[name] == 1 or not conditions:
            return name
        scope = (f"{each.name}={'|'.join(map(str, each.values))}" for each in conditions)
        return f"{name}[{','.join(scope)}]"


def _parameter(each: Any) -> Parameter:
    """Convert one KerasTuner hyperparameter to a Tunery parameter."""
    if isinstance(each, kinds.Fixed):
        return Value(each.value)
    if isinstance(each, kinds.Boolean):
        return Choice([False, True])
    if isinstance(each, kinds.Choice):
        values = list(dict.fromkeys(each.values))
        return Choice(sorted(values), ordered=True) if each.ordered else Choice(values)
    if not isinstance(each, kinds.Int | kinds.Float):
        raise InputError(f"a {type(each).__name__} can't be tuned. Use Int, Float or Choice.")
    low, high, step = each.min_value, each.max_value, each.step
    if low == high or (each.sampling == "linear" and step and step > high - low):
        return Value(low)
    if step and each.sampling != "linear":  # The step is a factor.
        return Choice(sorted(set(each.values)), ordered=True)
    if isinstance(each, kinds.Int):
        return Int(low, high, log=each.sampling == "log", step=None if step == 1 else step)
    return Float(low, high, log=each.sampling == "log", step=step)


def _matching_values(parent: Parameter | None, wanted: Sequence[Any]) -> list[Any]:
    """Return the parent's values that equal a wanted one. To KerasTuner, True equals 1."""
    match parent:
        case Choice():
            return [value for value in parent.values if value in wanted]
        case Value() if parent.value in wanted:
            return [parent.value]
        case Int() | Float():
            numbers = (value for value in wanted if not isinstance(value, str))
            return [value for value in numbers if parent.low <= value <= parent.high]
    return []


_SYNONYMS = {
    "metric_id": "metric",
    "parameter_id": "parameter",
    "conditional_parameter_specs": "child_parameter_specs",
}
_SEARCHES = {"GRID_SEARCH": "grid", "RANDOM_SEARCH": "random"}
_SAMPLINGS = {"UNIT_LOG_SCALE": "log", "UNIT_REVERSE_LOG_SCALE": "reverse_log"}


class StudyConfig(NamedTuple):
    objective: Any
    hyperparameters: Any
    search: str


class _Metric(Struct):
    metric: str
    goal: Literal["MAXIMIZE", "MINIMIZE", "GOAL_TYPE_UNSPECIFIED"] = "MAXIMIZE"


class _Doubles(Struct):
    # Google's JSON leaves out a zero.
    min_value: float = 0
    max_value: float = 0


class _Integers(Struct):
    min_value: int = 0
    max_value: int = 0


class _Numbers(Struct):
    values: list[int | float]


class _Names(Struct):
    values: list[str]


class _ParameterSpec(Struct):
    parameter: str
    double_value_spec: _Doubles | None = None
    integer_value_spec: _Integers | None = None
    discrete_value_spec: _Numbers | None = None
    categorical_value_spec: _Names | None = None
    scale_type: str = ""
    child_parameter_specs: list["_ParameterSpec"] = []
    parent_discrete_values: _Numbers | None = None
    parent_int_values: _Numbers | None = None
    parent_categorical_values: _Names | None = None


class _StudySpec(Struct):
    metrics: list[_Metric]
    parameters: list[_ParameterSpec]
    algorithm: str = ""


def read_study_config(given: object) -> StudyConfig:
    """Read the objective, the hyperparameters and the searcher from a Vizier study config."""
    hyperparameters = keras_tuner.HyperParameters()
    try:
        # Not strict, since Google's JSON quotes its whole numbers.
        study = msgspec.convert(_normalize_keys(given), _StudySpec, strict=False)
        for parameter in study.parameters:
            _declare(parameter, hyperparameters)
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(f"{error}. Fix it, or give `objective` in its place.") from None
    objectives = [
        keras_tuner.Objective(each.metric, "min" if each.goal == "MINIMIZE" else "max")
        for each in study.metrics
    ]
    if not objectives:
        raise InputError("name the metric to tune, with its goal.", ("metrics",))
    objective = objectives if len(objectives) > 1 else objectives[0]
    return StudyConfig(objective, hyperparameters, _SEARCHES.get(study.algorithm, "auto"))


def _normalize_keys(data: object) -> object:
    """Rewrite the keys in snake case, and Vertex AI's names as those of the older Vizier API."""
    if isinstance(data, list | tuple):
        return [_normalize_keys(item) for item in data]
    if not isinstance(data, Mapping):
        return data
    fields: dict[str, Any] = {}
    for key, value in data.items():
        name = re.sub("(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()
        fields[_SYNONYMS.get(name, name)] = _normalize_keys(value)
    # Vertex AI wraps a child, and puts its condition beside it.
    child = fields.pop("parameter_spec", None)
    return fields | child if isinstance(child, dict) else fields


def _declare(given: _ParameterSpec, hyperparameters: Any) -> None:
    """Add a Vizier parameter and its conditional children to `hyperparameters`."""
    name, sampling = given.parameter, _SAMPLINGS.get(given.scale_type, "linear")
    if doubles := given.double_value_spec:
        hyperparameters.Float(name, doubles.min_value, doubles.max_value, sampling=sampling)
    elif integers := given.integer_value_spec:
        hyperparameters.Int(name, integers.min_value, integers.max_value, sampling=sampling)
    elif numbers := given.discrete_value_spec:
        hyperparameters.Choice(name, _of_one_type(numbers.values))
    elif names := given.categorical_value_spec:
        hyperparameters.Choice(name, names.values)
    else:
        raise ValueError(f"{name!r} has no double, integer, discrete or categorical value spec")
    for child in given.child_parameter_specs:
        wanted = child.parent_discrete_values or child.parent_int_values
        condition = child.parent_categorical_values or wanted
        if not (condition and condition.values):
            raise ValueError(f"{child.parameter!r} names no values of its parent {name!r}")
        values = _of_one_type(wanted.values) if wanted else condition.values
        with hyperparameters.conditional_scope(name, values):
            _declare(child, hyperparameters)


def _of_one_type(numbers: list[int | float]) -> list[int] | list[float]:
    """Return ints if all the numbers are whole. Vizier has only doubles, but sizes must be ints."""
    if all(float(number).is_integer() for number in numbers):
        return [int(number) for number in numbers]
    return [float(number) for number in numbers]
