"""A job's machines, from whichever variables its service sets."""

import socket
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from tunery.jobs.supervision import PEERS
from tunery.model.clones import RANK
from tunery.model.errors import InputError
from tunery.transport.messages import Listening
from tunery.worker.rendezvous import free_port

# The pools that train, in the order of their ranks. The first three are names for the primary.
_POOLS = ("workerpool0", "chief", "master", "workerpool1", "worker")


class JobMachines(NamedTuple):
    rank: int
    peers: list[Listening]
    """By rank, with this one among them."""

    @property
    def are_several(self) -> bool:
        return len(self.peers) > 1


class _TfTask(msgspec.Struct):
    type: str = ""
    index: int = 0


class _TfCluster(msgspec.Struct):
    cluster: dict[str, list[str]] = {}
    task: _TfTask = msgspec.field(default_factory=_TfTask)


def machines_in(variables: Mapping[str, str]) -> JobMachines:
    name = next((name for name in (PEERS, "CLUSTER_SPEC", "TF_CONFIG") if variables.get(name)), "")
    try:
        if name == PEERS:
            rank, addresses = int(variables.get(RANK, "")), variables[PEERS].split(",")
        else:
            rank, addresses = _read_cluster(variables[name] if name else "{}")
        peers = [_peer(address) for address in addresses] or [Listening("127.0.0.1", free_port())]
        if not 0 <= rank < len(peers):
            raise ValueError(f"there is no rank {rank} among {len(peers)}")
    except (ValueError, msgspec.DecodeError) as error:
        named = f"{PEERS} and {RANK}" if name == PEERS else name
        raise InputError(
            f"the job's machines can't be read from {named}: {error}. That is for the service "
            "to set, so leave it out of the job's and the image's variables."
        ) from None
    return JobMachines(rank, peers)


def _read_cluster(text: str) -> tuple[int, list[str]]:
    spec = msgspec.json.decode(text, type=_TfCluster)
    tasks = {
        (pool, index): address
        for pool in _POOLS
        for index, address in enumerate(spec.cluster.get(pool, ()))
    }
    own = spec.task.type, spec.task.index
    if spec.cluster and own not in tasks:
        raise ValueError(f"{spec.task.type!r} {spec.task.index} is not its chief or a worker")
    return list(tasks).index(own) if tasks else 0, list(tasks.values())


def _peer(address: str) -> Listening:
    host, _, port = address.strip().rpartition(":")
    if not (host and port.isdecimal()):
        raise ValueError(f"{address!r} is not host:port")
    return Listening(host.strip("[]"), int(port))


def wait_for_names(machines: JobMachines, patience: float = 600, interval: float = 1) -> None:
    """A cluster publishes a machine's name only once it has started, and gloo asks just once."""
    missing = [peer.host for peer in machines.peers if not _resolves(peer.host)]
    if missing:
        print(f"Waiting for the job's other machines: {', '.join(missing)}.", file=sys.stderr)
    deadline = time.monotonic() + patience
    while missing and time.monotonic() < deadline:
        time.sleep(interval)
        missing = [host for host in missing if not _resolves(host)]
    if missing:  # No error, since a machine that has done its work loses its name too.
        print(f"Going on without an address for {', '.join(missing)}.", file=sys.stderr)


def _resolves(host: str) -> bool:
    try:
        socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return True
