"""The routes of the REST API: for the sweep, for its trials, and for ask and tell.

They run in the process of `tunery dashboard`. They read the record, and pass changes on to the
sweep's controller. Their docstrings are published in the OpenAPI schema.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from tunery.engine.status import has_ended, reason_of, status_of
from tunery.model import layout
from tunery.model.errors import NotLiveError
from tunery.model.facts import Status
from tunery.model.spec import Spec
from tunery.model.values import Json
from tunery.results.status import status_as_json, workers_as_json
from tunery.results.trial import read_trial, trial_as_json, trial_from_state
from tunery.space.limited_edits import check_edit_by_token
from tunery.web import rest_models
from tunery.web.logs import read_log
from tunery.web.registry import OpenSweep, SweepRegistry
from tunery.web.responses import StrictJson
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

_SWEEP_DESCRIPTION = (
    "The sweep's name, from `GET /sweeps`. It is needed only where there are several."
)


async def registry(request: Request) -> SweepRegistry:
    """Return the app's `SweepRegistry`. This is a FastAPI dependency."""
    found: SweepRegistry = request.app.state.registry
    return found


TheRegistry = Annotated[SweepRegistry, Depends(registry)]


def requested_sweep(
    registry: TheRegistry,
    sweep: Annotated[str | None, Query(description=_SWEEP_DESCRIPTION)] = None,
) -> OpenSweep:
    """Return the sweep that the request names, or the only sweep if it names none."""
    return registry.get(sweep)


TheSweep = Annotated[OpenSweep, Depends(requested_sweep)]


sweep_router = APIRouter(tags=["sweep"])

trial_router = APIRouter(tags=["trials"])

_MAX_SCANNED = 20_000
"""The most trials that one request examines when it filters by status."""

_Cursor = Annotated[str, Query(pattern="^[0-9]{1,18}$", description="A page's `next`.")]
_Limit = Annotated[int, Query(ge=1, le=1000, description="The most trials in a page.")]
_Filter = Annotated[Status | None, Query(description="List only the trials with this status.")]
_Rank = Annotated[int, Query(ge=0, le=1_000_000, description="The replica's rank.")]
_Offset = Annotated[int | None, Query(ge=0, description="In bytes. Without it, the log's tail.")]

ask_tell_router = APIRouter(tags=["ask and tell"], responses=errors(*CHANGING))


@sweep_router.get("/sweeps", response_model=rest_models.Sweeps)
def get_sweeps(registry: TheRegistry) -> StrictJson:
    """List the sweeps that this dashboard shows now."""
    return StrictJson({"sweeps": [{"name": name} for name in registry.names()]})


@sweep_router.get("/sweep", response_model=rest_models.Sweep, responses=errors(*READING))
def get_sweep(sweep: TheSweep) -> StrictJson:
    """Return what `tunery status --json` prints, with the sweep's name and settings."""
    with sweep.source.reading() as sweep_state:
        status, settings = status_as_json(sweep_state, sweep.source), _settings(sweep_state.spec)
    return StrictJson({"name": sweep.name, **status, "settings": settings})


@sweep_router.patch("/sweep", response_model=rest_models.Sweep, responses=errors(*CHANGING))
def update_sweep(sweep: TheSweep, changes: Changes) -> StrictJson:
    """Raise the budget, change how many trials run at once, or edit the space."""
    if changes.space is not None:
        with sweep.source.reading() as sweep_state:
            check_edit_by_token(sweep_state.spec, changes.space)
    sweep.remote.update(changes.trials, changes.workers, changes.space)
    return get_sweep(sweep)


@sweep_router.post("/sweep/stop", response_model=rest_models.Sweep, responses=errors(*CHANGING))
def stop_sweep(sweep: TheSweep) -> StrictJson:
    """Stop the sweep. It starts nothing more, but stays `live` until its trials have saved."""
    sweep.remote.stop()
    return get_sweep(sweep)


@sweep_router.get("/workers", response_model=rest_models.Workers, responses=errors(*READING))
def get_workers(sweep: TheSweep) -> StrictJson:
    """List what each worker has free and is running, and why trials are waiting."""
    with sweep.source.reading() as sweep_state:
        return StrictJson(workers_as_json(sweep_state, sweep.source.is_live))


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
    sweep: TheSweep, cursor: _Cursor = "0", limit: _Limit = 100, status: _Filter = None
) -> StrictJson:
    """Return a page of trials, ordered by id.

    With a `status`, a page may be short or empty even if it is not the last.
    """
    source, after = sweep.source, int(cursor)
    with source.reading() as sweep_state:
        scanned = sweep_state.trials[after : after + (_MAX_SCANNED if status else limit)]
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
def add_trial(sweep: TheSweep, new: NewTrial) -> StrictJson:
    """Add a trial that runs this config next, even if the config has run before."""
    trial = read_trial(sweep.source, sweep.remote.add_trial(new.config, new.name))
    return StrictJson(trial_as_json(trial), 201)


@trial_router.get("/trials/{id}", response_model=rest_models.Trial, responses=errors(*READING))
def get_trial(sweep: TheSweep, id: TrialId) -> StrictJson:
    """Return one trial's current state."""
    return StrictJson(trial_as_json(read_trial(sweep.source, id)))


@trial_router.post(
    "/trials/{id}/stop", response_model=rest_models.Trial, responses=errors(*CHANGING)
)
def stop_trial(sweep: TheSweep, id: TrialId) -> StrictJson:
    """Stop a trial. A running trial ends as `stopped` at its next report, or within a few seconds.

    A trial that has already ended is left as it is.
    """
    sweep.remote.stop_trial(id)
    return get_trial(sweep, id)


@trial_router.get(
    "/trials/{id}/history", response_model=rest_models.History, responses=errors(*READING)
)
def get_history(sweep: TheSweep, id: TrialId) -> StrictJson:
    """Return the trial's metrics at each step."""
    return StrictJson({"history": read_trial(sweep.source, id).history})


@trial_router.get("/trials/{id}/log", response_model=rest_models.Log, responses=errors(*READING))
def get_log(sweep: TheSweep, id: TrialId, rank: _Rank = 0, offset: _Offset = None) -> StrictJson:
    """Return up to 256 KiB of the trial's log. To follow the log, ask again from `next`."""
    may_grow = read_trial(sweep.source, id).status == "running"
    return StrictJson(read_log(sweep.source, layout.log_of(id, rank), offset, may_grow)._asdict())


@ask_tell_router.post("/ask", response_model=rest_models.Asked)
def ask(sweep: TheSweep, asker: Asker | None = None) -> StrictJson:
    """Hand out a trial to run. It is null while all are taken, or once the sweep has ended."""
    trial = None
    with _ignore_if_ended(sweep):
        if trial_id := sweep.remote.ask(asker.tuner_id if asker else None):
            trial = trial_as_json(read_trial(sweep.source, trial_id))
    with sweep.source.reading() as sweep_state:
        return StrictJson({"trial": trial, "reason": reason_of(sweep_state, sweep.source.is_live)})


@ask_tell_router.post("/trials/{id}/report", response_model=rest_models.Verdict)
def report(sweep: TheSweep, id: TrialId, report: Report) -> StrictJson:
    """Record a step, and return whether the trial should go on."""
    go_on = False
    with _ignore_if_ended(sweep, id):
        go_on = sweep.remote.report(id, _with_nan(report.metrics, sweep), report.step)
    return StrictJson({"go_on": go_on})


@ask_tell_router.post("/trials/{id}/tell", response_model=rest_models.Trial)
def tell(sweep: TheSweep, id: TrialId, result: Result | None = None) -> StrictJson:
    """Complete a trial. This does nothing if a report has already ended the trial."""
    with _ignore_if_ended(sweep, id):
        sweep.remote.tell(id, _with_nan(result.metrics, sweep) if result else None)
    return get_trial(sweep, id)


@ask_tell_router.post("/trials/{id}/fail", response_model=rest_models.Trial)
def fail(sweep: TheSweep, id: TrialId, mishap: Mishap) -> StrictJson:
    """End a trial as failed. If it has `retries` left, it is handed out again."""
    with _ignore_if_ended(sweep, id):
        sweep.remote.fail(id, mishap.reason)
    return get_trial(sweep, id)


@contextmanager
def _ignore_if_ended(sweep: OpenSweep, trial_id: int | None = None) -> Iterator[None]:
    """Ignore `NotLiveError` for the calls that a client normally makes after the sweep's end.

    An Oracle exits when its last trial ends. But a client's loop then asks once more, or tells the
    result of a stopped trial. `trial_id` is None for an ask.
    """
    try:
        yield
    except NotLiveError:
        with sweep.source.reading() as sweep_state:
            is_over = sweep_state.spec.target.is_outside and has_ended(sweep_state)
            if not is_over or (trial_id and sweep_state.trial(trial_id).status != "stopped"):
                raise


def _with_nan(metrics: Json, sweep: OpenSweep) -> Json:
    """Replace each null objective with NaN, which JSON can't express."""
    if isinstance(metrics, list):
        return [math.nan if value is None else value for value in metrics]
    if not isinstance(metrics, dict):
        return metrics
    with sweep.source.reading() as sweep_state:
        names = [objective.metric for objective in sweep_state.spec.objectives]
    return metrics | {name: math.nan for name in names if metrics.get(name, 0) is None}
