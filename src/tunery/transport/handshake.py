"""Proves that both ends of a TLS socket have the token, and that nobody stands between them.

It runs in both the controller and the agent. The listener sends a challenge, the connector a
request, and the listener a reply.

Each end signs the exchange with a key that is derived from the token and from the listener's
certificate. A party in the middle must show a certificate of its own, so the two ends get different
keys, and neither accepts the other's signature.
"""

import hmac
import secrets
import struct
from functools import lru_cache
from hashlib import scrypt, sha256
from typing import NamedTuple

GREETING = b"tunery\x00\x02"
"""What a listener sends before TLS begins. The last byte is the protocol's version."""

_NONCE_BYTES = _PROOF_BYTES = 32
_REQUEST = struct.Struct("!16s?Q")
_REPLY = struct.Struct("!?Qd")
CHALLENGE_SIZE = _NONCE_BYTES
REQUEST_SIZE = _NONCE_BYTES + _REQUEST.size + _PROOF_BYTES
REPLY_SIZE = _REPLY.size + _PROOF_BYTES
REFUSAL = bytes(REPLY_SIZE)


class HandshakeRequest(NamedTuple):
    """A request to open a connection, or to resume one after `received` frames."""

    connection: bytes
    is_new: bool
    received: int


class HandshakeReply(NamedTuple):
    """The listener's reply. `is_known` is false if it no longer has the connection."""

    is_known: bool
    received: int
    patience: float


class Handshake:
    """One end's side of one handshake. Each proof covers all that was exchanged before it.

    `certificate` is the listener's, as this end of the TLS socket sees it.
    """

    def __init__(self, token: str, certificate: bytes) -> None:
        self._key = _key_of(token, certificate)
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        self._transcript = GREETING

    def write_challenge(self) -> bytes:
        self._transcript += self._nonce
        return self._nonce

    def write_request(self, challenge: bytes, request: HandshakeRequest) -> bytes:
        self._transcript += challenge
        return self._signed(b"request", self._nonce + _REQUEST.pack(*request))

    def read_request(self, data: bytes) -> HandshakeRequest | None:
        """Decode a request. Return None if it doesn't prove the token."""
        is_proved = self._is_signed(b"request", data)
        return HandshakeRequest(*_REQUEST.unpack_from(data, _NONCE_BYTES)) if is_proved else None

    def write_reply(self, reply: HandshakeReply) -> bytes:
        return self._signed(b"reply", _REPLY.pack(*reply))

    def read_reply(self, data: bytes) -> HandshakeReply | None:
        """Decode a reply. Return None if it doesn't prove the token."""
        is_proved = self._is_signed(b"reply", data)
        return HandshakeReply(*_REPLY.unpack_from(data)) if is_proved else None

    def _signed(self, purpose: bytes, body: bytes) -> bytes:
        """Add `body` to the transcript, and return it with its proof appended."""
        self._transcript += body
        return body + hmac.digest(self._key, purpose + b"\0" + self._transcript, "sha256")

    def _is_signed(self, purpose: bytes, data: bytes) -> bool:
        return hmac.compare_digest(data, self._signed(purpose, data[:-_PROOF_BYTES]))


@lru_cache(maxsize=8)
def _key_of(token: str, certificate: bytes) -> bytes:
    """Derive the key slowly, since a false listener could test guesses against a signature."""
    secret, salt = token.encode(errors="surrogateescape"), sha256(certificate).digest()
    return scrypt(secret, salt=salt, n=2**14, r=8, p=1)
