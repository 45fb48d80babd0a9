import ipaddress
import os
import socket
import threading
from contextlib import ExitStack, closing

import pytest

from tunery.model.errors import InputError
from tunery.transport import tcp_connection
from tunery.transport.addresses import own_addresses, parse_address
from tunery.transport.connection import Unreachable
from tunery.transport.tcp import TcpConnector, TcpListener

from support.connections import TOKEN, Ear, Tcp
from support.project import wait_until

# Each forks a child that outlives it, and that must not keep its sockets open.
PEER = """
import os, sys
from tunery.transport.tcp import TcpConnector, TcpListener

class Deaf:
    def on_frame(self, line, frame): pass
    def on_lost(self, line, cause): pass

if len(sys.argv) == 2:
    port = TcpListener("127.0.0.1", 0, sys.argv[1], Deaf()).port
else:
    TcpConnector("127.0.0.1", port := int(sys.argv[2]), sys.argv[1]).connect(Deaf()).send(b"hello")
if os.fork() == 0:
    print(port, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def tcp(tmp_path):
    with closing(Tcp(tmp_path, patience=150)) as tcp:
        yield tcp


def test_a_wrong_token_is_bad_input_and_no_token_travels(tcp):
    tcp.connect()
    with pytest.raises(InputError, match=r"has another token\. Set TUNERY_TOKEN"):
        TcpConnector("127.0.0.1", tcp.proxy.port, "not-the-token").connect(Ear())
    assert tcp_connection.GREETING in tcp.proxy.carried
    assert TOKEN.encode() not in tcp.proxy.carried
    assert b"not-the-token" not in tcp.proxy.carried
    assert len(tcp.controller.frames) == 1


@pytest.mark.parametrize(
    ("says", "error", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", InputError, "is no controller of this version"),
        (
            tcp_connection.new_challenge() + b"\1" * tcp_connection.ANSWER_SIZE,
            InputError,
            "another token",
        ),
        (b"", Unreachable, "timed out"),
    ],
    ids=["another service", "no proof", "silence"],
)
def test_a_dialer_takes_nothing_else_for_a_door(says, error, message):
    with socket.create_server(("127.0.0.1", 0)) as server, ExitStack() as held:
        if says:
            threading.Thread(
                target=lambda: held.enter_context(server.accept()[0]).sendall(says)
            ).start()
        dialer = TcpConnector(*server.getsockname(), TOKEN, timeout=10 if says else 0.05)
        with pytest.raises(error, match=message):
            dialer.connect(Ear())


def test_strangers_are_turned_away_and_keep_nobody_out(tcp, monkeypatch):
    monkeypatch.setattr("tunery.transport.tcp._MAX_UNVERIFIED", 8)
    with ExitStack() as held:
        strangers = []
        for said in [b"", b"GET / HTTP/1.1\r\n\r\n"] * 10 + [b"x" * tcp_connection.REQUEST_SIZE]:
            strangers.append(socket.create_connection(("127.0.0.1", tcp.listener.port), 60))
            held.enter_context(strangers[-1]).sendall(said)
        tcp.connect()
        oldest, garbage = (each.makefile("rb").read() for each in (strangers[0], strangers[-1]))
    assert len(oldest) == tcp_connection.CHALLENGE_SIZE
    assert garbage[tcp_connection.CHALLENGE_SIZE :] == tcp_connection.REFUSAL
    assert (len(tcp.controller.frames), tcp.controller.causes) == (1, {})


def test_a_request_proves_nothing_under_another_challenge():
    challenge, request = (
        tcp_connection.new_challenge(),
        tcp_connection.HandshakeRequest(bytes(16), True, 0),
    )
    said = tcp_connection.Handshake(TOKEN, challenge).write_request(request)
    assert tcp_connection.Handshake(TOKEN, challenge).read_request(said) == request
    assert (
        tcp_connection.Handshake(TOKEN, tcp_connection.new_challenge()).read_request(said) is None
    )


def test_a_frame_that_is_damaged_on_the_way_is_sent_again(tcp):
    near, far = tcp.connect()
    tcp.proxy.damage()
    near.send(b"whole")
    assert tcp.controller.wait_for(far, 2)[1:] == [b"whole"]
    assert tcp.proxy.carried.count(tcp_connection.GREETING) == 2


def test_a_dead_controller_is_noticed_without_the_wait(project):
    with project.spawn("-c", PEER, TOKEN, stdin=-1) as listener:
        dialer, ear = TcpConnector("127.0.0.1", int(listener.stdout.readline()), TOKEN), Ear()
        with closing(dialer):
            line = dialer.connect(ear)
            listener.kill()
            assert ear.cause(line) == "its process has ended"


def test_a_dead_host_is_noticed_without_the_wait(project, tcp, monkeypatch):
    monkeypatch.setattr("tunery.transport.tcp_connection._SECONDS_TO_RECONNECT", 0.0)
    with project.spawn("-c", PEER, TOKEN, tcp.listener.port, stdin=-1) as host:
        host.stdout.readline()
        line = tcp.controller.line_that_said(b"hello")
        host.kill()
        assert "its process ended" in tcp.controller.cause(line)


def test_a_new_door_at_the_same_address_does_not_know_the_line(tcp, monkeypatch):
    monkeypatch.setattr("tunery.transport.tcp.SECONDS_TO_CLOSE", 0.0)
    near, _ = tcp.connect()
    with closing(TcpListener("127.0.0.1", 0, TOKEN, Ear())) as successor:
        tcp.proxy.target = successor.port
        tcp.proxy.restore()
        assert tcp.host.cause(near) == "it had given this worker up"
    tcp.listener.close()


def test_one_thread_serves_a_thousand_lines():
    threads, ear = threading.active_count(), Ear()
    with (
        closing(TcpListener("127.0.0.1", 0, TOKEN, Ear(echoes=True))) as listener,
        closing(TcpConnector("127.0.0.1", listener.port, TOKEN)) as dialer,
    ):
        lines = {dialer.connect(ear): os.urandom(8) for _ in range(1000)}
        for line, frame in lines.items():
            line.send(frame)
        wait_until(lambda: len(ear.frames) == 1000)
        assert ear.frames == {line: [frame] for line, frame in lines.items()}
        assert threading.active_count() <= threads + 2


def test_an_address_that_cannot_be_bound_is_bad_input(tcp):
    with pytest.raises(InputError, match=f"127.0.0.1:{tcp.listener.port}: the port is in use"):
        TcpListener("127.0.0.1", tcp.listener.port, TOKEN, Ear())
    with pytest.raises(InputError, match="no address of this machine"):
        TcpListener("a..b", 0, TOKEN, Ear())


def test_addresses():
    assert parse_address("node-1.lab:7000") == ("node-1.lab", 7000)
    assert parse_address("[::1]:0") == ("::1", 0)
    assert parse_address(":7000") == ("", 7000)
    for text in ["node", "node:", "node:http", "node:65536", "::1:7000", "tcp://node:1", "a b:1"]:
        with pytest.raises(InputError, match="Write it like node1:7000"):
            parse_address(text)
    own = [ipaddress.ip_address(address) for address in own_addresses()]
    assert len(own) == 1 or not any(address.is_loopback for address in own)
