"""What the searchers that learn from results share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tunery.model.facts import Fact
from tunery.model.interfaces import Suggestion
from tunery.model.seeds import derive_seed
from tunery.model.values import Config
from tunery.searchers.results import Results
from tunery.searchers.sampling import SobolSearch


@dataclass
class Learning(SobolSearch):
    """Takes the first candidate that is new and allowed, or else the next Sobol point."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._results = Results(self.space)

    @abstractmethod
    def _candidates(self, seed: int) -> Iterator[Config]:
        """Best first, and none while too little is known. `seed` is this suggestion's own."""

    def observe(self, fact: Fact) -> None:
        super().observe(fact)
        self._results.observe(fact)

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        if self.space.dimensions:
            for config in self._candidates(
                derive_seed(self.seed, "search", len(self._results.all))
            ):
                if self.space.allows(config) and is_new(config):
                    return Suggestion(config)
        return super().suggest(is_new)
