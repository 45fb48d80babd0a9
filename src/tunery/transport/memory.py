"""Lines within one process, for the controller's own machine."""

import threading
from queue import SimpleQueue

from tunery.transport.connection import (
    CLOSED,
    SECONDS_TO_CLOSE,
    BaseConnection,
    Connection,
    Receiver,
    Unreachable,
)

_FrameQueue = SimpleQueue[tuple["_MemoryConnection", bytes | None] | None]


class MemoryConnector:
    """Dials the controller whose receiver it is given."""

    def __init__(self, receiver: Receiver) -> None:
        self._controller = receiver
        self._post: _FrameQueue = SimpleQueue()
        self._ends: list[BaseConnection] = []
        self._is_closed = False
        self._thread = threading.Thread(target=self._carry, name="tunery-lines", daemon=True)
        self._thread.start()

    def dial(self, receiver: Receiver) -> Connection:
        if self._is_closed:
            raise Unreachable("the controller has closed its lines")
        near = _MemoryConnection(receiver, self._post, is_known=True)
        far = _MemoryConnection(self._controller, self._post, is_known=False)
        near.other, far.other = far, near
        self._ends = [*(end for end in self._ends if end.is_open), near]
        return near

    def close(self) -> None:
        self._is_closed = True
        for end in self._ends:
            end.close()
        self._post.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(SECONDS_TO_CLOSE)

    def _carry(self) -> None:
        for sender, frame in iter(self._post.get, None):
            if frame is None:
                sender.other.lose(CLOSED)
            else:
                sender.other.deliver(frame)
                sender.arrived += len(frame)


class _MemoryConnection(BaseConnection):
    other: BaseConnection

    def __init__(self, receiver: Receiver, post: _FrameQueue, is_known: bool) -> None:
        super().__init__(receiver, is_known)
        self._queue = post
        self._lock = threading.RLock()
        self._sent = 0
        self.arrived = 0

    @property
    def backlog(self) -> int:
        return self._sent - self.arrived

    def _post(self, frame: bytes | None) -> None:
        with self._lock:
            self._sent += len(frame or b"")
            self._queue.put((self, frame))
