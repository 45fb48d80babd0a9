"""Gives the page one trial's details and its learning curves."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from tunery.analysis.history import history_of
from tunery.display.text import exact_value
from tunery.engine.sweep_state import SweepState
from tunery.model.errors import UnknownTrialError
from tunery.model.facts import Ended, Launched
from tunery.model.trials import TrialState
from tunery.model.values import Json, Step, flatten
from tunery.web.page_outcomes import json_number
from tunery.web.registry import OpenSweep

_T = TypeVar("_T")
_MAX_POINTS = 300


def find_trial(sweep_state: SweepState, id: int) -> TrialState:
    """Return the trial with this id, or raise `UnknownTrialError`."""
    if not 1 <= id <= len(sweep_state.trials):
        raise UnknownTrialError.among(id, len(sweep_state.trials))
    return sweep_state.trial(id)


def as_texts(values: Mapping[str, Json]) -> list[tuple[str, str]]:
    """Return names with their values as text, since JavaScript would round a long integer."""
    return [(name, exact_value(value)) for name, value in values.items()]


def details_of(sweep: OpenSweep, id: int) -> dict[str, Json]:
    """Return a trial's details, including a command that runs it again from any folder."""
    from tunery.results.reproduction import reproduction  # The first page need not wait for it.

    with sweep.source.reading() as sweep_state:
        trial = find_trial(sweep_state, id)
        return {
            "config": as_texts(flatten(trial.config, sweep_state.paths)),
            "notes": as_texts(trial.notes),
            "metrics": [(name, json_number(value)) for name, value in trial.metrics.items()],
            "reason": trial.reason,
            "error": trial.error if trial.status == "failed" else "",
            "seed": None if trial.origin == "imported" else str(trial.seed),
            "attempts": _attempts(trial, sweep.cache.attempts.get(id, [])),
            "command": reproduction(sweep_state, trial, sweep.source.folder),
        }


def _attempts(trial: TrialState, events: list[Launched | Ended]) -> list[dict[str, Json]]:
    """Pair a trial's `Launched` and `Ended` facts into one entry for each attempt."""
    attempts: list[dict[str, Json]] = []
    for event in events:
        if isinstance(event, Launched):
            attempts.append(
                {
                    "start": event.time,
                    "from": trial.starts[len(attempts)],
                    "replicas": event.allocation.replicas,
                    "code": event.code,
                }
            )
        elif attempts and "end" not in attempts[-1]:
            attempts[-1] |= {"end": event.time, "outcome": event.outcome, "reason": event.reason}
    return attempts


def history(sweep: OpenSweep, id: int) -> list[dict[str, Json]]:
    """Return a trial's metrics at each step, with the `seconds` that it had trained by then."""
    with sweep.source.reading() as sweep_state:
        trial, now = replace(find_trial(sweep_state, id)), sweep_state.time
        attempts = _attempts(trial, sweep.cache.attempts.get(id, []))
    spans = [(attempt["start"], attempt.get("end", now)) for attempt in attempts]
    # A child's training time begins with that of its parent's checkpoint.
    before = max(0.0, trial.seconds_at(now) - sum(end - start for start, end in spans))
    entries, at = history_of(trial, sweep.source.reports(id)), 0
    for entry in sorted(entries, key=lambda entry: entry["time"]) if spans else ():
        while at + 1 < len(spans) and spans[at + 1][0] < entry["time"]:
            before, at = before + spans[at][1] - spans[at][0], at + 1
        entry["seconds"] = float(f"{before + entry['time'] - spans[at][0]:.6g}")
    return entries


def curve_in(
    entries: list[dict[str, Json]], metric: str, first_step: Step = 0, most: int = _MAX_POINTS
) -> list[tuple[Step, Json, float]]:
    """Return up to `most` (step, value, seconds) points of one metric, from `first_step` on."""
    points = [
        (entry["step"], json_number(entry["metrics"][metric]), entry.get("seconds", 0.0))
        for entry in entries
        if entry["step"] >= first_step and metric in entry["metrics"]
    ]
    return thinned(points, most)


def thinned(items: Sequence[_T], most: int) -> list[_T]:
    """Return up to `most` evenly spaced items, including the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[index * (len(items) - 1) // max(most - 1, 1)] for index in range(most)]
