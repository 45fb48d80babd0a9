"""The tests that make a parameter active or a config allowed, with their names resolved."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tunery.model.configs import config_key
from tunery.model.errors import InputError, Key
from tunery.model.values import Json
from tunery.space.expression import Expression, Inactive, Values, look_up
from tunery.space.plain import brief


class Reference(NamedTuple):
    """A name in full, and the leaf that holds its value: they differ inside a joint choice."""

    name: str
    leaf: str


class OneOf:
    """Holds where another parameter has one of some values."""

    def __init__(self, other: Reference, options: Sequence[Json]) -> None:
        self.other = other
        self.options = options
        self.needs = frozenset([other.leaf])
        self._keys = {config_key(option) for option in options}

    def holds(self, values: Values) -> bool:
        try:
            return config_key(look_up(values, self.other.name)) in self._keys
        except Inactive:
            return False

    def __str__(self) -> str:
        return f"{self.other.name} is {' or '.join(map(brief, self.options))}"


class Present:
    """Holds where another parameter is active."""

    def __init__(self, other: Reference) -> None:
        self.other = other
        self.needs = frozenset([other.leaf])

    def holds(self, values: Values) -> bool:
        try:
            look_up(values, self.other.name)
        except Inactive:
            return False
        return True

    def __str__(self) -> str:
        return f"{self.other.name} is active"


class Formula:
    """Holds where an expression is true, and is `if_inactive` where it names an inactive one."""

    def __init__(
        self,
        expression: Expression,
        references: Mapping[str, Reference],
        key: Key,
        *,
        if_inactive: bool,
    ) -> None:
        self.needs = frozenset(reference.leaf for reference in references.values())
        self.has_equality = expression.has_equality
        self._expression = expression
        self._names = [(written, reference.name) for written, reference in references.items()]
        self._key = key
        self._if_inactive = if_inactive

    def holds(self, values: Values) -> bool:
        try:
            return bool(self._expression.evaluate(self._named(values)))
        except Inactive:
            return self._if_inactive
        except InputError as error:
            error.key = self._key
            raise

    def gap(self, values: Values) -> float:
        """Return 0 if a constraint holds, and otherwise how far it is from holding."""
        try:
            return self._expression.gap(self._named(values))
        except Inactive:
            return 0.0

    def may_hold(self, values: Values) -> bool:
        """Tell whether a constraint can still hold, where some values are bounds or missing."""
        try:
            return self._expression.may_hold(self._named(values))
        except Inactive:
            return True

    def _named(self, values: Values) -> Values:
        return {written: look_up(values, name) for written, name in self._names}

    def __str__(self) -> str:
        return self._expression.text


Condition = OneOf | Present | Formula
