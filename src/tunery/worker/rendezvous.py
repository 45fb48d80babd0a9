"""How the replicas of an attempt find each other: by the variables that frameworks read."""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import closing, suppress

from tunery.transport.messages import Listening
from tunery.worker.link import Link


def await_replicas(link: Link) -> bool:
    """Waits until every replica has a process. False if the attempt was halted first."""
    if len(link.start.seats) == 1:
        set_single_replica_variables(link.rules.address)
        return True
    # Held meanwhile, so that no two of them pick the same port.
    with closing(_bound()) as placeholder:
        link.send(Listening(link.rules.address, placeholder.getsockname()[1]))
        while not (link.peers or link.halt):
            link.receive_messages(wait=True)
    if link.peers:
        os.environ.update(variables_for(link.peers, link.start.rank))
    return bool(link.peers)


def set_single_replica_variables(address: str) -> None:
    os.environ.update(variables_for([Listening(address, free_port())], 0))


def free_port() -> int:
    with _bound() as probe:
        port: int = probe.getsockname()[1]
        return port


def _bound() -> socket.socket:
    probe = socket.socket()
    probe.bind(("", 0))
    return probe


def variables_for(peers: Sequence[Listening], rank: int) -> dict[str, str]:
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


def _interface_of(host: str) -> str | None:
    import psutil  # Most sweeps never need it.

    with suppress(OSError):
        found = {address for *_, (address, *_) in socket.getaddrinfo(host, None)}
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address in found for each in addresses):
                return str(name)
    return None
