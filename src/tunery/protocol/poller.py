"""Waits on many descriptors, and calls the handler of each that can be read."""

import math
import select
from collections.abc import Callable

_LONGEST_WAIT = 3600.0


class Poller:
    """Unlike `selectors`, it makes no system call for a descriptor that comes or goes."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}

    def listen(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, select.POLLIN)

    def ignore(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def dispatch(self, timeout: float) -> None:
        handlers = self._handlers
        ready = self._poll.poll(math.ceil(1000 * min(max(timeout, 0), _LONGEST_WAIT)))
        for descriptor, handler in [(descriptor, handlers[descriptor]) for descriptor, _ in ready]:
            # An earlier handler may have closed this descriptor, and another may have its number.
            if handlers.get(descriptor) is handler:
                handler()
