"""The `random`, `sobol` and `grid` searchers, which ignore results.

Each follows a fixed sequence of configs, and skips those that have run or break a constraint. Where
the constraints allow very few draws, `random` and `sobol` find configs by a random walk within the
allowed region. Near the end of a finite space, they list the configs that are left.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from random import Random

from tunery.model.facts import Created, Fact
from tunery.model.interfaces import Suggestion
from tunery.model.seeds import derive_seed, uniform_point
from tunery.model.values import Config
from tunery.numerics.sobol import Sobol
from tunery.space.domains import Scalar
from tunery.space.grid import Grid
from tunery.space.region import Region
from tunery.space.space import Space

_MOST_DRAWS = 20_000
"""The most points that are tried for one suggestion."""
_MOST_REPEATS = 200
"""After this many duplicates for one suggestion, the space counts as nearly used up."""
_DRAWS_BEFORE_WALKING = 300
"""If so many draws in a row break the constraints, a walk in their region is quicker."""

_MOST_FAILED_WALKS = 3
_MOST_REPEATED_WALKS = 30
_MOST_CELLS = 1_000_000
"""A finite space up to this size is listed in full.

A larger one gets `_MOST_CHECKS` as patience.
"""
_MOST_CHECKS = 200_000


@dataclass
class Sampler(ABC):
    """A searcher that follows a sequence of points. Keyword-only fields are its arguments."""

    space: Space
    seed: int

    def __post_init__(self) -> None:
        self._position = 0
        """The index of the next point in the sequence."""
        self._prepare()

    def _prepare(self) -> None:
        """Set up, or set up anew, all that depends on the space."""
        self.region = Region(self.space)
        self._leftovers: Iterator[Config] | None = None

    def change_space(self, space: Space) -> None:
        """Go on in another space, and keep all results."""
        self.space = space
        self._prepare()

    def revise(self, trial: int, config: Config) -> None:  # noqa: B027
        """Take note that a trial's config is now this one, as it is after a draw."""

    @abstractmethod
    def _point(self, position: int) -> list[float]:
        """Return the point of the unit cube at this index of the sequence."""

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Created) and fact.position is not None:
            self._position = fact.position + 1

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        if self._leftovers is None:
            repeats = 0
            for position in range(self._position, self._position + _MOST_DRAWS):
                is_rare = not repeats and position == self._position + _DRAWS_BEFORE_WALKING
                if is_rare and (walked := self._walk(position, is_new)):
                    return walked
                config = self.space.decode(self._point(position))
                if not self.space.allows(config):
                    continue
                if is_new(config):
                    return Suggestion(config, position)
                if (repeats := repeats + 1) == _MOST_REPEATS:
                    break
            if not self.space.finite:
                return None
            # Little is left, and only a walk through all of the space is sure to find it.
            patience = math.inf if _cells(self.space) <= _MOST_CELLS else _MOST_CHECKS
            self._leftovers = iter(Grid(self.space, every_value=True, patience=patience))
        leftover = next(filter(is_new, self._leftovers), None)
        return None if leftover is None else Suggestion(leftover, self._position)

    def _walk(self, position: int, is_new: Callable[[Config], bool]) -> Suggestion | None:
        """Find a new config by random walks in the region that the constraints allow, if any."""
        rng = Random(derive_seed(self.seed, "walk", position))
        failures = 0
        for attempt in range(_MOST_REPEATED_WALKS):
            if point := self.region.draw(self._point(position + attempt), rng):
                if self.space.allows(config := self.space.decode(point)) and is_new(config):
                    return Suggestion(config, position + attempt)
            elif (failures := failures + 1) == _MOST_FAILED_WALKS:
                break
        return None

    def _first_allowed(
        self, candidates: Iterable[Config], is_new: Callable[[Config], bool], seed: int
    ) -> Config | None:
        """Return the first candidate that is new and allowed, or else a nearby config that is."""
        broken = []
        for config in candidates:
            if not self.space.allows(config):
                broken.append(config)
            elif is_new(config):
                return config
        rng = Random(seed)
        for config in broken[:_MOST_FAILED_WALKS]:
            start = [rng.random() if at is None else at for at in self.space.encode(config)]
            if point := self.region.repair(start, rng):
                config = self.space.decode(point)
                if self.space.allows(config) and is_new(config):
                    return config
        return None


class RandomSearch(Sampler):
    """Draws each config independently and uniformly from the unit cube."""

    def _point(self, position: int) -> list[float]:
        return uniform_point(self.seed, "random", position, self.space.dimensions)


class SobolSearch(Sampler):
    """Follows a scrambled Sobol sequence, which covers the space more evenly than random draws."""

    def _prepare(self) -> None:
        super()._prepare()
        self._sequence = Sobol(self.space.dimensions, self.seed)

    def _point(self, position: int) -> list[float]:
        return self._sequence.point(position)


@dataclass
class GridSearch:
    """Tries every cell of the grid in order.

    Each controller starts from the first cell and skips what has run, so the grid may be edited
    between runs.
    """

    space: Space
    seed: int

    def __post_init__(self) -> None:
        self._cells = enumerate(Grid(self.space))

    def observe(self, fact: Fact) -> None:
        pass

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        for position, config in self._cells:
            if is_new(config):
                return Suggestion(config, position)
        return None


def _cells(space: Space) -> float:
    """Return an upper bound on the number of configs, which ignores conditions and constraints."""
    domains = [leaf.domain for leaf in space.block.leaves]
    sizes = [
        domain.axis(every_value=True).size if isinstance(domain, Scalar) else None
        for domain in domains
    ]
    return math.prod(size or math.inf for size in sizes)
