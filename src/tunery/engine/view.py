"""The view that the engine gives to a scheduler, and the checks on the scheduler's decisions."""

import math
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from random import Random

from tunery.engine.sweep_state import SweepState
from tunery.model.interfaces import (
    Create,
    Decision,
    Left,
    Release,
    Run,
    Scheduler,
    Stop,
    Suspend,
    Warn,
)
from tunery.model.trials import ENDED, TrialState

# Children are outside the budget, so nothing else would end a scheduler that only creates them.
_MOST_UNSTARTED = 100_000

_ENDLESS = 1_000_000


class SweepView:
    """The implementation of `View`, whose members are described in `model/interfaces.py`."""

    def __init__(
        self,
        sweep_state: SweepState,
        has_room: Callable[[], bool],
        slots: Callable[[], int],
        now: Callable[[], float],
        left: Callable[[float], Left],
    ) -> None:
        self.is_used_up = False
        """True once the searcher has no more configs."""
        self._slots = slots
        self._now = now
        self._left = left
        self._sweep_state = sweep_state
        self._has_room = has_room

    @property
    def waiting(self) -> TrialState | None:
        return next(iter(self._sweep_state.waiting.values()), None)

    @property
    def unstarted(self) -> TrialState | None:
        return next(iter(self._sweep_state.unstarted.values()), None)

    @property
    def has_room(self) -> bool:
        return self._has_room()

    @property
    def can_create(self) -> bool:
        return _has_budget(self._sweep_state) and not self.is_used_up

    @property
    def running(self) -> int:
        return len(self._sweep_state.running)

    @property
    def slots(self) -> int:
        return self._slots()

    @property
    def now(self) -> float:
        return self._now()

    @property
    def left(self) -> Left:
        left = self._left(self._now())
        return left._replace(trials=0.0) if self.is_used_up else left

    def with_room(self) -> "SweepView":
        """Return the view as it would be if a slot were free."""
        roomy = copy(self)
        roomy._has_room = lambda: True
        return roomy

    def trial(self, id: int) -> TrialState:
        return self._sweep_state.trial(id)


def why_invalid(decision: Decision, sweep_state: SweepState, can_create: bool) -> str | None:
    """Return why a decision can't be carried out, or None if it can.

    Every valid decision changes something, so a scheduler can't repeat one for ever.
    """
    match decision:
        case Warn(text):
            return "it has said that before" if text in sweep_state.warnings else None
        case Create(None, parent=None):
            return None if can_create else "`view.can_create` is false"
        case Create(parent=None):
            return None if _has_budget(sweep_state) else "the budget is used"
        case Create(config, parent=int(parent)):
            if config is None or not 1 <= parent <= len(sweep_state.trials):
                return "a child needs a config, and a parent that exists"
            is_full = len(sweep_state.unstarted) >= _MOST_UNSTARTED
            return "too many trials have had no `Run` yet" if is_full else None
        case Run() | Suspend() | Stop() | Release():
            if type(decision.trial) is not int or not 1 <= decision.trial <= len(
                sweep_state.trials
            ):
                return "there is no such trial"
            trial = sweep_state.trial(decision.trial)
            if _is_valid_for_trial(decision, trial, sweep_state):
                return None
            return f"the trial is {'already halting' if trial.halt else trial.status}"
    return "that is not a decision"


def _has_budget(sweep_state: SweepState) -> bool:
    """Return True if the `trials` option allows another trial."""
    count = sweep_state.originals
    # Added trials must not use up the runs that another config is still owed.
    return count < (sweep_state.spec.trials or math.inf) or bool(
        sweep_state.added and count % sweep_state.spec.repeats
    )


def _is_valid_for_trial(
    decision: Run | Suspend | Stop | Release, trial: TrialState, sweep_state: SweepState
) -> bool:
    is_waiting, is_paused = trial.id in sweep_state.waiting, trial.status == "paused"
    match decision:
        case Run(config=config):
            return (is_waiting and config is None) or is_paused or trial.id in sweep_state.unstarted
        case Suspend():
            return is_waiting
        case Stop():
            return trial.status not in ENDED and not (trial.halt and trial.halt.is_final)
        case Release():
            return is_paused and not trial.released


def estimate_startable(scheduler: Scheduler, sweep_state: SweepState, view: SweepView) -> int:
    """Estimate how many more trials would start if there were room.

    Counting paused trials and the budget is not enough, since the scheduler may be waiting for a
    rung to fill. So the scheduler is asked what it would do, which changes nothing.
    """
    view_with_room = view.with_room()
    decision = None
    with suppress(Exception):  # The engine reports the error when it asks for a real decision.
        decision = scheduler.decide(view_with_room, Random(0))
    if not isinstance(decision, Create | Run):
        return 0
    uncreated = (
        (sweep_state.spec.expected or math.inf) - sweep_state.originals
        if view_with_room.can_create
        else 0
    )
    return int(
        min(len(sweep_state.unstarted) + sweep_state.counts["paused"] + max(uncreated, 0), _ENDLESS)
    )
