"""The protocol of a TCP connection after its handshake: packets, and resuming on a new socket.

It runs in both the controller and the agent.
"""

import selectors
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from functools import partial

from tunery.transport.connection import CLOSED, MAX_FRAME_BYTES, SILENT, BaseConnection, Receiver
from tunery.transport.io_loop import IOLoop
from tunery.transport.tls import TlsSocket

_HEADER = struct.Struct("!BIQ")
"""The kind, the payload's size, and how many frames the sender has received."""

_PINGS = 12
"""The number of pings in one `patience` period. A socket that misses three is replaced."""

_SECONDS_TO_RECONNECT = 4.0
"""How long a listener waits for a host to reconnect after its socket was closed.

A network outage is silent. A closed socket means that the host died, or will soon reconnect.
"""

_BATCH_BYTES = 1 << 18
_ACK_AFTER_BYTES = 1 << 16


class PacketKind(IntEnum):
    FRAME = 1
    LAST = 2
    PING = 3


class PacketSocket:
    """Sends and receives packets on a TLS socket, which it makes non-blocking.

    It raises `OSError` once the socket is broken, or a packet is damaged.
    """

    def __init__(self, tls: TlsSocket) -> None:
        tls.socket.setblocking(False)
        self._tls = tls
        self.socket, self.write = tls.socket, tls.write

    @property
    def unsent(self) -> bytearray:
        return self._tls.unsent

    def put(self, kind: PacketKind, received: int, payload: bytes = b"") -> None:
        """Add a packet to `unsent`. It acknowledges that `received` frames have arrived."""
        with suppress(OSError):  # A read has found damage, so the frame will go on a new socket.
            self._tls.put(_HEADER.pack(kind, len(payload), received) + payload)

    def read(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield each complete packet's kind, acknowledged count and payload, and read once."""
        yield from self._complete_packets()
        self._tls.read()
        yield from self._complete_packets()

    def _complete_packets(self) -> Iterator[tuple[int, int, bytes]]:
        unread = self._tls.unread
        while len(unread) >= _HEADER.size:
            kind, size, received = _HEADER.unpack_from(unread)
            if size > MAX_FRAME_BYTES:
                raise OSError("a packet was damaged")
            if len(unread) < (end := _HEADER.size + size):
                return
            with memoryview(unread) as view:
                payload = bytes(view[_HEADER.size : end])
            del unread[:end]
            yield kind, received, payload


def seconds_between_ticks(patience: float) -> float:
    return min(0.5, patience / _PINGS / 2)


class TcpConnection(BaseConnection):
    """One end of a connection, which can outlive its socket.

    Frames are kept until they are acknowledged, and are sent again on the next socket. The methods
    of `Connection` are thread-safe. The others must run in the `IOLoop`'s thread.
    """

    def __init__(
        self, receiver: Receiver, loop: IOLoop, patience: float, is_listener: bool
    ) -> None:
        super().__init__(receiver, is_known=not is_listener)
        self.received = 0
        self.is_over = False
        self._loop, self._patience, self._is_listener = loop, patience, is_listener
        self._lock = threading.RLock()
        self._packet_socket: PacketSocket | None = None
        self._unwritten: deque[bytes | None] = deque()
        self._unconfirmed: deque[bytes | None] = deque()
        self._confirmed = self._backlog = self._unacknowledged_bytes = 0
        self._is_last_queued = self._is_waiting_to_write = False
        self._heard_at = self._wrote_at = time.monotonic()
        self._socket_closed_at: float | None = None

    @property
    def backlog(self) -> int:
        return self._backlog

    def attach(self, packet_socket: PacketSocket, received: int) -> None:
        """Continue on a new socket. Send again all frames after the first `received`."""
        with self._lock:
            if self.is_over or not self._confirm(received):
                self._loop.drop(packet_socket.socket)
                return
            self._detach()
            self._unwritten.extendleft(reversed(self._unconfirmed))
            self._unconfirmed.clear()
            self._packet_socket, self._heard_at, self._socket_closed_at = (
                packet_socket,
                time.monotonic(),
                None,
            )
            self._write_and_watch()
        # Packets may have been read together with the handshake's reply.
        self._loop.call(partial(self._serve, selectors.EVENT_READ))

    def tick(self, now: float) -> None:
        """End the connection, replace its socket or send a ping, if one of these is due."""
        silence, between_pings = now - self._heard_at, self._patience / _PINGS
        if silence > self._patience:
            self.end(SILENT)
        elif self._socket_closed_at and now - self._socket_closed_at > _SECONDS_TO_RECONNECT:
            self.end("its process ended, or its connection was closed")
        elif self._packet_socket and silence > 3 * between_pings:
            self._break()
        elif self._unacknowledged_bytes or now - self._wrote_at > between_pings:
            self._ping()

    def end(self, cause: str) -> None:
        """End the connection at once, drop its queued frames, and tell the receiver why."""
        with self._lock:
            self.is_over = self._is_last_queued = True
            self._detach()
            self._unwritten.clear()
            self._unconfirmed.clear()
            self._backlog = 0
        self.lose(cause)

    def on_break(self) -> None:
        """React to a broken socket. The listener's end just waits for the host to reconnect."""

    def _enqueue(self, frame: bytes | None) -> None:
        with self._lock:
            if self._is_last_queued:
                return
            self._is_last_queued = frame is None
            self._unwritten.append(frame)
            self._backlog += len(frame or b"")
            if not self._packet_socket or self._is_waiting_to_write:
                return
            # Writing it here saves waking the thread, which is most of a small frame's delay.
            if len(frame or b"") < _BATCH_BYTES:
                self._write(self._packet_socket)
            if self._unwritten or self._packet_socket.unsent:
                self._is_waiting_to_write = True
                self._loop.call(self._write_and_watch)

    def _write(self, packet_socket: PacketSocket) -> None:
        """Turn queued frames into packets, and send what the socket accepts. Hold the lock."""
        while self._unwritten and len(packet_socket.unsent) < _BATCH_BYTES:
            self._unconfirmed.append(frame := self._unwritten.popleft())
            packet_socket.put(
                PacketKind.LAST if frame is None else PacketKind.FRAME, self.received, frame or b""
            )
            self._unacknowledged_bytes = 0
        if packet_socket.unsent:
            self._wrote_at = time.monotonic()
            with suppress(OSError):  # The next reads drain the socket, and then notice the error.
                packet_socket.write()

    def _write_and_watch(self) -> None:
        """Write what is possible now, and have the loop continue when the socket is writable."""
        with self._lock:
            if packet_socket := self._packet_socket:
                self._write(packet_socket)
                self._is_waiting_to_write = bool(self._unwritten or packet_socket.unsent)
                self._loop.watch(packet_socket.socket, self._serve, self._is_waiting_to_write)

    def _ping(self) -> None:
        """Send a ping, which also acknowledges the frames received so far."""
        with self._lock:
            if (packet_socket := self._packet_socket) and not packet_socket.unsent:
                packet_socket.put(PacketKind.PING, self.received)
                self._unacknowledged_bytes = 0
                self._write(packet_socket)
                if packet_socket.unsent:
                    self._write_and_watch()

    def _serve(self, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            self._write_and_watch()
        if events & selectors.EVENT_READ and (packet_socket := self._packet_socket):
            try:
                self._read(packet_socket)
            except OSError as error:
                if self._is_listener and isinstance(error, ConnectionError):
                    self._socket_closed_at = time.monotonic()
                self._break()

    def _read(self, packet_socket: PacketSocket) -> None:
        for kind, received, payload in packet_socket.read():
            with self._lock:
                if not self._confirm(received):
                    raise OSError("the other end acknowledged an impossible number of frames")
                if kind != PacketKind.PING:
                    self.received += 1
                    self._unacknowledged_bytes += len(payload) + 1
                is_done = self._is_last_queued and not (self._unwritten or self._unconfirmed)
            if kind == PacketKind.LAST or is_done:
                self._ping()
                self.end(CLOSED)
                return
            if kind == PacketKind.FRAME:
                self.deliver(payload)
        self._heard_at = time.monotonic()
        if self._unacknowledged_bytes >= _ACK_AFTER_BYTES:
            self._ping()

    def _confirm(self, received: int) -> bool:
        """Drop the frames that the other end has received. Return False if its count is invalid."""
        if not 0 <= received - self._confirmed <= len(self._unconfirmed):
            return False
        for _ in range(received - self._confirmed):
            self._backlog -= len(self._unconfirmed.popleft() or b"")
        self._confirmed = received
        return True

    def _break(self) -> None:
        self._detach()
        self.on_break()

    def _detach(self) -> None:
        with self._lock:
            if packet_socket := self._packet_socket:
                self._packet_socket = None
                self._loop.drop(packet_socket.socket)
