"""Builds the app that serves the REST API and its OpenAPI schema."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Security
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer

from tunery.display.text import clipped, printable
from tunery.version import __version__
from tunery.web import rest_routes
from tunery.web.registry import SweepRegistry
from tunery.web.responses import StrictJson, error_response, explain_errors
from tunery.web.rest_models import errors

_PREFIX = "/api/v1"
_API_DESCRIPTION = """Reads and steers the sweeps that `tunery dashboard` shows.

Bodies are strict JSON of up to 10 MB, nested up to 32 deep. In answers, NaN and infinity are null.
A change is on the disk when its call returns, and a call that gets a 4xx has changed nothing."""

# This only describes the token. The guard has checked it.
_BEARER = HTTPBearer(
    scheme_name="token", description="The `token` in the dashboard's URL.", auto_error=False
)


def rest_app(registry: SweepRegistry) -> FastAPI:
    """Return the app for the REST API."""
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
    app.exception_handler(RequestValidationError)(_explain_invalid)
    for router in (rest_routes.sweep_router, rest_routes.trial_router, rest_routes.ask_tell_router):
        app.include_router(
            router, prefix=_PREFIX, dependencies=[Security(_BEARER)], responses=errors(401, 403)
        )
    return app


async def _explain_invalid(request: Request, error: RequestValidationError) -> StrictJson:
    return error_response(422, " ".join(map(_describe_invalid, error.errors()[:3])))


def _describe_invalid(error: Mapping[str, Any]) -> str:
    """Describe one of pydantic's validation errors as "key: problem"."""
    part, *key = error["loc"]
    place = clipped(printable(".".join(map(str, key))[:200]), 80) or f"the {part}"
    wordings = {
        "missing": "is missing. Add it.",
        "extra_forbidden": "is not a known key. Remove it.",
        "model_attributes_type": "must be a JSON object.",
    }
    problem = wordings.get(error["type"], error["msg"].replace("Input should", "must") + ".")
    return f"{place}: {problem}"
