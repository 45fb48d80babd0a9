"""Configs as rows of numbers: a category by its index, the rest in [0, 1), and NaN if inactive."""

from collections.abc import Sequence

import numpy as np

from tunery.model.values import Config
from tunery.numerics.density import Array
from tunery.space.domains import Categorical
from tunery.space.space import Space


class ConfigEncoder:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._choices = {
            at: domain
            for at, domain in enumerate(space.coordinates)
            if isinstance(domain, Categorical) and domain.categories
        }

    def encode(self, config: Config) -> Array:
        return self.row(self._space.encode(config))

    def row(self, point: Sequence[float | None]) -> Array:
        row = np.array(point, dtype=float)  # None becomes NaN.
        for at, choices in self._choices.items():
            if (share := point[at]) is not None:
                row[at] = choices.index_at(share)
        return row

    def decode(self, row: Array) -> Config:
        """Takes a row with no NaN."""
        return self._space.decode(self.point(row))

    def point(self, row: Array) -> list[float]:
        point: list[float] = row.tolist()
        for at, choices in self._choices.items():
            point[at] = choices.share_at(int(point[at]))
        return point
