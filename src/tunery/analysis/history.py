"""A trial's learning curve, from its reports."""

from collections.abc import Iterable
from itertools import accumulate

from tunery.model.facts import Reported
from tunery.model.trials import TrialState, as_score
from tunery.model.values import Json, Step


def history_of(trial: TrialState, reports: Iterable[Reported]) -> list[dict[str, Json]]:
    """One entry for each step. What an attempt did again replaces what the one before reported."""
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
    """Its finite values, by step."""
    values = ((entry["step"], as_score(entry["metrics"].get(objective))) for entry in history)
    return {step: value for step, value in values if value is not None}
