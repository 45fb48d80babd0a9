"""The output of jobs and builds, from Cloud Logging."""

import json
import time
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple

from tunery.jobs.vertex.account import GoogleAccount, call, sdk

_PAGE = 1000
_MAX_DELAY = timedelta(minutes=1)
"""How long after a newer entry an older one may still arrive."""


class LogCursor(NamedTuple):
    since: datetime
    seen: frozenset[str] = frozenset()


class CloudLogReader:
    """A `source` is a filter. Without a time to start from, the SDK would read only a day back."""

    def __init__(self, account: GoogleAccount, gap: float = 0) -> None:
        """Following leaves `gap` seconds between reads, since a project gets 60 a minute."""
        self._account = account
        self._gap = gap
        self._next_read = 0.0

    def end(self, source: str, since: datetime, lines: int) -> str:
        entries = self._entries(source, since, order_by="timestamp desc", max_results=lines)
        return "".join(map(_line, reversed(entries)))

    def after(self, source: str, cursor: LogCursor) -> tuple[str, LogCursor]:
        time.sleep(max(self._next_read - time.monotonic(), 0))
        self._next_read = time.monotonic() + self._gap
        if not (entries := self._entries(source, cursor.since, order_by="timestamp asc")):
            return "", cursor
        text = "".join(_line(entry) for entry in entries if entry.insert_id not in cursor.seen)
        since = max(cursor.since, entries[-1].timestamp - _MAX_DELAY)
        return text, LogCursor(
            since, frozenset(e.insert_id for e in entries if e.timestamp >= since)
        )

    def _entries(self, source: str, since: datetime, **options: Any) -> list[Any]:
        wanted = f'{source} AND timestamp>="{since.isoformat()}"'
        return call(
            "read logs",
            lambda: list(self._client.list_entries(filter_=wanted, page_size=_PAGE, **options)),
        )

    @cached_property
    def _client(self) -> Any:
        arguments = self._account.client_arguments("logging")
        # gRPC's threads don't survive a fork, and the user's script may fork.
        client = sdk("google.cloud.logging_v2").Client
        return client(project=self._account.project, _use_grpc=False, **arguments)


def _line(entry: Any) -> str:
    payload = entry.payload or ""
    if isinstance(payload, dict):
        payload = payload["message"] if "message" in payload else json.dumps(payload)
    return str(payload).removesuffix("\n") + "\n"
