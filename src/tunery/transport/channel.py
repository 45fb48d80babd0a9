"""Typed messages over a local stream socket, with file descriptors where needed."""

import math
import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from msgspec import msgpack

Incoming = TypeVar("Incoming")

_HEADER = 4
_CHUNK = 1 << 16
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_encode = msgpack.Encoder().encode


class Channel(Generic[Incoming]):
    def __init__(
        self, sock: socket.socket, decoder: "msgpack.Decoder[Incoming]", takes_files: bool = False
    ) -> None:
        self._socket = sock
        self._decoder = decoder
        self._takes_files = takes_files
        self._buffer = bytearray()
        self._sending = threading.RLock()
        self.inbox: deque[Incoming] = deque()
        self.files: deque[int] = deque()
        self.ended = False
        """The other end has gone. `inbox` may still hold what it said."""

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def hang_up(self) -> None:
        """Closes for good, even if a forked process still has the socket."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def send(self, message: object, files: Sequence[int] = ()) -> None:
        """Any thread may. Sending to one who has gone is no error: that shows on reading."""
        self.send_encoded(_encode(message), files)

    def send_encoded(self, body: bytes, files: Sequence[int] = ()) -> None:
        frame = len(body).to_bytes(_HEADER) + body
        try:
            with self._sending:
                if files:
                    frame = frame[socket.send_fds(self._socket, [frame], files) :]
                if frame:
                    self._socket.sendall(frame)
        except ConnectionError:
            pass

    def receive(self) -> Incoming | None:
        """Waits for the next message. None means that the other end has gone."""
        while not self.inbox and not self.ended:
            self.fill(wait=True)
        return self.inbox.popleft() if self.inbox else None

    def fill(self, wait: bool = False) -> bool:
        """Reads once into `inbox`, and says whether there was anything to read."""
        flags = 0 if wait else _DONT_WAIT
        try:
            if self._takes_files:
                chunk, ancillary, _, _ = self._socket.recvmsg(_CHUNK, socket.CMSG_SPACE(64), flags)
                for _, _, descriptors in ancillary:
                    self.files.extend(memoryview(descriptors).cast("i"))
            else:
                chunk = self._socket.recv(_CHUNK, flags)
        except BlockingIOError:
            return False
        except ConnectionError:
            chunk = b""
        self.ended = not chunk
        self._buffer += chunk
        self._split()
        return not self.ended

    def _split(self) -> None:
        buffer, start = self._buffer, 0
        while len(buffer) - start >= _HEADER:
            end = start + _HEADER + int.from_bytes(buffer[start : start + _HEADER])
            if end > len(buffer):
                break
            self.inbox.append(self._decoder.decode(buffer[start + _HEADER : end]))
            start = end
        del buffer[:start]


_MAX_WAIT = 3600.0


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
        ready = self._poll.poll(math.ceil(1000 * min(max(timeout, 0), _MAX_WAIT)))
        for descriptor, handler in [(descriptor, handlers[descriptor]) for descriptor, _ in ready]:
            # An earlier handler may have closed this descriptor, and another may have its number.
            if handlers.get(descriptor) is handler:
                handler()
