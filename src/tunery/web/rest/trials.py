"""Reading, adding and stopping trials."""

from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query

from tunery.api.trial import read_trial, snapshot, trial_as_json
from tunery.engine.appearance import status_of
from tunery.model import layout
from tunery.model.facts import Status
from tunery.web.dependencies import TheSweep
from tunery.web.logs import read_log
from tunery.web.responses import StrictJson
from tunery.web.rest import shapes
from tunery.web.rest.inputs import NewTrial, TrialId
from tunery.web.rest.shapes import CHANGING, READING, errors

router = APIRouter(tags=["trials"])

_MOST_SCANNED = 20_000

_Cursor = Annotated[str, Query(pattern="^[0-9]{1,18}$", description="A page's `next`.")]
_Limit = Annotated[int, Query(ge=1, le=1000, description="The most trials in a page.")]
_Filter = Annotated[Status | None, Query(description="Only the trials that have it.")]
_Rank = Annotated[int, Query(ge=0, le=1_000_000, description="Of the replica.")]
_Offset = Annotated[int | None, Query(ge=0, description="In bytes. Without it, the log's tail.")]


@router.get("/trials", response_model=shapes.Trials, responses=errors(*READING))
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
        page = [trial_as_json(snapshot(t, sweep_state, source)) for t in islice(matches, limit)]
        last = page[-1]["id"] if len(page) == limit else after + len(scanned)
        has_more = last < len(sweep_state.trials)
    return StrictJson({"trials": page, "next": str(last) if has_more else None})


@router.post("/trials", status_code=201, response_model=shapes.Trial, responses=errors(*CHANGING))
def add_trial(shown: TheSweep, new: NewTrial) -> StrictJson:
    """Runs a config next, even if it has run before."""
    trial = read_trial(shown.source, shown.remote.add_trial(new.config, new.name))
    return StrictJson(trial_as_json(trial), 201)


@router.get("/trials/{id}", response_model=shapes.Trial, responses=errors(*READING))
def get_trial(shown: TheSweep, id: TrialId) -> StrictJson:
    """One trial, as it is now."""
    return StrictJson(trial_as_json(read_trial(shown.source, id)))


@router.post("/trials/{id}/stop", response_model=shapes.Trial, responses=errors(*CHANGING))
def stop_trial(shown: TheSweep, id: TrialId) -> StrictJson:
    """A running trial ends as `stopped` at its next report, or within a few seconds.

    One that has ended stays as it is.
    """
    shown.remote.stop_trial(id)
    return get_trial(shown, id)


@router.get("/trials/{id}/history", response_model=shapes.History, responses=errors(*READING))
def get_history(shown: TheSweep, id: TrialId) -> StrictJson:
    """The trial's metrics at each step."""
    return StrictJson({"history": read_trial(shown.source, id).history})


@router.get("/trials/{id}/log", response_model=shapes.Log, responses=errors(*READING))
def get_log(shown: TheSweep, id: TrialId, rank: _Rank = 0, offset: _Offset = None) -> StrictJson:
    """Up to 256 KiB of what the trial has printed. To follow it, ask again from `next`."""
    may_grow = read_trial(shown.source, id).status == "running"
    return StrictJson(read_log(shown.source, layout.log_of(id, rank), offset, may_grow)._asdict())
