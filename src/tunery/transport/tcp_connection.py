"""One connection over TCP: its handshake, its packets, and the thread that serves its socket.

The door sends a challenge, the dialer a request, and the door an answer. The dialer's proof comes
first, so a stranger gets nothing from a door to guess the token by.
"""

import hmac
import os
import secrets
import selectors
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from tunery.transport.connection import CLOSED, MAX_FRAME_BYTES, SILENT, BaseConnection, Receiver

GREETING = b"tunery\x00\x01"
"""Its last byte is the version of all that follows."""

_NONCE = _PROOF = 32
_REQUEST = struct.Struct("!16s?Q")
_ANSWER = struct.Struct("!?Qd")
CHALLENGE_SIZE = len(GREETING) + _NONCE
REQUEST_SIZE = _NONCE + _REQUEST.size + _PROOF
ANSWER_SIZE = _ANSWER.size + _PROOF
REFUSAL = bytes(ANSWER_SIZE)

_HEADER = struct.Struct("!BIQ")
"""The kind, the payload's size, and how many frames the sender has received."""

_TAG = 16
_READ = 1 << 18

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

_PINGS = 12
"""Within the patience. A connection that misses three is replaced."""

_SECONDS_TO_RECONNECT = 4.0
"""A cut link is silent. A connection that is closed belongs to a dead process, or is redialled."""

_BATCH = 1 << 18
_ACK_AFTER_BYTES = 1 << 16


class HandshakeRequest(NamedTuple):
    line: bytes
    is_new: bool
    received: int


class HandshakeReply(NamedTuple):
    is_known: bool
    received: int
    patience: float


class Keys(NamedTuple):
    """For one connection's packets."""

    sending: bytes
    receiving: bytes


def new_challenge() -> bytes:
    return GREETING + secrets.token_bytes(_NONCE)


class Handshake:
    """One end's part. Each proof and key covers all that was said before it."""

    def __init__(self, token: str, challenge: bytes) -> None:
        self._token = token.encode(errors="surrogateescape")
        self._said = challenge

    def write_request(self, request: HandshakeRequest) -> bytes:
        return self._signed(b"request", secrets.token_bytes(_NONCE) + _REQUEST.pack(*request))

    def read_request(self, data: bytes) -> HandshakeRequest | None:
        is_proved = self._is_signed(b"request", data)
        return HandshakeRequest(*_REQUEST.unpack_from(data, _NONCE)) if is_proved else None

    def write_answer(self, answer: HandshakeReply) -> bytes:
        return self._signed(b"answer", _ANSWER.pack(*answer))

    def read_answer(self, data: bytes) -> HandshakeReply | None:
        return (
            HandshakeReply(*_ANSWER.unpack_from(data)) if self._is_signed(b"answer", data) else None
        )

    def keys(self, is_listener: bool) -> Keys:
        down, up = self._derive(b"from the door"), self._derive(b"from the dialer")
        return Keys(down, up) if is_listener else Keys(up, down)

    def _signed(self, purpose: bytes, body: bytes) -> bytes:
        self._said += body
        return body + self._derive(purpose)

    def _is_signed(self, purpose: bytes, data: bytes) -> bool:
        return hmac.compare_digest(data, self._signed(purpose, data[:-_PROOF]))

    def _derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self._token, purpose + b"\0" + self._said, "sha256")


class PacketKind(IntEnum):
    FRAME = 1
    LAST = 2
    PING = 3


class PacketSocket:
    """Never waits. Once it is of no more use, it raises `OSError`."""

    def __init__(self, connection: socket.socket, keys: Keys) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.unsent = bytearray()
        self._unread = bytearray()
        self._sending, self._receiving = _Signer(keys.sending), _Signer(keys.receiving)

    def put(self, kind: PacketKind, received: int, payload: bytes = b"") -> None:
        header = _HEADER.pack(kind, len(payload), received)
        self.unsent += header
        self.unsent += payload
        self.unsent += self._sending.tag(header, payload)

    def write(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            return

    def read(self) -> Iterator[tuple[int, int, bytes]]:
        """The kind, count and payload of each packet that is now whole."""
        try:
            data = self.socket.recv(_READ)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError
        unread = self._unread
        unread += data
        while len(unread) >= _HEADER.size:
            kind, size, received = _HEADER.unpack_from(unread)
            if size > MAX_FRAME_BYTES:
                raise OSError("a packet was damaged")
            if len(unread) < (end := _HEADER.size + size) + _TAG:
                return
            with memoryview(unread) as view:
                header, payload = bytes(view[: _HEADER.size]), bytes(view[_HEADER.size : end])
            tag = self._receiving.tag(header, payload)
            if not hmac.compare_digest(tag, unread[end : end + _TAG]):
                raise OSError("a packet was damaged")
            del unread[: end + _TAG]
            yield kind, received, payload


class _Signer:
    def __init__(self, key: bytes) -> None:
        self._keyed = hmac.new(key, digestmod="sha256")
        self._count = 0

    def tag(self, header: bytes, payload: bytes) -> bytes:
        self._count += 1
        signature = self._keyed.copy()
        signature.update(self._count.to_bytes(8) + header)
        signature.update(payload)
        return signature.digest()[:_TAG]


def close_in_forks(connection: socket.socket) -> socket.socket:
    """A fork that held a socket open would hide this process's death from the other end."""
    _sockets.add(connection)
    return connection


def _close_all() -> None:
    for connection in list(_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_all)


class IOLoop:
    """Only `call` and `stop` are for other threads."""

    def __init__(self, tick: Callable[[float], None], seconds_between_ticks: float) -> None:
        self.seconds_between_ticks = seconds_between_ticks
        self._tick = tick
        self._selector = selectors.DefaultSelector()
        self._calls: deque[Callable[[], object]] = deque()
        self._bell, self._button = map(close_in_forks, socket.socketpair())
        self._button.setblocking(False)
        self._is_running = True
        self.watch(self._bell, lambda _: self._bell.recv(4096))
        self._thread = threading.Thread(target=self._run, name="tunery-lines", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call(self, work: Callable[[], object]) -> None:
        self._calls.append(work)
        with suppress(OSError):  # It has been rung enough, or the thread has ended.
            self._button.send(b"!")

    def stop(self, is_done: Callable[[], bool], seconds: float) -> None:
        """Closes every socket, once `is_done` or after `seconds`."""
        deadline, tick = time.monotonic() + seconds, self._tick

        def last_ticks(now: float) -> None:
            tick(now)
            self._is_running = now < deadline and not is_done()

        def begin() -> None:
            self._tick, self.seconds_between_ticks = last_ticks, 0.01

        self.call(begin)
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds + 1)

    def watch(
        self, connection: socket.socket, serve: Callable[[int], object], writing: bool = False
    ) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if writing else 0)
        try:
            self._selector.modify(connection, events, serve)
        except KeyError:
            self._selector.register(connection, events, serve)

    def ignore(self, connection: socket.socket) -> None:
        with suppress(KeyError):
            self._selector.unregister(connection)

    def drop(self, connection: socket.socket) -> None:
        self.ignore(connection)
        connection.close()

    def _run(self) -> None:
        ticked, watched = time.monotonic(), self._selector.get_map()
        while self._is_running:
            wait = ticked + self.seconds_between_ticks - time.monotonic()
            for key, events in self._selector.select(max(wait, 0)):
                # Serving one socket may have dropped another.
                if (current := watched.get(key.fd)) and current.fileobj is key.fileobj:
                    current.data(events)
            while self._calls:
                self._calls.popleft()()
            if (now := time.monotonic()) >= ticked + self.seconds_between_ticks:
                ticked = now
                self._tick(now)
        for key in list(watched.values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._selector.close()
        self._button.close()


def seconds_between_ticks(patience: float) -> float:
    return min(0.5, patience / _PINGS / 2)


class TcpConnection(BaseConnection):
    """Apart from a `Line`'s own, its methods are for the switchboard's thread."""

    def __init__(
        self, receiver: Receiver, board: IOLoop, patience: float, is_listener: bool
    ) -> None:
        super().__init__(receiver, is_known=not is_listener)
        self.received = 0
        self.is_over = False
        self._board, self._patience, self._is_listener = board, patience, is_listener
        self._lock = threading.RLock()
        self._wire: PacketSocket | None = None
        self._unwritten: deque[bytes | None] = deque()
        self._unconfirmed: deque[bytes | None] = deque()
        self._confirmed = self._backlog = self._owed_bytes = 0
        self._is_last_posted = self._is_waiting_to_write = False
        self._heard_at = self._wrote_at = time.monotonic()
        self._hung_up_at: float | None = None

    @property
    def backlog(self) -> int:
        return self._backlog

    def attach(self, wire: PacketSocket, received: int) -> None:
        """Goes on over a new connection. The other end has `received` that many frames."""
        with self._lock:
            if self.is_over or not self._confirm(received):
                self._board.drop(wire.socket)
                return
            self._detach()
            self._unwritten.extendleft(reversed(self._unconfirmed))
            self._unconfirmed.clear()
            self._wire, self._heard_at, self._hung_up_at = wire, time.monotonic(), None
            self._write_and_watch()

    def tick(self, now: float) -> None:
        silence, between_pings = now - self._heard_at, self._patience / _PINGS
        if silence > self._patience:
            self.end(SILENT)
        elif self._hung_up_at and now - self._hung_up_at > _SECONDS_TO_RECONNECT:
            self.end("its process ended, or its connection was closed")
        elif self._wire and silence > 3 * between_pings:
            self._break()
        elif self._owed_bytes or now - self._wrote_at > between_pings:
            self._ping()

    def end(self, cause: str) -> None:
        with self._lock:
            self.is_over = self._is_last_posted = True
            self._detach()
            self._unwritten.clear()
            self._unconfirmed.clear()
            self._backlog = 0
        self.lose(cause)

    def on_break(self) -> None:
        """A door's end waits to be dialled again."""

    def _post(self, frame: bytes | None) -> None:
        with self._lock:
            if self._is_last_posted:
                return
            self._is_last_posted = frame is None
            self._unwritten.append(frame)
            self._backlog += len(frame or b"")
            if not self._wire or self._is_waiting_to_write:
                return
            # Writing it here saves waking the thread, which is most of a small frame's delay.
            if len(frame or b"") < _BATCH:
                self._write(self._wire)
            if self._unwritten or self._wire.unsent:
                self._is_waiting_to_write = True
                self._board.call(self._write_and_watch)

    def _write(self, wire: PacketSocket) -> None:
        while self._unwritten and len(wire.unsent) < _BATCH:
            self._unconfirmed.append(frame := self._unwritten.popleft())
            wire.put(
                PacketKind.LAST if frame is None else PacketKind.FRAME, self.received, frame or b""
            )
            self._owed_bytes = 0
        if wire.unsent:
            self._wrote_at = time.monotonic()
            with suppress(OSError):  # Reading will find it broken, after what there is to read.
                wire.write()

    def _write_and_watch(self) -> None:
        with self._lock:
            if wire := self._wire:
                self._write(wire)
                self._is_waiting_to_write = bool(self._unwritten or wire.unsent)
                self._board.watch(wire.socket, self._serve, self._is_waiting_to_write)

    def _ping(self) -> None:
        with self._lock:
            if (wire := self._wire) and not wire.unsent:
                wire.put(PacketKind.PING, self.received)
                self._owed_bytes = 0
                self._write(wire)
                if wire.unsent:
                    self._write_and_watch()

    def _serve(self, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            self._write_and_watch()
        if events & selectors.EVENT_READ and (wire := self._wire):
            try:
                self._read(wire)
            except OSError as error:
                if self._is_listener and isinstance(error, ConnectionError):
                    self._hung_up_at = time.monotonic()
                self._break()

    def _read(self, wire: PacketSocket) -> None:
        for kind, received, payload in wire.read():
            with self._lock:
                if not self._confirm(received):
                    raise OSError("the other end has lost count")
                if kind != PacketKind.PING:
                    self.received += 1
                    self._owed_bytes += len(payload) + 1
                is_done = self._is_last_posted and not (self._unwritten or self._unconfirmed)
            if kind == PacketKind.LAST or is_done:
                self._ping()
                self.end(CLOSED)
                return
            if kind == PacketKind.FRAME:
                self.deliver(payload)
        self._heard_at = time.monotonic()
        if self._owed_bytes >= _ACK_AFTER_BYTES:
            self._ping()

    def _confirm(self, received: int) -> bool:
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
            if wire := self._wire:
                self._wire = None
                self._board.drop(wire.socket)
