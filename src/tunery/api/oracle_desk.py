"""The rules of ask and tell: who has which trial, and what each call does to it.

Each method takes plain values, and refuses before it changes anything.
"""

from collections.abc import Iterable
from typing import Protocol

from tunery.controller.on_demand import OnDemandEngine
from tunery.engine.endings import Exit
from tunery.model.errors import InputError, nearest
from tunery.model.trials import TrialState
from tunery.model.units import format_duration
from tunery.model.values import Metrics, Step

TunerId = str | int

OWNER = "tuner_id"
"""The note that says who has a trial."""


class AskAndTell(Protocol):
    """A `Desk`, or what stands in for one that is in another job."""

    def ask(self, tuner: TunerId | None) -> TrialState | None: ...

    def report(self, trial_id: int, metrics: Metrics, step: Step | None) -> bool: ...

    def tell(self, trial_id: int, metrics: Metrics) -> None: ...

    def fail(self, trial_id: int, reason: str, error: str) -> None: ...


class Desk:
    def __init__(self, engine: OnDemandEngine) -> None:
        self._engine = engine
        self._sweep_state = sweep_state = engine.sweep_state
        running = sweep_state.running.values()
        self._owned = {trial.notes[OWNER]: trial for trial in running if _is_owned(trial)}
        self._orphans = {trial.id: trial for trial in running if not _is_owned(trial)}
        """Out since before this controller, and not heard of since."""
        self._asked_again: set[int] = set()
        """Their owners may have crashed, and be about to start over."""
        self._cut_short = {
            trial.id for trial in sweep_state.trials if trial.status in ("stopped", "paused")
        }
        """Ended from this side. Whoever had one may still come to tell it."""
        for trial in list(running):
            if trial.halt:
                self._cut(trial)

    def ask(self, tuner: TunerId | None) -> TrialState | None:
        if trial := self._owned.get(tuner):
            self._asked_again.add(trial.id)
            return trial
        if self._orphans and not self._engine.is_closing:
            trial = self._orphans.pop(next(iter(self._orphans)))
            self._engine.start_over(trial)
        elif (trial := self._engine.hand_out()) is None:
            return None
        if trial.notes.get(OWNER) != tuner:
            self._engine.note(trial, {OWNER: tuner})
        if tuner is not None:
            self._owned[tuner] = trial
        return trial

    def report(self, trial_id: int, metrics: Metrics, step: Step | None) -> bool:
        if (trial := self._out(trial_id)) is None:
            return False
        engine, spec = self._engine, self._sweep_state.spec
        if step is None:
            step = trial.step + (spec.objective is None or spec.objective.metric in metrics)
        if step < trial.step:
            if trial.id not in self._asked_again:
                raise InputError(
                    f"trial {trial.id} has reported step {trial.step}, so it can't report step "
                    f"{step}. Steps can't go back: count on from there, or leave `step` out."
                )
            engine.start_over(trial)
        self._asked_again.discard(trial.id)
        self._orphans.pop(trial.id, None)
        if step > trial.step and self._is_at_end(trial):
            self._cut(trial, Exit("returned"))
            return False
        engine.report(trial, step, metrics, resumable=False)
        # With nothing left but to be told, a trial may as well finish.
        if trial.halt or (engine.is_closing and not self._is_at_end(trial)):
            self._cut(trial)
        return trial.status == "running"

    def tell(self, trial_id: int, metrics: Metrics) -> None:
        if trial := self._out(trial_id):
            self._check_objectives(trial, trial.metrics | metrics)
            self._end(trial, Exit("returned", result=metrics or None))
        else:
            self._cut_short.discard(trial_id)

    def fail(self, trial_id: int, reason: str, error: str) -> None:
        if trial := self._out(trial_id):
            self._end(trial, Exit("failed", reason, error))
        else:
            self._cut_short.discard(trial_id)

    def release(self, trial_ids: Iterable[int]) -> None:
        """Their owners are gone, so whoever asks next gets those that are still out."""
        for trial in filter(None, map(self._sweep_state.running.get, trial_ids)):
            if self._owned.pop(trial.notes.get(OWNER), None):
                self._engine.note(trial, {OWNER: None})
                self._orphans[trial.id] = trial

    def expire(self) -> None:
        """Fails the trials that have been out for longer than `trial_timeout`."""
        if (limit := self._sweep_state.spec.trial_timeout) is None:
            return
        reason = f"was not told within trial_timeout ({format_duration(limit)})"
        for trial in list(self._sweep_state.running.values()):
            if trial.seconds_at(self._engine.now) > limit:
                self._cut(trial, Exit("failed", reason))

    def _out(self, trial_id: int) -> TrialState | None:
        """None for one that was cut short, whose news comes too late to matter."""
        if not 1 <= trial_id <= len(self._sweep_state.trials):
            raise InputError(f"there is no trial {trial_id}. Give the `id` of one from `ask`.")
        trial = self._sweep_state.trial(trial_id)
        if trial.status == "running":
            return trial
        if trial_id in self._cut_short:
            return None
        if trial.status == "pending":
            raise InputError(f"trial {trial_id} is not out: it waits to be tried again. Ask first.")
        raise InputError(
            f"trial {trial_id} has already ended ({trial.status}: {trial.reason}). "
            "Call `tell` or `fail` once for each trial."
        )

    def _check_objectives(self, trial: TrialState, metrics: Metrics) -> None:
        for objective in self._sweep_state.spec.objectives:
            if objective.metric not in metrics:
                match = nearest(objective.metric, metrics)
                mend = f"Is it {match!r}?" if match else "Add it, or call `fail`."
                raise InputError(
                    f"trial {trial.id} has not given the objective {objective.metric!r}. {mend}"
                )

    def _is_at_end(self, trial: TrialState) -> bool:
        spec = self._sweep_state.spec
        is_scored = all(objective.metric in trial.metrics for objective in spec.objectives)
        return trial.is_at_end and is_scored

    def _cut(self, trial: TrialState, exit: Exit | None = None) -> None:
        self._cut_short.add(trial.id)
        self._end(trial, exit)

    def _end(self, trial: TrialState, exit: Exit | None) -> None:
        self._owned.pop(trial.notes.get(OWNER), None)
        self._orphans.pop(trial.id, None)
        self._asked_again.discard(trial.id)
        if exit:
            self._engine.end(trial, exit)
        else:
            self._engine.call_back(trial)


def _is_owned(trial: TrialState) -> bool:
    return trial.notes.get(OWNER) is not None
