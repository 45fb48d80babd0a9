"""Finds what differs between trials, or between sweeps, for `tunery compare`."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from tunery.analysis.outcomes import best_trial
from tunery.engine.status import counts_of, state_of, status_of
from tunery.engine.sweep_state import SweepState
from tunery.model.spec import Algorithm, aim_of
from tunery.model.trials import TrialState
from tunery.model.values import Json, config_key, copied, flatten
from tunery.results.trial import confirmed_as_json

Sections = dict[str, dict[str, Json]]
"""What there is to compare about one trial or sweep: values by section and by name."""

_NOT_OPTIONS = (
    *("target", "space", "paths", "objectives", "expected", "has_baseline", "earlier_trust"),
    *("length", "learns_length", "storage", "omits_space", "literals"),
)


@dataclass(frozen=True)
class Difference:
    """One value that is not the same in all items."""

    section: str
    name: str
    values: dict[str, Json]
    """The value by the item's label. An item that has no such value is left out."""


@dataclass(frozen=True)
class Comparison:
    """What differs between some items, and how many values they share in each section."""

    items: list[str]
    differences: list[Difference]
    same: dict[str, int]


def compare(items: Mapping[str, Sections]) -> Comparison:
    """Compare items by label. Each comes from `describe_trial`, or each from `describe_sweep`."""
    differences, same = [], {}
    for section in dict.fromkeys(name for sections in items.values() for name in sections):
        own = {label: sections.get(section, {}) for label, sections in items.items()}
        same[section] = 0
        for name in dict.fromkeys(name for values in own.values() for name in values):
            values = {label: each[name] for label, each in own.items() if name in each}
            keys = {config_key(value) if value == value else "NaN" for value in values.values()}
            if len(values) < len(items) or len(keys) > 1:
                differences.append(Difference(section, name, values))
            else:
                same[section] += 1
    return Comparison(list(items), differences, same)


def describe_trial(trial: TrialState, sweep_state: SweepState, is_live: bool) -> Sections:
    """Return what there is to compare about a trial. Call it within the source's `reading()`."""
    return {
        "result": {
            "status": status_of(trial, sweep_state, is_live)[0],
            **_scores(trial, sweep_state),
            "step": trial.step,
            "seconds": round(trial.seconds_at(sweep_state.time), 3),
        },
        "config": _config(trial, sweep_state),
        "metrics": copied(trial.metrics),
        "notes": copied(trial.notes),
        "run": {
            "target": sweep_state.spec.target.name,
            "code": trial.code,
            "seed": trial.seed,
            "attempts": trial.attempts,
            "parent": trial.parent,
            "origin": trial.origin,
        },
    }


def describe_sweep(sweep_state: SweepState, is_live: bool) -> Sections:
    """Return what there is to compare about a sweep. Call it within the source's `reading()`."""
    spec, trials = sweep_state.spec, sweep_state.trials
    best, counts = best_trial(trials, spec), counts_of(sweep_state, is_live)
    options = {
        name: str(value) if isinstance(value, Algorithm) else msgspec.to_builtins(value)
        for name, value in msgspec.structs.asdict(spec).items()
        if name not in _NOT_OPTIONS
    }
    objective = aim_of(spec.objectives) if spec.objectives else None
    options |= {"objective": objective, "max_steps": spec.max_steps_as_given}
    recipe = spec.target.recipe
    return {
        "best": {"trial": best.id, **_scores(best, sweep_state), "step": best.step} if best else {},
        "best config": _config(best, sweep_state) if best else {},
        "space": _parameters(spec.space),
        "options": options,
        "code": {
            "target": spec.target.name,
            "code": spec.target.code,
            **((recipe and recipe.command) or {}),
        },
        "compute": {
            "state": state_of(sweep_state, is_live),
            "trials": len(trials),
            **{status: counts[status] for status in ("completed", "stopped", "failed")},
            "steps": sum(trial.step - min(trial.inherited, trial.step) for trial in trials),
            "trainings": round(sweep_state.spending.trainings, 3),
            "seconds": round(sweep_state.time, 3),
        },
    }


def _scores(trial: TrialState, sweep_state: SweepState) -> dict[str, Json]:
    """Return the scores by metric, so that sweeps with other objectives don't share a row."""
    names = [objective.metric for objective in sweep_state.spec.objectives]
    scores = {f"score ({name})": score for name, score in zip(names, trial.scores, strict=False)}
    confirmed = confirmed_as_json(sweep_state.trial(trial.id), sweep_state)
    if not confirmed:
        return scores
    # The config may have been confirmed at another length than this trial's.
    steps = confirmed["max_steps"]
    length = f" at {steps} steps" if steps and steps != trial.max_steps else ""
    return scores | {f"confirmed score{length}": confirmed["score"]}


def _config(trial: TrialState, sweep_state: SweepState) -> dict[str, Json]:
    config: dict[str, Json] = copied(flatten(trial.config, sweep_state.paths))
    return config


def _parameters(space: Mapping[str, Json], prefix: str = "") -> dict[str, Json]:
    """Return each parameter's notation by its dotted name. A group's condition has its own."""
    found: dict[str, Json] = {}
    for name, entry in space.items():
        if isinstance(entry, dict) and "group" in entry:
            found |= _parameters(entry["group"], f"{prefix}{name}.")
            found |= {f"{prefix}{name}": {"when": entry["when"]}} if "when" in entry else {}
        else:
            found[f"{prefix}{name}"] = entry
    return found
