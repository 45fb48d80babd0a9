"""Declares the routes that only the dashboard's page uses. They are no part of the REST API.

They use Starlette and msgspec, since loading FastAPI would hold up the first page.
"""

import inspect
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tunery.model.errors import InputError
from tunery.model.values import Json
from tunery.web import page_cells, page_data, page_trial
from tunery.web.registry import OpenSweep, SweepRegistry
from tunery.web.responses import StrictJson, explain_errors

_MAX_CURVES = 100
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Starts = Annotated[list[tuple[int, float]], msgspec.Meta(max_length=_MAX_CURVES)]


def page_app(registry: SweepRegistry, browser_key: str) -> Starlette:
    """Return the app for the page's routes. `browser_key` lets a browser's other tabs in."""
    answers = (changes, summary, analysis, timeline, matching, cells, curves, details)
    app = Starlette(
        routes=[
            Route("/page/key", lambda _: StrictJson(browser_key)),
            Route("/page/sweeps", lambda _: StrictJson(registry.names())),
            *(_route_of(answer, registry) for answer in (*answers, star, note, export)),
        ]
    )
    app.router.redirect_slashes = False
    explain_errors(app)
    return app


def _route_of(answer: Callable[..., Json], registry: SweepRegistry) -> Route:
    """Serve a function as `POST /page/NAME?sweep=…`. The body has its arguments after the sweep."""
    _, *parameters = inspect.signature(answer).parameters.values()
    fields = [(parameter.name, parameter.annotation) for parameter in parameters]
    kind = msgspec.defstruct("Arguments", fields, forbid_unknown_fields=True)

    def respond(name: str | None, body: bytes) -> Response:
        try:
            arguments = msgspec.structs.astuple(msgspec.json.decode(body or b"{}", type=kind))
        except msgspec.ValidationError as error:
            raise InputError(f"the request is not valid: {error}. Reload the page.") from None
        result = answer(registry.get(name), *arguments)
        return result if isinstance(result, Response) else StrictJson(result)

    async def endpoint(request: Request) -> Response:
        name = request.query_params.get("sweep")
        return await run_in_threadpool(respond, name, await request.body())

    return Route(f"/page/{answer.__name__}", endpoint, methods=["POST"])


def changes(sweep: OpenSweep, cursor: str) -> Json:
    return page_data.changes_of(sweep, cursor)


def summary(sweep: OpenSweep) -> Json:
    return page_data.summary_of(sweep)


def analysis(sweep: OpenSweep, name: Literal["advice", "importance", "explanation"]) -> Json:
    return sweep.analyses.get(name)


def timeline(sweep: OpenSweep, since: _Count) -> Json:
    return page_data.timeline_of(sweep, since)


def matching(sweep: OpenSweep, where: str) -> Json:
    """Return the matching `ids`, or the `mistake`, which is usual while the user still types."""
    try:
        return {"ids": page_cells.matching(sweep, where)}
    except InputError as error:
        return {"mistake": error.message}


def cells(sweep: OpenSweep, names: list[str], since: _Count) -> Json:
    return page_cells.cells_of(sweep, names, since)


def curves(sweep: OpenSweep, metric: str, starts: _Starts) -> Json:
    """Return curves of `metric`. `starts` has each trial, with the step to begin at."""
    return [page_trial.curve_in(page_trial.history(sweep, id), metric, at) for id, at in starts]


def details(sweep: OpenSweep, id: int) -> Json:
    return page_trial.details_of(sweep, id)


def star(sweep: OpenSweep, id: int, starred: bool) -> None:
    with sweep.source.reading() as sweep_state:
        page_trial.find_trial(sweep_state, id)
    sweep.annotation_folder().set_star(id, starred)


def note(sweep: OpenSweep, id: int, text: str, previous: str) -> None:
    """Replace the trial's note, unless it is no longer the `previous` one that the page showed."""
    with sweep.source.reading() as sweep_state:
        page_trial.find_trial(sweep_state, id)
    sweep.annotation_folder().set_note(id, text, previous)


def export(sweep: OpenSweep, id: int) -> Response:
    from tunery.web.page_export import export_of  # The first page need not wait for it.

    return export_of(sweep, id)
