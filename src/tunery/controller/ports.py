"""What the controller needs of the parts around it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from tunery.model.facts import Fact, HostEvent
from tunery.model.resources import CapacityRequest
from tunery.transport.messages import ControlMessage, Envelope, Start


class Executor(Protocol):
    """Runs attempts. For each one it gives numbered news, the last of which is `Finished`."""

    def now(self) -> float:
        """Seconds on a clock that never goes back."""

    def start(self, start: Start) -> None: ...

    def order(self, trial: int, order: ControlMessage) -> None:
        """Passes an order to the trial's attempt. One that comes too late is dropped."""

    def poll(self, timeout: float | None) -> Sequence[Envelope | HostEvent]:
        """Waits for news, for at most `timeout` seconds. It may return early, with none."""

    def request_capacity(self, capacity_request: Callable[[], CapacityRequest]) -> None:
        """After each turn: one whose hosts come and go may ask what is wanted, and see to that."""

    def wake(self) -> None:
        """Makes `poll` return. Any thread may call it."""

    def close(self) -> None:
        """Ends every attempt that is left."""


class Record(Protocol):
    def commit(self, facts: Sequence[Fact]) -> None:
        """Stores all of the facts durably, or none."""

    def maintain(self) -> float | None:
        """Does any upkeep that is due, and returns the seconds until more is."""


class Checkpoints(Protocol):
    def stored(self) -> Iterable[str]: ...

    def is_whole(self, path: str, size: int) -> bool:
        """Whether the copy in the sweep's own folder is."""

    def remove(self, path: str) -> None: ...
