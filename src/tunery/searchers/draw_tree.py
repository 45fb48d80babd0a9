"""Keeps the sequences of values that trials have drawn, so that none is run twice.

Each node is a point in a trial's code, reached by the values drawn before it. The tree knows what
is drawn next there. So it tells exactly which values of a proposal would be used, even where no
condition could be inferred. It ends at the first parameter that has endless values.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from random import Random

from tunery.model.errors import InputError
from tunery.model.values import Json, config_key
from tunery.space.domains import Scalar

_RANDOM_TRIES = 8

Values = dict[str, Json]


@dataclass(slots=True)
class Node:
    """The point that trials reach by drawing the same values."""

    name: str | None = None
    """The parameter that is drawn next, or None if no trial has drawn one here."""
    domain: Scalar | None = None
    children: dict[Hashable, "Node"] = field(default_factory=dict)
    holders: int = 0
    """How many trials are here, or have ended here without failing."""

    @property
    def is_endless(self) -> bool:
        return self.domain is not None and not self.domain.finite

    @property
    def is_used_up(self) -> bool:
        """True if trials have taken every sequence of values from here on."""
        if self.domain is None:
            return self.holders > 0
        if self.is_endless or len(self.children) < (self.domain.axis(True).size or math.inf):
            return False
        children = (self.children.get(config_key(each)) for each in self.domain.axis(True).values())
        return all(child and child.is_used_up for child in children)

    def after(self, name: str, domain: Scalar, value: Json) -> "Node":
        """Take note of a draw at this point, and return the point that it leads to."""
        if name != self.name:
            self.children = {}  # The code has changed, or depends on more than its draws.
        self.name, self.domain = name, domain
        return self if self.is_endless else self.children.setdefault(config_key(value), Node())

    def reached_with(self, values: Mapping[str, Json]) -> "Node | None":
        """Return the furthest point that these values are known to lead to, or None if unknown."""
        node = self
        while node.name is not None:
            if node.is_endless or not (usable := node._usable(values)):
                return None
            node = node.children.setdefault(config_key(usable[0]), Node())
        return node

    def made_new(self, values: Values, rng: Random) -> Values | None:
        """Return the values with any that a trial would lack, or None if they would be a repeat."""
        node: Node | None = self
        while node and node.name is not None and not node.is_endless:
            if not (usable := node._usable(values)):
                if not (usable := list(islice(node._open(rng), 1))):
                    return None
                values = values | {node.name: usable[0]}
            node = node.children.get(config_key(usable[0]))
        return None if node and node.name is None and node.holders else values

    def untried(self, rng: Random) -> Iterator[Values]:
        """Yield the beginnings of sequences that no trial has taken."""
        if self.name is None or self.domain is None:
            yield from () if self.holders else ({},)
        elif self.is_endless:
            yield {self.name: self.domain.quantile(rng.random())}
        else:
            for value in self._open(rng):
                for rest in self.children.get(config_key(value), Node()).untried(rng):
                    yield {self.name: value, **rest}

    def _usable(self, values: Mapping[str, Json]) -> list[Json]:
        """Return a list of the one value that a trial would take here, or an empty list."""
        if self.domain and self.name and self.name in values:
            with suppress(InputError):
                return [self.domain.accept(values[self.name])]
        return []

    def _open(self, rng: Random) -> Iterator[Json]:
        """Yield once each value that leads to something untried, beginning with random ones."""
        assert self.domain is not None
        drawn = [self.domain.quantile(rng.random()) for _ in range(_RANDOM_TRIES)]
        seen = set()
        for value in chain(drawn, self.domain.axis(True).values()):
            if (key := config_key(value)) not in seen:
                seen.add(key)
                if not (key in self.children and self.children[key].is_used_up):
                    yield value
