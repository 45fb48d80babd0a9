"""Whether the sweep's `timeout` leaves only just enough time to train a trial in full."""

import math

from tunery.model.facts import Fact, Opened
from tunery.model.trials import TrialState
from tunery.model.values import Step

# A slot may not be free at once, and the first steps say only so much of the pace.
_CAUTION = 2


class Deadline:
    def __init__(self) -> None:
        self._now = 0.0
        self._end = math.inf

    def observe(self, fact: Fact) -> None:
        self._now = fact.time
        if type(fact) is Opened:
            self._end = fact.time + (fact.spec.timeout or math.inf)

    def presses(self, trial: TrialState, end: Step | None) -> bool:
        if end is None or not trial.position:
            return False
        needed = trial.seconds_at(self._now) * (end / trial.position - 1)
        return self._end - self._now < _CAUTION * needed
