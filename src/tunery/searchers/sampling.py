"""Searchers that walk a fixed sequence of points in the unit cube: random and Sobol."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tunery.model.facts import Created, Fact
from tunery.model.interfaces import Suggestion
from tunery.model.seeds import uniform_point
from tunery.model.spaces.domains import Scalar
from tunery.model.spaces.grid import Grid
from tunery.model.spaces.space import Space
from tunery.model.values import Config
from tunery.numerics.sobol import Sobol

_MOST_DRAWS = 20_000
_MOST_REPEATS = 200
_MOST_CELLS = 1_000_000


@dataclass
class _Sampler(ABC):
    """A subclass's keyword-only fields are its arguments."""

    space: Space
    seed: int

    def __post_init__(self) -> None:
        self._position = 0
        self._leftovers: Iterator[Config] | None = None

    @abstractmethod
    def _point(self, position: int) -> list[float]: ...

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Created) and fact.position is not None:
            self._position = fact.position + 1

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        if self._leftovers is None:
            repeats = 0
            for position in range(self._position, self._position + _MOST_DRAWS):
                config = self.space.decode(self._point(position))
                if not self.space.allows(config):
                    continue
                if is_new(config):
                    return Suggestion(config, position)
                if (repeats := repeats + 1) == _MOST_REPEATS:
                    break
            if not (self.space.finite and (repeats or _cells(self.space) <= _MOST_CELLS)):
                return None
            # Little is left, and only a walk through all of the space is sure to find it.
            self._leftovers = iter(Grid(self.space, every_value=True))
        leftover = next(filter(is_new, self._leftovers), None)
        return None if leftover is None else Suggestion(leftover, self._position)


def _cells(space: Space) -> float:
    """At most, before conditions and constraints."""
    domains = [leaf.domain for leaf in space.block.leaves]
    sizes = [
        each.axis(every_value=True).size if isinstance(each, Scalar) else None for each in domains
    ]
    return math.prod(size or math.inf for size in sizes)


class RandomSearch(_Sampler):
    def _point(self, position: int) -> list[float]:
        return uniform_point(self.seed, "random", position, self.space.dimensions)


class SobolSearch(_Sampler):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._sequence = Sobol(self.space.dimensions, self.seed)

    def _point(self, position: int) -> list[float]:
        return self._sequence.point(position)
