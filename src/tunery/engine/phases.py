"""Tracks whether a run of the sweep is searching or confirming, and what confirming will cost."""

import math
from collections.abc import Callable

from tunery.engine.allowances import Reserve
from tunery.engine.reruns import Reruns
from tunery.engine.sweep_state import SweepState
from tunery.model import facts

_TIME_MARGIN = 1.15
"""Multiplies the time that fresh runs are expected to take, so that the last one is not cut off."""


class Phases:
    """Decides when the search must give way to reruns.

    Args:
        sweep_state: The state of the sweep.
        reruns: The sweep's reruns.
        count_slots: Estimates how many trials can run at once.
    """

    def __init__(
        self, sweep_state: SweepState, reruns: Reruns, count_slots: Callable[[], int]
    ) -> None:
        self.search_ending: facts.Closed | None = None
        """Why the search is over for this run. The sweep closes with it, after any reruns."""
        self._sweep_state = sweep_state
        self._reruns = reruns
        self._count_slots = count_slots
        self._last_ending: facts.Closed | None = None
        """The fact that closed the latest run that searched. It is None after a crash."""
        self._stage = 0
        self._durations = _Durations()

    def observe(self, fact: facts.Fact) -> None:
        spec = self._sweep_state.spec
        if type(fact) is facts.Ended:
            trial = self._sweep_state.trial(fact.trial)
            if trial.status == "completed" and trial.origin != "confirm" and spec.objective:
                self._durations.add(trial.seconds, spec.objective.loss(trial.score))
        elif type(fact) is facts.Closed and not spec.only_confirms:
            self._last_ending = fact
        elif type(fact) is facts.Opened:
            if spec.stage != self._stage:
                self._stage, self._durations = spec.stage, _Durations()
            self._last_ending = self._last_ending if spec.only_confirms else None
            self.search_ending = self._ending_without_search() if spec.only_confirms else None

    @property
    def is_searching(self) -> bool:
        """Return True if trials other than reruns may start."""
        if self.search_ending or not (unfinished := self._reruns.unfinished):
            return self.search_ending is None
        # Beside a longer run, the search could spend what the confirmation needs.
        return not (self._needs_reserve or any(r.origin == "confirm" for r in unfinished.values()))

    @property
    def expects_reruns(self) -> bool:
        """Return True if the end of the search may not be the end of the sweep."""
        return bool(self._sweep_state.spec.confirm or self._reruns.unfinished)

    def reserve(self) -> Reserve | None:
        """Return what the search must leave for the confirmation, or None if that is nothing."""
        spec = self._sweep_state.spec
        if not (spec.confirm and self._needs_reserve and self.is_searching):
            return None
        runs = spec.confirm.most_runs(spec.has_baseline)
        seconds = _TIME_MARGIN * self._durations.of_a_finalist
        return Reserve(runs, runs * seconds, math.ceil(runs / self._count_slots()) * seconds)

    @property
    def _needs_reserve(self) -> bool:
        spec = self._sweep_state.spec
        return bool(spec.confirm and (spec.budget or spec.timeout))

    def _ending_without_search(self) -> facts.Closed:
        """Return the fact that closes a run which only confirms. The search stays as it was."""
        if (last := self._last_ending) and last.ending in ("finished", "stopped"):
            return facts.Closed(last.reason, last.ending)
        return facts.Closed("the search was left unfinished", "interrupted")


class _Durations:
    """Measures how long the completed trials took."""

    def __init__(self) -> None:
        self._count, self._total = 0, 0.0
        self._best = (math.inf, 0.0)

    def add(self, seconds: float, loss: float) -> None:
        self._count, self._total = self._count + 1, self._total + seconds
        self._best = min(self._best, (loss, seconds))

    @property
    def of_a_finalist(self) -> float:
        """Return the mean seconds, or the best trial's if more. Good configs are often slow."""
        return max(self._total / max(self._count, 1), self._best[1])
