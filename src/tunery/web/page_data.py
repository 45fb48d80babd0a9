"""The JSON data for the dashboard's page and for the HTML report.

It runs in `tunery dashboard` and `tunery report`. The page polls `changes_of`, which returns only
what has changed since the last poll. The other functions serve single views.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from tunery.analysis.history import history_of
from tunery.analysis.outcomes import best_trial, group_failures, pareto_trials, savings_of
from tunery.display.summary import budget_as_json
from tunery.display.text import exact_value
from tunery.engine.status import counts_of, has_ended, reason_of, status_of
from tunery.engine.sweep_state import SweepState
from tunery.model.errors import UnknownTrialError
from tunery.model.facts import Ended, Launched
from tunery.model.trials import ENDED, TrialState
from tunery.model.values import Json, Step, flatten
from tunery.results.reproduction import reproduction
from tunery.space.notation import parse_space
from tunery.space.parameters import (
    Choice,
    Files,
    Float,
    Int,
    Normal,
    Repeat,
    split_group,
)
from tunery.web.page_cache import PageCache
from tunery.web.registry import OpenSweep

_HALVING_SCHEDULERS = ("adaptive", "asha", "hyperband", "bohb", "wandb_hyperband")
_MAX_RUNGS = 16
_MAX_METRICS = 500
_MAX_METRICS_IN_ROW = 6
_MAX_CAUSES = 5
_MAX_EXAMPLES = 5
_MAX_REASON_LENGTH = 300

_T = TypeVar("_T")
MAX_POINTS = 300
_MAX_BARS = 30_000


def changes_of(sweep: OpenSweep, cursor: str = "") -> dict[str, Json]:
    """Return what has changed in the sweep since the answer that gave `cursor`.

    With an empty or unknown cursor, return everything, including `about`.
    """
    cache = sweep.cache
    with sweep.source.reading() as sweep_state:
        is_live = sweep.source.is_live
        phase = _phase(sweep_state, is_live)
        changes: dict[str, Json] = {
            "cursor": f"{cache.edition}.{phase}.{sweep_state.size}",
            "now": cache.now(sweep_state, is_live),
        }
        if cursor == changes["cursor"]:
            return changes
        edition, old_phase, version = _parse_cursor(cursor)
        if edition != cache.edition:
            changes["about"], version = _about(sweep.name, sweep_state), 0
        changed = set(cache.changed_since(version))
        if phase != old_phase:  # An unfinished trial's status depends on the sweep's phase.
            changed.update(trial.id for trial in sweep_state.trials if trial.status not in ENDED)
        return changes | {
            "state": _state(sweep_state, cache, is_live),
            "leads": [lead[1:] for lead in cache.leads if lead.version > version],
            "trials": [
                _row(sweep_state.trial(id), sweep_state, cache, is_live) for id in sorted(changed)
            ],
        }


def overview_of(sweep: OpenSweep) -> dict[str, Json]:
    """Return a sweep's summary, for the list of sweeps."""
    with sweep.source.reading() as sweep_state:
        return {
            "about": _about(sweep.name, sweep_state) | {"parameters": []},
            "state": _state(sweep_state, sweep.cache, sweep.source.is_live),
            "now": sweep.cache.now(sweep_state, sweep.source.is_live),
        }


def json_number(value: Json) -> Json:
    """Turn NaN and infinity, which JSON lacks, into text that JavaScript's `Number` can read."""
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _parse_cursor(cursor: str) -> tuple[str, str, int]:
    """Split a cursor into its edition, phase and version. An invalid one gives empty values."""
    match cursor.split("."):
        case [edition, phase, version] if version.isdecimal() and len(version) < 20:
            return edition, phase, int(version)
    return "", "", 0


def _phase(sweep_state: SweepState, is_live: bool) -> str:
    """Return how the sweep ended, or else "running" or "unfinished"."""
    if sweep_state.closed and has_ended(sweep_state):
        return sweep_state.closed.ending
    return "running" if is_live and not sweep_state.closed else "unfinished"


def _about(name: str, sweep_state: SweepState) -> dict[str, Json]:
    """Return the sweep's settings, which change only with a new controller."""
    spec = sweep_state.spec
    return {
        "name": name,
        "target": spec.target.name,
        "objectives": spec.objectives,
        "scoreMode": spec.score,
        "search": spec.search.name,
        "scheduler": spec.scheduler.name,
        "maxSteps": spec.max_steps,
        "parameters": parameters_of(sweep_state),
    }


def _state(sweep_state: SweepState, cache: PageCache, is_live: bool) -> dict[str, Json]:
    """Return the sweep's progress as a whole, such as its counts, best trial and failures."""
    spec, best = sweep_state.spec, best_trial(sweep_state.trials, sweep_state.spec)
    front = pareto_trials(sweep_state.trials, spec) if len(spec.objectives) > 1 else []
    savings, failures = (
        savings_of(sweep_state.trials, sweep_state.spec),
        group_failures(sweep_state.trials)[:_MAX_CAUSES],
    )
    return {
        "phase": _phase(sweep_state, is_live),
        "reason": reason_of(sweep_state, is_live),
        "awaited": sweep_state.awaited,
        "warnings": sweep_state.warnings[-_MAX_CAUSES:],
        "counts": counts_of(sweep_state, is_live),
        "budget": spec.trials,
        "balances": budget_as_json(sweep_state, sweep_state.time),
        "expected": spec.expected,
        "children": sweep_state.children,
        "workers": spec.workers,
        "best": best and {"id": best.id, "score": best.score, "runs": len(best.pooled)},
        "front": [(trial.id, *trial.scores) for trial in front],
        "savings": savings and savings._asdict(),
        "failures": [
            {"reason": why[:_MAX_REASON_LENGTH], "count": len(ids), "trials": ids[:_MAX_EXAMPLES]}
            for why, ids in failures
        ],
        "metrics": list(islice(cache.metrics, _MAX_METRICS)),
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
    """Return one trial's row in the page's table."""
    status, reason = status_of(trial, sweep_state, is_live)
    metrics = islice(trial.metrics.items(), _MAX_METRICS_IN_ROW)
    row = {
        "id": trial.id,
        "status": status,
        "reason": reason[:_MAX_REASON_LENGTH],
        "step": trial.step,
        **({"maxSteps": trial.max_steps} if sweep_state.spec.length else {}),
        "attempts": trial.attempts,
        "seconds": round(trial.seconds_at(sweep_state.time), 2),
        "scores": _scores(trial, sweep_state),
        "metrics": {name: json_number(value) for name, value in metrics},
        "values": flatten(trial.config, sweep_state.paths),
    }
    if status == "running":
        row["runsSince"] = trial.launched_at - trial.seconds
    elif events := cache.attempts.get(trial.id):
        row["ended"] = round(events[-1].time, 3)
    if trial.parent:
        # A child that lost its parent's checkpoint started again from step 0.
        row |= {"parent": trial.parent, "start": 0 if None in trial.starts else trial.inherited}
    if isinstance(name := trial.notes.get("name"), str):
        row["name"] = name[:_MAX_REASON_LENGTH]
    return row


def _scores(trial: TrialState, sweep_state: SweepState) -> list[Json]:
    """Return a trial's scores. If NaN or infinity left it without one, give that value instead."""
    scores = list(trial.scores)
    for index, objective in enumerate(sweep_state.spec.objectives[: len(scores)]):
        last = trial.metrics.get(objective.metric)
        if scores[index] is None and isinstance(last, float) and not math.isfinite(last):
            scores[index] = json_number(last)
    return scores


def parameters_of(sweep_state: SweepState) -> list[dict[str, Json]]:
    """Describe each parameter.

    One that was edited out of the space has the kind `removed`, since older trials still have it.
    """
    current = dict(_members(parse_space(sweep_state.spec.space), "", []))
    names = (".".join(path) for path in sweep_state.paths)
    return [{"name": name, **current.get(name, {"kind": "removed"})} for name in names]


def _members(
    group: Mapping[str, object], prefix: str, conditions: list[object]
) -> Iterator[tuple[str, dict[str, Json]]]:
    """Yield the dotted name and the description of each parameter in a group and its subgroups."""
    members, when = split_group(group)
    for name, entry in members.items():
        if isinstance(entry, dict):
            yield from _members(entry, f"{prefix}{name}.", [*conditions, when])
        else:
            every = filter(None, [*conditions, when, getattr(entry, "when", None)])
            yield prefix + name, {**_domain(entry), "when": " and ".join(map(_in_words, every))}


def _domain(entry: object) -> dict[str, Json]:
    """Describe the kind of a parameter, and the values that it can take."""
    match entry:
        case Float() | Int():
            ends = {"low": entry.low, "high": entry.high, "step": entry.step}
            return {"kind": "number", "log": entry.log, "whole": isinstance(entry, Int), **ends}
        case Normal():
            return {"kind": "number", "log": entry.log, "step": entry.step}
        case Choice():
            return {
                "kind": "choice",
                "choices": list(entry.values),
                **_ambiguous_floats(list(entry.values)),
            }
        case Files():
            return {"kind": "file"}
        case Repeat():
            return {"kind": "list"}
    return {"kind": "constant"}


def _ambiguous_floats(values: list[Json]) -> dict[str, Json]:
    """Spell out each choice such as 1.0, which JavaScript can't tell from the choice 1."""
    ints = {value for value in values if type(value) is int}
    texts = {
        str(at): exact_value(v) for at, v in enumerate(values) if type(v) is float and v in ints
    }
    return {"spelled": texts} if texts else {}


def _in_words(when: object) -> str:
    """Describe a `when` condition in words."""
    if not isinstance(when, Mapping):
        return str(when)
    return " and ".join(
        f"{name} is "
        f"{' or '.join(map(exact_value, wanted if isinstance(wanted, list) else [wanted]))}"
        for name, wanted in when.items()
    )


def trial_in_full(sweep: OpenSweep, id: int, folder: Path | None) -> dict[str, Json]:
    """Return a trial's details, including the command that reproduces it.

    If the sweep's `folder` is given, that command first changes to the working directory. With
    None, it doesn't.
    """
    with sweep.source.reading() as sweep_state:
        trial = _find_trial(sweep_state, id)
        # Send the values as Python's text, since JavaScript would round a long integer.
        values, notes = flatten(trial.config, sweep_state.paths).items(), trial.notes.items()
        return {
            "config": [(name, exact_value(value)) for name, value in values],
            "notes": [(name, exact_value(value)) for name, value in notes],
            "metrics": [(name, json_number(value)) for name, value in trial.metrics.items()],
            "reason": trial.reason,
            "error": trial.error if trial.status == "failed" else "",
            "seed": str(trial.seed),
            "attempts": _attempts(trial, sweep.cache.attempts.get(id, [])),
            "command": reproduction(sweep_state, trial, folder),
        }


def history(sweep: OpenSweep, id: int) -> list[dict[str, Json]]:
    """Return a trial's metrics at each step."""
    with sweep.source.reading() as sweep_state:
        trial = replace(_find_trial(sweep_state, id))
    return history_of(trial, sweep.source.reports(id))


def curve_in(
    entries: list[dict[str, Json]], metric: str, first_step: Step = 0, most: int = MAX_POINTS
) -> list[tuple[Step, Json]]:
    """Return up to `most` (step, value) points of one metric in a history, from `first_step` on."""
    points = [
        (entry["step"], json_number(entry["metrics"][metric]))
        for entry in entries
        if entry["step"] >= first_step and metric in entry["metrics"]
    ]
    return thinned(points, most)


def thinned(items: Sequence[_T], most: int) -> list[_T]:
    """Return up to `most` evenly spaced items, including the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]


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


def _find_trial(sweep_state: SweepState, id: int) -> TrialState:
    """Return the trial with this id, or raise `UnknownTrialError`."""
    if not 1 <= id <= len(sweep_state.trials):
        raise UnknownTrialError.among(id, len(sweep_state.trials))
    return sweep_state.trial(id)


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
                }
            )
        elif attempts and "end" not in attempts[-1]:
            attempts[-1] |= {"end": event.time, "outcome": event.outcome, "reason": event.reason}
    return attempts
