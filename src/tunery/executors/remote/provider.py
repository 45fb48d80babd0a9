"""The interface to a system that supplies machines, such as Ray or a job service.

Providers run in the controller's process, where the provisioner calls them.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol

from tunery.model.resources import Request
from tunery.transport.connection import Receiver


class LeaseState(NamedTuple):
    phase: Literal["waiting", "running", "ended"]
    detail: str = ""
    """Why the lease waits or how it ended, as in "Slurm job 12 is queued (Priority)"."""


class ConnectionInfo(NamedTuple):
    """What the hosts of a sweep need in order to find it."""

    receiver: Receiver
    """Takes the hosts' messages, for a provider that carries them itself."""
    mailbox: str | None
    """The address at which `tunery worker` finds the controller, or None if there is none."""
    folder: str
    """The sweep's folder."""
    bundles: Mapping[str, "BundleSource"]
    """The archives that a host would otherwise fetch over its connection, by name."""


class BundleSource(Protocol):
    def __call__(self) -> str:
        """Return the path of the bundle's file, which is created on the first call."""


class Provider(Protocol):
    """A source of leases. A lease is room for one trial: a host for each replica, all or none.

    Calls may block, and come from one thread at a time. An `OSError` is a transient error, after
    which the call is made again. A `TuneryError` ends the sweep.
    """

    interval: float
    """Seconds between two calls of `list_leases`."""
    idle: float
    """Seconds after which an idle lease is released."""
    transport: Literal["own", "mailbox", "direct"]
    """How hosts reach the controller.

    Under `own`, the provider carries their messages. Under `direct`, the mailbox tells hosts where
    to connect, and serves those that can't.
    """

    def check(self, shape: Request) -> None:
        """Raise `InputError` if a lease of `shape` could never be granted. Change nothing."""

    def open(self, tag: str, connection_info: ConnectionInfo) -> None:
        """Prepare to request leases for a sweep.

        `tag` is the same for each controller of the sweep, and each lease's name begins with it.
        """

    def request(self, lease: str, shape: Request) -> None:
        """Ask for a lease without waiting for it. Asking twice for one name gives one lease."""

    def list_leases(self) -> Mapping[str, LeaseState]:
        """Return the states of the leases with the tag, by name.

        This includes the leases of earlier controllers. Leases that have ended may be left out.
        """

    def log_tail(self, lease: str) -> str:
        """Return the end of the output of a lease that ended unexpectedly."""

    def release(self, leases: list[str]) -> None:
        """End the leases and their processes."""

    def close(self) -> None:
        """Clean up after the last release. This is called even if `open` was not."""
