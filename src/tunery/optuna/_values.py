"""Converts Optuna's distributions, parameters and directions to the forms that Tunery records."""

from collections.abc import Container, Iterator, Sequence
from functools import lru_cache

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.distributions import _convert_old_distribution_to_new_distribution as modernized
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from tunery.model.choices import recorded_choices
from tunery.model.spec import Objective
from tunery.model.values import Json, config_key, merge_repeats


def objectives_of(
    directions: Sequence[StudyDirection], names: Sequence[str] | None = None
) -> tuple[Objective, ...]:
    """Return a study's objectives. Unnamed ones are `value`, or `value_0`, `value_1` and so on."""
    if not names or len(set(names)) != len(directions):
        names = [f"value_{at}" for at in range(len(directions))] if directions[1:] else ["value"]
    return tuple(
        Objective(str(name), "maximize" if direction == StudyDirection.MAXIMIZE else "minimize")
        for name, direction in zip(names, directions, strict=True)
    )


def draws_of(trial: FrozenTrial, known: Container[str] = ()) -> Iterator[tuple[str, Json, Json]]:
    """Yield the name, the recorded value and the domain of each parameter that isn't `known`."""
    # Another thread may be adding one.
    for name, value in list(trial.params.items()):
        if str(name) not in known:
            yield str(name), *recorded(value, trial.distributions[name])


def recorded(value: Json, distribution: BaseDistribution) -> tuple[Json, Json]:
    """Return a parameter's value and its domain, as JSON."""
    match distribution := modernized(distribution, suppress_warning=True):
        case CategoricalDistribution():
            forms = _forms(_Choices(distribution.choices))
            # To Optuna, True and 1 are the same choice.
            same = (at for at, choice in enumerate(distribution.choices) if choice is value)
            index = next(same, int(distribution.to_internal_repr(value)))
            return forms[index], {"choice": merge_repeats(forms)[0]}
        case IntDistribution() | FloatDistribution():
            low, high, is_int = (
                distribution.low,
                distribution.high,
                isinstance(distribution, IntDistribution),
            )
            kind = int if is_int and max(-low, high) < 2**63 else float  # The record's limit.
            domain: Json = {kind.__name__: [kind(low), kind(high)]}
            if distribution.log:
                domain["log"] = True
            if (step := distribution.step) and low < high and not (is_int and step == 1):
                domain["step"] = kind(step)
            return kind(value), domain
    raise TypeError(f"{distribution!r} is not one of Optuna's distributions")


class _Choices:
    """Choices that are equal only to the very same objects."""

    def __init__(self, values: Sequence[object]) -> None:
        self.values = values
        self._ids = tuple(map(id, values))

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Choices) and self._ids == other._ids


@lru_cache(maxsize=1024)
def _forms(choices: _Choices) -> list[Json]:
    """Return the choices as JSON. A model keeps its first label when a trial changes it."""
    return recorded_choices(choices.values)


def value_within(distribution: BaseDistribution, proposed: Json) -> list[Json]:
    """Return a list of the value that a recorded one stands for, or of none if it doesn't fit."""
    if isinstance(distribution, CategoricalDistribution):
        pairs = zip(_forms(_Choices(distribution.choices)), distribution.choices, strict=True)
        return [choice for form, choice in pairs if config_key(form) == config_key(proposed)][:1]
    is_number = isinstance(proposed, int | float) and not isinstance(proposed, bool)
    if not (is_number and distribution._contains(proposed)):
        return []
    return [distribution.to_external_repr(float(proposed))]


def is_infeasible(trial: FrozenTrial) -> bool:
    """Return True if the trial breaks a constraint, which it does with a value above 0."""
    return any(value > 0 for value in constraints_of(trial).values())


def constraints_of(trial: FrozenTrial) -> dict[str, float]:
    """Return the values of the trial's constraints, from `constraints_func` or `set_constraint`."""
    attributes = dict(trial.system_attrs)
    found = {str(at): value for at, value in enumerate(attributes.get("constraints") or ())}
    for key, value in attributes.items():
        if key.startswith("constraints:"):
            found[key.removeprefix("constraints:")] = value
    return found


def trials_of(study: optuna.Study) -> list[FrozenTrial]:
    """Return all trials, without copying them. Hyperband's view of a study would hide some."""
    return study._storage.get_all_trials(study._study_id, deepcopy=False)


class Unfinished:
    """Follows a study's trials, so that each finished one is looked at only once."""

    def __init__(self) -> None:
        self._seen = 0
        self._numbers: list[int] = []

    def among(self, trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
        """Return the trials that are new, or were unfinished at the previous call."""
        found = [*map(trials.__getitem__, self._numbers), *trials[self._seen :]]
        self._numbers = [trial.number for trial in found if not trial.state.is_finished()]
        self._seen = len(trials)
        return found

    def has_news(self, trials: Sequence[FrozenTrial]) -> bool:
        """Return True if a trial has been added or has finished since the last call of `among`."""
        has_finished = any(trials[number].state.is_finished() for number in self._numbers)
        return has_finished or len(trials) > self._seen
