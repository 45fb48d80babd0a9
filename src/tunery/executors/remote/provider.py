"""What a fleet needs of a system that has machines to give."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol

from tunery.model.resources import Request
from tunery.transport.connection import Receiver


class LeaseState(NamedTuple):
    phase: Literal["waiting", "running", "ended"]
    detail: str = ""
    """Why it waits or how it ended, as in "Slurm job 12 is queued (Priority)"."""


class ConnectionInfo(NamedTuple):
    """What the hosts of a sweep need in order to find it."""

    receiver: Receiver
    """For a provider that is a transport too."""
    mailbox: str | None
    """Where a host of `tunery worker` finds the controller."""
    folder: str
    """The sweep's."""
    bundles: Mapping[str, "BundleSource"]
    """What a host would otherwise fetch over its line, by name."""


class BundleSource(Protocol):
    def __call__(self) -> str:
        """The path of a file that holds it, which is made when first asked for."""


class Provider(Protocol):
    """It gives leases. A lease is room for one trial: a host for each replica, all or none.

    Calls may block, and come from one thread at a time. An `OSError` is a passing fault, after
    which the call is made again. A `TuneryError` ends the sweep.
    """

    interval: float
    """Seconds between surveys."""
    idle: float
    """Seconds after which a lease that has nothing to do is given back."""
    transport: Literal["own", "mailbox", "direct"]
    """Under `direct`, the mailbox tells hosts where to connect, and serves those that can't."""

    def check(self, shape: Request) -> None:
        """Raises `InputError` if such a lease could never be had. It takes and writes nothing."""

    def open(self, tag: str, connection_info: ConnectionInfo) -> None:
        """`tag` is the same for each controller of the sweep, and begins each lease's name."""

    def request(self, lease: str, shape: Request) -> None:
        """Asks for a lease, and does not wait for it. Asking twice for one name gives one."""

    def list_leases(self) -> Mapping[str, LeaseState]:
        """The leases with the tag, earlier controllers' too. One that has ended may be left out."""

    def log_tail(self, lease: str) -> str:
        """The end of the output of a lease that ended before its time."""

    def release(self, leases: list[str]) -> None:
        """Ends them, with their processes."""

    def close(self) -> None:
        """After the last release. It is called even if `open` was not."""
