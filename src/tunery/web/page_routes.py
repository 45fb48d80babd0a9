"""The page's own routes. They change with the page, and are no part of the API.

Each makes its own response, since FastAPI's encoder would take seconds over a large sweep.
"""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from tunery.web import page_data
from tunery.web.page_data import changes_of, glance_at
from tunery.web.routing import StrictJson, TheSweep

router = APIRouter(include_in_schema=False)

_MOST_CURVES = 100


@router.get("/changes")
def changes(sweep: TheSweep, cursor: str = "") -> Response:
    return StrictJson(changes_of(sweep, cursor))


@router.get("/glance")
def glance(sweep: TheSweep) -> Response:
    return StrictJson(glance_at(sweep))


@router.get("/findings")
def findings(sweep: TheSweep) -> Response:
    return StrictJson(sweep.digest.findings.of(sweep.source))


@router.get("/timeline")
def timeline(sweep: TheSweep, since: Annotated[int, Query(ge=0)] = 0) -> Response:
    return StrictJson(page_data.timeline_of(sweep, since))


@router.get("/trials/{id}")
def trial(sweep: TheSweep, id: int) -> Response:
    return StrictJson(page_data.trial_in_full(sweep, id, sweep.source.folder))


@router.get("/curves")
def curves(
    sweep: TheSweep,
    metric: str,
    trial: Annotated[list[int], Query(max_length=_MOST_CURVES)],
    step: Annotated[list[float], Query(max_length=_MOST_CURVES)],
) -> Response:
    """Each trial's curve, from the step that is given for it."""
    wanted = zip(trial, step, strict=False)
    return StrictJson(
        [page_data.curve_in(page_data.history(sweep, id), metric, at) for id, at in wanted]
    )
