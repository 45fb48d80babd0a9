"""What the searchers that learn from results share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tunery.model.facts import Fact
from tunery.model.interfaces import Suggestion
from tunery.model.seeds import derive_seed
from tunery.model.values import Config
from tunery.searchers.leaders import Leaders
from tunery.searchers.results import Results
from tunery.searchers.sampling import SobolSearch


@dataclass
class Learning(SobolSearch):
    """Takes the first candidate that is new and allowed, or else the next Sobol point."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._results = Results(self.space)
        self._leaders = Leaders(self._results, self._most_leaders)
        self._has_sobol_left = True

    @property
    @abstractmethod
    def _most_leaders(self) -> int: ...

    @abstractmethod
    def _candidates(self, seed: int) -> Iterator[Config]:
        """Best first, and none while too little is known. `seed` is this suggestion's own."""

    def _is_turn_of_sobol(self) -> bool:
        return False

    def observe(self, fact: Fact) -> None:
        super().observe(fact)
        self._results.observe(fact)
        self._leaders.observe(fact)

    def suggest(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        """Under a tight constraint, either source may find a config when the other can't."""
        if self._is_turn_of_sobol():
            return self._from_sobol(is_new) or self._from_model(is_new)
        return self._from_model(is_new) or self._from_sobol(is_new)

    def suggest_quickly(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        """For when the model can't keep up with the workers."""
        return self._from_sobol(is_new) or self._from_model(is_new)

    def _from_model(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        seed = derive_seed(self.seed, "search", len(self._results.all))
        candidates = self._candidates(seed) if self.space.dimensions else ()
        config = self._first_allowed(candidates, is_new, seed)
        return None if config is None else Suggestion(config)

    def _from_sobol(self, is_new: Callable[[Config], bool]) -> Suggestion | None:
        suggestion = super().suggest(is_new) if self._has_sobol_left else None
        self._has_sobol_left = suggestion is not None
        return suggestion
