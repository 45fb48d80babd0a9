"""Builds the JSON data for the dashboard's page and for the HTML report.

It runs in `tunery dashboard` and `tunery report`. The page polls `changes_of`, which returns only
what has changed since the last poll. The other functions serve single views.
"""

import shlex
from collections import Counter
from itertools import islice
from typing import NamedTuple

from tunery.analysis.outcomes import pareto_trials, savings_of
from tunery.display.summary import budget_as_json
from tunery.engine.status import counts_of, has_ended, reason_of, status_of
from tunery.engine.sweep_state import SweepState
from tunery.model.gc_pause import gc_paused
from tunery.model.spec import POPULATIONS
from tunery.model.trials import ENDED, TrialState
from tunery.model.values import Json, Step, flatten
from tunery.results.comparison import describe_sweep
from tunery.web.page_cache import PageCache, spent_by
from tunery.web.page_outcomes import (
    MAX_REASON_LENGTH,
    code_versions,
    failures_of,
    repeats_of,
    shown_scores,
    standing_of,
)
from tunery.web.page_parameters import parameters_of
from tunery.web.page_trial import as_texts
from tunery.web.registry import OpenSweep

_HALVING_SCHEDULERS = ("adaptive", "asha", "hyperband", "bohb", "wandb_hyperband")
_MAX_RUNGS = 16
_MAX_METRICS = 500
_MAX_WARNINGS = 5
_MAX_BARS = 30_000


def changes_of(sweep: OpenSweep, cursor: str = "") -> dict[str, Json]:
    """Return what has changed in the sweep since the answer that gave `cursor`.

    With an empty or unknown cursor, return everything, including `about`.
    """
    cache, annotations = sweep.cache, sweep.annotations()
    with sweep.source.reading() as sweep_state, gc_paused():
        is_live, old = sweep.source.is_live, _Cursor.parse(cursor)
        phase = _phase(sweep_state, is_live)
        new = _Cursor(cache.edition, phase, sweep_state.size, annotations.version)
        changes: dict[str, Json] = {"cursor": str(new), "now": cache.now(sweep_state, is_live)}
        if old.edition != new.edition:
            changes["about"], old = _about(sweep, sweep_state), _Cursor(annotations="unread")
        if cache.space_version > old.version:
            changes["parameters"] = parameters_of(sweep_state, cache.spaces)
        if old.annotations != new.annotations:
            notes = list(annotations.notes.items())
            changes["annotations"] = {"stars": annotations.stars, "notes": notes}
        if (old.phase, old.version) == (new.phase, new.version):
            return changes
        changed = set(cache.changed_since(old.version))
        if phase != old.phase:  # An unfinished trial's status depends on the sweep's phase.
            changed.update(trial.id for trial in sweep_state.trials if trial.status not in ENDED)
        if sweep_state.spec.repeats > 1:  # The row of a config's first run has the mean.
            changed.update([sweep_state.runs_of(sweep_state.trial(id))[0].id for id in changed])
        return changes | {
            "state": _state(sweep_state, cache, is_live),
            "leads": [lead[1:4] for lead in cache.leads if lead.version > old.version],
            "trials": [
                _row(sweep_state.trial(id), sweep_state, cache, is_live) for id in sorted(changed)
            ],
        }


def summary_of(sweep: OpenSweep) -> dict[str, Json]:
    """Return what the page needs in order to list a sweep, and to compare it with others."""
    cache = sweep.cache
    with sweep.source.reading() as sweep_state:
        is_live = sweep.source.is_live
        sections = describe_sweep(sweep_state, is_live)
        return {
            "about": _about(sweep, sweep_state),
            "state": _state(sweep_state, cache, is_live),
            "now": cache.now(sweep_state, is_live),
            "leads": [(lead.trial, lead.score, lead.spent) for lead in cache.leads],
            "spent": spent_by(sweep_state),
            "sections": [(name, as_texts(values)) for name, values in sections.items()],
        }


class _Cursor(NamedTuple):
    """What an answer was made from. The page sends it back, to get only what is newer."""

    edition: str = ""
    phase: str = ""
    version: int = 0
    annotations: str = ""

    @classmethod
    def parse(cls, text: str) -> "_Cursor":
        """Return the cursor that `text` stands for, or an empty one if it is not valid."""
        match text.split("."):
            case [edition, phase, version, notes] if version.isdecimal() and len(version) < 20:
                return cls(edition, phase, int(version), notes)
        return cls()

    def __str__(self) -> str:
        return ".".join(map(str, self))


def _phase(sweep_state: SweepState, is_live: bool) -> str:
    """Return how the sweep ended, or else "running" or "unfinished"."""
    if sweep_state.closed and has_ended(sweep_state):
        return sweep_state.closed.ending
    return "running" if is_live and not sweep_state.closed else "unfinished"


def _about(sweep: OpenSweep, sweep_state: SweepState) -> dict[str, Json]:
    """Return the sweep's settings, which change only with a new controller or an edit."""
    spec = sweep_state.spec
    location = sweep.source.location if sweep.is_mirror else str(sweep.source.folder)
    return {
        "name": sweep.name,
        "location": shlex.quote(location),
        "isMirror": sweep.is_mirror,
        "target": spec.target.name,
        "canRerun": spec.target.recipe is not None and not sweep.is_mirror,
        "objectives": spec.objectives,
        "scoreMode": spec.score,
        "search": spec.search.name,
        "scheduler": spec.scheduler.name,
        "isPopulation": spec.scheduler.name in POPULATIONS,
        "maxSteps": spec.max_steps,
        "hasLengths": spec.length is not None,
        "repeats": spec.repeats,
    }


def _state(sweep_state: SweepState, cache: PageCache, is_live: bool) -> dict[str, Json]:
    """Return the sweep's progress as a whole, such as its counts, best trial and failures."""
    spec, trials = sweep_state.spec, sweep_state.trials
    front = pareto_trials(trials, spec) if len(spec.objectives) > 1 else []
    savings = savings_of(trials, spec)
    reruns = (status_of(sweep_state.trial(id), sweep_state, is_live) for id in sweep_state.reruns)
    return {
        "version": sweep_state.size,
        "phase": _phase(sweep_state, is_live),
        "reason": reason_of(sweep_state, is_live),
        "awaited": sweep_state.awaited,
        "warnings": sweep_state.warnings[-_MAX_WARNINGS:],
        "counts": counts_of(sweep_state, is_live),
        "reruns": Counter(status for status, _ in reruns),
        "budget": spec.trials,
        "balances": budget_as_json(sweep_state, sweep_state.time),
        "expected": spec.expected,
        "children": sweep_state.children,
        "workers": spec.workers,
        **standing_of(sweep_state, is_live),
        "front": [(trial.id, *trial.scores) for trial in front],
        "savings": savings and savings._asdict(),
        "failures": failures_of(sweep_state, cache),
        "codes": code_versions(sweep_state, cache),
        "metrics": list(islice(cache.metrics, _MAX_METRICS)),
        "notes": list(islice(cache.notes, _MAX_METRICS)),
        "rungs": _rungs(sweep_state, cache),
    }


def _rungs(sweep_state: SweepState, cache: PageCache) -> list[Step]:
    """Return the rungs to draw, or none if the scheduler has no small, fixed set of steps."""
    spec = sweep_state.spec
    if spec.scheduler.name not in _HALVING_SCHEDULERS or spec.clock != "step" or spec.length:
        return []
    rungs = sorted(cache.pauses - {spec.max_steps})
    return rungs if len(rungs) <= _MAX_RUNGS else []


def _row(
    trial: TrialState, sweep_state: SweepState, cache: PageCache, is_live: bool
) -> dict[str, Json]:
    """Return one trial's row in the page's table. `page_cells.py` has its other columns."""
    status, reason = status_of(trial, sweep_state, is_live)
    row = {
        "id": trial.id,
        "status": status,
        "reason": reason[:MAX_REASON_LENGTH],
        "step": trial.step,
        "attempts": trial.attempts,
        "seconds": round(trial.seconds_at(sweep_state.time), 2),
        "scores": shown_scores(trial, sweep_state.spec),
        "values": flatten(trial.config, sweep_state.paths),
        "code": trial.code,
    }
    if trial.max_steps != sweep_state.spec.max_steps:
        row["maxSteps"] = trial.max_steps
    if status == "running":
        row["runsSince"] = trial.launched_at - trial.seconds
        if trial.id not in sweep_state.waiting:
            row["pace"] = cache.paces.of(trial.id)
    elif events := cache.attempts.get(trial.id):
        row["ended"] = round(events[-1].time, 3)
    if isinstance(name := trial.notes.get("name"), str):
        row["name"] = name[:MAX_REASON_LENGTH]
    return row | _relations(trial, sweep_state, cache)


def _relations(trial: TrialState, sweep_state: SweepState, cache: PageCache) -> dict[str, Json]:
    """Return the part of a row that ties the trial to others."""
    row: dict[str, Json] = {}
    if trial.parent:
        # A child that lost its parent's checkpoint started again from step 0.
        row |= {"parent": trial.parent, "start": 0 if None in trial.starts else trial.inherited}
    if trial.source:
        row |= {"source": trial.source, "origin": trial.origin}
    if trial.id in cache.replaced_by:
        row["replacedBy"] = cache.replaced_by[trial.id]
    if sweep_state.spec.repeats > 1 and trial.origin != "confirm":
        runs = sweep_state.runs_of(trial)
        row["firstRun"] = runs[0].id
        if trial.id == runs[0].id:
            row["repeats"] = repeats_of(runs, sweep_state.spec)
    return row


def timeline_of(sweep: OpenSweep, since: int = 0) -> dict[str, Json]:
    """Return the timeline's bars that were added or closed since an earlier answer.

    `since` is that answer's `next`, or 0 for all bars.
    """
    with sweep.source.reading() as sweep_state:
        timeline = sweep.cache.timeline(sweep_state)
        changed = sorted(set(timeline.changes[since:]))
        first = max(0, len(timeline.bars) - _MAX_BARS)
        now = sweep.cache.now(sweep_state, sweep.source.is_live)
        return {
            "now": now,
            "next": len(timeline.changes),
            "first": first,
            "idle": timeline.idle_share(now),
            "lanes": list(timeline.lanes),
            "bars": [(index, *timeline.bars[index][:8]) for index in changed if index >= first],
        }
