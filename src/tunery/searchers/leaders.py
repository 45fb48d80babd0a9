"""The best results on one objective or several, in a time that doesn't grow with the sweep."""

import math

from tunery.model.facts import Ended, Fact, Reached
from tunery.searchers.results import Result, Results

_SPARE = 50
"""How many newcomers the pool takes before it is cut back."""


class Leaders:
    """Knows the best `most`. It observes each fact after `results` has."""

    def __init__(self, results: Results, most: int) -> None:
        self._results = results
        self._most = most
        self._pool: dict[int, Result] = {}

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Reached | Ended) and len(self._results.objectives) > 1:
            self._pool[fact.trial] = self._results.all[fact.trial]
            if len(self._pool) > self._most + _SPARE:
                self._pool = {result.trial: result for result in self.best(self._most)}

    def best(self, count: int) -> list[Result]:
        """At most `count`, best first. A failure is never among them."""
        if len(self._results.objectives) == 1:
            ranks = range(min(count, len(self._results)))
            return list(filter(_is_scored, map(self._results.__getitem__, ranks)))
        if not (scored := list(filter(_is_scored, self._pool.values()))):
            return []
        import numpy as np  # Not before the first trial.

        from tunery.numerics.pareto import pareto_order

        order = pareto_order(np.array([result.losses for result in scored]))
        return [scored[place] for place in order[:count]]


def _is_scored(result: Result) -> bool:
    return bool(result.losses) and math.inf not in result.losses
