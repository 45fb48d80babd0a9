"""What routes ask FastAPI for."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tunery.display.text import clipped, printable
from tunery.model.errors import (
    FolderError,
    InputError,
    NotLiveError,
    TuneryError,
    UnknownTrialError,
)
from tunery.web.logs import ForeignLogError
from tunery.web.registry import Shelf, Shown, UnknownSweepError
from tunery.worker.json_values import plain_text

_WHICH = "The sweep's name, from `GET /sweeps`. It is needed only where there are several."

_STATUSES = {
    ForeignLogError: 403,
    UnknownTrialError: 404,
    UnknownSweepError: 404,
    NotLiveError: 409,
    FolderError: 503,
    InputError: 422,
    TuneryError: 503,
}
_LONGEST_CAUSE = 2000


async def shelf(request: Request) -> Shelf:
    found: Shelf = request.app.state.shelf
    return found


TheShelf = Annotated[Shelf, Depends(shelf)]


def shown(shelf: TheShelf, sweep: Annotated[str | None, Query(description=_WHICH)] = None) -> Shown:
    return shelf.get(sweep)


TheSweep = Annotated[Shown, Depends(shown)]


class StrictJson(JSONResponse):
    """NaN and infinity become null."""

    def render(self, content: Any) -> bytes:
        try:
            return msgspec.json.encode(content)
        except UnicodeEncodeError:
            return msgspec.json.encode(_encodable(content))


def refusal(status: int, cause: str, headers: Mapping[str, str] | None = None) -> StrictJson:
    if len(cause) > _LONGEST_CAUSE:  # It quotes its request, and ends with the mend.
        cause = f"{cause[: _LONGEST_CAUSE // 2]}...{cause[-_LONGEST_CAUSE // 2 :]}"
    return StrictJson({"detail": cause}, status, headers)


def explain_errors(app: FastAPI) -> None:
    for kind in (TuneryError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)


async def _explain(request: Request, error: Exception) -> StrictJson:
    match error:
        case TuneryError():
            status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
            return refusal(status, str(error))
        case RequestValidationError():
            return refusal(422, " ".join(map(_fault, error.errors()[:3])))
        case HTTPException(status_code=404 | 405):
            route = f"{request.method} {request.scope['path']!r:.100}"
            cause = f"there is no {route}. /api/v1/openapi.json lists the routes."
            return refusal(error.status_code, cause, error.headers)
        case HTTPException():
            return refusal(error.status_code, error.detail, error.headers)
    cause = f"the dashboard met a {type(error).__name__}, and has printed the traceback."
    return refusal(500, cause)


def _fault(fault: Mapping[str, Any]) -> str:
    part, *key = fault["loc"]
    place = clipped(printable(".".join(map(str, key))[:200]), 80) or f"the {part}"
    own = {
        "missing": "is missing. Add it.",
        "extra_forbidden": "is not a known key. Remove it.",
        "model_attributes_type": "must be a JSON object.",
    }
    return f"{place}: {own.get(fault['type'], fault['msg'].replace('Input should', 'must') + '.')}"


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    return plain_text(value) if isinstance(value, str) else value
