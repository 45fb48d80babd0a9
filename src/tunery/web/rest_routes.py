"""A sweep as a whole."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query

from tunery.engine.status import has_ended, reason_of, status_of
from tunery.model import layout
from tunery.model.errors import NotLiveError
from tunery.model.facts import Status
from tunery.model.spec import Spec
from tunery.model.values import Json
from tunery.results.status import status_as_json, workers_as_json
from tunery.results.trial import read_trial, trial_as_json, trial_from_state
from tunery.web import rest_models
from tunery.web.guard import StrictJson, TheRegistry, TheSweep
from tunery.web.logs import read_log
from tunery.web.registry import OpenSweep
from tunery.web.rest_models import (
    CHANGING,
    READING,
    Asker,
    Changes,
    Mishap,
    NewTrial,
    Report,
    Result,
    TrialId,
    errors,
)

sweep_router = APIRouter(tags=["sweep"])

trial_router = APIRouter(tags=["trials"])

_MOST_SCANNED = 20_000

_Cursor = Annotated[str, Query(pattern="^[0-9]{1,18}$", description="A page's `next`.")]
_Limit = Annotated[int, Query(ge=1, le=1000, description="The most trials in a page.")]
_Filter = Annotated[Status | None, Query(description="Only the trials that have it.")]
_Rank = Annotated[int, Query(ge=0, le=1_000_000, description="Of the replica.")]
_Offset = Annotated[int | None, Query(ge=0, description="In bytes. Without it, the log's tail.")]

ask_tell_router = APIRouter(tags=["ask and tell"], responses=errors(*CHANGING))


@sweep_router.get("/sweeps", response_model=rest_models.Sweeps)
def get_sweeps(registry: TheRegistry) -> StrictJson:
    """The sweeps that this dashboard shows now."""
    return StrictJson({"sweeps": [{"name": name} for name in registry.names()]})


@sweep_router.get("/sweep", response_model=rest_models.Sweep, responses=errors(*READING))
def get_sweep(shown: TheSweep) -> StrictJson:
    """What `tunery status --json` gives, with the sweep's name and settings."""
    with shown.source.reading() as sweep_state:
        status, settings = status_as_json(sweep_state, shown.source), _settings(sweep_state.spec)
    return StrictJson({"name": shown.name, **status, "settings": settings})


@sweep_router.patch("/sweep", response_model=rest_models.Sweep, responses=errors(*CHANGING))
def update_sweep(shown: TheSweep, changes: Changes) -> StrictJson:
    """Raises the budget, or changes how many trials run at once."""
    shown.remote.update(changes.trials, changes.workers)
    return get_sweep(shown)


@sweep_router.post("/sweep/stop", response_model=rest_models.Sweep, responses=errors(*CHANGING))
def stop_sweep(shown: TheSweep) -> StrictJson:
    """Starts nothing more. The sweep stays `live` until its running trials have saved."""
    shown.remote.stop()
    return get_sweep(shown)


@sweep_router.get("/workers", response_model=rest_models.Workers, responses=errors(*READING))
def get_workers(shown: TheSweep) -> StrictJson:
    """What each worker has free and is running, and why trials wait."""
    with shown.source.reading() as sweep_state:
        return StrictJson(workers_as_json(sweep_state, shown.source.is_live))


def _settings(spec: Spec) -> dict[str, Json]:
    return {
        "target": spec.target.name,
        "space": spec.space,
        "constraints": spec.constraints,
        "objectives": spec.objectives,
        "score": spec.score,
        "search": spec.search.name,
        "scheduler": spec.scheduler.name,
        "executor": spec.executor,
        "trials": spec.trials,
        "workers": spec.workers,
        "max_steps": spec.max_steps_as_given,
        "min_steps": spec.min_steps,
        "seed": spec.seed,
    }


@trial_router.get("/trials", response_model=rest_models.Trials, responses=errors(*READING))
def get_trials(
    shown: TheSweep, cursor: _Cursor = "0", limit: _Limit = 100, status: _Filter = None
) -> StrictJson:
    """A page of trials, by id. Under a `status`, a page may be short or empty and not the last."""
    source, after = shown.source, int(cursor)
    with source.reading() as sweep_state:
        scanned = sweep_state.trials[after : after + (_MOST_SCANNED if status else limit)]
        matches = (
            t for t in scanned if status in (None, status_of(t, sweep_state, source.is_live)[0])
        )
        page = [
            trial_as_json(trial_from_state(t, sweep_state, source)) for t in islice(matches, limit)
        ]
        last = page[-1]["id"] if len(page) == limit else after + len(scanned)
        has_more = last < len(sweep_state.trials)
    return StrictJson({"trials": page, "next": str(last) if has_more else None})


@trial_router.post(
    "/trials", status_code=201, response_model=rest_models.Trial, responses=errors(*CHANGING)
)
def add_trial(shown: TheSweep, new: NewTrial) -> StrictJson:
    """Runs a config next, even if it has run before."""
    trial = read_trial(shown.source, shown.remote.add_trial(new.config, new.name))
    return StrictJson(trial_as_json(trial), 201)


@trial_router.get("/trials/{id}", response_model=rest_models.Trial, responses=errors(*READING))
def get_trial(shown: TheSweep, id: TrialId) -> StrictJson:
    """One trial, as it is now."""
    return StrictJson(trial_as_json(read_trial(shown.source, id)))


@trial_router.post(
    "/trials/{id}/stop", response_model=rest_models.Trial, responses=errors(*CHANGING)
)
def stop_trial(shown: TheSweep, id: TrialId) -> StrictJson:
    """A running trial ends as `stopped` at its next report, or within a few seconds.

    One that has ended stays as it is.
    """
    shown.remote.stop_trial(id)
    return get_trial(shown, id)


@trial_router.get(
    "/trials/{id}/history", response_model=rest_models.History, responses=errors(*READING)
)
def get_history(shown: TheSweep, id: TrialId) -> StrictJson:
    """The trial's metrics at each step."""
    return StrictJson({"history": read_trial(shown.source, id).history})


@trial_router.get("/trials/{id}/log", response_model=rest_models.Log, responses=errors(*READING))
def get_log(shown: TheSweep, id: TrialId, rank: _Rank = 0, offset: _Offset = None) -> StrictJson:
    """Up to 256 KiB of what the trial has printed. To follow it, ask again from `next`."""
    may_grow = read_trial(shown.source, id).status == "running"
    return StrictJson(read_log(shown.source, layout.log_of(id, rank), offset, may_grow)._asdict())


@ask_tell_router.post("/ask", response_model=rest_models.Asked)
def ask(shown: TheSweep, asker: Asker | None = None) -> StrictJson:
    """Hands out a trial to run. There is none while all are out, or once the sweep has ended."""
    trial = None
    with _harmless_after_the_end(shown):
        if trial_id := shown.remote.ask(asker.tuner_id if asker else None):
            trial = trial_as_json(read_trial(shown.source, trial_id))
    with shown.source.reading() as sweep_state:
        return StrictJson({"trial": trial, "reason": reason_of(sweep_state, shown.source.is_live)})


@ask_tell_router.post("/trials/{id}/report", response_model=rest_models.Verdict)
def report(shown: TheSweep, id: TrialId, report: Report) -> StrictJson:
    """Records a step, and says whether to go on."""
    go_on = False
    with _harmless_after_the_end(shown, id):
        go_on = shown.remote.report(id, _with_nan(report.metrics, shown), report.step)
    return StrictJson({"go_on": go_on})


@ask_tell_router.post("/trials/{id}/tell", response_model=rest_models.Trial)
def tell(shown: TheSweep, id: TrialId, result: Result | None = None) -> StrictJson:
    """Completes a trial. For one that a report has ended, this does nothing."""
    with _harmless_after_the_end(shown, id):
        shown.remote.tell(id, _with_nan(result.metrics, shown) if result else None)
    return get_trial(shown, id)


@ask_tell_router.post("/trials/{id}/fail", response_model=rest_models.Trial)
def fail(shown: TheSweep, id: TrialId, mishap: Mishap) -> StrictJson:
    """Ends a trial as failed. While it has `retries` left, it is handed out again."""
    with _harmless_after_the_end(shown, id):
        shown.remote.fail(id, mishap.reason)
    return get_trial(shown, id)


@contextmanager
def _harmless_after_the_end(shown: OpenSweep, trial_id: int | None = None) -> Iterator[None]:
    """An Oracle leaves with its last trial, but a loop asks once more, or tells a stopped trial."""
    try:
        yield
    except NotLiveError:
        with shown.source.reading() as sweep_state:
            is_over = sweep_state.spec.target.is_outside and has_ended(sweep_state)
            if not is_over or (trial_id and sweep_state.trial(trial_id).status != "stopped"):
                raise


def _with_nan(metrics: Json, shown: OpenSweep) -> Json:
    """JSON has no NaN, so an objective that is null stands for it."""
    if isinstance(metrics, list):
        return [math.nan if value is None else value for value in metrics]
    if not isinstance(metrics, dict):
        return metrics
    with shown.source.reading() as sweep_state:
        names = [objective.metric for objective in sweep_state.spec.objectives]
    return metrics | {name: math.nan for name in names if metrics.get(name, 0) is None}
