"""Decides how many replicas an elastic trial gets. A policy proposes, and the pool limits."""

import math
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Protocol

from msgspec.structs import replace

from tunery.engine.endings import closed_by_error
from tunery.engine.slots import Slots
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.errors import SweepError
from tunery.model.resources import AllocationFunction, Request
from tunery.model.trials import TrialState
from tunery.model.units import counted


class ReplicaPool:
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


class AllocationPolicy(Protocol):
    """`room` is the most replicas that the trial could have now."""

    name: str

    def observe(self, fact: facts.Fact) -> None: ...

    def at_start(self, trial: TrialState, request: Request, room: int) -> int: ...

    def at_report(self, trial: TrialState, request: Request, room: int) -> int:
        """With 0 the trial goes to the back of the queue."""


class CustomPolicy:
    """The user's function."""

    name = "the `allocate` function"

    def __init__(self, allocate: AllocationFunction, least: int) -> None:
        self._allocate = allocate
        self._least = least

    def observe(self, fact: facts.Fact) -> None:
        pass

    def at_start(self, trial: TrialState, request: Request, room: int) -> int:
        wanted = self._allocate(trial, room)
        if wanted is None:
            return trial.replicas or self._least
        if isinstance(wanted, bool) or not isinstance(wanted, Integral):
            raise SweepError(
                f"{self.name} gave {wanted!r:.60}. Return a whole number of replicas, "
                "or None for no change."
            )
        return max(int(wanted), self._least)

    at_report = at_start


class Allocator:
    def __init__(self, pool: ReplicaPool, policy: AllocationPolicy) -> None:
        self.pool = pool
        self.policy = policy
        self.refusal: facts.Closed | None = None
        """Why the sweep can't go on, once the policy has raised."""

    def observe(self, fact: facts.Fact) -> None:
        self.pool.observe(fact)
        self.policy.observe(fact)

    def has_room(self, request: Request) -> bool:
        return self.pool.free(request, request.replicas) >= request.replicas

    def shortfall(self, trial: TrialState, request: Request) -> str | None:
        """For a trial that the hosts have room for."""
        if (room := self.pool.room(trial, request)) >= request.replicas:
            return None
        return f"waiting for room for {counted(request.replicas, 'replica')}, {room} free"

    def sized(self, trial: TrialState, request: Request) -> Request:
        """What a trial with no shortfall starts with."""
        replicas = self.pool.room(trial, request)
        if trial.id not in self.pool.returning:
            replicas = self._ask(self.policy.at_start, trial, request)
        return replace(request, replicas=replicas)

    def resize(self, trial: TrialState, grace: float) -> facts.Halted | None:
        """For a trial that waits at a report, and could go on from a checkpoint of it."""
        assert trial.allocation is not None
        replicas = self._ask(self.policy.at_report, trial, trial.allocation)
        if replicas == trial.replicas:
            return None
        reason = f"resized from {trial.replicas} to {counted(replicas, 'replica')}"
        if not replicas:
            reason = "it gave its turn to a trial that had waited long"
        return facts.Halted(trial.id, "interrupted", reason, grace, replicas=replicas)

    def _ask(
        self, question: Callable[[TrialState, Request, int], int], trial: TrialState, own: Request
    ) -> int:
        room = self.pool.room(trial, own)
        try:
            return min(question(trial, own, room), room)
        except Exception as error:
            self.refusal = self.refusal or closed_by_error(error, self.policy.name)
            return own.replicas
