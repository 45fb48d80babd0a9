"""Tells, for the engine, whether a running trial is due for a decision and may be cut short."""

from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.interfaces import Decision, Stop, Suspend
from tunery.model.spec import Spec
from tunery.model.trials import TrialState


def has_used_grant(trial: TrialState, spec: Spec) -> bool:
    """Return True if the trial has reached its `until`, and `min_steps` allows a decision."""
    if trial.until is None or trial.position < trial.until:
        return False
    return not _is_protected(trial, spec)


def reached(trial: TrialState, resumable: bool) -> facts.Reached:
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


def warning_of_missing_clock(trial: TrialState, sweep_state: SweepState) -> facts.Warned | None:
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
