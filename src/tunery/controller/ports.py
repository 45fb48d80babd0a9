"""The interfaces through which the controller runs trials, stores facts and removes checkpoints.

They have real, simulated and in-memory implementations, which `tunery.runtime` chooses among.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from tunery.model.facts import Fact, HostEvent
from tunery.model.resources import CapacityRequest
from tunery.transport.messages import ControlMessage, Envelope, Start

Replay = Callable[[Callable[[Fact], None]], None]
"""Calls a function with each committed fact, in order."""


class Executor(Protocol):
    """The part that runs the trials' attempts.

    It delivers each attempt's messages in numbered envelopes. The last message is `Finished`.
    """

    def now(self) -> float:
        """Return the time in seconds, on a clock that never goes back."""

    def start(self, start: Start) -> None:
        """Begin an attempt of a trial, without waiting for it."""

    def order(self, trial: int, order: ControlMessage) -> None:
        """Send a message to the trial's attempt. If the attempt has ended, drop the message."""

    def poll(self, timeout: float | None) -> Sequence[Envelope | HostEvent]:
        """Wait up to `timeout` seconds for messages and host events, and return them.

        A `timeout` of None means no limit. This may return early, with nothing.
        """

    def request_capacity(self, capacity_request: Callable[[], CapacityRequest]) -> None:
        """Add or release hosts as `capacity_request()` asks, if this executor can.

        The controller calls this after each turn of its loop.
        """

    def wake(self) -> None:
        """Make `poll` return. Any thread may call this."""

    def close(self) -> None:
        """End every attempt that is still running."""


class Record(Protocol):
    """The durable log of a sweep's facts."""

    def commit(self, facts: Sequence[Fact]) -> None:
        """Store all of the facts durably, or none of them."""

    def maintain(self) -> float | None:
        """Do any upkeep that is due. Return the seconds until more is due, or None if none is."""


class Checkpoints(Protocol):
    """The stored checkpoints of a sweep, identified by their paths within the sweep."""

    def stored(self) -> Iterable[str]:
        """Return the paths of all stored checkpoints, including unfinished drafts."""

    def is_whole(self, path: str, size: int) -> bool:
        """Return True if the sweep's own folder has a complete copy, of `size` bytes."""

    def remove(self, path: str) -> None: ...
