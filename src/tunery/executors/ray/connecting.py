"""Connecting a controller to a Ray cluster, by way of the Ray driver.

The controller opens a `Pipe` to the driver, sends its `RaySettings`, and waits in `await_answer`.
The driver calls `connect`, and answers through the pipe, which then carries all their messages.

Both processes load this module, so only the functions that run in the driver import Ray.
"""

import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from tunery.jobs.ray_jobs.node import summarize_error
from tunery.model.errors import InputError, under

_CLIENT_SCHEME = "ray://"
_CLIENT_PORT = 10001
_PROBE_WAIT, _ATTACH_WAIT, _SETUP_WAIT = 5, 40, 900
"""Seconds to wait: for a port, to join a cluster, and to start Ray or set up a `runtime_env`."""
_CLIENT_CRASH_HINT = (
    " If so, Ray Client's server may have crashed as it forked: try again, or start the head with "
    "GRPC_ENABLE_FORK_SUPPORT=0."
)

Message = tuple[Any, ...]


class RaySettings(NamedTuple):
    """The arguments of the `ray` executor that the driver needs."""

    address: str | None
    runtime_env: dict[str, Any]
    resources: dict[str, float]
    reuses_connection: bool
    """True if the user's process is already connected to Ray, and that connection is used."""

    @property
    def target(self) -> str | None:
        """The address to connect to. `RAY_ADDRESS` applies if `address` is None or "auto"."""
        if self.address in (None, "auto"):
            return os.environ.get("RAY_ADDRESS") or self.address
        return self.address


def endpoint(address: str) -> tuple[str, int] | None:
    """Return the host and port of `address`, or None for "auto" and "local". Raise if invalid."""
    if address in ("auto", "local"):
        return None
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or (_CLIENT_PORT if parts.scheme else None)
        if parts.scheme in ("", "ray") and parts.hostname and port:
            return parts.hostname, port
    raise InputError(
        f"{address!r} is not the address of a Ray cluster. Give HOST:6379 on one of its nodes, "
        "ray://HOST:10001 from outside, auto or local."
    )


def connect(settings: RaySettings) -> None:
    """Connect the driver's process to Ray, starting a local Ray if needed.

    Call this in a thread that lasts, since a Ray that it starts dies with the thread.
    """
    with under("address"):
        address = _checked_address(settings.target)
    import ray

    options: dict[str, Any] = {"runtime_env": settings.runtime_env or None}
    if not (address or "").startswith(_CLIENT_SCHEME):
        options["include_dashboard"] = False
    try:
        ray.init(address, **options)
    except Exception as error:
        place = "start Ray" if address == "local" else f"connect to Ray at {address or 'auto'}"
        raise InputError(f"could not {place}: {summarize_error(error)}") from None


def await_answer(settings: RaySettings, connected: Future[object]) -> None:
    """Wait for the driver to connect, and raise `InputError` if it takes too long.

    `ray.init` keeps trying for many minutes, and has no setting to change that.
    """
    only_attaches = settings.target not in (None, "local") and not settings.runtime_env
    seconds = _ATTACH_WAIT if only_attaches else _SETUP_WAIT
    try:
        connected.result(seconds)
    except TimeoutError:
        raise InputError(
            f"Ray at {settings.target or 'auto'} did not answer in {seconds} seconds. Check with "
            "`ray status` that the cluster is up, and that the port is its head's."
            + (_CLIENT_CRASH_HINT if (settings.target or "").startswith(_CLIENT_SCHEME) else ""),
            ("address",),
        ) from None


def has_fixed_size() -> bool:
    """Return True if no autoscaler will add a node. Only the head node can be sure of that."""
    import ray

    # Ray has no API for this. The head's monitor is the autoscaler if it was given a config.
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or ()
        is_monitor = any(os.path.basename(word) == "monitor.py" for word in words)
        # In another container's network, the same address is another cluster's.
        if is_monitor and ours in words and _network_of(process.pid) == _network_of(os.getpid()):
            return not any(word.startswith("--autoscaling-config") for word in words)
    return False


def _network_of(pid: int) -> str | None:
    """Return the network namespace of a process, or None if it can't be read."""
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return None


def _checked_address(address: str | None) -> str | None:
    """Return the address for `ray.init`, or raise `InputError` if it can't work from here.

    None means that no address was given. It is returned only if this machine is a Ray node.
    """
    if address == "local":
        return address
    if address and (place := endpoint(address)):
        try:
            socket.create_connection(place, _PROBE_WAIT).close()
        except OSError as error:
            raise InputError(
                f"no Ray cluster answers at {address} ({error.strerror or error}). Start it, or "
                "correct the address. With no address and no RAY_ADDRESS, Ray starts on this "
                "machine."
            ) from None
    if (address or "").startswith(_CLIENT_SCHEME) or _is_a_node():
        return address
    if address is None:
        return "local"  # Otherwise Ray would look for a cluster that once ran here.
    raise InputError(
        f"{address!r} needs this machine to be a node of the cluster, and no Ray runs here. "
        "Run the sweep on the head, or give ray://HEAD:10001."
    )


def _is_a_node() -> bool:
    return any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"]))


class Pipe:
    """One end of the channel between the controller and the driver. It carries pickled tuples."""

    def __init__(self, end: socket.socket, on_message: Callable[[Message | None], None]) -> None:
        """Start reading and writing on the socket `end`.

        `on_message` is called from a thread with each message, and with None when the pipe has
        closed.
        """
        self._socket = end
        self._on_message = on_message
        self._outbox: SimpleQueue[Message | None] = SimpleQueue()
        end.setblocking(True)
        for work in (self._read, self._write):
            connection = Connection(os.dup(end.fileno()))
            threading.Thread(target=work, args=[connection], name="tunery-ray", daemon=True).start()

    def send(self, *message: object) -> None:
        self._outbox.put(message)

    def hang_up(self) -> None:
        """Stop sending, after the queued messages. The other end can still send."""
        self._outbox.put(None)

    def _read(self, connection: "Connection[Any, Any]") -> None:
        try:
            with connection, suppress(EOFError, OSError):
                while True:
                    self._on_message(connection.recv())
        finally:
            self._on_message(None)

    def _write(self, connection: "Connection[Any, Any]") -> None:
        with self._socket, connection, suppress(OSError):
            while message := self._outbox.get():
                connection.send(message)
            self._socket.shutdown(socket.SHUT_WR)
