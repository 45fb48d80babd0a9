"""Every combination of a space's values, one at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

from tunery.model.errors import Key, under
from tunery.model.expression import Bounds
from tunery.model.values import Config, Json, copied
from tunery.space.blocks import Block, Domain, Formula, Leaf, Repeated
from tunery.space.domains import Axis, Categorical, Interval, Lattice, Scalar
from tunery.space.space import Space

# Counting gives up beyond these, so that it always ends in a fraction of a second.
_MOST_WORK = 150_000
_MOST_TIED = 100
_MOST_BITS = 10_000

_FEW_STEPS = 2
"""A longer run of a range's steps is ruled out as a whole where its bounds allow that."""

_END = object()


class Grid:
    """The configs that the constraints allow, in the order written, last parameter fastest.

    A parameter whose condition names a later one varies right after that one. With `every_value`,
    `count` is ignored, so the grid has every config that the space can give. The walk ends early
    if `patience` checks of the constraints in a row lead to no config.
    """

    def __init__(
        self, space: Space, *, every_value: bool = False, patience: float = math.inf
    ) -> None:
        self._space = space
        self._walker = _Walker(space.block, every_value, patience)

    def __iter__(self) -> Iterator[Config]:
        with suppress(_TooMany):
            for config in self._walker.configs(self._space.block, {}, self._space.constraints):
                self._walker.checks = 0
                yield copied(config)

    @cached_property
    def size(self) -> int | None:
        """How many configs there are, or None if they are too many to count."""
        try:
            return _Counter(self._walker).configs(self._space.block, {}, self._space.constraints)
        except _TooMany:
            return None


class _Walker:
    """Goes through the values of domains. `known` holds those of the leaves settled so far."""

    def __init__(self, block: Block, every_value: bool, patience: float) -> None:
        self.checks, self._patience = 0, patience
        self.axes: dict[Scalar, Axis] = {}
        self._add_axes(block, (), every_value)

    def _add_axes(self, domain: Domain, key: Key, every_value: bool) -> None:
        if isinstance(domain, Block):
            for leaf in domain.leaves:
                self._add_axes(leaf.domain, leaf.key, every_value)
        elif isinstance(domain, Repeated):
            self._add_axes(domain.item, (*key, "repeat"), every_value)
        else:
            with under(*key):
                self.axes[domain] = domain.axis(every_value)

    def configs(
        self, block: Block, outer: dict[str, Json], constraints: Sequence[Formula] = ()
    ) -> Iterator[Config]:
        known = dict(outer)
        due = _due(block, constraints)
        wheels = []
        for place, leaf in enumerate(block.order):
            own = [constraint for constraint in constraints if leaf.name in constraint.needs]
            later = _bounds(block.order[place + 1 :]) if own else {}
            wheels.append(partial(self._allowed, leaf, known, due[leaf.name], own, later))
        return (block.nest(known) for _ in _odometer(wheels))

    def settle(
        self, leaf: Leaf, known: dict[str, Json], values: Iterator[Json] | None = None
    ) -> Iterator[None]:
        """Puts each of a leaf's values into `known` in turn. An inactive leaf has one turn."""
        if leaf.is_active(known):
            for value in values or self._values(leaf.domain, known):
                known[leaf.name] = value
                yield
            known.pop(leaf.name, None)
        else:
            yield

    def _allowed(
        self,
        leaf: Leaf,
        known: dict[str, Json],
        due: list[Formula],
        own: list[Formula],
        later: dict[str, Bounds],
    ) -> Iterator[None]:
        """Skip the values after which no choice of the `later` leaves could meet `own`."""

        def may_hold(bounds: dict[str, Bounds]) -> bool:
            self.checks += 1
            if self.checks > self._patience:
                raise _TooMany
            return all(constraint.may_hold(known | later | bounds) for constraint in own)

        def halved(steps: Lattice, first: int, last: int) -> Iterator[Json]:
            if last - first < _FEW_STEPS:
                yield from map(steps.value_at, range(first, last + 1))
            elif may_hold({leaf.name: Bounds(steps.value_at(first), steps.value_at(last))}):
                yield from halved(steps, first, middle := (first + last) // 2)
                yield from halved(steps, middle + 1, last)

        values, domain = None, leaf.domain
        if own and isinstance(domain, Lattice) and self._takes_every_step(domain):
            values = halved(domain, 0, domain.size - 1)
        for _ in self.settle(leaf, known, values):
            if (not own or may_hold({})) and all(constraint.holds(known) for constraint in due):
                yield

    def _takes_every_step(self, domain: Lattice) -> bool:
        return self.axes[domain].size == domain.size

    def _values(self, domain: Domain, known: dict[str, Json]) -> Iterator[Json]:
        if isinstance(domain, Block):
            return self.configs(domain, known)
        if isinstance(domain, Repeated):
            return _odometer([partial(self._values, domain.item, known)] * domain.length(known))
        return self.axes[domain].values()


def _bounds(leaves: Sequence[Leaf]) -> dict[str, Bounds]:
    """Return the range of each leaf that is a number and is always active."""
    bounds = {}
    for leaf in leaves:
        if leaf.conditions:
            continue
        if isinstance(domain := leaf.domain, Interval | Lattice):
            bounds[leaf.name] = Bounds(domain.low, domain.high)
        elif isinstance(domain, Categorical) and {*map(type, domain.values)} <= {int, float}:
            bounds[leaf.name] = Bounds(min(domain.values), max(domain.values))
    return bounds


def _odometer(wheels: Sequence[Callable[[], Iterator[Json]]]) -> Iterator[list[Json]]:
    """Like `itertools.product`, but starts a wheel anew for each turn of the one before it."""
    turning: list[Iterator[Json]] = []
    row: list[Json] = []
    while True:
        if len(turning) == len(wheels):
            yield row.copy()
        else:
            turning.append(wheels[len(turning)]())
        while turning and (value := next(turning[-1], _END)) is _END:
            turning.pop()
        if not turning:
            return
        row[len(turning) - 1 :] = [value]


def _due(block: Block, constraints: Sequence[Formula]) -> dict[str, list[Formula]]:
    """For each leaf, the constraints that can be checked as soon as it is settled."""
    places = {leaf.name: place for place, leaf in enumerate(block.order)}
    due: dict[str, list[Formula]] = {name: [] for name in places}
    for constraint in constraints:
        due[max(constraint.needs, key=places.__getitem__)].append(constraint)
    return due


class _TooMany(Exception):
    pass


class _Branch(NamedTuple):
    """A leaf, and the later ones that depend on it, in sets that don't depend on each other."""

    leaf: Leaf
    due: list[Formula]
    branches: list["_Branch"]
    needs: frozenset[str]
    depth: int


def _branches(block: Block, constraints: Sequence[Formula]) -> list[_Branch]:
    due = _due(block, constraints)
    free: list[_Branch] = []
    for leaf in reversed(block.order):
        tied = [branch for branch in free if leaf.name in branch.needs]
        if tied:
            free = [branch for branch in free if leaf.name not in branch.needs]
        needs = leaf.needs.union(
            *(constraint.needs for constraint in due[leaf.name]),
            *(branch.needs for branch in tied),
        )
        depth = 1 + max((branch.depth for branch in tied), default=0)
        free.append(_Branch(leaf, due[leaf.name], tied, needs, depth))
    return free


class _Counter:
    """Multiplies where leaves are free, and goes through the values of those that others need."""

    def __init__(self, walker: _Walker) -> None:
        self._walker = walker
        self._branches: dict[Block, list[_Branch]] = {}
        self._work = 0

    def configs(
        self, block: Block, outer: dict[str, Json], constraints: Sequence[Formula] = ()
    ) -> int:
        if block not in self._branches:
            self._branches[block] = _branches(block, constraints)
        return self._product(self._branches[block], dict(outer))

    def _product(self, branches: list[_Branch], known: dict[str, Json]) -> int:
        total = 1
        for branch in branches:
            total *= self._branch(branch, known)
        return total

    def _branch(self, branch: _Branch, known: dict[str, Json]) -> int:
        leaf = branch.leaf
        self._spend(1 + len(leaf.needs))
        if branch.depth > _MOST_TIED:
            raise _TooMany
        if not branch.due and not branch.branches:
            return self._size(leaf.domain, known) if leaf.is_active(known) else 1
        cost = max(leaf.domain.dimensions, 1) + sum(len(each.needs) for each in branch.due)
        total = 0
        for _ in self._walker.settle(leaf, known):
            self._spend(cost)
            if all(constraint.holds(known) for constraint in branch.due):
                total += self._product(branch.branches, known)
        return total

    def _size(self, domain: Domain, known: dict[str, Json]) -> int:
        if isinstance(domain, Block):
            return self.configs(domain, known)
        if isinstance(domain, Repeated):
            each, length = self._size(domain.item, known), domain.length(known)
            if (each - 1).bit_length() * length > _MOST_BITS:
                raise _TooMany
            return int(each**length)
        if (size := self._walker.axes[domain].size) is None:
            raise _TooMany
        return size

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise _TooMany
