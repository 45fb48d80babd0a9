"""The `genetic` searcher: a steady-state genetic algorithm.

The first `population_size` configs are Sobol points. Each later one is bred from two of the best
trials so far: it takes one gene from the second parent, or is a crossover of both, or has some
genes drawn anew. There are no generations to wait for, so no worker is idle.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from tunery.model.errors import InputError
from tunery.model.registry import argument
from tunery.model.values import Config
from tunery.numerics.density import Array, reflect
from tunery.searchers.learning import LearningSearch, TrialResult

_TRIES = 50
_NUDGES = (0.02, 0.4)
"""The range of a nudge's standard deviation.

It varies, so that children both refine and explore.
"""

Share = Annotated[float, Meta(ge=0, le=1)]


@dataclass(kw_only=True)
class GeneticSearch(LearningSearch):
    """Breeds configs. A gene is a coordinate of the unit cube, or NaN if it is inactive."""

    population_size: Annotated[int, Meta(ge=2, le=1000)] = argument(
        10, "How many trials make up a generation"
    )
    keep_top_ratio: Annotated[float, Meta(gt=0, le=1)] = argument(
        0.2, "The share of a generation that may be parents"
    )
    selection_bound: Share = argument(
        0.4, "The chance that a child takes one gene from a second parent"
    )
    crossover_bound: Share = argument(0.4, "The chance that a child is a crossover of two parents")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.selection_bound + self.crossover_bound > 1 + 1e-9:
            raise InputError(
                f"selection_bound ({self.selection_bound}) and crossover_bound "
                f"({self.crossover_bound}) are shares of the children, and add up to more than 1. "
                "Lower one."
            )

    @property
    def _most_leaders(self) -> int:
        return self.population_size

    def _candidates(self, seed: int) -> Iterator[Config]:
        if len(self._results) < self.population_size or len(parents := self._parents()) < 2:
            return
        rng = np.random.default_rng(seed)
        for _ in range(_TRIES):
            first, second = (
                np.array(self._results.point(parents[index]), dtype=float)
                for index in rng.choice(len(parents), 2, replace=False)
            )
            child = self._breed(first, second, rng)
            # A parameter that the child has made active takes a parent's value, if one has it.
            for fallback in (first, second, rng.random(len(child))):
                child = np.where(np.isnan(child), fallback, child)
            yield self.space.decode(child.tolist())

    def _parents(self) -> list[TrialResult]:
        if len(self._results.objectives) > 1:  # A few could not span the front.
            return self._leaders.best(self.population_size)
        return self._leaders.best(max(2, int(self.keep_top_ratio * self.population_size + 1e-9)))

    def _breed(self, first: Array, second: Array, rng: np.random.Generator) -> Array:
        """Return a child of two parents, made in one of the three ways at random."""
        child, size = first.copy(), len(first)
        active = np.flatnonzero(~np.isnan(first))
        genes = rng.permutation(active if len(active) else np.arange(size))
        way = rng.random()
        if way < self.selection_bound:
            child[genes[0]] = second[genes[0]]
        elif way < self.selection_bound + self.crossover_bound:
            cut = int(size * rng.uniform(0.3, 0.7)) + 1
            child[cut:] = second[cut:]
        else:
            redrawn = genes[: max(1, size // 10)]
            child[redrawn] = rng.random(len(redrawn))
            return child
        # Nudge a third of the genes, because where there are many, most of them matter little.
        for gene in rng.permutation(genes)[: math.ceil(len(genes) / 3)]:
            self._nudge(child, gene, rng)
        return child

    def _nudge(self, child: Array, gene: int, rng: np.random.Generator) -> None:
        """Change one gene a little, or children would only shuffle their parents' values."""
        width = np.exp(rng.uniform(*np.log(_NUDGES)))
        if not self.space.categories[gene]:
            child[gene] = reflect(child[gene] + rng.normal(0, width))
        elif rng.random() < width:
            child[gene] = rng.random()
