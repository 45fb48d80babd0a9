"""How many steps a trial has before it, as far as grants and the scheduler's habits tell."""

from typing import NamedTuple

from tunery.engine.elastic.timings import Mean
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.trials import ENDED, TrialState

_BEYOND_THE_GRANT = 0.3
"""The share of the steps after a grant that the sweep's end is taken to wait for."""


class Steps(NamedTuple):
    in_attempt: float
    """Before it would pause or end anyway. A resize saves nothing after these."""
    in_all: float


class Outlook:
    def __init__(self, sweep_state: SweepState) -> None:
        self.for_the_latest = 1.0
        """The steps in all before the trial that was last started or resumed, as it was then."""
        self._sweep_state = sweep_state
        self._goes_on = Mean(0.5, 1)
        """How often a trial that has used its grant gets another at once."""
        self._full_length = Mean()
        self._judged: set[int] = set()
        self._grants: dict[int, tuple[float, float]] = {}
        """The steps at which each live trial's latest grant began and ends."""
        self._granted = 0.0
        self._trials = 0

    @property
    def for_each_trial(self) -> float:
        """The steps that a trial has been granted, on average."""
        return max(self._granted / max(self._trials, 1), 1)

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Reached(trial):
                self._judged.add(trial)
            case facts.Granted(trial):
                self._note_verdict(trial, goes_on=True)
                state = self._sweep_state.trial(trial)
                before = self._grants[trial][1] if trial in self._grants else state.step
                self._trials += trial not in self._grants
                self._grants[trial] = (state.step, until := self._until(state, state.step))
                self._granted += max(until - before, 0)
                if not state.replicas:
                    self.for_the_latest = self.of(state).in_all
            case facts.Halted(trial) if fact.outcome != "interrupted":
                self._note_verdict(trial, goes_on=False)
            case facts.Ended(trial) if fact.status in ENDED:
                self._judged.discard(trial)
                self._grants.pop(trial, None)
                if fact.status == "completed":
                    self._full_length.add(self._sweep_state.trial(trial).step)

    def _note_verdict(self, trial: int, goes_on: bool) -> None:
        if trial in self._judged:
            self._judged.remove(trial)
            self._goes_on.add(goes_on)

    def of(self, trial: TrialState) -> Steps:
        step = trial.step if trial.replicas else trial.latest.step if trial.latest else 0
        until, end = self._until(trial, step), self._end(trial, step)
        left, beyond = until - step, max(end - until, 0)
        span = max(until - self._grants[trial.id][0], 1) if trial.id in self._grants else 1
        odds = self._goes_on.value / max(1 - self._goes_on.value, 0.01)
        further = min(span * odds, beyond)
        return Steps(left + further, left + max(further, _BEYOND_THE_GRANT * beyond))

    def _end(self, trial: TrialState, step: float) -> float:
        """With nothing to go by, a trial is taken to be halfway."""
        if max_steps := trial.max_steps:
            return max_steps
        return self._full_length.value if self._full_length.value >= step > 0 else 2 * step + 1

    def _until(self, trial: TrialState, step: float) -> float:
        if trial.until is None:
            return self._end(trial, step)
        until = trial.until
        if self._sweep_state.spec.clock != "step":
            until = until * trial.step / trial.position if trial.position > 0 else 0
        elif self._sweep_state.spec.length:
            until = self._sweep_state.due_step(trial) or 0
        return min(max(until, step + 1), trial.max_steps or 1e12)
