"""The replicas that elastic trials hold, and those set aside for one that is being resized."""

import math
from collections.abc import Iterable

from tunery.engine.slots import Slots
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.resources import Request
from tunery.model.trials import TrialState


class Pool:
    def __init__(self, sweep_state: SweepState, slots: Slots, least: int, most: int) -> None:
        self.least, self.most = least, most
        self.held = 0
        self.resizing: dict[int, int] = {}
        """What each trial that was halted for a resize is to have."""
        self.returning: dict[int, TrialState] = {}
        """Those of them that have left. They go before the queue."""
        self._sweep_state = sweep_state
        self._slots = slots
        self._holdings: dict[int, int] = {}
        self._promised = 0

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Launched(trial):
                self._set(trial, fact.allocation.replicas, None)
            case facts.Halted(trial):
                self._set(trial, self._holdings[trial], fact.replicas)
            case facts.Ended(trial):
                comes_back = fact.outcome == "interrupted" and self.resizing.get(trial)
                self._set(trial, 0, comes_back or None)

    def _set(self, trial: int, held: int, target: int | None) -> None:
        self._promised -= self._promise(trial)
        self.held += held - self._holdings.pop(trial, 0)
        self.resizing.pop(trial, None)
        self.returning.pop(trial, None)
        if held:
            self._holdings[trial] = held
        if target is not None:
            self.resizing[trial] = target
        if target and not held:
            self.returning[trial] = self._sweep_state.trial(trial)
        self._promised += self._promise(trial)

    def _promise(self, trial: int) -> int:
        return max(self.resizing.get(trial, 0) - self._holdings.get(trial, 0), 0)

    def free(self, request: Request, enough: int) -> int:
        """How many of the request's replicas are neither held nor set aside, up to `enough`."""
        return max(min(self._unheld(request, enough + self._promised) - self._promised, enough), 0)

    def size(self, request: Request, enough: int) -> int:
        """The replicas that are held, and up to `enough` more of the request's."""
        return self.held + min(self._unheld(request, enough), enough)

    def together(self, trials: Iterable[TrialState], request: Request) -> int:
        """The most replicas that one node would hold, if these trials gave theirs back."""
        seats = [seat for trial in trials if trial.allocation for seat in trial.allocation.seats]
        return self._slots.places_on_a_node(request, seats)

    def room(self, trial: TrialState, request: Request) -> int:
        """The most replicas that the trial could have now."""
        if trial.id in self.returning:
            # The range may have been edited since, if the controller is a new one.
            target = min(max(self.resizing[trial.id], self.least), self.most)
            # If a host has gone meanwhile, those that return must not wait for each other.
            return min(self._unheld(request, target), target)
        return trial.replicas + self.free(request, self.most - trial.replicas)

    def _unheld(self, request: Request, enough: int) -> int:
        size = (self._sweep_state.spec.workers or math.inf) * self.least
        return int(min(self._slots.places(request, enough), size - self.held))
