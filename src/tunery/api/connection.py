"""JSON calls to a dashboard, with the standard library alone."""

import json
import os
from contextlib import suppress
from http.client import HTTPException
from ipaddress import ip_address
from typing import Any
from urllib.error import HTTPError
from urllib.parse import SplitResult, parse_qsl, urlencode, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from tunery.model.errors import InputError, TuneryError
from tunery.record.token import TOKEN_VARIABLE

_PREFIX = "/api/v1"
_PATIENCE = 120.0
"""Longer than the dashboard waits for a controller."""


class RefusedError(TuneryError):
    """The dashboard answered with an error."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class Connection:
    """It holds no socket between calls, so threads and forks can share it."""

    def __init__(self, url: str, token: str | None, sweep: str | None) -> None:
        parts = _split(url)
        query = dict(parse_qsl(parts.query))
        token = token or query.get("token") or os.environ.get(TOKEN_VARIABLE, "").strip()
        if not (isinstance(token, str) and token and token.isascii() and token.isprintable()):
            raise InputError("give the token, or the whole URL that `tunery dashboard` printed.")
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix(_PREFIX)}"
        self._token = token
        self._sweep = sweep or query.get("sweep")
        self._is_local = _is_loopback(parts.hostname or "")

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        given = {k: v for k, v in {**query, "sweep": self._sweep}.items() if v is not None}
        url = f"{self.url}{_PREFIX}{path}?{urlencode(given, errors='replace')}".removesuffix("?")
        data = None if body is None else as_json(body, allow_nan=False).encode()
        request = Request(url, data, {"Content-Type": "application/json"}, method=method)
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        opener = build_opener(ProxyHandler({} if self._is_local else None))
        try:
            with opener.open(request, timeout=_PATIENCE) as response:
                return json.load(response)
        except HTTPError as error:
            raise RefusedError(self._cause_of(error), error.code) from None
        except (OSError, HTTPException, ValueError) as error:
            raise TuneryError(
                f"no dashboard answered at {self.url} ({getattr(error, 'reason', error)}). "
                "Check that `tunery dashboard` is running, and printed this address."
            ) from None

    def _cause_of(self, error: HTTPError) -> str:
        with error, suppress(OSError, HTTPException, ValueError, LookupError, TypeError):
            return str(json.load(error)["detail"])
        return f"{self.url} answered {error.code} {error.reason}. Check that it is a dashboard."


def as_json(value: object, *, allow_nan: bool) -> str:
    try:
        return json.dumps(value, default=_plain, allow_nan=allow_nan)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"only finite numbers, text, lists and dicts can be sent: {error}."
        ) from None


def _plain(value: Any) -> object:
    """Scalars and arrays of numpy and its kin."""
    for conversion in ("tolist", "numpy"):
        if hasattr(value, conversion):
            return getattr(value, conversion)()
    raise TypeError(f"this holds a {type(value).__name__}")


def _split(url: str) -> SplitResult:
    with suppress(ValueError, AttributeError, TypeError):
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        is_plain = parts.hostname and parts.port != 0 and "@" not in parts.netloc
        if parts.scheme in ("http", "https") and is_plain:
            return parts
    # It is not quoted, since it may hold the token.
    raise InputError("the URL is not like http://127.0.0.1:8642. Give the dashboard's.")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
