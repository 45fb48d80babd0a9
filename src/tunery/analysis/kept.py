"""Says whether a trial's kept checkpoint is the state that earned its score."""

from collections.abc import Callable

from tunery.analysis.history import curve_of, history_of
from tunery.model.facts import Reported
from tunery.model.spec import Spec
from tunery.model.trials import ENDED, TrialState
from tunery.model.units import format_number

Reports = Callable[[int], list[Reported]]
"""Gives a trial's reports."""


def checkpoint_mismatch(trial: TrialState, reports: Reports, spec: Spec) -> str | None:
    """Returns a phrase that names the checkpoint's step, if the score is not that step's."""
    kept, objective = trial.checkpoint, spec.objective
    if kept is None or objective is None or trial.score is None:
        return None
    if spec.score in ("mean", "worst") or (trial.status not in ENDED and trial.status != "paused"):
        return None
    history = history_of(trial, reports(trial.id))
    metric, curve = objective.metric, curve_of(history, objective.metric)
    value = curve.get(kept.step, kept.metrics.get(metric) if kept.step <= trial.inherited else None)
    scored = [step for step, each in curve.items() if each == trial.score]
    is_latest = spec.score == "best" or kept.step >= max(curve, default=0)
    if (value == trial.score and is_latest) or (value is None and kept.step <= trial.inherited):
        return None
    if len(history) <= 1 and kept.step in (0, trial.step) and value in (None, trial.score):
        return None  # The trial has one result and one state.
    text = f"from step {format_number(kept.step)}"
    if value is not None:
        text += f", where {metric} was {value:.6g}"
    if scored:
        step = scored[0] if spec.score == "best" else scored[-1]
        return f"{text}, but the score is from step {format_number(step)}"
    return f"{text}, but the score is {trial.score:.6g}"
