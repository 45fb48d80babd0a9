"""The default search."""

from collections.abc import Iterator
from dataclasses import dataclass

from tunery.model.values import Config
from tunery.searchers.learning import Learning


@dataclass
class AutoSearch(Learning):
    def _candidates(self, seed: int) -> Iterator[Config]:
        return iter(())
