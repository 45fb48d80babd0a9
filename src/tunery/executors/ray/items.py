"""What passes between the driver and an actor, in order: frames, and these."""

from collections import deque
from typing import Any, NamedTuple

MAX_POLL = 5.0
MAX_SILENCE = 60.0
"""A line that has carried nothing for this long, not even an empty answer, is lost."""
_MAX_BATCH_BYTES = 16_000_000


class BundleRequest(NamedTuple):
    parcel: str


class BundleDelivery(NamedTuple):
    parcel: str
    chunks: list[Any]
    """References into the object store."""
    error: str = ""


class End(NamedTuple):
    """From the driver, an order to stop. From an actor, word that its processes are gone."""

    error: str = ""


Item = bytes | BundleRequest | BundleDelivery | End


class Outbox:
    """Keeps each item until it is known to have arrived, since a call that fails may have run."""

    def __init__(self) -> None:
        self.arrived = 0
        self.backlog = 0
        self._items: deque[Item] = deque()

    def __bool__(self) -> bool:
        return bool(self._items)

    def put(self, item: Item) -> None:
        self._items.append(item)
        self.backlog += _size(item)

    def batch(self) -> list[Item]:
        """The items from number `arrived` on."""
        items, size = [], 0
        for item in self._items:
            items.append(item)
            if (size := size + _size(item)) >= _MAX_BATCH_BYTES:
                break
        return items

    def acknowledge(self, count: int) -> None:
        while self.arrived < count:
            self.backlog -= _size(self._items.popleft())
            self.arrived += 1


def _size(item: Item) -> int:
    return len(item) if isinstance(item, bytes) else 0
