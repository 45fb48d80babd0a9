"""`tn.Client`: a Python client for the dashboard's REST API. It needs only the standard library."""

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

_API_PREFIX = "/api/v1"
_TIMEOUT = 120.0
"""Seconds to wait for a response. This is longer than the dashboard waits for a controller."""

_TRIALS_PER_PAGE = 1000


class Client:
    """A client that reads and steers a sweep through a running `tunery dashboard`.

    Use it from another process or machine. Trials and sweeps are plain dicts, as the REST API
    returns them. A trial has the keys `id`, `status`, `config`, `metrics`, `score`, `step`,
    `reason`, `parent` and `attempts`. Any thread may call a client.

    A call that fails raises `TuneryError`. If the dashboard answered, the error has its message,
    and the error's `status` is the HTTP status.

    Args:
        url: The URL that `tunery dashboard` printed, with or without its token.
        token: The dashboard's token. The default is the one in `url`, or else the environment
            variable `TUNERY_TOKEN`.
        sweep: The sweep to use if the dashboard shows several. `get_sweep_names` lists them.

    Raises:
        TuneryError: The URL is not valid, or there is no token.

    Example:
        ```python
        import tunery as tn

        client = tn.Client("http://127.0.0.1:8642", token="...")
        client.add_trial({"lr": 0.01})
        for trial in client.get_all_trials(status="completed"):
            print(trial["id"], trial["score"], trial["config"])
        ```
    """

    def __init__(self, url: str, token: str | None = None, *, sweep: str | None = None) -> None:
        self._connection = _HttpClient(url, token, sweep)

    def get_sweep_names(self) -> list[str]:
        """Return the names of the sweeps that the dashboard shows."""
        return [sweep["name"] for sweep in self._call("GET", "/sweeps")["sweeps"]]

    def get_sweep(self) -> dict[str, Any]:
        """Return the sweep: the output of `tunery status --json`, plus `name` and `settings`."""
        return self._call("GET", "/sweep")

    def update_sweep(
        self,
        *,
        trials: int | None = None,
        workers: int | None = None,
        space: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Change the running sweep's number of trials or workers, or its space. Return the sweep.

        Args:
            trials: The new number of trials in the whole sweep. It can only be raised.
            workers: The new number of trials that run at once.
            space: The parameters to change or to add, written as in a sweep file.
        """
        return self._call("PATCH", "/sweep", {"trials": trials, "workers": workers, "space": space})

    def stop_sweep(self) -> dict[str, Any]:
        """Ask the sweep to stop, and return the sweep.

        This does not wait. The sweep stays `live` until its running trials have saved.
        """
        return self._call("POST", "/sweep/stop")

    def get_workers(self) -> list[dict[str, Any]]:
        """Return a dict for each worker of the sweep. The list is empty once it has ended."""
        return list(self._call("GET", "/workers")["workers"])

    def get_all_trials(self, status: str | None = None) -> list[dict[str, Any]]:
        """Return the trials, in order of id.

        Args:
            status: Return only the trials with this status, such as `"completed"`.
        """
        trials, cursor = [], None
        while True:
            page = self._call(
                "GET", "/trials", status=status, limit=_TRIALS_PER_PAGE, cursor=cursor
            )
            trials += page["trials"]
            if (cursor := page["next"]) is None:
                return trials

    def get_trial(self, id: int) -> dict[str, Any]:
        """Return one trial.

        Args:
            id: The trial's id.
        """
        return self._call("GET", _trial_route(id))

    def get_history(self, id: int) -> list[dict[str, Any]]:
        """Return one `{"step", "time", "metrics"}` dict for each step of a trial.

        Args:
            id: The trial's id.
        """
        return list(self._call("GET", f"{_trial_route(id)}/history")["history"])

    def get_log(self, id: int, rank: int = 0) -> str:
        """Return everything that a trial has printed so far.

        Args:
            id: The trial's id.
            rank: The replica whose output to return, if the trial has several.
        """
        texts, offset = [], 0
        while True:
            piece = self._call("GET", f"{_trial_route(id)}/log", rank=rank, offset=offset)
            texts.append(piece["text"])
            if not offset < piece["next"] < piece["size"]:
                return "".join(texts)
            offset = piece["next"]

    def add_trial(self, config: Mapping[str, Any], name: str | None = None) -> dict[str, Any]:
        """Queue a config to run next, even if it has run before. Return the new trial.

        Args:
            config: Parameter values by name. Tunery draws the ones that you leave out.
            name: A name for the trial, which is kept in its notes.
        """
        values = dict(config) if isinstance(config, Mapping) else config
        return self._call("POST", "/trials", {"config": values, "name": name})

    def stop_trial(self, id: int) -> dict[str, Any]:
        """Ask a trial to stop, and return the trial.

        It ends as `stopped`, at its next report or within a few seconds.

        Args:
            id: The trial's id.
        """
        return self._call("POST", f"{_trial_route(id)}/stop")

    def ask(self, tuner_id: str | int | None = None) -> dict[str, Any] | None:
        """Return the next trial to run, or None if there is none to hand out now.

        This works like `Oracle.ask`. A `tn.Oracle` must be open on the sweep, and the same holds
        for `report`, `tell` and `fail`.

        Args:
            tuner_id: A name or a whole number that identifies who is asking. The same id gets the
                same trial until that trial has ended.
        """
        return self._call("POST", "/ask", {"tuner_id": tuner_id}).get("trial")

    def report(self, id: int, metrics: Any, step: float | None = None) -> bool:
        """Record one step of a trial. Return True if the trial should continue.

        Args:
            id: The id of a trial from `ask`.
            metrics: A dict of metrics, or the objective's value.
            step: The step's number. By default, each report that holds the objective is the next
                step.
        """
        body = {"metrics": _without_nan(metrics), "step": step}
        return bool(self._call("POST", f"{_trial_route(id)}/report", body)["go_on"])

    def tell(self, id: int, metrics: Any = None) -> dict[str, Any]:
        """Complete a trial, and return it.

        Args:
            id: The id of a trial from `ask`.
            metrics: The objective's value, or a dict of metrics. Leave it out to score the trial by
                its reports.
        """
        return self._call("POST", f"{_trial_route(id)}/tell", {"metrics": _without_nan(metrics)})

    def fail(self, id: int, reason: str | BaseException) -> dict[str, Any]:
        """End a trial as failed, and return it. With `retries` left, it is handed out again.

        Args:
            id: The id of a trial from `ask`.
            reason: A sentence, or the exception that the trial raised.
        """
        if isinstance(reason, BaseException):
            reason = f"{type(reason).__name__}: {reason}".removesuffix(": ")
        return self._call("POST", f"{_trial_route(id)}/fail", {"reason": reason})

    def __repr__(self) -> str:
        return f"<Client of {self._connection.url}>"

    def _call(self, method: str, path: str, body: object = None, **query: object) -> dict[str, Any]:
        answer: dict[str, Any] = self._connection.call(method, path, body, **query)
        return answer


class DashboardError(TuneryError):
    """An error response from the dashboard. `status` is its HTTP status code."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class _HttpClient:
    """The HTTP requests of a `Client`.

    It holds no socket between calls, so threads and forked processes can share it.
    """

    def __init__(self, url: str, token: str | None, sweep: str | None) -> None:
        parts = _parse_url(url)
        query = dict(parse_qsl(parts.query))
        token = token or query.get("token") or os.environ.get(TOKEN_VARIABLE, "").strip()
        if not (isinstance(token, str) and token and token.isascii() and token.isprintable()):
            raise InputError("give the token, or the whole URL that `tunery dashboard` printed.")
        self.url = (
            f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix(_API_PREFIX)}"
        )
        self._token = token
        self._sweep = sweep or query.get("sweep")
        self._is_local = _is_loopback(parts.hostname or "")

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        """Send a request, and return the response's JSON. Query values of None are left out."""
        fields = {k: v for k, v in {**query, "sweep": self._sweep}.items() if v is not None}
        url = f"{self.url}{_API_PREFIX}{path}?{urlencode(fields, errors='replace')}".removesuffix(
            "?"
        )
        data = None if body is None else _as_json(body, allow_nan=False).encode()
        request = Request(url, data, {"Content-Type": "application/json"}, method=method)
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        opener = build_opener(ProxyHandler({} if self._is_local else None))
        try:
            with opener.open(request, timeout=_TIMEOUT) as response:
                return json.load(response)
        except HTTPError as error:
            raise DashboardError(self._cause_of(error), error.code) from None
        except (OSError, HTTPException, ValueError) as error:
            raise TuneryError(
                f"no dashboard answered at {self.url} ({getattr(error, 'reason', error)}). "
                "Check that `tunery dashboard` is running, and printed this address."
            ) from None

    def _cause_of(self, error: HTTPError) -> str:
        """Return the dashboard's message in an error response, or else describe the response."""
        with error, suppress(OSError, HTTPException, ValueError, LookupError, TypeError):
            return str(json.load(error)["detail"])
        return f"{self.url} answered {error.code} {error.reason}. Check that it is a dashboard."


def _as_json(value: object, *, allow_nan: bool) -> str:
    """Encode a value as JSON, with arrays and tensors as lists and numbers."""
    try:
        return json.dumps(value, default=_to_builtin, allow_nan=allow_nan)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"only finite numbers, text, lists and dicts can be sent: {error}."
        ) from None


def _to_builtin(value: Any) -> object:
    """Convert a scalar or an array from numpy or a similar library to Python values."""
    for conversion in ("tolist", "numpy"):
        if hasattr(value, conversion):
            return getattr(value, conversion)()
    raise TypeError(f"this holds a {type(value).__name__}")


def _parse_url(url: str) -> SplitResult:
    """Parse the dashboard's URL, whose scheme may be left out. Raise if it is not valid."""
    with suppress(ValueError, AttributeError, TypeError):
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        is_plain = parts.hostname and parts.port != 0 and "@" not in parts.netloc
        if parts.scheme in ("http", "https") and is_plain:
            return parts
    # The message does not quote the URL, since that may hold the token.
    raise InputError("the URL is not like http://127.0.0.1:8642. Give the dashboard's.")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def _trial_route(id: object) -> str:
    if isinstance(id, bool) or not isinstance(id, Integral):
        raise InputError(f"a trial's id is a whole number, not {id!r:.60}. Give `trial['id']`.")
    return f"/trials/{int(id)}"


def _without_nan(metrics: object) -> object:
    """Return the metrics with None for each NaN or infinity, since JSON has neither.

    A bare None would mean that there is no result, so a bare NaN becomes `[None]`.
    """
    plain = json.loads(_as_json(metrics, allow_nan=True), parse_constant=lambda _: None)
    return [None] if plain is None and metrics is not None else plain
