"""What has changed in a sweep since the page last asked. At first that is everything."""

import math
from itertools import islice

from tunery.analysis.failures import causes
from tunery.analysis.ranking import best_of, front_of
from tunery.analysis.savings import savings_of
from tunery.display.budget import budget_as_json
from tunery.engine.appearance import counts_of, has_ended, reason_of, status_of
from tunery.engine.sweep_state import SweepState
from tunery.model.configs import flatten
from tunery.model.trials import ENDED, TrialState
from tunery.model.values import Json, Step
from tunery.web.page.digest import Digest
from tunery.web.page.parameters import parameters_of
from tunery.web.shelf import Shown

_HALVING = ("adaptive", "asha", "hyperband", "bohb", "wandb_hyperband")
_MOST_RUNGS = 16
_MOST_METRICS = 500
_MOST_METRICS_IN_ROW = 6
_MOST_CAUSES = 5
_MOST_EXAMPLES = 5
_LONGEST_REASON = 300


def changes_of(shown: Shown, cursor: str = "") -> dict[str, Json]:
    """`cursor` is that of the last answer. With any other, the answer has `about` and is whole."""
    digest = shown.digest
    with shown.source.reading() as sweep_state:
        is_live = shown.source.is_live
        phase = _phase(sweep_state, is_live)
        changes: dict[str, Json] = {
            "cursor": f"{digest.edition}.{phase}.{sweep_state.size}",
            "now": digest.now(sweep_state, is_live),
        }
        if cursor == changes["cursor"]:
            return changes
        edition, old_phase, version = _parsed(cursor)
        if edition != digest.edition:
            changes["about"], version = _about(shown.name, sweep_state), 0
        changed = set(digest.changed_since(version))
        if phase != old_phase:  # The status of one that hasn't ended depends on the sweep's.
            changed.update(trial.id for trial in sweep_state.trials if trial.status not in ENDED)
        return changes | {
            "state": _state(sweep_state, digest, is_live),
            "leads": [lead[1:] for lead in digest.leads if lead.version > version],
            "trials": [
                _row(sweep_state.trial(id), sweep_state, digest, is_live) for id in sorted(changed)
            ],
        }


def glance_at(shown: Shown) -> dict[str, Json]:
    """For the list of sweeps."""
    with shown.source.reading() as sweep_state:
        return {
            "about": _about(shown.name, sweep_state) | {"parameters": []},
            "state": _state(sweep_state, shown.digest, shown.source.is_live),
            "now": shown.digest.now(sweep_state, shown.source.is_live),
        }


def spelled(value: Json) -> Json:
    """JSON has no NaN or infinity, so they go as text that JavaScript's `Number` reads."""
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _parsed(cursor: str) -> tuple[str, str, int]:
    match cursor.split("."):
        case [edition, phase, version] if version.isdecimal() and len(version) < 20:
            return edition, phase, int(version)
    return "", "", 0


def _phase(sweep_state: SweepState, is_live: bool) -> str:
    if sweep_state.closed and has_ended(sweep_state):
        return sweep_state.closed.ending
    return "running" if is_live and not sweep_state.closed else "unfinished"


def _about(name: str, sweep_state: SweepState) -> dict[str, Json]:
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


def _state(sweep_state: SweepState, digest: Digest, is_live: bool) -> dict[str, Json]:
    spec, best = sweep_state.spec, best_of(sweep_state.trials, sweep_state.spec)
    front = front_of(sweep_state.trials, spec) if len(spec.objectives) > 1 else []
    savings, failures = (
        savings_of(sweep_state.trials, sweep_state.spec),
        causes(sweep_state.trials)[:_MOST_CAUSES],
    )
    return {
        "phase": _phase(sweep_state, is_live),
        "reason": reason_of(sweep_state, is_live),
        "awaited": sweep_state.awaited,
        "warnings": sweep_state.warnings[-_MOST_CAUSES:],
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
            {"reason": why[:_LONGEST_REASON], "count": len(ids), "trials": ids[:_MOST_EXAMPLES]}
            for why, ids in failures
        ],
        "metrics": list(islice(digest.metrics, _MOST_METRICS)),
        "rungs": _rungs(sweep_state, digest),
    }


def _rungs(sweep_state: SweepState, digest: Digest) -> list[Step]:
    spec = sweep_state.spec
    if spec.scheduler.name not in _HALVING or spec.clock != "step" or spec.length:
        return []
    rungs = sorted(digest.pauses - {spec.max_steps})
    return rungs if len(rungs) <= _MOST_RUNGS else []


def _row(
    trial: TrialState, sweep_state: SweepState, digest: Digest, is_live: bool
) -> dict[str, Json]:
    status, reason = status_of(trial, sweep_state, is_live)
    metrics = islice(trial.metrics.items(), _MOST_METRICS_IN_ROW)
    row = {
        "id": trial.id,
        "status": status,
        "reason": reason[:_LONGEST_REASON],
        "step": trial.step,
        **({"maxSteps": trial.max_steps} if sweep_state.spec.length else {}),
        "attempts": trial.attempts,
        "seconds": round(trial.seconds_at(sweep_state.time), 2),
        "scores": _scores(trial, sweep_state),
        "metrics": {name: spelled(value) for name, value in metrics},
        "values": flatten(trial.config, sweep_state.paths),
    }
    if status == "running":
        row["runsSince"] = trial.launched_at - trial.seconds
    elif events := digest.attempts.get(trial.id):
        row["ended"] = round(events[-1].time, 3)
    if trial.parent:
        # One that lost its parent's checkpoint started over.
        row |= {"parent": trial.parent, "start": 0 if None in trial.starts else trial.inherited}
    if isinstance(name := trial.notes.get("name"), str):
        row["name"] = name[:_LONGEST_REASON]
    return row


def _scores(trial: TrialState, sweep_state: SweepState) -> list[Json]:
    """Where a NaN is why it has no score, that is told."""
    scores = list(trial.scores)
    for place, objective in enumerate(sweep_state.spec.objectives[: len(scores)]):
        last = trial.metrics.get(objective.metric)
        if scores[place] is None and isinstance(last, float) and not math.isfinite(last):
            scores[place] = spelled(last)
    return scores
