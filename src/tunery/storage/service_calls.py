"""Calling a service that is slow and sometimes fails, such as a bucket or a job service.

`retry` tries a call again after a transient error, such as throttling or an outage. `for_each`
makes many calls at once, so that their delays don't add up. Any process may use them.
"""

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, repeat, takewhile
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
    """Return the seconds in a reply's `Retry-After` header, or 0 if it gives none."""
    seconds = str((headers or {}).get("Retry-After", ""))
    return int(seconds) if seconds.isdecimal() else 0


def retry(
    call: Callable[[], T],
    pauses: Iterable[float] | None = None,
    is_transient: Callable[[Exception], bool] = lambda error: isinstance(error, TransientError),
    cancelled: threading.Event | None = None,
) -> T:
    """Return the result of `call`, trying again after each transient error.

    A call that creates something must first check whether an earlier try did.

    Args:
        call: What to try.
        pauses: The seconds to wait before each further try. When they run out, the last error is
            raised. By default they are `PAUSES`, each shortened at random by up to half.
        is_transient: Tells which errors are worth another try.
        cancelled: Ends the waiting, and raises the last error, once it is set.
    """
    if pauses is None:
        pauses = (pause * random.uniform(0.5, 1) for pause in PAUSES)
    remaining = iter(pauses)
    while True:
        try:
            return call()
        except Exception as error:
            if not is_transient(error) or (pause := next(remaining, None)) is None:
                raise
            if isinstance(error, TransientError):
                pause = max(pause, min(error.after, _MAX_PAUSE))
            if cancelled is None:
                time.sleep(pause)
            elif cancelled.wait(pause):
                raise


def doubling_pauses(longest: float, seconds: float) -> Iterator[float]:
    """Return pauses that double from half a second up to `longest`, until `seconds` have passed."""
    deadline = time.monotonic() + seconds
    pauses = accumulate(repeat(0.5), lambda pause, _: min(2 * pause, longest))
    return takewhile(lambda _: time.monotonic() <= deadline, pauses)


def for_each(items: Iterable[T], work: Callable[[T], object], at_once: int) -> None:
    """Call `work` on each item, in up to `at_once` threads, and raise the first error.

    These are daemon threads. Unlike a thread pool's, they never delay the program's exit.
    """
    pending = deque(items)
    errors: list[BaseException] = []

    def serve() -> None:
        while not errors:
            try:
                item = pending.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as error:
                errors.append(error)

    count = min(at_once, len(pending)) - 1
    helpers = [threading.Thread(target=serve, daemon=True) for _ in range(count)]
    for helper in helpers:
        helper.start()
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
