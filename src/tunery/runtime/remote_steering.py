"""Steering a sweep whose controller is in another process, for the command line and the dashboard.

Each request is a file in the sweep's folder or mirror. The `RequestInbox` in steering.py answers
it. The controller may be on this machine or on another.
"""

import json
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tunery.model import layout
from tunery.model.errors import NotLiveError, SweepError, UnknownTrialError
from tunery.model.units import format_duration
from tunery.model.values import Json
from tunery.results.folder_source import FolderSource
from tunery.runtime.steering import ANSWERED, ASKED, SteeringRequest, Verb, decode_reply
from tunery.storage.location import Storage

_REPLY_TIMEOUT = 90.0
"""Seconds to wait for a reply. NFS may take a minute to show a new file."""
_FINAL_REPLY_TIMEOUT = 5.0
"""Seconds to wait for a reply once the sweep has ended, since the request may have ended it."""


class RemoteSteering:
    """A client that sends steering and ask-and-tell requests to a sweep's controller.

    When a call returns, `source` shows the change. Any thread may call it. A refused request raises
    `UnknownTrialError`, `NotLiveError` or another `InputError`. `SweepError` means that it is
    unknown whether the change was made.

    `Steering` documents the methods that steer, and `tn.Oracle` documents ask and tell.
    """

    def __init__(self, source: FolderSource) -> None:
        self._source = source
        self._requests = Storage(source.url).below(layout.REQUESTS)

    def add_trial(self, config: Mapping[str, Json], name: str | None = None) -> int:
        trial_id: int = self._send("add_trial", config, name)
        return trial_id

    def stop_trial(self, id: int) -> None:
        self._send("stop_trial", self._checked_id(id))

    def stop(self) -> None:
        """Ask the sweep to stop, without waiting for its running trials to save."""
        self._send("stop")

    def update(
        self, trials: int | None = None, workers: int | None = None, space: Json = None
    ) -> None:
        if self._live_epoch() is None:
            fix = "Make the change in its file, its flags or its call, and run it again."
            raise self._not_live(fix)
        self._send("update", trials, workers, space)

    def ask(self, tuner_id: str | int | None = None) -> int | None:
        trial_id: int | None = self._send("ask", tuner_id)
        return trial_id

    def report(self, id: int, metrics: Json, step: float | None = None) -> bool:
        return bool(self._send("report", self._checked_id(id), metrics, step))

    def tell(self, id: int, metrics: Json = None) -> None:
        self._send("tell", self._checked_id(id), metrics)

    def fail(self, id: int, reason: str) -> None:
        self._send("fail", self._checked_id(id), reason)

    def _checked_id(self, id: int) -> int:
        """Return `id`, or raise if the sweep has no such trial."""
        with self._source.reading() as sweep_state:
            if not 1 <= id <= len(sweep_state.trials):
                raise UnknownTrialError.among(id, len(sweep_state.trials))
        return id

    def _send(self, verb: Verb, *arguments: Json) -> Any:
        """Write a request, wait for the reply, and return its value."""
        if (epoch := self._live_epoch()) is None:
            raise self._not_live()
        name = f"{time.time_ns()}-{secrets.token_hex(4)}"
        try:
            request = json.dumps(SteeringRequest(epoch, verb, list(arguments))).encode()
            self._requests.write(name + ASKED, request)
            reply = self._await_reply(name)
        except OSError as error:
            raise SweepError(f"the sweep can't be steered from here: {error}.") from None
        finally:
            with suppress(OSError):
                self._requests.remove_files(name + ASKED, name + ANSWERED)
        self._source.refresh()
        return decode_reply(reply)

    def _await_reply(self, name: str) -> bytes:
        """Poll for the reply to a request, and return it. Raise if the controller gives none."""
        deadline, pause = time.monotonic() + _REPLY_TIMEOUT, 0.002
        while time.monotonic() < deadline:
            time.sleep(pause := min(1.2 * pause, 0.2))
            # Reading the record is slower than a poll, so the first polls assume a live sweep.
            is_live = pause < 0.05 or self._live_epoch() is not None
            names = self._requests.names()
            if name + ANSWERED in names:
                return self._requests.read(name + ANSWERED)
            if not is_live and name + ASKED in names:
                raise self._not_live()
            if not is_live:
                deadline = min(deadline, time.monotonic() + _FINAL_REPLY_TIMEOUT)
        raise SweepError(
            "the sweep's controller ended, or gave no answer in "
            f"{format_duration(_REPLY_TIMEOUT)}. "
            f"See with `tunery status {self._source.location}` whether the change was made."
        )

    def _live_epoch(self) -> int | None:
        """Return the number of the run in progress, or None if the sweep is not running."""
        with self._source.reading() as sweep_state:
            return sweep_state.epoch if self._source.is_live and not sweep_state.closed else None

    def _not_live(self, fix: str = "Run it again first.") -> NotLiveError:
        return NotLiveError(
            f"the sweep in {self._source.location} is not running, and only a live one can be "
            f"changed. {fix}"
        )
