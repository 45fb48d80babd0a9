"""What the engine asks about elastic trials. A policy says what is wanted, and this what can be."""

from collections.abc import Callable
from numbers import Integral
from typing import Protocol

from msgspec.structs import replace

from tunery.engine.elastic.pool import Pool
from tunery.engine.refusals import refusal
from tunery.model import facts
from tunery.model.errors import SweepError
from tunery.model.resources import AllocationFunction, Request
from tunery.model.trials import TrialState
from tunery.model.units import counted


class Policy(Protocol):
    """`room` is the most replicas that the trial could have now."""

    name: str

    def observe(self, fact: facts.Fact) -> None: ...

    def at_start(self, trial: TrialState, request: Request, room: int) -> int: ...

    def at_report(self, trial: TrialState, request: Request, room: int) -> int:
        """With 0 the trial goes to the back of the queue."""


class OwnPolicy:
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
    def __init__(self, pool: Pool, policy: Policy) -> None:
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
            self.refusal = self.refusal or refusal(error, self.policy.name)
            return own.replicas
