"""Lets the replicas of an attempt find each other.

Each worker sets the environment variables that PyTorch, TensorFlow and JAX read.
"""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import closing, suppress

from tunery.transport.messages import Listening
from tunery.worker.link import Link


def await_replicas(link: Link) -> bool:
    """Wait for all replicas, and set the variables. Return False if the attempt halted first."""
    if len(link.start.seats) == 1:
        set_single_replica_variables(link.rules.address)
        return True
    # Hold the port while waiting, so that no two replicas pick the same one.
    with closing(_bind_free_port()) as placeholder:
        link.send(Listening(link.rules.address, placeholder.getsockname()[1]))
        while not (link.peers or link.halt):
            link.receive_messages(wait=True)
    if link.peers:
        os.environ.update(variables_for(link.peers, link.start.rank))
    return bool(link.peers)


def set_single_replica_variables(address: str) -> None:
    """Set the variables for an attempt that has only one replica."""
    os.environ.update(variables_for([Listening(address, free_port())], 0))


def free_port() -> int:
    with _bind_free_port() as probe:
        port: int = probe.getsockname()[1]
        return port


def variables_for(peers: Sequence[Listening], rank: int) -> dict[str, str]:
    """Return the environment variables for the replica `rank`. `peers` is ordered by rank."""
    addresses = [f"[{p.host}]:{p.port}" if ":" in p.host else f"{p.host}:{p.port}" for p in peers]
    cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
    variables = {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(peers)),
        "MASTER_ADDR": peers[0].host,
        "MASTER_PORT": str(peers[0].port),
        # A replica sees only its own GPUs, like a node of its own.
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "TF_CONFIG": json.dumps(cluster),
        "JAX_COORDINATOR_ADDRESS": addresses[0],
    }
    # Left to itself, gloo goes by the machine's name, which often stands for loopback.
    if "GLOO_SOCKET_IFNAME" not in os.environ and (name := _interface_of(peers[rank].host)):
        variables["GLOO_SOCKET_IFNAME"] = name
    return variables


def _bind_free_port() -> socket.socket:
    probe = socket.socket()
    probe.bind(("", 0))
    return probe


def _interface_of(host: str) -> str | None:
    """Return the name of the network interface that has the host's address, if any."""
    import psutil  # Most sweeps never need it.

    with suppress(OSError):
        found = {address for *_, (address, *_) in socket.getaddrinfo(host, None)}
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address in found for entry in addresses):
                return str(name)
    return None
