"""How a sweep stands, as the CLI and the REST API give it."""

from typing import get_args

from tunery.analysis.outcomes import causes
from tunery.analysis.ranking import best_of, front_of
from tunery.api.trial import Source, snapshot, trial_as_json
from tunery.display.status import budget_as_json, waits_of, workers_of
from tunery.engine.appearance import counts_of, reason_of
from tunery.engine.sweep_state import SweepState
from tunery.model.facts import Status
from tunery.model.values import Json


def status_as_json(sweep_state: SweepState, source: Source) -> dict[str, Json]:
    trials, spec = sweep_state.trials, sweep_state.spec
    counts, best = counts_of(sweep_state, source.is_live), best_of(trials, spec)
    is_several = len(spec.objectives) > 1
    return {
        "live": source.is_live,
        "reason": reason_of(sweep_state, source.is_live),
        "counts": {name: counts[name] for name in get_args(Status)},
        "budget": budget_as_json(sweep_state, source.now),
        "best": best and trial_as_json(snapshot(best, sweep_state, source)),
        **({"pareto": [trial.id for trial in front_of(trials, spec)]} if is_several else {}),
        "failures": [cause._asdict() for cause in causes(trials)],
        **workers_as_json(sweep_state, source.is_live),
    }


def workers_as_json(sweep_state: SweepState, is_live: bool) -> dict[str, Json]:
    return {
        "workers": [each._asdict() for each in workers_of(sweep_state) if is_live],
        "waiting": [{"id": id, "reason": why} for id, why in waits_of(sweep_state) if is_live],
    }
