"""The `gp` searcher: Bayesian optimization with a Gaussian process.

After some Sobol points, it fits a Gaussian process to the results. It then suggests the config that
best combines a good forecast with high uncertainty. The model is in `surrogate.py`, which is
imported only when it is needed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from tunery.model.registry import argument
from tunery.model.values import Config
from tunery.searchers.learning import LearningSearch

if TYPE_CHECKING:
    from tunery.searchers.surrogate import Surrogate

_MOST_LEADERS = 40


@dataclass(kw_only=True)
class GpSearch(LearningSearch):
    """Suggests the configs that a Gaussian process over the results favours."""

    n_startup_trials: Annotated[int, Meta(ge=1)] = argument(
        6, "How many trials are drawn before a model is fitted"
    )

    @property
    def _most_leaders(self) -> int:
        return _MOST_LEADERS

    def _prepare(self) -> None:
        super()._prepare()
        vars(self).pop("_surrogate", None)

    def _candidates(self, seed: int) -> Iterator[Config]:
        has_enough = len(self._results) >= self.n_startup_trials
        if has_enough and (leaders := self._leaders.best(_MOST_LEADERS)):
            yield from self._surrogate.candidates(leaders, seed)

    @cached_property
    def _surrogate(self) -> "Surrogate":
        # Imported late, so that the first trials need not wait for scipy.
        from tunery.searchers.surrogate import Surrogate

        return Surrogate(self.space, self._results)
