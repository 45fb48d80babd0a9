"""Every cell of the grid, in order."""

from collections.abc import Callable
from dataclasses import dataclass

from tunery.model.facts import Fact
from tunery.model.interfaces import Suggestion
from tunery.model.values import Config
from tunery.space.grid import Grid
from tunery.space.space import Space


@dataclass
class GridSearch:
    """Each controller walks from the first cell and skips what has run, which allows edits."""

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
