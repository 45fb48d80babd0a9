"""The compiled form of a space: a tree of blocks, leaves and lists, with their conditions.

`compiler.py` builds it, and `Space` draws configs from it. While a config is drawn, its values so
far are kept flat, by dotted name. The `needs` of a domain or a condition are the names of the
leaves whose values it reads from there.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from tunery.model.errors import InputError, Key
from tunery.model.expression import Expression, Inactive, Values, look_up
from tunery.model.user_values import short_repr
from tunery.model.values import Config, Json, config_key
from tunery.space.domains import Point, Scalar


class Reference(NamedTuple):
    """A full dotted name, and the leaf that holds its value.

    They differ for a member of a joint choice, which is a choice among mappings.
    """

    name: str
    leaf: str


class OneOf:
    """The condition that another parameter has one of some values."""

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
        return f"{self.other.name} is {' or '.join(map(short_repr, self.options))}"


class Present:
    """The condition that another parameter is active."""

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
    """The condition that an expression is true. Constraints have this form too.

    If the expression names an inactive parameter, the result is `if_inactive`.
    """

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
        """Return True if a constraint can still hold, where some values are bounds or missing."""
        try:
            return self._expression.may_hold(self._named(values))
        except Inactive:
            return True

    def _named(self, values: Values) -> Values:
        return {written: look_up(values, name) for written, name in self._names}

    def __str__(self) -> str:
        return self._expression.text


Condition = OneOf | Present | Formula


class Leaf:
    """One parameter of a block. `path` leads to it in a config, and `key` in the user's input."""

    def __init__(
        self,
        name: str,
        path: tuple[str, ...],
        key: Key,
        domain: "Domain",
        conditions: Sequence[Condition],
    ) -> None:
        self.name = name
        self.path = path
        self.key = key
        self.domain = domain
        self.conditions = conditions
        self.needs: frozenset[str] = domain.needs.union(
            *(condition.needs for condition in conditions)
        )

    def is_active(self, values: Values) -> bool:
        return not self.conditions or all(condition.holds(values) for condition in self.conditions)


class Block:
    """The leaves of a whole space, or of a group that is repeated.

    `leaves` are in the order written, and so are their coordinates. `order` is the same, except
    that a leaf comes after those that it needs.
    """

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.leaves = leaves
        self.order = _needs_first(leaves)
        self.offsets: dict[str, int] = {}
        """The index of each leaf's first coordinate, within the block."""
        self.dimensions: int = 0
        for leaf in leaves:
            self.offsets[leaf.name] = self.dimensions
            self.dimensions += leaf.domain.dimensions
        self.finite: bool = all(leaf.domain.finite for leaf in leaves)
        self.needs: frozenset[str] = frozenset(
            name for leaf in leaves for name in leaf.needs if name not in self.offsets
        )

    def decode(self, point: Point, offset: int, values: Values) -> Config:
        """Return the config at a point. The block's coordinates start at `offset`.

        `values` are those of the leaves outside the block.
        """
        known = dict(values)
        for leaf in self.order:
            if leaf.is_active(known):
                known[leaf.name] = leaf.domain.decode(
                    point, offset + self.offsets[leaf.name], known
                )
        return self.nest(known)

    def lineage(self, names: Iterable[str]) -> list[Leaf]:
        """Return the named leaves and all that they depend on, however indirectly, in `order`."""
        needed = set(names)
        for leaf in reversed(self.order):
            if leaf.name in needed:
                needed |= leaf.needs
        return [leaf for leaf in self.order if leaf.name in needed]

    def nest(self, values: Values) -> Config:
        """Return the nested config for values that are given by dotted name."""
        config: Config = {}
        for leaf in self.leaves:
            if leaf.name in values:
                group = config
                for part in leaf.path[:-1]:
                    group = group.setdefault(part, {})
                group[leaf.path[-1]] = values[leaf.name]
        return config


class Repeated:
    """A compiled `Repeat`. Each possible item has its own coordinates, even when it is unused."""

    def __init__(self, item: "Domain", longest: int, times: Reference | None) -> None:
        self.item = item
        self.longest = longest
        self.times = times
        self.dimensions: int = longest * item.dimensions
        self.finite: bool = item.finite
        self.needs: frozenset[str] = item.needs | {times.leaf} if times else item.needs

    def length(self, values: Values) -> int:
        return int(look_up(values, self.times.name)) if self.times else self.longest

    def decode(self, point: Point, offset: int, values: Values) -> list[Json]:
        return [
            self.item.decode(point, offset + index * self.item.dimensions, values)
            for index in range(self.length(values))
        ]


Domain = Scalar | Block | Repeated


def _needs_first(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Sort the leaves so that each follows those that it needs, and otherwise keep their order."""
    indices = {leaf.name: index for index, leaf in enumerate(leaves)}
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for index, leaf in enumerate(leaves):
        sorter.add(index, *(indices[name] for name in leaf.needs if name in indices))
    sorter.prepare()
    order: list[Leaf] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        earliest = heapq.heappop(ready)
        order.append(leaves[earliest])
        sorter.done(earliest)
    return order
