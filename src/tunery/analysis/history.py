"""A trial's history: its learning curve, and the configs that it inherited in a population."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from tunery.model.facts import Reported
from tunery.model.lineage import ancestry_of
from tunery.model.seeds import seed_of_child
from tunery.model.spec import Spec
from tunery.model.trials import ENDED, TrialState, as_score
from tunery.model.units import format_number
from tunery.model.values import Json, Step

Reports = Callable[[int], list[Reported]]
"""Gives a trial's reports."""


def history_of(trial: TrialState, reports: Iterable[Reported]) -> list[dict[str, Json]]:
    """Return a `{"step", "time", "metrics"}` entry for each step, in order.

    If a later attempt did a step again, its reports replace those of the earlier attempt.
    """
    entries: dict[Step, dict[str, Json]] = {}
    # For each attempt, the earliest step that it or a later one went back to.
    starts = (-1 if start is None else start for start in reversed(trial.starts))
    earliest = list(accumulate(starts, min))[::-1]
    for report in reports:
        if report.attempt < len(earliest) and earliest[report.attempt] < report.step:
            continue
        entry = entries.setdefault(report.step, {"step": report.step, "time": 0.0, "metrics": {}})
        entry["time"] = report.time
        entry["metrics"].update(report.metrics)
    return [entries[step] for step in sorted(entries)]


def curve_of(history: list[dict[str, Json]], objective: str) -> dict[Step, float]:
    """Return a metric's finite values in a history, by step."""
    values = ((entry["step"], as_score(entry["metrics"].get(objective))) for entry in history)
    return {step: value for step, value in values if value is not None}


def checkpoint_mismatch(trial: TrialState, reports: Reports, spec: Spec) -> str | None:
    """Return a phrase that names the checkpoint's step, or None if the score is that step's."""
    kept, objective = trial.checkpoint, spec.objective
    if kept is None or objective is None or trial.score is None:
        return None
    if spec.score in ("mean", "worst") or (trial.status not in ENDED and trial.status != "paused"):
        return None
    history = history_of(trial, reports(trial.id))
    metric, curve = objective.metric, curve_of(history, objective.metric)
    value = curve.get(kept.step, kept.metrics.get(metric) if kept.step <= trial.inherited else None)
    scored = [step for step, reported in curve.items() if reported == trial.score]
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


def schedule_of(
    trial: TrialState, trials: Sequence[TrialState], with_seeds: bool = False
) -> list[dict[str, Json]]:
    """Return `{"step", "config"}` entries from step 0 up. Each config holds after its step.

    `with_seeds` adds to each child's entry the `seed` from which its steps drew.
    """
    entries: list[dict[str, Json]] = []
    for start, ancestor in ancestry_of(trial, trials):
        entries.append({"step": start, "config": ancestor.config})
        # A rerun that started from nothing drew all of its numbers from its own seed.
        if with_seeds and start and not _has_started_anew(trial, trials):
            entries[-1]["seed"] = seed_of_child(ancestor.seed, ancestor.id, start)
    return entries


def _has_started_anew(trial: TrialState, trials: Sequence[TrialState]) -> bool:
    """Return True for a rerun whose model owes nothing to a checkpoint of the search."""
    while trial.source and trial.parent:
        trial = trials[trial.parent - 1]
    return trial.source is not None


def replayed_seed(spec: Spec, trial: TrialState) -> int | None:
    """Return the seed that a replayed schedule gives for the steps after the trial's, if any."""
    if spec.scheduler.name != "replay" or trial.origin != "scheduler":
        return None
    schedule = spec.scheduler.arguments["schedule"]
    return next((entry.get("seed") for entry in schedule if entry["step"] == trial.step), None)
