"""The engine for trials that the user runs: none starts until it is asked for."""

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


class _Gate(Slots):
    """It lets one attempt through for each time that it is opened."""

    is_open = False

    def fits(self, request: Request) -> bool:
        return self.is_open and super().fits(request)

    def shortfall(self, request: Request) -> str | None:
        return super().shortfall(request) if self.is_open else "waiting to be asked for"

    def take(self, request: Request) -> Allocation:
        self.is_open = False
        return super().take(request)


class OnDemandEngine(Engine):
    def open(
        self,
        opened: facts.Opened,
        retry_failed: bool,
        fits: Callable[[Config], bool],
        lost: Container[str],
    ) -> None:
        self._gate = _Gate(UNLIMITED, opened.spec.workers, self._admission.demand.least)
        self._admission.slots = self._gate
        self._gate.fixed.clear()  # The user's machines are not for the record.
        super().open(opened, retry_failed, fits, lost)

    def _inherit(self, trial: TrialState) -> None:
        self._gate.take(self._admission.demand.least)

    def hand_out(self) -> TrialState | None:
        """Starts one attempt, if the budget, the space and `workers` allow."""
        self._gate.is_open = True
        self.advance()
        has_started, self._gate.is_open = not self._gate.is_open, False
        return next(reversed(self.sweep_state.running.values())) if has_started else None

    def start_over(self, trial: TrialState) -> None:
        """Begins a new attempt in the slot of the one that is out."""
        allocation = trial.allocation
        assert allocation is not None
        self._settle(trial, facts.Ended(trial.id, "interrupted", "it started over"))
        code = self._admission.code()
        self._record(facts.Launched(trial.id, trial.attempts + 1, allocation, code))

    def end_halted(self, trial: TrialState) -> None:
        """Ends an attempt that was halted, or whose sweep is winding down."""
        if trial.halt is None:
            assert self._closing is not None
            self._record(facts.Halted(trial.id, "interrupted", self._closing.reason, grace=0))
        self.end(trial, AttemptExit("halted"))

    def begin_shutdown(self, closing: facts.Closed, grace: float) -> None:
        """What is out can't be reached, and its result is still welcome."""
        self._closing = self._closing or closing

    def _run_out(self, closing: facts.Closed) -> None:
        self.begin_shutdown(closing, grace=0)

    def leave(self, closing: facts.Closed) -> None:
        """Closes now. The trials that are out stay so, for the next controller."""
        if not self.sweep_state.closed:
            self._record(self._closing or closing)

    def advance(self) -> None:
        if not self.sweep_state.closed:
            super().advance()

    def _close(self) -> None:
        """That nothing runs is no sign of the end, unless someone has just asked in vain."""
        if self._closing or self._gate.is_open or self._has_nothing_left():
            super()._close()

    def _has_nothing_left(self) -> bool:
        sweep_state = self.sweep_state
        if sweep_state.counts["pending"] or sweep_state.counts["paused"]:
            return False
        # A proposal is lost if there is one after all, so this never risks an `initial` config.
        is_safe = sweep_state.epoch == 1 or not sweep_state.spec.initial
        if (
            self._view.can_create
            and len(sweep_state.trials) == sweep_state.spec.expected
            and is_safe
        ):
            with suppress(Exception):  # A searcher's error is for the next `ask`, not for a `tell`.
                self._view.is_used_up = self.proposer.propose() is NoProposal.USED_UP
        return not self._view.can_create
