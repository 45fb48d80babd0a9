"""The controller's end of lines over TCP."""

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
from tunery.transport import tcp_connection
from tunery.transport.addresses import format_address
from tunery.transport.connection import (
    GIVEN_UP,
    SECONDS_TO_CLOSE,
    Connection,
    Receiver,
    Unreachable,
)
from tunery.transport.tcp_connection import (
    HandshakeReply,
    HandshakeRequest,
    IOLoop,
    PacketSocket,
    TcpConnection,
    close_in_forks,
    seconds_between_ticks,
)

_MAX_UNVERIFIED = 1024
_HANDSHAKE_TIMEOUT = 10.0
_DESCRIPTORS = 8192


@dataclass(slots=True)
class _Unverified:
    challenge: bytes = field(default_factory=tcp_connection.new_challenge)
    since: float = field(default_factory=time.monotonic)
    said: bytes = b""


class TcpListener:
    """An empty `host` is every interface."""

    def __init__(
        self, host: str, port: int, token: str, receiver: Receiver, *, patience: float = 60.0
    ) -> None:
        allow_many_descriptors()
        self._listener = close_in_forks(_listen(host, port))
        self.port: int = self._listener.getsockname()[1]
        self._token, self._receiver, self._patience = token, receiver, patience
        self._strangers: dict[socket.socket, _Unverified] = {}
        self._lines: dict[bytes, TcpConnection] = {}
        self._is_closing = False
        self._board = IOLoop(self._tick, seconds_between_ticks(patience))
        self._board.watch(self._listener, self._accept)
        self._board.start()

    def close(self) -> None:
        def close_lines() -> None:
            for line in self._lines.values():
                line.close()

        self._is_closing = True
        self._board.call(close_lines)
        self._board.stop(lambda: not self._lines, SECONDS_TO_CLOSE)

    def _accept(self, _: int) -> None:
        try:
            connection = close_in_forks(self._listener.accept()[0])
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._make_room()
            return
        if len(self._strangers) >= _MAX_UNVERIFIED:
            self._make_room()
        stranger = self._strangers[connection] = _Unverified()
        connection.setblocking(False)
        with suppress(OSError):
            connection.send(stranger.challenge)
        self._board.watch(connection, lambda _: self._hear(connection, stranger))

    def _make_room(self) -> None:
        if self._strangers:
            self._turn_away(next(iter(self._strangers)))
        else:
            self._board.ignore(self._listener)  # Until the next tick.

    def _hear(self, connection: socket.socket, stranger: _Unverified) -> None:
        try:
            data = connection.recv(tcp_connection.REQUEST_SIZE - len(stranger.said))
            stranger.said += data
            if data and len(stranger.said) < tcp_connection.REQUEST_SIZE:
                return
            if data and self._admit(connection, stranger):
                del self._strangers[connection]
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        self._turn_away(connection)

    def _admit(self, connection: socket.socket, stranger: _Unverified) -> bool:
        shake = tcp_connection.Handshake(self._token, stranger.challenge)
        if (request := shake.read_request(stranger.said)) is None:
            connection.send(tcp_connection.REFUSAL)
            return False
        if request.is_new and self._is_closing:
            return False
        if request.is_new and request.line not in self._lines:
            self._lines[request.line] = TcpConnection(
                self._receiver, self._board, self._patience, is_listener=True
            )
        line = self._lines.get(request.line)
        if line is None or line.is_over:
            connection.send(
                shake.write_answer(tcp_connection.HandshakeReply(False, 0, self._patience))
            )
            return False
        connection.send(
            shake.write_answer(tcp_connection.HandshakeReply(True, line.received, self._patience))
        )
        line.attach(PacketSocket(connection, shake.keys(is_listener=True)), request.received)
        return True

    def _turn_away(self, connection: socket.socket) -> None:
        del self._strangers[connection]
        self._board.drop(connection)

    def _tick(self, now: float) -> None:
        self._board.watch(self._listener, self._accept)
        for connection, stranger in list(self._strangers.items()):
            if now - stranger.since > _HANDSHAKE_TIMEOUT:
                self._turn_away(connection)
        for name, line in list(self._lines.items()):
            if line.is_over:
                del self._lines[name]
            else:
                line.tick(now)


def _listen(host: str, port: int) -> socket.socket:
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
            ("it is no address of this machine", "Use one that is, or 0.0.0.0 for all of them."),
        )
        raise InputError(f"can't listen at {format_address(host, port)}: {cause}. {fix}") from None
    listener.setblocking(False)
    return listener


def allow_many_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_DESCRIPTORS, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


_MAX_PAUSE = 0.5
_SECONDS_OF_REFUSAL = 2.0
"""A tunnel may be restarting. After that, the controller is taken to be gone."""


class TcpConnector:
    """`timeout` is the seconds that connecting may take. An answer may take three times that."""

    def __init__(self, host: str, port: int, token: str, *, timeout: float = 3.0) -> None:
        self._host, self._port, self._token = host or "127.0.0.1", port, token
        self._shown = format_address(self._host, port)
        self._timeout = timeout
        self._lock = threading.Lock()
        self._board: IOLoop | None = None
        self._lines: list[TcpConnection] = []

    def connect(self, receiver: Receiver) -> Connection:
        name = secrets.token_bytes(16)
        try:
            wire, answer = self._connect(HandshakeRequest(name, True, 0))
        except OSError as error:
            cause = error.strerror or str(error)
            raise Unreachable(f"no controller answers at {self._shown} ({cause})") from None
        with self._lock:
            if self._board is None:
                self._board = IOLoop(self._tick, seconds_between_ticks(answer.patience))
                self._board.start()
            line = _ReconnectingConnection(
                receiver, self._board, answer.patience, name, self._connect
            )
            self._lines.append(line)
            self._board.call(partial(line.attach, wire, 0))
        return line

    def close(self) -> None:
        with self._lock:
            board, lines, self._board = self._board, list(self._lines), None
        for line in lines:
            line.close()
        if board:
            board.stop(lambda: all(line.is_over for line in lines), SECONDS_TO_CLOSE)
        for line in lines:
            line.is_over = True

    def _tick(self, now: float) -> None:
        with self._lock:
            self._lines = [line for line in self._lines if not line.is_over]
            lines = list(self._lines)
        for line in lines:
            line.tick(now)

    def _connect(self, request: HandshakeRequest) -> tuple[PacketSocket, HandshakeReply]:
        try:
            connection = socket.create_connection((self._host, self._port), self._timeout)
        except UnicodeError:
            raise InputError(f"{self._host!r} can't be a host's name. Check it.") from None
        with ExitStack() as on_failure:
            on_failure.enter_context(close_in_forks(connection))
            # On one machine, dialling a free port can connect a socket to itself.
            if connection.getsockname() == connection.getpeername():
                raise ConnectionRefusedError("Connection refused")
            connection.settimeout(3 * self._timeout)
            if _receive(connection, len(tcp_connection.GREETING)) != tcp_connection.GREETING:
                raise InputError(
                    f"what listens at {self._shown} is no controller of this version of Tunery. "
                    "Check the port, and install the same version on both machines."
                )
            nonce = _receive(
                connection, tcp_connection.CHALLENGE_SIZE - len(tcp_connection.GREETING)
            )
            shake = tcp_connection.Handshake(self._token, tcp_connection.GREETING + nonce)
            connection.sendall(shake.write_request(request))
            answer = shake.read_answer(_receive(connection, tcp_connection.ANSWER_SIZE))
            if answer is None:
                raise InputError(
                    f"the controller at {self._shown} has another token. Set TUNERY_TOKEN to "
                    "the one that it has."
                )
            wire = PacketSocket(connection, shake.keys(is_listener=False))
            on_failure.pop_all()
        return wire, answer


class _ReconnectingConnection(TcpConnection):
    def __init__(
        self,
        receiver: Receiver,
        board: IOLoop,
        patience: float,
        name: bytes,
        connect: Callable[[HandshakeRequest], tuple[PacketSocket, HandshakeReply]],
    ) -> None:
        super().__init__(receiver, board, patience, is_listener=False)
        self._name, self._connect = name, connect

    def on_break(self) -> None:
        threading.Thread(target=self._redial, name="tunery-redial", daemon=True).start()

    def _redial(self) -> None:
        pause, broke_at = 0.01, time.monotonic()
        while not self.is_over:
            time.sleep(pause)
            try:
                wire, answer = self._connect(HandshakeRequest(self._name, False, self.received))
            except (OSError, InputError) as error:
                is_late = time.monotonic() - broke_at > _SECONDS_OF_REFUSAL
                is_refused = isinstance(error, ConnectionRefusedError) and is_late
                if not (is_refused or isinstance(error, InputError)):
                    pause = min(2 * pause, _MAX_PAUSE)
                    continue
                self._board.call(partial(self.end, "its process has ended"))
            else:
                if answer.is_known and not self.is_over:
                    self._board.call(partial(self.attach, wire, answer.received))
                else:
                    wire.socket.close()
                    self._board.call(partial(self.end, GIVEN_UP))
            return


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += more
    return data
