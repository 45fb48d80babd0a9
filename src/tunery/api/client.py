"""`tn.Client`: the REST API from Python, with the standard library alone."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException
from ipaddress import ip_address
from numbers import Integral
from typing import Any
from urllib.error import HTTPError
from urllib.parse import SplitResult, parse_qsl, urlencode, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from tunery.model.errors import InputError, TuneryError
from tunery.record.token import TOKEN_VARIABLE

_PREFIX = "/api/v1"
_PATIENCE = 120.0
"""Longer than the dashboard waits for a controller."""

_PAGE = 1000


class DashboardError(TuneryError):
    """The dashboard answered with an error."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class _HttpClient:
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
            raise DashboardError(self._cause_of(error), error.code) from None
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


class Client:
    """Reads and steers a sweep through its `tunery dashboard`. Any thread may call it.

    Trials and sweeps are plain dicts, as the REST API gives them. A call that fails raises
    `TuneryError` with the dashboard's cause.

    Args:
        url: The dashboard's, as it was printed or without its token.
        token: If not given, the one in `url`, or else `TUNERY_TOKEN`.
        sweep: A name from `get_sweep_names`, where the dashboard shows several.
    """

    def __init__(self, url: str, token: str | None = None, *, sweep: str | None = None) -> None:
        self._connection = _HttpClient(url, token, sweep)

    def get_sweep_names(self) -> list[str]:
        return [sweep["name"] for sweep in self._call("GET", "/sweeps")["sweeps"]]

    def get_sweep(self) -> dict[str, Any]:
        """What `tunery status --json` gives, with the `name` and the `settings`."""
        return self._call("GET", "/sweep")

    def update_sweep(
        self, *, trials: int | None = None, workers: int | None = None
    ) -> dict[str, Any]:
        """Raises the budget, or changes how many trials run at once."""
        return self._call("PATCH", "/sweep", {"trials": trials, "workers": workers})

    def stop_sweep(self) -> dict[str, Any]:
        """It doesn't wait: the sweep stays `live` until its running trials have saved."""
        return self._call("POST", "/sweep/stop")

    def get_workers(self) -> list[dict[str, Any]]:
        return list(self._call("GET", "/workers")["workers"])

    def get_all_trials(self, status: str | None = None) -> list[dict[str, Any]]:
        """In order of id."""
        trials, cursor = [], None
        while True:
            page = self._call("GET", "/trials", status=status, limit=_PAGE, cursor=cursor)
            trials += page["trials"]
            if (cursor := page["next"]) is None:
                return trials

    def get_trial(self, id: int) -> dict[str, Any]:
        return self._call("GET", _path_of(id))

    def get_history(self, id: int) -> list[dict[str, Any]]:
        """`{"step", "time", "metrics"}` for each step."""
        return list(self._call("GET", f"{_path_of(id)}/history")["history"])

    def get_log(self, id: int, rank: int = 0) -> str:
        """All that the trial has printed so far."""
        texts, offset = [], 0
        while True:
            piece = self._call("GET", f"{_path_of(id)}/log", rank=rank, offset=offset)
            texts.append(piece["text"])
            if not offset < piece["next"] < piece["size"]:
                return "".join(texts)
            offset = piece["next"]

    def add_trial(self, config: Mapping[str, Any], name: str | None = None) -> dict[str, Any]:
        """Runs this config next, even if it has run before. Parameters left out are drawn."""
        given = dict(config) if isinstance(config, Mapping) else config
        return self._call("POST", "/trials", {"config": given, "name": name})

    def stop_trial(self, id: int) -> dict[str, Any]:
        """Has a trial end as `stopped`, at its next report or within a few seconds."""
        return self._call("POST", f"{_path_of(id)}/stop")

    def ask(self, tuner_id: str | int | None = None) -> dict[str, Any] | None:
        """As `Oracle.ask`. This and the next three need a sweep that a live Oracle holds."""
        return self._call("POST", "/ask", {"tuner_id": tuner_id}).get("trial")

    def report(self, id: int, metrics: Any, step: float | None = None) -> bool:
        """Records a step, and says whether to go on."""
        body = {"metrics": _without_nan(metrics), "step": step}
        return bool(self._call("POST", f"{_path_of(id)}/report", body)["go_on"])

    def tell(self, id: int, metrics: Any = None) -> dict[str, Any]:
        """Completes a trial with its objective or a dict of metrics, or else with its reports."""
        return self._call("POST", f"{_path_of(id)}/tell", {"metrics": _without_nan(metrics)})

    def fail(self, id: int, reason: str | BaseException) -> dict[str, Any]:
        if isinstance(reason, BaseException):
            reason = f"{type(reason).__name__}: {reason}".removesuffix(": ")
        return self._call("POST", f"{_path_of(id)}/fail", {"reason": reason})

    def __repr__(self) -> str:
        return f"<Client of {self._connection.url}>"

    def _call(self, method: str, path: str, body: object = None, **query: object) -> dict[str, Any]:
        answer: dict[str, Any] = self._connection.call(method, path, body, **query)
        return answer


def _path_of(id: object) -> str:
    if isinstance(id, bool) or not isinstance(id, Integral):
        raise InputError(f"a trial's id is a whole number, not {id!r:.60}. Give `trial['id']`.")
    return f"/trials/{int(id)}"


def _without_nan(metrics: object) -> object:
    """Null stands for it. A bare null would mean no result, so that one goes in a list."""
    plain = json.loads(as_json(metrics, allow_nan=True), parse_constant=lambda _: None)
    return [None] if plain is None and metrics is not None else plain
