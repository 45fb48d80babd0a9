"""Domains made of other domains: a group of parameters, and a list of draws.

While a config is drawn, its values so far are kept flat, by dotted name. A domain's `needs` are
the leaves outside it whose values it reads from there.
"""

import heapq
from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter

from tunery.model.errors import Key
from tunery.model.values import Config, Json
from tunery.space.conditions import Condition, Reference
from tunery.space.domains import Point, Scalar
from tunery.space.expression import Values, look_up


class Leaf:
    """A parameter in its place. `path` leads to it in a config, and `key` in the user's input."""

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
        self.needs: frozenset[str] = domain.needs.union(*(each.needs for each in conditions))

    def is_active(self, values: Values) -> bool:
        return not self.conditions or all(each.holds(values) for each in self.conditions)


class Block:
    """The leaves of a whole space, or of a group that is repeated.

    `leaves` are in the order written, which their coordinates follow. `order` is the same, except
    that a leaf waits for those that it needs.
    """

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.leaves = leaves
        self.order = _needs_first(leaves)
        self.offsets: dict[str, int] = {}
        self.dimensions: int = 0
        for leaf in leaves:
            self.offsets[leaf.name] = self.dimensions
            self.dimensions += leaf.domain.dimensions
        self.finite: bool = all(leaf.domain.finite for leaf in leaves)
        self.needs: frozenset[str] = frozenset(
            name for leaf in leaves for name in leaf.needs if name not in self.offsets
        )

    def decode(self, point: Point, at: int, values: Values) -> Config:
        known = dict(values)
        for leaf in self.order:
            if leaf.is_active(known):
                known[leaf.name] = leaf.domain.decode(point, at + self.offsets[leaf.name], known)
        return self.nest(known)

    def lineage(self, names: Iterable[str]) -> list[Leaf]:
        """Return the named leaves and all that they depend on, however indirectly, in `order`."""
        needed = set(names)
        for leaf in reversed(self.order):
            if leaf.name in needed:
                needed |= leaf.needs
        return [leaf for leaf in self.order if leaf.name in needed]

    def nest(self, values: Values) -> Config:
        """The config that flat values make."""
        config: Config = {}
        for leaf in self.leaves:
            if leaf.name in values:
                group = config
                for part in leaf.path[:-1]:
                    group = group.setdefault(part, {})
                group[leaf.path[-1]] = values[leaf.name]
        return config


class Repeated:
    """A list of draws. Each place in it has coordinates of its own, whether it is used or not."""

    def __init__(self, item: "Domain", longest: int, times: Reference | None) -> None:
        self.item = item
        self.longest = longest
        self.times = times
        self.dimensions: int = longest * item.dimensions
        self.finite: bool = item.finite
        self.needs: frozenset[str] = item.needs | {times.leaf} if times else item.needs

    def length(self, values: Values) -> int:
        return int(look_up(values, self.times.name)) if self.times else self.longest

    def decode(self, point: Point, at: int, values: Values) -> list[Json]:
        return [
            self.item.decode(point, at + place * self.item.dimensions, values)
            for place in range(self.length(values))
        ]


Domain = Scalar | Block | Repeated


def _needs_first(leaves: Sequence[Leaf]) -> list[Leaf]:
    places = {leaf.name: place for place, leaf in enumerate(leaves)}
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for place, leaf in enumerate(leaves):
        sorter.add(place, *(places[name] for name in leaf.needs if name in places))
    sorter.prepare()
    order: list[Leaf] = []
    ready: list[int] = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        earliest = heapq.heappop(ready)
        order.append(leaves[earliest])
        sorter.done(earliest)
    return order
