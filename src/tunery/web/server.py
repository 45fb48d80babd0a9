"""The dashboard's server: the app and its main loop.

It runs in the process of `tunery dashboard`.
"""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import uvicorn
from fastapi import FastAPI, Security
from fastapi.security import HTTPBearer
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from tunery.model.errors import TuneryError
from tunery.version import __version__
from tunery.web import page_routes, rest_routes
from tunery.web.guard import RequestGuard
from tunery.web.listener import Listener
from tunery.web.registry import SweepRegistry
from tunery.web.responses import StrictJson, explain_errors
from tunery.web.rest_models import errors

_SHUTDOWN_GRACE = 2
"""Seconds that requests get to finish after Ctrl-C."""

_PREFIX = "/api/v1"
_API_DESCRIPTION = """Reads and steers the sweeps that `tunery dashboard` shows.

Bodies are strict JSON of up to 10 MB, nested up to 32 deep. In answers, NaN and infinity are null.
A change is on the disk when its call returns, and a call that gets a 4xx has changed nothing."""

# This only describes the token. The guard has checked it.
_BEARER = HTTPBearer(
    scheme_name="token", description="The `token` in the dashboard's URL.", auto_error=False
)


def serve(registry: SweepRegistry, listener: Listener, token: str) -> NoReturn:
    """Run the server until Ctrl-C. Raise a `TuneryError` if it stops by itself."""
    config = uvicorn.Config(
        make_app(registry, token, listener.answers_to),
        # An access log would show the token, which is in the page's URL.
        access_log=False,
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
    )
    threading.Thread(target=_preload_sweep, args=[registry], daemon=True).start()
    server, ended = uvicorn.Server(config), threading.Event()

    def run() -> None:
        try:
            server.run([listener.socket])
        finally:
            ended.set()

    # A daemon's threads are daemons too, so a request that waits for a controller can't delay exit.
    threading.Thread(target=run, daemon=True).start()
    try:
        ended.wait()
    finally:
        server.should_exit = True
        ended.wait(_SHUTDOWN_GRACE)
    raise TuneryError("the dashboard's server has stopped unexpectedly. See the traceback above.")


def _preload_sweep(registry: SweepRegistry) -> None:
    """Open the sweep while the user goes to the browser. The first request reports any error."""
    with suppress(TuneryError):
        registry.get()


def make_app(registry: SweepRegistry, token: str, answers_to: Callable[[str], bool]) -> ASGIApp:
    """Return the whole app, behind its guard. `answers_to` tells which Host headers are allowed."""
    routes = _routes(registry)
    # A browser stores this and not the token, which may be one that outlives this process.
    routes.state.browser_key = key = secrets.token_urlsafe()
    return RequestGuard(routes, _files(), [token, key], answers_to)


def _routes(registry: SweepRegistry) -> FastAPI:
    """Return the app for the REST API and the page's data."""
    app = FastAPI(
        title="Tunery",
        version=__version__,
        description=_API_DESCRIPTION,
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
    app.include_router(page_routes.router, prefix="/page", include_in_schema=False)
    return app


def _files() -> FastAPI:
    """Return the app for the page's static files."""
    app = FastAPI(openapi_url=None)
    explain_errors(app)
    app.mount("/", StaticFiles(directory=Path(__file__).parent / "page/static", html=True))
    return app
