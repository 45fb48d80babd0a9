"""Handles a running trial's reports for the engine: whether it goes on, waits or is cut short."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tunery.engine.allocator import Allocator
from tunery.engine.allowances import BudgetEnforcer
from tunery.engine.endings import closed_by_error
from tunery.engine.stop_rules import StopRules
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.interfaces import Decision, Stop, Suspend
from tunery.model.spec import Spec
from tunery.model.trials import TrialState, next_report
from tunery.model.values import Metrics, Step

PAUSE_GRACE = 3600.0
"""Seconds for a trial that waits at a report to write its checkpoint, which may be very large."""


class EngineActions(NamedTuple):
    """What a report may call on the engine to do."""

    record: Callable[[facts.Fact], None]
    consult: Callable[[TrialState | None], None]
    """Carries out the scheduler's decisions, except a stop or a pause of the given trial."""
    stop: Callable[[Stop], None]
    interrupt: Callable[[TrialState, str, float], None]
    fail: Callable[[facts.Closed | None], None]
    """Notes why the sweep can't go on."""


class ReportHandler:
    """Applies the grants, the budget, the stop rules and the allocator to each report."""

    def __init__(
        self,
        sweep_state: SweepState,
        budget: BudgetEnforcer,
        stop_rules: StopRules,
        allocator: Allocator | None,
        engine: EngineActions,
    ) -> None:
        self.postponed_stops: set[int] = set()
        """The trials that the scheduler wanted to stop or pause at a late report."""
        self._sweep_state = sweep_state
        self._budget = budget
        self._stop_rules = stop_rules
        self._allocator = allocator
        self._engine = engine

    def report(
        self,
        trial: TrialState,
        step: Step,
        metrics: Metrics,
        resumable: bool,
        loads: bool = True,
        is_late: bool = False,
    ) -> bool:
        """Record a report. Return True if the caller must tell the worker that it may go on.

        Args:
            trial: The running trial that reported.
            step: The step of the report.
            metrics: The reported values.
            resumable: True if the trial could write a checkpoint at this report.
            loads: True if the trial's code loads its checkpoints. Only then may it be resized.
            is_late: True if the program has already trained past this report. The scheduler
                learns from a late report, but can't end the trial at it.
        """
        if trial.halt and trial.halt.is_final:
            if is_late:  # The program ended by itself before it could be stopped.
                self._engine.record(facts.Reported(trial.id, trial.attempts, step, metrics))
            return False
        self._engine.record(facts.Reported(trial.id, trial.attempts, step, metrics))
        spec = self._sweep_state.spec
        is_granted = trial.until is None or trial.position < trial.until
        if (
            is_granted
            and spec.budget is None
            and not (self.postponed_stops or self._waits_at_every_report)
        ):
            return False  # Most reports end here, with nothing to decide.
        is_scored = spec.objective is None or spec.objective.metric in metrics
        is_paused = trial.halt and trial.halt.outcome == "paused"
        if not is_scored or is_paused or step >= (trial.max_steps or math.inf):
            return False
        if spec.budget is None:
            return self._handle_report(trial, resumable, loads, is_late)
        # At its budget ceiling, the worker waits although its grant is not used. No new grant
        # will wake it, so the caller must. With a `time_attr`, the budget is reserved for one
        # step at a time, so every report is such a ceiling.
        is_covered = spec.clock == "step" and step < self._budget.ceiling(trial)
        if waits_for_budget := not (is_covered or _has_used_grant(trial, spec)):
            self._budget.renew(trial)
        may_go_on = self._handle_report(trial, resumable, loads, is_late)
        return self._enforce_budget(trial) and (may_go_on or waits_for_budget)

    def _enforce_budget(self, trial: TrialState) -> bool:
        """Interrupt a trial that has used its part of the budget. Return True if it goes on."""
        if not self._budget.has_run_out(trial):
            return True
        self._engine.interrupt(trial, self._budget.closing("trainings").reason, PAUSE_GRACE)
        return False

    def _handle_report(
        self, trial: TrialState, resumable: bool, loads: bool, is_late: bool
    ) -> bool:
        """Apply the stop rules to a report, and ask the scheduler if the grant is used.

        Return True if the worker waits at this report and no new fact will tell it to go on.
        """
        if is_late:
            self._handle_late_report(trial, resumable)
            return False
        self.postponed_stops.discard(trial.id)
        if self._stop_rules.watches_reports and self._apply_stop_rules(trial):
            return False
        if not self._is_due(trial):
            if warning := _warning_of_missing_clock(trial, self._sweep_state):
                self._engine.record(warning)
            return self._waits_at_every_report and not (resumable and loads and self._resize(trial))
        self._engine.record(_reached(trial, resumable))
        self._engine.consult(None)
        if resumable and loads:
            self._resize(trial)
        return False

    def _handle_late_report(self, trial: TrialState, resumable: bool) -> None:
        """Consult the scheduler, but put off a stop or a pause until the trial's newest report."""
        if self._is_due(trial) and trial.id not in self.postponed_stops:
            self._engine.record(_reached(trial, resumable))
            self._engine.consult(trial)

    def _is_due(self, trial: TrialState) -> bool:
        """Return True if the trial has used its grant, and that has not been recorded yet."""
        is_new = trial.id not in self._sweep_state.waiting
        return is_new and _has_used_grant(trial, self._sweep_state.spec)

    def _resize(self, trial: TrialState) -> bool:
        """Let the allocator resize a waiting trial. Return True if the trial is being resized."""
        if self._allocator and not trial.halt:
            if halted := self._allocator.resize(trial, PAUSE_GRACE):
                self._engine.record(halted)
            self._engine.fail(self._allocator.fatal_error)
        return trial.is_resizing

    def steps_granted(self, trial: TrialState) -> Step | None:
        """Return the step at which the trial's worker must next wait, or None if it needn't."""
        soonest = next_report(trial.step)
        if self._waits_at_every_report:
            return soonest
        due, ceiling = self._sweep_state.due_step(trial), self._budget.ceiling(trial)
        return max(ceiling, soonest) if ceiling < (due or math.inf) else due

    @property
    def _waits_at_every_report(self) -> bool:
        """Return True if workers must wait for an answer at every report.

        A worker can only count steps. It can't evaluate a `time_attr`, a stop rule or a resize.
        """
        is_watched = self._stop_rules.watches_reports or self._allocator is not None
        return is_watched or self._sweep_state.spec.clock != "step"

    def _apply_stop_rules(self, trial: TrialState) -> bool:
        """Stop the trial if a rule says so. Return True if one did, or raised an error."""
        try:
            if stop := self._stop_rules.for_trial(trial):
                self._engine.stop(stop)
        except Exception as error:
            self._engine.fail(closed_by_error(error, "the `stop` function"))
            return True
        return stop is not None


def _has_used_grant(trial: TrialState, spec: Spec) -> bool:
    """Return True if the trial has reached its `until`, and `min_steps` allows a decision."""
    if trial.until is None or trial.position < trial.until:
        return False
    return not _is_protected(trial, spec)


def _reached(trial: TrialState, resumable: bool) -> facts.Reached:
    """Return the fact that a trial has used its grant."""
    assert trial.until is not None
    progress = (trial.until, trial.position, trial.score)
    return facts.Reached(trial.id, *progress, resumable, trial.others)


def is_too_early(decision: Decision | None, sweep_state: SweepState) -> bool:
    """Return True for a stop that must wait for `min_steps`. The scheduler will ask again."""
    if not (isinstance(decision, Stop) and type(decision.trial) is int):
        return False
    trial = sweep_state.running.get(decision.trial)
    return trial is not None and _is_protected(trial, sweep_state.spec)


def stops_or_pauses(decision: Decision | None, trial: TrialState) -> bool:
    """Return True if the decision stops or pauses the trial, other than by completing it."""
    is_cut = isinstance(decision, Suspend) or (
        isinstance(decision, Stop) and not decision.completed
    )
    return is_cut and getattr(decision, "trial", None) == trial.id


def _warning_of_missing_clock(trial: TrialState, sweep_state: SweepState) -> facts.Warned | None:
    """Return a warning if the trial's reports lack the `time_attr`, unless one was given before."""
    if (clock := sweep_state.spec.clock) in ("step", "time") or clock in trial.metrics:
        return None
    text = f"A report lacks {clock!r}, the scheduler's `time_attr`, and so is not judged."
    return None if text in sweep_state.warnings else facts.Warned(text)


def _is_protected(trial: TrialState, spec: Spec) -> bool:
    """Return True if `min_steps` keeps the trial from being stopped or paused.

    A trial whose objective is NaN or infinite has no such protection.
    """
    if spec.min_steps is None or trial.step >= spec.min_steps:
        return False
    has_reported = spec.objective is not None and spec.objective.metric in trial.metrics
    return not (has_reported and trial.score is None)
