"""Carries a connection over a pair of file descriptors, such as the input and output of `ssh`.

This runs in both the controller and the agent. The stream must be private and reliable already, so
this adds only framing, and pings by which each end notices that the other is gone.
"""

import os
import select
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue

from tunery.transport.connection import (
    CLOSED,
    MAX_FRAME_BYTES,
    SECONDS_TO_CLOSE,
    SILENT,
    BaseConnection,
    Connection,
    Receiver,
    Unreachable,
)

_HEADER_BYTES = 4
# A header holds a frame's size, or one of these.
_PING, _LAST = MAX_FRAME_BYTES + 1, MAX_FRAME_BYTES + 2
_PINGS = 12
"""The number of pings in one `patience` period."""
_READ_BYTES = 1 << 18


class StreamConnection(BaseConnection):
    """One end of a connection, with a thread that reads and one that writes.

    Args:
        receiver: Gets the frames.
        descriptors: The blocking descriptors to read and to write. The caller closes them.
        patience: The seconds of silence after which the connection is lost.
        is_known: False in the controller, which learns of a connection by its first frame.
    """

    def __init__(
        self, receiver: Receiver, descriptors: tuple[int, int], patience: float, is_known: bool
    ) -> None:
        super().__init__(receiver, is_known)
        self._patience = patience
        self._unwritten: SimpleQueue[bytes | None] = SimpleQueue()
        self._lock = threading.RLock()
        self._backlog = 0
        # Each thread closes its own copy, so it never uses a number that has been given out again.
        self._threads = [
            threading.Thread(target=work, args=(os.dup(each),), name="tunery-stream", daemon=True)
            for work, each in zip((self._read, self._write), descriptors, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def backlog(self) -> int:
        return self._backlog

    def wait(self, seconds: float | None = None) -> None:
        """Wait until the other end has closed the connection or is lost, or for `seconds`."""
        self._threads[0].join(seconds)

    def flush(self) -> None:
        """Wait a few seconds at most until a closed connection's frames have been written."""
        self._threads[1].join(SECONDS_TO_CLOSE)

    def _enqueue(self, frame: bytes | None) -> None:
        with self._lock:
            self._backlog += len(frame or b"")
            self._unwritten.put(frame)

    def _write(self, descriptor: int) -> None:
        # If a write fails, the reading thread finds the stream broken too.
        with suppress(OSError), open(descriptor, "wb") as stream:
            while True:
                try:
                    frame = self._unwritten.get(timeout=self._patience / _PINGS)
                except Empty:
                    stream.write(_PING.to_bytes(_HEADER_BYTES))
                else:
                    stream.write((_LAST if frame is None else len(frame)).to_bytes(_HEADER_BYTES))
                    if frame is None:
                        return
                    stream.write(frame)
                    with self._lock:
                        self._backlog -= len(frame)
                stream.flush()

    def _read(self, descriptor: int) -> None:
        try:
            while (size := int.from_bytes(self._take(descriptor, _HEADER_BYTES))) != _LAST:
                if size > _LAST:
                    raise OSError("something else was written to the stream")
                if size != _PING:
                    self.deliver(self._take(descriptor, size))
            cause = CLOSED
        except TimeoutError:
            cause = SILENT
        except OSError:
            cause = "its process ended, or its connection was closed"
        os.close(descriptor)
        self.lose(cause)
        self._enqueue(None)

    def _take(self, descriptor: int, size: int) -> bytes:
        """Read exactly `size` bytes. Raise `TimeoutError` if the other end falls silent."""
        data, poller = bytearray(), select.poll()
        poller.register(descriptor, select.POLLIN)
        while len(data) < size:
            if not poller.poll(1000 * self._patience):
                raise TimeoutError
            if not (more := os.read(descriptor, min(size - len(data), _READ_BYTES))):
                raise ConnectionResetError
            data += more
        return bytes(data)


class StreamConnector:
    """A host's end of a stream. It can connect only once."""

    def __init__(self, descriptors: tuple[int, int], patience: float) -> None:
        self._descriptors, self._patience = descriptors, patience
        self._connection: StreamConnection | None = None

    def connect(self, receiver: Receiver) -> Connection:
        if self._connection:
            raise Unreachable("the stream has ended")
        self._connection = StreamConnection(
            receiver, self._descriptors, self._patience, is_known=True
        )
        return self._connection

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection.flush()
