"""The dashboard's server: the app and its main loop.

It runs in the process of `tunery dashboard`.
"""

import hmac
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tunery.model.errors import TuneryError
from tunery.web.guard import RequestGuard
from tunery.web.listener import Listener
from tunery.web.page_routes import page_app
from tunery.web.registry import SweepRegistry
from tunery.web.responses import explain_errors

_SHUTDOWN_GRACE = 2
"""Seconds that requests get to finish after Ctrl-C."""
_STATIC = Path(__file__).parent / "page/static"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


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
    key = _browser_key(token, registry.location)
    page, rest = page_app(registry, key), cache(partial(_routes, registry))

    async def routes(scope: Scope, receive: Receive, send: Send) -> None:
        app = page if scope["path"].startswith("/page/") else await run_in_threadpool(rest)
        await app(scope, receive, send)

    return RequestGuard(routes, _files(), [token, key], answers_to)


def _browser_key(token: str, location: str) -> str:
    """Return what a browser stores in place of the token.

    A fixed token may also open controllers and other dashboards. The key opens only a dashboard
    with this token on this location, and the token can't be worked out from it.
    """
    return hmac.new(token.encode(), b"browser key " + os.fsencode(location), "sha256").hexdigest()


def _routes(registry: SweepRegistry) -> ASGIApp:
    """Return the app for the REST API."""
    from tunery.web.rest_app import rest_app  # The first page need not wait for FastAPI.

    return rest_app(registry)


def _files() -> Starlette:
    """Return the app for the page's static files.

    They are served from memory. Reading each in a thread would be slow while a sweep is opened.
    """
    paths = (path for path in _STATIC.rglob("*") if path.is_file())
    files = {f"/{path.relative_to(_STATIC)}": (path.read_bytes(), path.suffix) for path in paths}
    files["/"] = files["/index.html"]

    async def file(request: Request) -> Response:
        if (found := files.get(request.scope["path"])) is None:
            raise HTTPException(404)
        return Response(found[0], media_type=_MEDIA_TYPES.get(found[1], "text/plain"))

    app = Starlette(routes=[Route("/{path:path}", file)])
    explain_errors(app)
    return app
