"""The dashboard's server: the app, the page's own routes, and running it.

Each makes its own response, since FastAPI's encoder would take seconds over a large sweep.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

import uvicorn
from fastapi import APIRouter, FastAPI, Query, Response, Security
from fastapi.security import HTTPBearer
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from tunery.model.errors import TuneryError
from tunery.version import __version__
from tunery.web import page_data, rest_routes
from tunery.web.guard import RequestGuard, StrictJson, TheSweep, explain_errors
from tunery.web.listener import Listener
from tunery.web.page_data import changes_of, overview_of
from tunery.web.registry import SweepRegistry
from tunery.web.rest_models import errors

page_router = APIRouter(include_in_schema=False)
_MOST_CURVES = 100

_LAST_ANSWERS = 2
"""Seconds that requests get to finish after Ctrl-C."""

_PREFIX = "/api/v1"
_ABOUT = """Reads and steers the sweeps that `tunery dashboard` shows.

Bodies are strict JSON of up to 10 MB, nested up to 32 deep. In answers, NaN and infinity are null.
A change is on the disk when its call returns, and a call that gets a 4xx has changed nothing."""

# This only describes the token. The guard has checked it.
_BEARER = HTTPBearer(
    scheme_name="token", description="The `token` in the dashboard's URL.", auto_error=False
)


@page_router.get("/changes")
def changes(sweep: TheSweep, cursor: str = "") -> Response:
    return StrictJson(changes_of(sweep, cursor))


@page_router.get("/glance")
def glance(sweep: TheSweep) -> Response:
    return StrictJson(overview_of(sweep))


@page_router.get("/findings")
def findings(sweep: TheSweep) -> Response:
    return StrictJson(sweep.digest.findings.of(sweep.source))


@page_router.get("/timeline")
def timeline(sweep: TheSweep, since: Annotated[int, Query(ge=0)] = 0) -> Response:
    return StrictJson(page_data.timeline_of(sweep, since))


@page_router.get("/trials/{id}")
def trial(sweep: TheSweep, id: int) -> Response:
    return StrictJson(page_data.trial_in_full(sweep, id, sweep.source.folder))


@page_router.get("/curves")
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


def serve(registry: SweepRegistry, listener: Listener, token: str) -> NoReturn:
    config = uvicorn.Config(
        make_app(registry, token, listener.answers_to),
        # The page's address holds the token.
        access_log=False,
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
    )
    threading.Thread(target=_open_ahead, args=[registry], daemon=True).start()
    server, ended = uvicorn.Server(config), threading.Event()

    def run() -> None:
        try:
            server.run([listener.socket])
        finally:
            ended.set()

    # The threads that it starts are daemons too, so one that awaits a controller can't hold us up.
    threading.Thread(target=run, daemon=True).start()
    try:
        ended.wait()
    finally:
        server.should_exit = True
        ended.wait(_LAST_ANSWERS)
    raise TuneryError("the dashboard could not go on. See the traceback above.")


def _open_ahead(registry: SweepRegistry) -> None:
    """While the user goes to the browser. Whatever is wrong, the first request will hear of it."""
    with suppress(TuneryError):
        registry.get()


def make_app(registry: SweepRegistry, token: str, answers_to: Callable[[str], bool]) -> ASGIApp:
    return RequestGuard(_routes(registry), _files(), token, answers_to)


def _routes(registry: SweepRegistry) -> FastAPI:
    app = FastAPI(
        title="Tunery",
        version=__version__,
        description=_ABOUT,
        openapi_url=f"{_PREFIX}/openapi.json",
        # These pages would load their scripts from another site.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=StrictJson,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.registry = registry
    explain_errors(app)
    for router in (rest_routes.sweep_router, rest_routes.trial_router, rest_routes.ask_tell_router):
        app.include_router(
            router, prefix=_PREFIX, dependencies=[Security(_BEARER)], responses=errors(401, 403)
        )
    app.include_router(page_router, prefix="/page", include_in_schema=False)
    return app


def _files() -> FastAPI:
    app = FastAPI(openapi_url=None)
    explain_errors(app)
    app.mount("/", StaticFiles(directory=Path(__file__).parent / "page/static", html=True))
    return app
