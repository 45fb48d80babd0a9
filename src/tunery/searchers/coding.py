"""Converts configs to rows of numbers and back, for the searchers that fit models."""

from collections.abc import Sequence

import numpy as np

from tunery.model.values import Config
from tunery.numerics.density import Array
from tunery.space.domains import Categorical
from tunery.space.space import Space


class ConfigEncoder:
    """Converts between configs, points of the unit cube, and rows.

    A row is like a point, but holds an unordered choice by its index, and an inactive parameter as
    NaN.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self._choices = {
            at: domain
            for at, domain in enumerate(space.coordinates)
            if isinstance(domain, Categorical) and domain.categories
        }

    def encode(self, config: Config) -> Array:
        """Return the row of a config."""
        return self.row(self._space.encode(config))

    def row(self, point: Sequence[float | None]) -> Array:
        """Return the row of a point."""
        row = np.array(point, dtype=float)  # None becomes NaN.
        for at, choices in self._choices.items():
            if (share := point[at]) is not None:
                row[at] = choices.index_at(share)
        return row

    def decode(self, row: Array) -> Config:
        """Return the config of a row that has no NaN."""
        return self._space.decode(self.point(row))

    def point(self, row: Array) -> list[float]:
        """Return the point of a row that has no NaN."""
        point: list[float] = row.tolist()
        for at, choices in self._choices.items():
            point[at] = choices.share_at(int(point[at]))
        return point
