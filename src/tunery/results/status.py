"""A sweep's status as JSON, and the error to raise for a sweep that failed.

The command line and the REST API share the JSON. Every way to run a sweep shares the error.
"""

from dataclasses import asdict
from typing import get_args

from tunery.analysis.confirmation import confirmation_of
from tunery.analysis.outcomes import best_trial, group_failures, pareto_trials
from tunery.display.summary import budget_as_json, waits_of, workers_of
from tunery.display.text import short_path
from tunery.engine.status import counts_of, has_succeeded, reason_of
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import SweepError
from tunery.model.facts import Status
from tunery.model.units import counted
from tunery.model.values import Json
from tunery.results.trial import SweepSource, trial_as_json, trial_from_state


def status_as_json(sweep_state: SweepState, source: SweepSource) -> dict[str, Json]:
    """Return the sweep's status, as `tunery status --json` prints it."""
    trials, spec = sweep_state.trials, sweep_state.spec
    counts, best = counts_of(sweep_state, source.is_live), best_trial(trials, spec)
    has_several = len(spec.objectives) > 1
    return {
        "live": source.is_live,
        "reason": reason_of(sweep_state, source.is_live),
        "counts": {name: counts[name] for name in get_args(Status)},
        "budget": budget_as_json(sweep_state, source.now),
        "best": best and trial_as_json(trial_from_state(best, sweep_state, source)),
        "confirmation": confirmation_as_json(sweep_state),
        **({"pareto": [trial.id for trial in pareto_trials(trials, spec)]} if has_several else {}),
        "failures": [cause._asdict() for cause in group_failures(trials)],
        **workers_as_json(sweep_state, source.is_live),
    }


def confirmation_as_json(sweep_state: SweepState) -> dict[str, Json] | None:
    """Return the fields of the sweep's `Confirmation`, with the winner as its trial's id."""
    if (found := confirmation_of(sweep_state.trials, sweep_state.spec)) is None:
        return None
    return asdict(found) | {"winner": found.winner and found.winner.trial}


def workers_as_json(sweep_state: SweepState, is_live: bool) -> dict[str, Json]:
    """Return the workers and the waiting trials. Both lists are empty unless the sweep is live."""
    return {
        "workers": [worker._asdict() for worker in workers_of(sweep_state) if is_live],
        "waiting": [{"id": id, "reason": why} for id, why in waits_of(sweep_state) if is_live],
    }


def raise_if_failed(source: SweepSource) -> None:
    """Raise `SweepError` if the sweep was refused, gave up, or had failures and no success."""
    with source.reading() as sweep_state:
        if (closed := sweep_state.closed) and closed.ending == "refused":
            raise SweepError(f"{closed.reason}\n\n{closed.error}".rstrip())
        causes = group_failures(sweep_state.trials)
        is_aborted = sweep_state.closed is not None and sweep_state.closed.ending == "aborted"
        if not causes or (has_succeeded(sweep_state) and not is_aborted):
            return
        first = sweep_state.trial(min(cause.trials[0] for cause in causes))
        failed = counted(sweep_state.counts["failed"], "trial")
    lines = [f"no trial succeeded: {failed} failed. The first was trial {first.id}: {first.reason}"]
    if first.error.strip():
        lines += ["", first.error.rstrip(), ""]
    if source.folder and (log := source.folder / layout.log_of(first.id)).exists():
        lines.append(f"Its output is in {short_path(log)}.")
    raise SweepError("\n".join(lines).rstrip())
