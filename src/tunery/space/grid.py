"""Lists and counts every combination of a space's values, without building them all at once.

Grid search uses it, and so does the code that needs the size of a finite space.
"""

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
        """Return the number of configs, or None if they are too many to count."""
        try:
            return _Counter(self._walker).configs(self._space.block, {}, self._space.constraints)
        except _TooMany:
            return None


class _Walker:
    """Iterates over the values of domains. `known` holds the values that are assigned so far."""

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
        """Yield the block's configs. `outer` holds the values of the leaves outside it."""
        known = dict(outer)
        due = _constraints_by_last_leaf(block, constraints)
        factories = []
        for index, leaf in enumerate(block.order):
            related = [constraint for constraint in constraints if leaf.name in constraint.needs]
            later = _bounds(block.order[index + 1 :]) if related else {}
            factories.append(partial(self._allowed, leaf, known, due[leaf.name], related, later))
        return (block.nest(known) for _ in _lazy_product(factories))

    def assign(
        self, leaf: Leaf, known: dict[str, Json], values: Iterator[Json] | None = None
    ) -> Iterator[None]:
        """Put each of a leaf's values into `known`, and yield. An inactive leaf yields once."""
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
        related: list[Formula],
        later: dict[str, Bounds],
    ) -> Iterator[None]:
        """Assign the leaf's values like `assign`, but skip those that break a constraint.

        The `due` constraints can be checked in full now. The `related` ones name this leaf, and
        must still be possible for some values of the `later` leaves.
        """

        def may_hold(bounds: dict[str, Bounds]) -> bool:
            self.checks += 1
            if self.checks > self._patience:
                raise _TooMany
            return all(constraint.may_hold(known | later | bounds) for constraint in related)

        def halved(steps: Lattice, first: int, last: int) -> Iterator[Json]:
            if last - first < _FEW_STEPS:
                yield from map(steps.value_at, range(first, last + 1))
            elif may_hold({leaf.name: Bounds(steps.value_at(first), steps.value_at(last))}):
                yield from halved(steps, first, middle := (first + last) // 2)
                yield from halved(steps, middle + 1, last)

        values, domain = None, leaf.domain
        if related and isinstance(domain, Lattice) and self._takes_every_step(domain):
            values = halved(domain, 0, domain.size - 1)
        for _ in self.assign(leaf, known, values):
            if (not related or may_hold({})) and all(constraint.holds(known) for constraint in due):
                yield

    def _takes_every_step(self, domain: Lattice) -> bool:
        return self.axes[domain].size == domain.size

    def _values(self, domain: Domain, known: dict[str, Json]) -> Iterator[Json]:
        if isinstance(domain, Block):
            return self.configs(domain, known)
        if isinstance(domain, Repeated):
            return _lazy_product([partial(self._values, domain.item, known)] * domain.length(known))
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


def _lazy_product(factories: Sequence[Callable[[], Iterator[Json]]]) -> Iterator[list[Json]]:
    """Yield the product of some iterators, making each anew for every item of the one before.

    So, unlike in `itertools.product`, an iterator may depend on the earlier items.
    """
    iterators: list[Iterator[Json]] = []
    row: list[Json] = []
    while True:
        if len(iterators) == len(factories):
            yield row.copy()
        else:
            iterators.append(factories[len(iterators)]())
        while iterators and (value := next(iterators[-1], _END)) is _END:
            iterators.pop()
        if not iterators:
            return
        row[len(iterators) - 1 :] = [value]


def _constraints_by_last_leaf(
    block: Block, constraints: Sequence[Formula]
) -> dict[str, list[Formula]]:
    """Return, for each leaf, the constraints that can be checked once it has its value."""
    indices = {leaf.name: index for index, leaf in enumerate(block.order)}
    due: dict[str, list[Formula]] = {name: [] for name in indices}
    for constraint in constraints:
        due[max(constraint.needs, key=indices.__getitem__)].append(constraint)
    return due


class _TooMany(Exception):
    """Counting or walking the grid has exceeded its limit of work."""


class _Branch(NamedTuple):
    """A leaf, and the later ones that depend on it, in sets that don't depend on each other."""

    leaf: Leaf
    due: list[Formula]
    branches: list["_Branch"]
    needs: frozenset[str]
    depth: int


def _branches(block: Block, constraints: Sequence[Formula]) -> list[_Branch]:
    """Split the block's leaves into branches that can be counted independently."""
    due = _constraints_by_last_leaf(block, constraints)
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
    """Counts configs. It multiplies independent sizes, and iterates over the other leaves."""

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
        cost = max(leaf.domain.dimensions, 1) + sum(
            len(constraint.needs) for constraint in branch.due
        )
        total = 0
        for _ in self._walker.assign(leaf, known):
            self._spend(cost)
            if all(constraint.holds(known) for constraint in branch.due):
                total += self._product(branch.branches, known)
        return total

    def _size(self, domain: Domain, known: dict[str, Json]) -> int:
        if isinstance(domain, Block):
            return self.configs(domain, known)
        if isinstance(domain, Repeated):
            item_size, length = self._size(domain.item, known), domain.length(known)
            if (item_size - 1).bit_length() * length > _MOST_BITS:
                raise _TooMany
            return int(item_size**length)
        if (size := self._walker.axes[domain].size) is None:
            raise _TooMany
        return size

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise _TooMany
