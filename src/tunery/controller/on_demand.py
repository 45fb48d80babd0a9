"""The engine behind `tn.Oracle`, where the user runs the trials and none starts until asked for."""

from collections.abc import Callable, Container
from contextlib import suppress

from tunery.engine.endings import AttemptExit
from tunery.engine.engine import Engine
from tunery.engine.proposals import NoProposal
from tunery.engine.slots import Slots
from tunery.model import facts
from tunery.model.resources import LOCAL, Allocation, Capacity, Request
from tunery.model.trials import TrialState
from tunery.model.values import Config

UNLIMITED = {LOCAL: Capacity(cpus=1e12, memory=0)}
"""One host with room for any number of trials."""


class OnDemandEngine(Engine):
    """An engine that starts an attempt only in `hand_out`.

    It can't reach the trials that are outstanding, so they outlive shutdowns and restarts.
    """

    def open(
        self,
        opened: facts.Opened,
        retry_failed: bool,
        fits: Callable[[Config], bool],
        lost: Container[str],
    ) -> None:
        self._gate = _Gate(UNLIMITED, opened.spec.workers, self._admission.demand.least)
        self._admission.slots = self._gate
        self._gate.fixed.clear()  # Record no hosts, since the user's machines are unknown.
        super().open(opened, retry_failed, fits, lost)

    def _end_orphaned_attempt(self, trial: TrialState) -> None:
        """Keep a previous run's trial outstanding, since the user may still be running it."""
        self._gate.take(self._admission.demand.least)

    def hand_out(self) -> TrialState | None:
        """Start one attempt and return its trial.

        Return None if the budget, the space or `workers` allows none now.
        """
        self._gate.is_open = True
        self.advance()
        has_started, self._gate.is_open = not self._gate.is_open, False
        return next(reversed(self.sweep_state.running.values())) if has_started else None

    def start_over(self, trial: TrialState) -> None:
        """End the trial's outstanding attempt, and begin a new one in the same slot."""
        allocation = trial.allocation
        assert allocation is not None
        self._record_ending(trial, facts.Ended(trial.id, "interrupted", "it started over"))
        code = self._admission.code()
        self._record(facts.Launched(trial.id, trial.attempts + 1, allocation, code))

    def end_halted(self, trial: TrialState) -> None:
        """End an attempt that was halted, or whose sweep is shutting down."""
        if trial.halt is None:
            assert self._closing is not None
            self._record(facts.Halted(trial.id, "interrupted", self._closing.reason, grace=0))
        self.end(trial, AttemptExit("halted"))

    def begin_shutdown(self, closing: facts.Closed, grace: float) -> None:
        """Stop handing out trials. Outstanding ones are not halted, and can still be told."""
        self._closing = self._closing or closing

    def _close_for_budget(self, closing: facts.Closed) -> None:
        self.begin_shutdown(closing, grace=0)

    def leave(self, closing: facts.Closed) -> None:
        """Close the sweep now. Outstanding trials stay outstanding for the next controller."""
        if not self.sweep_state.closed:
            self._record(self._closing or closing)

    def advance(self) -> None:
        if not self.sweep_state.closed:
            super().advance()

    def _close(self) -> None:
        """Close the sweep only if it is really over.

        Having no trial outstanding is normal here. It means the end only if the sweep is shutting
        down, an `ask` has just found nothing, or no trial is left to create.
        """
        if self._closing or self._gate.is_open or self._has_nothing_left():
            super()._close()

    def _has_nothing_left(self) -> bool:
        sweep_state = self.sweep_state
        if sweep_state.counts["pending"] or sweep_state.counts["paused"]:
            return False
        # The check below discards any proposal that it gets, so it must not get an `initial` one.
        is_safe = sweep_state.epoch == 1 or not sweep_state.spec.initial
        if (
            self._view.can_create
            and len(sweep_state.trials) == sweep_state.spec.expected
            and is_safe
        ):
            with suppress(Exception):  # A searcher's error is for the next `ask`, not for a `tell`.
                self._view.is_used_up = self.proposer.propose() is NoProposal.USED_UP
        return not self._view.can_create


class _Gate(Slots):
    """Slots that admit one attempt each time that `is_open` is set, and none otherwise."""

    is_open = False

    def fits(self, request: Request) -> bool:
        return self.is_open and super().fits(request)

    def shortfall(self, request: Request) -> str | None:
        return super().shortfall(request) if self.is_open else "waiting to be asked for"

    def take(self, request: Request) -> Allocation:
        self.is_open = False
        return super().take(request)
