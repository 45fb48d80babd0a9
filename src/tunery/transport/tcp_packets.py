"""How both ends of a connection prove that they have the token, in messages of fixed sizes.

The door sends a challenge, the dialer a request, and the door an answer. The dialer's proof comes
first, so a stranger gets nothing from a door to guess the token by.
"""

import hmac
import secrets
import socket
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from tunery.transport.connection import MAX_FRAME_BYTES

GREETING = b"tunery\x00\x01"
"""Its last byte is the version of all that follows."""

_NONCE = _PROOF = 32
_REQUEST = struct.Struct("!16s?Q")
_ANSWER = struct.Struct("!?Qd")

CHALLENGE_SIZE = len(GREETING) + _NONCE
REQUEST_SIZE = _NONCE + _REQUEST.size + _PROOF
ANSWER_SIZE = _ANSWER.size + _PROOF
REFUSAL = bytes(ANSWER_SIZE)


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

    def keys(self, is_door: bool) -> Keys:
        down, up = self._derive(b"from the door"), self._derive(b"from the dialer")
        return Keys(down, up) if is_door else Keys(up, down)

    def _signed(self, purpose: bytes, body: bytes) -> bytes:
        self._said += body
        return body + self._derive(purpose)

    def _is_signed(self, purpose: bytes, data: bytes) -> bool:
        return hmac.compare_digest(data, self._signed(purpose, data[:-_PROOF]))

    def _derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self._token, purpose + b"\0" + self._said, "sha256")


_HEADER = struct.Struct("!BIQ")
"""The kind, the payload's size, and how many frames the sender has received."""
_TAG = 16
_READ = 1 << 18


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
