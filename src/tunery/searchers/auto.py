"""The default search: a Gaussian process, with a Sobol point every so often.

Those points cover what the model has written off. Without them a search can stay on a plateau,
refining differences that are only noise.
"""

from dataclasses import dataclass, field

from tunery.searchers.gp import GpSearch

# One trial in so many. A poor one costs far less where it is stopped early.
_SOBOL_PERIOD_IF_JUDGED_EARLY = 3
_SOBOL_PERIOD = 5


@dataclass
class AutoSearch(GpSearch):
    # Not an argument here: a later release may mean another algorithm by `auto`.
    n_startup_trials: int = field(default=GpSearch.n_startup_trials, init=False)

    def _is_turn_of_sobol(self) -> bool:
        period = _SOBOL_PERIOD_IF_JUDGED_EARLY if self._results.are_judged_early else _SOBOL_PERIOD
        return self._results.configs % period == 0
