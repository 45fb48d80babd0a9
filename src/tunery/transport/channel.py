"""How the processes on one machine talk: sending typed messages, and waiting for them.

A `Channel` is a stream socket between two processes, such as an executor and its fork server or a
worker. It can carry file descriptors too. A process with several channels and pipes waits on all of
them in one thread, with a `Poller`.
"""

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

_HEADER_BYTES = 4
_READ_BYTES = 1 << 16
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_encode = msgpack.Encoder().encode


class Channel(Generic[Incoming]):
    """One end of a socket. Each message is sent as its length and then its MessagePack bytes.

    Args:
        sock: A connected stream socket.
        decoder: Decodes the messages that arrive.
        takes_files: If true, file descriptors that arrive are kept in `files`.
    """

    def __init__(
        self, sock: socket.socket, decoder: "msgpack.Decoder[Incoming]", takes_files: bool = False
    ) -> None:
        self._socket = sock
        self._decoder = decoder
        self._takes_files = takes_files
        self._buffer = bytearray()
        self._send_lock = threading.RLock()
        self.inbox: deque[Incoming] = deque()
        self.files: deque[int] = deque()
        self.ended = False
        """True once the other end has closed. `inbox` may still hold its messages."""

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def hang_up(self) -> None:
        """Shut the socket down and close it, even if a forked process still has a copy."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def send(self, message: object, files: Sequence[int] = ()) -> None:
        """Send a message, with any file descriptors in `files`. Any thread may call this.

        If the other end has closed, the message is dropped. The next read notices the closure.
        """
        self.send_encoded(_encode(message), files)

    def send_encoded(self, body: bytes, files: Sequence[int] = ()) -> None:
        """Like `send`, for a message that is already encoded."""
        frame = len(body).to_bytes(_HEADER_BYTES) + body
        try:
            with self._send_lock:
                if files:
                    frame = frame[socket.send_fds(self._socket, [frame], files) :]
                if frame:
                    self._socket.sendall(frame)
        except ConnectionError:
            pass

    def receive(self) -> Incoming | None:
        """Wait for the next message. Return None if the other end has closed."""
        while not self.inbox and not self.ended:
            self.fill(wait=True)
        return self.inbox.popleft() if self.inbox else None

    def fill(self, wait: bool = False) -> bool:
        """Read once into `inbox`, blocking only if `wait`. Return True if any bytes arrived."""
        flags = 0 if wait else _DONT_WAIT
        try:
            if self._takes_files:
                chunk, ancillary, _, _ = self._socket.recvmsg(
                    _READ_BYTES, socket.CMSG_SPACE(64), flags
                )
                for _, _, descriptors in ancillary:
                    self.files.extend(memoryview(descriptors).cast("i"))
            else:
                chunk = self._socket.recv(_READ_BYTES, flags)
        except BlockingIOError:
            return False
        except ConnectionError:
            chunk = b""
        self.ended = not chunk
        self._buffer += chunk
        self._decode_buffer()
        return not self.ended

    def _decode_buffer(self) -> None:
        """Move each complete message from the buffer to `inbox`."""
        buffer, start = self._buffer, 0
        while len(buffer) - start >= _HEADER_BYTES:
            end = start + _HEADER_BYTES + int.from_bytes(buffer[start : start + _HEADER_BYTES])
            if end > len(buffer):
                break
            self.inbox.append(self._decoder.decode(buffer[start + _HEADER_BYTES : end]))
            start = end
        del buffer[:start]


_MAX_WAIT = 3600.0


class Poller:
    """Calls a handler for each file descriptor that is readable.

    Unlike `selectors`, it makes no system call to add or remove a descriptor.
    """

    def __init__(self) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}

    def listen(self, descriptor: int, handler: Callable[[], object]) -> None:
        """Have `dispatch` call `handler` whenever the descriptor is readable."""
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, select.POLLIN)

    def ignore(self, descriptor: int) -> None:
        """Stop watching a descriptor, if it is being watched."""
        if self._handlers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def dispatch(self, timeout: float) -> None:
        """Wait up to `timeout` seconds, and call the handlers of the readable descriptors."""
        handlers = self._handlers
        ready = self._poll.poll(math.ceil(1000 * min(max(timeout, 0), _MAX_WAIT)))
        for descriptor, handler in [(descriptor, handlers[descriptor]) for descriptor, _ in ready]:
            # An earlier handler may have closed this descriptor, and another may have its number.
            if handlers.get(descriptor) is handler:
                handler()
