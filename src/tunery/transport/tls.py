"""Encrypts the TCP transport's sockets with TLS, in the controller and in an agent.

A listener makes a certificate that lasts only as long as it does, and that nobody vouches for. The
handshake in `handshake.py` is what proves that the certificate is the controller's.
"""

import secrets
import socket
import ssl
import tempfile
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import NamedTuple

_READ_BYTES = 1 << 18


class Identity(NamedTuple):
    """A listener's TLS settings, and its certificate as DER."""

    context: ssl.SSLContext
    certificate: bytes


def new_identity() -> Identity:
    """Make a key and a certificate for one listener."""
    # Only a sweep that listens needs this library. A worker never loads it.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tunery")])
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now, now + timedelta(days=3650)
    ).sign(key, hashes.SHA256())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    # `ssl` loads a key only from a file, so it is written under a password that is then forgotten.
    pem, password = serialization.Encoding.PEM, secrets.token_hex().encode()
    encryption = serialization.BestAvailableEncryption(password)
    with tempfile.NamedTemporaryFile() as file:
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
        file.write(certificate.public_bytes(pem))
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return Identity(context, certificate.public_bytes(serialization.Encoding.DER))


@cache
def _connector_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    context.verify_mode = ssl.CERT_NONE  # The token's handshake checks the certificate instead.
    return context


class TlsSocket:
    """Encrypts what is written to a socket, and decrypts what is read. The socket may block or not.

    One thread may read while another writes. Methods raise `OSError` once the socket is broken or
    its bytes are damaged.

    Args:
        sock: A connected socket.
        identity: The listener's identity, or None at the connector's end.
    """

    def __init__(self, sock: socket.socket, identity: Identity | None) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.unsent = bytearray()
        """The encrypted bytes that the socket has yet to accept."""
        self.unread = bytearray()
        """The decrypted bytes that have arrived. The caller removes those that it has used."""
        self.is_secure = False
        """True once the TLS handshake is complete."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = identity.context if identity else _connector_context()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, identity is not None)
        self._lock = threading.RLock()
        self._decrypt(b"")

    @property
    def peer_certificate(self) -> bytes:
        """Return the certificate whose key the listener has proved to hold, as DER."""
        if not (certificate := self._tls.getpeercert(binary_form=True)):
            raise OSError("it showed no certificate")
        return certificate

    def put(self, data: bytes) -> None:
        """Encrypt `data`, and add it to `unsent`."""
        rest = memoryview(data)
        with self._lock:
            while rest:
                rest = rest[self._tls.write(rest) :]
            self.unsent += self._outgoing.read()

    def write(self) -> None:
        """Send as much of `unsent` as the socket accepts now."""
        with self._lock, suppress(BlockingIOError):
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]

    def read(self) -> None:
        """Read once. That advances the TLS handshake, or adds to `unread`."""
        with suppress(BlockingIOError):
            if not (data := self.socket.recv(_READ_BYTES)):
                raise ConnectionResetError("the connection was closed")
            self._decrypt(data)

    def _decrypt(self, data: bytes) -> None:
        with self._lock:
            self._incoming.write(data)
            with suppress(ssl.SSLWantReadError):
                if not self.is_secure:
                    self._tls.do_handshake()
                    self.is_secure = True
                while more := self._tls.read(_READ_BYTES):
                    self.unread += more
                raise ConnectionResetError("the connection was closed")
            self.unsent += self._outgoing.read()
