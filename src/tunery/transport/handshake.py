"""Proves that both ends of a TLS socket have the token, and that nobody stands between them.

It runs in both the controller and the agent. The listener sends a challenge, the connector a
request, and the listener a reply.

A plain signature would let a false listener test guesses of the token offline. So the ends first
agree on a key by SPEKE (Jablon, 1996): Diffie-Hellman, with a generator that is a hash of the token
and of the listener's certificate. An end that has another token, or sees another certificate, gets
another key. All that it learns is that its one guess was wrong.
"""

import hmac
import secrets
import struct
from hashlib import sha256, shake_256
from typing import NamedTuple

GREETING = b"tunery\x00\x02"
"""What a listener sends before TLS begins. The last byte is the protocol's version."""

_PRIME = int(
    "FFFFFFFFFFFFFFFFC90FDAA22168C234C4C6628B80DC1CD129024E088A67CC74"
    "020BBEA63B139B22514A08798E3404DDEF9519B3CD3A431B302B0A6DF25F1437"
    "4FE1356D6D51C245E485B576625E7EC6F44C42E9A637ED6B0BFF5CB6F406B7ED"
    "EE386BFB5A899FA5AE9F24117C4B1FE649286651ECE45B3DC2007CB8A163BF05"
    "98DA48361C55D39A69163FA8FD24CF5F83655D23DCA3AD961C62F356208552BB"
    "9ED529077096966D670C354E4ABC9804F1746C08CA18217C32905E462E36CE3B"
    "E39E772C180E86039B2783A2EC07A28FB5C55DF06F4C52C9DE2BCBF695581718"
    "3995497CEA956AE515D2261898FA051015728E5A8AACAA68FFFFFFFFFFFFFFFF",
    16,
)
"""The safe prime of group 14 in RFC 3526."""
_EXPONENT_BITS = 256

_SHARE_BYTES, _PROOF_BYTES = 256, 32
_REQUEST = struct.Struct("!16s?Q")
_REPLY = struct.Struct("!?Qd")
CHALLENGE_SIZE = _SHARE_BYTES
REQUEST_SIZE = _SHARE_BYTES + _REQUEST.size + _PROOF_BYTES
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
        self._transcript = GREETING + sha256(certificate).digest()
        seed = shake_256(self._transcript + token.encode(errors="surrogateescape"))
        # A square lies in the subgroup of prime order, so a share tells nothing of its generator.
        generator = pow(int.from_bytes(seed.digest(_SHARE_BYTES + 32)), 2, _PRIME)
        self._exponent = secrets.randbits(_EXPONENT_BITS) | 1 << _EXPONENT_BITS
        self._share = pow(generator, self._exponent, _PRIME).to_bytes(_SHARE_BYTES)
        self._key = b""

    def write_challenge(self) -> bytes:
        self._transcript += self._share
        return self._share

    def write_request(self, challenge: bytes, request: HandshakeRequest) -> bytes:
        self._transcript += challenge
        self._agree(challenge)
        return self._signed(b"request", self._share + _REQUEST.pack(*request))

    def read_request(self, data: bytes) -> HandshakeRequest | None:
        """Decode a request. Return None if it doesn't prove the token."""
        self._agree(data[:_SHARE_BYTES])
        is_proved = self._is_signed(b"request", data)
        return HandshakeRequest(*_REQUEST.unpack_from(data, _SHARE_BYTES)) if is_proved else None

    def write_reply(self, reply: HandshakeReply) -> bytes:
        return self._signed(b"reply", _REPLY.pack(*reply))

    def read_reply(self, data: bytes) -> HandshakeReply | None:
        """Decode a reply. Return None if it doesn't prove the token."""
        is_proved = self._is_signed(b"reply", data)
        return HandshakeReply(*_REPLY.unpack_from(data)) if is_proved else None

    def _agree(self, share: bytes) -> None:
        """Derive the key from the other end's share."""
        if 1 < (number := int.from_bytes(share)) < _PRIME - 1:
            secret = pow(number, self._exponent, _PRIME).to_bytes(_SHARE_BYTES)
            self._key = sha256(secret).digest()
        else:  # Anyone could work out the powers of such a share, so no proof may pass.
            self._key = secrets.token_bytes()

    def _signed(self, purpose: bytes, body: bytes) -> bytes:
        """Add `body` to the transcript, and return it with its proof appended."""
        self._transcript += body
        return body + hmac.digest(self._key, purpose + b"\0" + self._transcript, "sha256")

    def _is_signed(self, purpose: bytes, data: bytes) -> bool:
        return hmac.compare_digest(data, self._signed(purpose, data[:-_PROOF_BYTES]))
