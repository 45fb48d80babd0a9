"""Trying again after a service's throttling or passing fault."""

import random
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

T = TypeVar("T")

PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
_MAX_PAUSE = 60.0


class TransientError(OSError):
    """Throttling, a server's error or a timeout. `after` is how long the service asks to wait."""

    def __init__(self, cause: str, after: float = 0) -> None:
        super().__init__(cause)
        self.after = after


def retry_after(headers: Mapping[str, object] | None) -> float:
    """The seconds that a reply asks to wait, or 0."""
    seconds = str((headers or {}).get("Retry-After", ""))
    return int(seconds) if seconds.isdecimal() else 0


def retry(call: Callable[[], T]) -> T:
    """A call that makes something has to look first whether an earlier try did."""
    for pause in PAUSES:
        try:
            return call()
        except TransientError as error:
            time.sleep(min(max(error.after, pause * random.uniform(0.5, 1)), _MAX_PAUSE))
    return call()
