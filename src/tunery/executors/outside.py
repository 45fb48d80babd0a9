"""Attempts that the user runs. They can't be started or told anything: they call in."""

import time
from collections.abc import Iterable

from tunery.transport.messages import ControlMessage, Envelope, Start


class OutsideExecutor:
    """It also stands for the checkpoints' storage, of which there is none."""

    def now(self) -> float:
        return time.monotonic()

    def start(self, start: Start) -> None:
        pass

    def order(self, trial: int, order: ControlMessage) -> None:
        pass

    def poll(self, timeout: float | None) -> list[Envelope]:
        return []

    def supply(self, wish: object) -> None:
        pass

    def wake(self) -> None:
        pass

    def close(self) -> None:
        pass

    def stored(self) -> Iterable[str]:
        return ()

    def is_whole(self, path: str, size: int) -> bool:
        return False

    def remove(self, path: str) -> None:
        pass
