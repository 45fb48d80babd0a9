"""What the page asks for only when it is looked at: a trial, curves, and the timeline."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from tunery.analysis.history import history_of
from tunery.api.reproducing import reproduction
from tunery.display.text import exact
from tunery.engine.sweep_state import SweepState
from tunery.model.configs import flatten
from tunery.model.errors import UnknownTrialError
from tunery.model.facts import Ended, Launched
from tunery.model.trials import TrialState
from tunery.model.values import Json, Step
from tunery.web.page.changes import spelled
from tunery.web.shelf import Shown

_T = TypeVar("_T")
MOST_POINTS = 300
_MOST_BARS = 30_000


def trial_in_full(shown: Shown, id: int, folder: Path | None) -> dict[str, Json]:
    """Given the sweep's `folder`, its command begins by going to the working directory."""
    with shown.source.reading() as sweep_state:
        trial = _known(sweep_state, id)
        # As Python spells them, since JavaScript would round a long integer.
        values, notes = flatten(trial.config, sweep_state.paths).items(), trial.notes.items()
        return {
            "config": [(name, exact(value)) for name, value in values],
            "notes": [(name, exact(value)) for name, value in notes],
            "metrics": [(name, spelled(value)) for name, value in trial.metrics.items()],
            "reason": trial.reason,
            "error": trial.error if trial.status == "failed" else "",
            "seed": str(trial.seed),
            "attempts": _attempts(trial, shown.digest.attempts.get(id, [])),
            "command": reproduction(sweep_state, trial, folder),
        }


def history(shown: Shown, id: int) -> list[dict[str, Json]]:
    with shown.source.reading() as sweep_state:
        trial = replace(_known(sweep_state, id))
    return history_of(trial, shown.source.reports(id))


def curve_in(
    entries: list[dict[str, Json]], metric: str, first_step: Step = 0, most: int = MOST_POINTS
) -> list[tuple[Step, Json]]:
    points = [
        (entry["step"], spelled(entry["metrics"][metric]))
        for entry in entries
        if entry["step"] >= first_step and metric in entry["metrics"]
    ]
    return thinned(points, most)


def thinned(items: Sequence[_T], most: int) -> list[_T]:
    """Evenly, keeping both ends."""
    if len(items) <= most:
        return list(items)
    return [items[place * (len(items) - 1) // (most - 1)] for place in range(most)]


def timeline_of(shown: Shown, since: int = 0) -> dict[str, Json]:
    """The bars that were added or closed after the answer whose `next` was `since`."""
    with shown.source.reading() as sweep_state:
        timeline = shown.digest.timeline(sweep_state)
        changed = sorted(set(timeline.changes[since:]))
        first = max(0, len(timeline.bars) - _MOST_BARS)
        now = shown.digest.now(sweep_state, shown.source.is_live)
        return {
            "now": now,
            "next": len(timeline.changes),
            "first": first,
            "idle": timeline.idle_share(now),
            "lanes": list(timeline.lanes),
            "bars": [(index, *timeline.bars[index][:8]) for index in changed if index >= first],
        }


def _known(sweep_state: SweepState, id: int) -> TrialState:
    if not 1 <= id <= len(sweep_state.trials):
        raise UnknownTrialError.among(id, len(sweep_state.trials))
    return sweep_state.trial(id)


def _attempts(trial: TrialState, events: list[Launched | Ended]) -> list[dict[str, Json]]:
    attempts: list[dict[str, Json]] = []
    for event in events:
        if isinstance(event, Launched):
            attempts.append(
                {
                    "start": event.time,
                    "from": trial.starts[len(attempts)],
                    "replicas": event.allocation.replicas,
                }
            )
        elif attempts and "end" not in attempts[-1]:
            attempts[-1] |= {"end": event.time, "outcome": event.outcome, "reason": event.reason}
    return attempts
