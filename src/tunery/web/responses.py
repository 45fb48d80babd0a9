"""Builds the dashboard's responses: strict JSON, with one form for every error.

It runs in the process of `tunery dashboard`.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from tunery.model.errors import (
    FolderError,
    InputError,
    NotLiveError,
    TuneryError,
    UnknownTrialError,
)
from tunery.results.annotations import NoteConflictError
from tunery.web.logs import ForeignFileError
from tunery.web.registry import UnknownSweepError
from tunery.worker.link import plain_text

_STATUSES = {
    ForeignFileError: 403,
    UnknownTrialError: 404,
    UnknownSweepError: 404,
    NotLiveError: 409,
    NoteConflictError: 409,
    FolderError: 503,
    InputError: 422,
    TuneryError: 503,
}
"""The HTTP status for each error. The first match is used, so subclasses come first."""
_MAX_CAUSE_LENGTH = 2000


class StrictJson(JSONResponse):
    """A response in strict JSON. NaN and infinity become null."""

    def render(self, content: Any) -> bytes:
        try:
            return msgspec.json.encode(content)
        except UnicodeEncodeError:
            return msgspec.json.encode(_encodable(content))


def error_response(status: int, cause: str, headers: Mapping[str, str] | None = None) -> StrictJson:
    """Return a JSON error whose `detail` is `cause`. The middle of a very long cause is cut."""
    if len(cause) > _MAX_CAUSE_LENGTH:
        # A cause may quote the request. Its end says how to fix the error, so keep that.
        cause = f"{cause[: _MAX_CAUSE_LENGTH // 2]}...{cause[-_MAX_CAUSE_LENGTH // 2 :]}"
    return StrictJson({"detail": cause}, status, headers)


def explain_errors(app: Starlette) -> None:
    """Make the app answer every error with an `error_response`."""
    for kind in (TuneryError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)


async def _explain(request: Request, error: Exception) -> StrictJson:
    """Turn an exception into an error response with a suitable status."""
    match error:
        case TuneryError():
            status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
            return error_response(status, str(error))
        case HTTPException(status_code=404 | 405):
            route = f"{request.method} {request.scope['path']!r:.100}"
            cause = f"there is no {route}. /api/v1/openapi.json lists the routes."
            return error_response(error.status_code, cause, error.headers)
        case HTTPException():
            return error_response(error.status_code, error.detail, error.headers)
    cause = f"the dashboard failed with {type(error).__name__}. It has printed the traceback."
    return error_response(500, cause)


def _encodable(value: Any) -> Any:
    """Return a copy of `value` in which every string can be encoded as UTF-8."""
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    return plain_text(value) if isinstance(value, str) else value
