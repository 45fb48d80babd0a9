"""Decides, for the engine, how many replicas an elastic trial gets.

A trial is elastic if `replicas` is a range. A policy proposes a number, and the pool limits it to
what is free. The built-in policy is in `goodput_policy.py`.
"""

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
    """Counts the replicas that trials hold, and those reserved for trials that are growing.

    `least` and `most` are the range of replicas for one trial.
    """

    def __init__(self, sweep_state: SweepState, slots: Slots, least: int, most: int) -> None:
        self.least, self.most = least, most
        self.held = 0
        self.resizing: dict[int, int] = {}
        """The new number of replicas of each trial that was halted for a resize."""
        self.returning: dict[int, TrialState] = {}
        """The resizing trials whose old attempt has exited. They start before queued ones."""
        self._sweep_state = sweep_state
        self._slots = slots
        self._holdings: dict[int, int] = {}
        self._reserved = 0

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
        """Set the replicas that a trial holds, and the `target` of its resize, if any."""
        self._reserved -= self._reserved_for(trial)
        self.held += held - self._holdings.pop(trial, 0)
        self.resizing.pop(trial, None)
        self.returning.pop(trial, None)
        if held:
            self._holdings[trial] = held
        if target is not None:
            self.resizing[trial] = target
        if target and not held:
            self.returning[trial] = self._sweep_state.trial(trial)
        self._reserved += self._reserved_for(trial)

    def _reserved_for(self, trial: int) -> int:
        return max(self.resizing.get(trial, 0) - self._holdings.get(trial, 0), 0)

    def free(self, request: Request, enough: int) -> int:
        """Return how many such replicas are neither held nor reserved, up to `enough`."""
        return max(min(self._unheld(request, enough + self._reserved) - self._reserved, enough), 0)

    def size(self, request: Request, enough: int) -> int:
        """Return the number of held replicas, plus up to `enough` more that would fit."""
        return self.held + min(self._unheld(request, enough), enough)

    def together(self, trials: Iterable[TrialState], request: Request) -> int:
        """Return the most replicas that one node could hold, if these trials freed theirs."""
        seats = [seat for trial in trials if trial.allocation for seat in trial.allocation.seats]
        return self._slots.places_on_a_node(request, seats)

    def room(self, trial: TrialState, request: Request) -> int:
        """Return the most replicas that the trial could have now."""
        if trial.id in self.returning:
            # The range may have been edited since, if the controller is a new one.
            target = min(max(self.resizing[trial.id], self.least), self.most)
            # Ignore reservations: if a host has left, returning trials would wait for each other.
            return min(self._unheld(request, target), target)
        return trial.replicas + self.free(request, self.most - trial.replicas)

    def _unheld(self, request: Request, enough: int) -> int:
        """Return how many more replicas the hosts and `workers` allow, ignoring reservations."""
        size = (self._sweep_state.spec.workers or math.inf) * self.least
        return int(min(self._slots.places(request, enough), size - self.held))


class AllocationPolicy(Protocol):
    """Proposes numbers of replicas. `room` is the most that the trial could have now."""

    name: str
    """What an error message calls the policy."""

    def observe(self, fact: facts.Fact) -> None: ...

    def at_start(self, trial: TrialState, request: Request, room: int) -> int:
        """Return the replicas that a trial should start with."""

    def at_report(self, trial: TrialState, request: Request, room: int) -> int:
        """Return the replicas that a running trial should have. 0 puts it back in the queue."""


class CustomPolicy:
    """The policy that calls the user's `allocate` function."""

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
    """Asks a policy for the sizes of trials, and keeps them within what the pool has."""

    def __init__(self, pool: ReplicaPool, policy: AllocationPolicy) -> None:
        self.pool = pool
        self.policy = policy
        self.fatal_error: facts.Closed | None = None
        """Why the sweep can't go on. It is set if the policy raises an error."""

    def observe(self, fact: facts.Fact) -> None:
        self.pool.observe(fact)
        self.policy.observe(fact)

    def has_room(self, request: Request) -> bool:
        return self.pool.free(request, request.replicas) >= request.replicas

    def shortfall(self, trial: TrialState, request: Request) -> str | None:
        """Return why a trial that fits the hosts must still wait, or None if it can start."""
        if (room := self.pool.room(trial, request)) >= request.replicas:
            return None
        return f"waiting for room for {counted(request.replicas, 'replica')}, {room} free"

    def sized(self, trial: TrialState, request: Request) -> Request:
        """Return the request with the replicas that the trial starts with."""
        replicas = self.pool.room(trial, request)
        if trial.id not in self.pool.returning:
            replicas = self._ask(self.policy.at_start, trial, request)
        return replace(request, replicas=replicas)

    def resize(self, trial: TrialState, grace: float) -> facts.Halted | None:
        """Return the fact that halts a trial for a resize, or None if it keeps its size.

        The trial must be waiting at a report, and be able to resume from a checkpoint of it.
        """
        assert trial.allocation is not None
        replicas = self._ask(self.policy.at_report, trial, trial.allocation)
        if replicas == trial.replicas:
            return None
        reason = f"resized from {trial.replicas} to {counted(replicas, 'replica')}"
        if not replicas:
            reason = "it gave its turn to a trial that had waited long"
        return facts.Halted(trial.id, "interrupted", reason, grace, replicas=replicas)

    def _ask(
        self,
        policy_method: Callable[[TrialState, Request, int], int],
        trial: TrialState,
        request: Request,
    ) -> int:
        """Return the policy's answer, limited to the room. After an error, keep the size."""
        room = self.pool.room(trial, request)
        try:
            return min(policy_method(trial, request, room), room)
        except Exception as error:
            self.fatal_error = self.fatal_error or closed_by_error(error, self.policy.name)
            return request.replicas
