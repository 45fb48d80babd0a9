"""The checks that a request must pass before it reaches a route: its sender, token and body.

It runs in the process of `tunery dashboard`, and also adds the security headers to each response.
"""

import asyncio
import hmac
from collections.abc import Callable
from contextlib import suppress

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunery.formats.errors import MAX_BYTES, MAX_DEPTH, MAX_MEGABYTES
from tunery.web.responses import error_response

_PRIVATE_PREFIXES = ("api", "page")
"""The first path segments that need the token."""
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_DISCARD_TIMEOUT = 5.0
"""The most seconds to spend on discarding the body of a refused request."""


class RequestGuard:
    """ASGI middleware that checks each request's sender, token and body.

    Args:
        routes: The app for the API and the page's data. Only a request with the token reaches it.
        files: The app for the static files, which needs no token.
        tokens: The bearer tokens that are accepted.
        answers_to: Tells whether a Host header is allowed.
    """

    def __init__(
        self, routes: ASGIApp, files: ASGIApp, tokens: list[str], answers_to: Callable[[str], bool]
    ) -> None:
        self._routes = routes
        self._files = files
        self._tokens = [token.encode() for token in tokens]
        self._is_allowed_host = answers_to

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_body, send, app = _RequestBody(receive), _with_headers(send), self._files
        request = Request(scope, request_body.receive)
        try:
            self._check_sender(request.headers)
            if scope["path"].removeprefix("/").partition("/")[0] in _PRIVATE_PREFIXES:
                self._check_token(request.headers)
                app, receive = self._routes, _replaying(await checked_body(request), receive)
        except HTTPException as error:
            await _refuse(
                error_response(error.status_code, error.detail, error.headers), request_body, send
            )
        except ClientDisconnect:
            pass
        else:
            await app(scope, receive, send)

    def _check_sender(self, headers: Headers) -> None:
        """Refuse a request with a foreign Host or Origin.

        Another site can point its own name at this machine (DNS rebinding), or make a browser send
        a request to the dashboard's address.
        """
        host = headers.get("host", "").lower()
        if not self._is_allowed_host(host):
            fix = "Use the URL that it printed, or a tunnel to that."
            raise HTTPException(403, f"the dashboard doesn't answer to Host {host!r:.80}. {fix}")
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise HTTPException(403, f"a page from Origin {origin!r:.80} may not call this.")

    def _check_token(self, headers: Headers) -> None:
        """Refuse a request that lacks the right bearer token."""
        scheme, _, given = headers.get("authorization", "").partition(" ")
        sent = given.strip().encode("latin-1")
        is_right = any(hmac.compare_digest(sent, token) for token in self._tokens)
        if scheme.lower() != "bearer" or not is_right:
            raise HTTPException(
                401,
                "the token is missing or wrong. Send `Authorization: Bearer TOKEN`, with the one "
                "in the URL that `tunery dashboard` printed.",
                {"WWW-Authenticate": "Bearer"},
            )


class _RequestBody:
    """Tracks whether a request's body is still arriving."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._has_more = True

    async def receive(self) -> Message:
        message = await self._receive()
        self._has_more = message.get("more_body", False)
        return message

    async def discard(self) -> None:
        """Read and drop the rest of the body, for `_DISCARD_TIMEOUT` seconds at most."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_TIMEOUT):
                while self._has_more:
                    await self.receive()


def _with_headers(send: Send) -> Send:
    """Wrap `send` so that every response gets the security headers."""

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(_SECURITY_HEADERS)
        await send(message)

    return sending


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Wrap `receive` so that the app gets the body that the guard has already read."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receiving() -> Message:
        return unread.pop() if unread else await receive()

    return receiving


async def _refuse(response: Response, request_body: _RequestBody, send: Send) -> None:
    """Send an error response at once, but finish it only after discarding the request's body.

    Otherwise, a client that is still sending would see a connection reset.
    """
    start = {"status": response.status_code, "headers": response.raw_headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    await request_body.discard()
    await send({"type": "http.response.body"})


async def checked_body(request: Request) -> bytes:
    """Read a request's body. Raise `HTTPException` if it is too large or is not strict JSON."""
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    if body:
        kind = request.headers.get("content-type", "").partition(";")[0]
        if kind.strip().lower() != "application/json":
            raise HTTPException(
                415, "the body must be JSON. Send `Content-Type: application/json`."
            )
        await run_in_threadpool(_check_json, body)
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        cause = f"the body is larger than the limit of {MAX_MEGABYTES} MB. Keep data in files."
        raise HTTPException(413, cause)


def _check_json(body: bytearray) -> None:
    """Refuse invalid or too deeply nested JSON.

    Unlike FastAPI's parser, this also refuses NaN and lone surrogates.
    """
    try:
        is_too_deep = _is_too_deep(msgspec.json.decode(body))
    except RecursionError:
        is_too_deep = True
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HTTPException(422, f"the body is not strict JSON in UTF-8: {error}.") from None
    if is_too_deep:
        cause = f"the nesting is deeper than the limit of {MAX_DEPTH}. Flatten it."
        raise HTTPException(422, cause)


def _is_too_deep(value: object) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for group in groups for item in group if isinstance(item, (dict, list))]
    return bool(level)
