"""The TCP transport: `TcpListener` runs in the controller, and `TcpConnector` in an agent.

This module opens and reopens the sockets. `tls.py` encrypts them, `handshake.py` checks the token,
and `tcp_connection.py` has the protocol that they then carry.
"""

import errno
import resource
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

from tunery.model.errors import InputError
from tunery.transport import handshake
from tunery.transport.addresses import format_address
from tunery.transport.connection import (
    GIVEN_UP,
    SECONDS_TO_CLOSE,
    Connection,
    Receiver,
    Unreachable,
)
from tunery.transport.handshake import Handshake, HandshakeReply, HandshakeRequest
from tunery.transport.io_loop import IOLoop, close_in_forks
from tunery.transport.tcp_connection import PacketSocket, TcpConnection, seconds_between_ticks
from tunery.transport.tls import TlsSocket, new_identity

_MAX_UNVERIFIED = 1024
_HANDSHAKE_TIMEOUT = 10.0
_DESCRIPTORS = 8192


@dataclass(slots=True)
class _Unverified:
    """A peer that has connected, but has not yet proved that it has the token."""

    tls: TlsSocket
    since: float = field(default_factory=time.monotonic)
    handshake: Handshake | None = None
    """The token's handshake, which begins once that of TLS is complete."""


class TcpListener:
    """The controller's end of the TCP transport. One thread serves all its connections.

    Args:
        host: The address to listen at. An empty one means every interface.
        port: The port to listen at, or 0 for any free one.
        token: The secret that a host must prove that it has.
        receiver: Gets the frames of all connections.
        patience: The seconds of silence after which a connection is lost.
    """

    def __init__(
        self, host: str, port: int, token: str, receiver: Receiver, *, patience: float = 60.0
    ) -> None:
        allow_many_descriptors()
        self._identity = new_identity()
        self._listener = close_in_forks(_listen(host, port))
        self.port: int = self._listener.getsockname()[1]
        self._token, self._receiver, self._patience = token, receiver, patience
        self._unverified: dict[socket.socket, _Unverified] = {}
        self._connections: dict[bytes, TcpConnection] = {}
        self._is_closing = False
        self._loop = IOLoop(self._tick, seconds_between_ticks(patience))
        self._loop.watch(self._listener, self._accept)
        self._loop.start()

    def close(self) -> None:
        """Close all connections, and wait a few seconds at most for sent frames to arrive."""

        def close_connections() -> None:
            for connection in self._connections.values():
                connection.close()

        self._is_closing = True
        self._loop.call(close_connections)
        self._loop.stop(lambda: not self._connections, SECONDS_TO_CLOSE)

    def _accept(self, _: int) -> None:
        """Accept a socket, and greet it."""
        try:
            sock = close_in_forks(self._listener.accept()[0])
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._make_room()
            return
        if len(self._unverified) >= _MAX_UNVERIFIED:
            self._make_room()
        try:
            sock.setblocking(False)
            sock.send(handshake.GREETING)
            peer = self._unverified[sock] = _Unverified(TlsSocket(sock, self._identity))
        except OSError:
            sock.close()
        else:
            self._loop.watch(sock, lambda _: self._read_request(sock, peer))

    def _make_room(self) -> None:
        """Drop the oldest unverified peer. If there is none, stop accepting for a moment."""
        if self._unverified:
            self._drop_peer(next(iter(self._unverified)))
        else:
            self._loop.ignore(self._listener)  # Until the next tick.

    def _read_request(self, sock: socket.socket, peer: _Unverified) -> None:
        """Advance a peer's handshakes. Once its request is complete, admit or drop the peer."""
        tls = peer.tls
        with suppress(OSError):
            tls.read()
            if tls.is_secure and not peer.handshake:
                peer.handshake = Handshake(self._token, self._identity.certificate)
                tls.put(peer.handshake.write_challenge())
            tls.write()
            if not peer.handshake or len(tls.unread) < handshake.REQUEST_SIZE:
                return
            if self._admit(tls, peer.handshake):
                del self._unverified[sock]
                return
            tls.write()
        self._drop_peer(sock)

    def _admit(self, tls: TlsSocket, proof: Handshake) -> bool:
        """Answer a handshake request. Return True if the socket now belongs to a connection."""
        if (request := proof.read_request(_receive(tls, handshake.REQUEST_SIZE))) is None:
            tls.put(handshake.REFUSAL)
            return False
        if request.is_new and self._is_closing:
            return False
        if request.is_new and request.connection not in self._connections:
            self._connections[request.connection] = TcpConnection(
                self._receiver, self._loop, self._patience, is_listener=True
            )
        connection = self._connections.get(request.connection)
        if connection is None or connection.is_over:
            tls.put(proof.write_reply(HandshakeReply(False, 0, self._patience)))
            return False
        tls.put(proof.write_reply(HandshakeReply(True, connection.received, self._patience)))
        connection.attach(PacketSocket(tls), request.received)
        return True

    def _drop_peer(self, sock: socket.socket) -> None:
        del self._unverified[sock]
        self._loop.drop(sock)

    def _tick(self, now: float) -> None:
        """Resume accepting, drop slow handshakes, and run each connection's timers."""
        self._loop.watch(self._listener, self._accept)
        for sock, peer in list(self._unverified.items()):
            if now - peer.since > _HANDSHAKE_TIMEOUT:
                self._drop_peer(sock)
        for name, connection in list(self._connections.items()):
            if connection.is_over:
                del self._connections[name]
            else:
                connection.tick(now)


def _listen(host: str, port: int) -> socket.socket:
    """Open a listening socket, or raise an `InputError` that says why that failed."""
    try:
        if host in ("", "::") and socket.has_dualstack_ipv6():
            listener = socket.create_server(
                ("", port), family=socket.AF_INET6, backlog=4096, dualstack_ipv6=True
            )
        else:
            found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            listener = socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        cause, fix = {
            errno.EADDRINUSE: ("the port is in use", "Choose another, or 0 for any free one."),
            errno.EACCES: ("the port is reserved", "Choose one above 1023."),
        }.get(
            getattr(error, "errno", 0),
            (
                "it is not an address of this machine",
                "Use one that is, or 0.0.0.0 for all of them.",
            ),
        )
        raise InputError(f"can't listen at {format_address(host, port)}: {cause}. {fix}") from None
    listener.setblocking(False)
    return listener


def allow_many_descriptors() -> None:
    """Raise this process's limit on open files if possible, since each host needs a socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_DESCRIPTORS, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


_MAX_PAUSE = 0.5
_SECONDS_OF_REFUSAL = 2.0
"""How long to retry a refused socket, as a tunnel may be restarting. Then the controller is gone.
"""


class TcpConnector:
    """A host's end of the TCP transport.

    `timeout` is the seconds that opening a socket may take. A reply may take three times as long.
    """

    def __init__(self, host: str, port: int, token: str, *, timeout: float = 3.0) -> None:
        self._host, self._port, self._token = host or "127.0.0.1", port, token
        self._address = format_address(self._host, port)
        self._timeout = timeout
        self._lock = threading.Lock()
        self._loop: IOLoop | None = None
        self._connections: list[TcpConnection] = []

    def connect(self, receiver: Receiver) -> Connection:
        name = secrets.token_bytes(16)
        try:
            packet_socket, reply = self._connect(HandshakeRequest(name, True, 0))
        except OSError as error:
            cause = error.strerror or str(error)
            raise Unreachable(f"no controller answers at {self._address} ({cause})") from None
        with self._lock:
            if self._loop is None:
                self._loop = IOLoop(self._tick, seconds_between_ticks(reply.patience))
                self._loop.start()
            connection = _ReconnectingConnection(
                receiver, self._loop, reply.patience, name, self._connect
            )
            self._connections.append(connection)
            self._loop.call(partial(connection.attach, packet_socket, 0))
        return connection

    def close(self) -> None:
        with self._lock:
            loop, connections, self._loop = self._loop, list(self._connections), None
        for connection in connections:
            connection.close()
        if loop:
            loop.stop(
                lambda: all(connection.is_over for connection in connections), SECONDS_TO_CLOSE
            )
        for connection in connections:
            connection.is_over = True

    def _tick(self, now: float) -> None:
        with self._lock:
            self._connections = [
                connection for connection in self._connections if not connection.is_over
            ]
            connections = list(self._connections)
        for connection in connections:
            connection.tick(now)

    def _connect(self, request: HandshakeRequest) -> tuple[PacketSocket, HandshakeReply]:
        """Open a socket and do the handshake. Return the socket and the listener's reply."""
        try:
            sock = socket.create_connection((self._host, self._port), self._timeout)
        except UnicodeError:
            raise InputError(
                f"{self._host!r} is not a valid host name. Check its spelling."
            ) from None
        with ExitStack() as on_failure:
            on_failure.enter_context(close_in_forks(sock))
            # On one machine, connecting to a free port can connect a socket to itself.
            if sock.getsockname() == sock.getpeername():
                raise ConnectionRefusedError("Connection refused")
            sock.settimeout(3 * self._timeout)
            if _read_greeting(sock) != handshake.GREETING:
                raise InputError(
                    f"the server at {self._address} is not a controller of this version of Tunery. "
                    "Check the port, and install the same version on both machines."
                )
            tls = TlsSocket(sock, None)
            challenge = _receive(tls, handshake.CHALLENGE_SIZE)
            proof = Handshake(self._token, tls.peer_certificate)
            tls.put(proof.write_request(challenge, request))
            if (reply := proof.read_reply(_receive(tls, handshake.REPLY_SIZE))) is None:
                raise InputError(
                    f"the controller at {self._address} has another token. Set TUNERY_TOKEN to "
                    "the one that it has. If it is the same, something on the way decrypts the "
                    "connection, so use another route."
                )
            packet_socket = PacketSocket(tls)
            on_failure.pop_all()
        return packet_socket, reply


class _ReconnectingConnection(TcpConnection):
    """The host's end of a connection. It opens a new socket whenever the old one breaks."""

    def __init__(
        self,
        receiver: Receiver,
        loop: IOLoop,
        patience: float,
        name: bytes,
        connect: Callable[[HandshakeRequest], tuple[PacketSocket, HandshakeReply]],
    ) -> None:
        super().__init__(receiver, loop, patience, is_listener=False)
        self._name, self._connect = name, connect

    def on_break(self) -> None:
        threading.Thread(target=self._reconnect, name="tunery-reconnect", daemon=True).start()

    def _reconnect(self) -> None:
        """Reconnect with backoff, until that works or the controller is known to be gone."""
        pause, broke_at = 0.01, time.monotonic()
        while not self.is_over:
            time.sleep(pause)
            try:
                packet_socket, reply = self._connect(
                    HandshakeRequest(self._name, False, self.received)
                )
            except (OSError, InputError) as error:
                is_late = time.monotonic() - broke_at > _SECONDS_OF_REFUSAL
                is_refused = isinstance(error, ConnectionRefusedError) and is_late
                if not (is_refused or isinstance(error, InputError)):
                    pause = min(2 * pause, _MAX_PAUSE)
                    continue
                self._loop.call(partial(self.end, "its process has ended"))
            else:
                if reply.is_known and not self.is_over:
                    self._loop.call(partial(self.attach, packet_socket, reply.received))
                else:
                    packet_socket.socket.close()
                    self._loop.call(partial(self.end, GIVEN_UP))
            return


def _receive(tls: TlsSocket, size: int) -> bytes:
    """Take `size` decrypted bytes. Until they have come, send what is unsent and wait."""
    while len(tls.unread) < size:
        while tls.unsent:
            tls.write()
        tls.read()
    data = bytes(tls.unread[:size])
    del tls.unread[:size]
    return data


def _read_greeting(sock: socket.socket) -> bytes:
    """Read the bytes that come before TLS, from a blocking socket."""
    data, size = b"", len(handshake.GREETING)
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += more
    return data
