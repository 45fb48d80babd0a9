"""Connections between a controller and its agents: the interface, and one within a process.

The controller's end is a door, which is made with a `Receiver` and runs by itself until it is
closed. A host's end is a `Connector`.
"""

import logging
import threading
from abc import ABC, abstractmethod
from queue import SimpleQueue
from typing import Protocol

from tunery.model.errors import SweepError

MAX_FRAME_BYTES = 64_000_000

CLOSED = "it closed the connection"
SILENT = "it fell silent"
GIVEN_UP = "it had given this worker up"
SECONDS_TO_CLOSE = 3.0

_FrameQueue = SimpleQueue[tuple["_MemoryConnection", bytes | None] | None]


class Connection(Protocol):
    """One host's time with one controller. Frames arrive once and in order, until it is lost.

    A transport mends short breaks by itself. Any thread may call these, and none waits.
    """

    @property
    def backlog(self) -> int:
        """The bytes that were sent and are not known to have arrived."""

    def send(self, frame: bytes) -> None:
        """On a line that is lost or closed, this does nothing."""

    def close(self) -> None:
        """The other end gets what was sent, if it can be reached, and then finds the line lost."""


class Receiver(Protocol):
    """Called in a transport's thread, one call at a time for each line. It returns at once."""

    def on_frame(self, line: Connection, frame: bytes) -> None:
        """A controller learns of a line by its first frame."""

    def on_lost(self, line: Connection, cause: str) -> None:
        """The last call for a line, unless this end closed it. `cause` is "it fell silent", say."""


class Connector(Protocol):
    """The host's end of a transport."""

    def connect(self, receiver: Receiver) -> Connection:
        """Tries once. Raises `Unreachable`, or an `InputError` if trying again would not help."""

    def close(self) -> None:
        """Gives what was sent a few seconds to arrive."""


class Unreachable(SweepError):
    """No controller answers. One may yet."""


class BaseConnection(ABC):
    """A `Line`. The transport calls `deliver` and `lose`, from any thread."""

    def __init__(self, receiver: Receiver, is_known: bool) -> None:
        self.is_open = True
        self._receiver = receiver
        self._is_known = is_known
        """A controller knows no line before its first frame."""
        self._calling = threading.RLock()

    @property
    @abstractmethod
    def backlog(self) -> int: ...

    @abstractmethod
    def _post(self, frame: bytes | None) -> None:
        """None is the end of the line. What is posted after that must be dropped."""

    def send(self, frame: bytes) -> None:
        if len(frame) > MAX_FRAME_BYTES:
            raise ValueError(f"a frame of {len(frame):,} bytes is over {MAX_FRAME_BYTES:,}")
        if self.is_open:
            self._post(bytes(frame))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._post(None)

    def deliver(self, frame: bytes) -> None:
        with self._calling:
            if not self.is_open:
                return
            self._is_known = True
            try:
                self._receiver.on_frame(self, frame)
            except Exception:  # The thread has other lines to serve.
                logging.getLogger("tunery").exception("A message could not be handled.")
                self.lose("one of its messages could not be handled")
                self._post(None)

    def lose(self, cause: str) -> None:
        with self._calling:
            was_open, self.is_open = self.is_open, False
            if was_open and self._is_known:
                try:
                    self._receiver.on_lost(self, cause)
                except Exception:
                    logging.getLogger("tunery").exception("A lost line could not be handled.")


class MemoryConnector:
    """Dials the controller whose receiver it is given."""

    def __init__(self, receiver: Receiver) -> None:
        self._controller = receiver
        self._post: _FrameQueue = SimpleQueue()
        self._ends: list[BaseConnection] = []
        self._is_closed = False
        self._thread = threading.Thread(target=self._carry, name="tunery-lines", daemon=True)
        self._thread.start()

    def connect(self, receiver: Receiver) -> Connection:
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
