"""The dashboard's listening socket, and the host names that it accepts.

It runs in the process of `tunery dashboard`. It imports no web framework, so the URL can be printed
before the server has loaded.
"""

import errno
import re
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

from tunery.model.errors import InputError

_DEFAULT_PORT = 8642
_HOST_HEADER = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d*)?")


class Listener:
    """A listening socket. Clients can connect at once, and then wait until the server runs.

    If `port` is None, this takes the default port, or any free one if that fails.
    """

    def __init__(self, host: str, port: int | None) -> None:
        if port is not None and not 0 <= port < 2**16:
            raise InputError(f"must be from 0 to 65535, not {port}.", ("--port",))
        self._host = host.strip("[]").lower()
        self.socket = _listen(self._host, port)
        # Connections inherit this. Without it, each small answer may wait 40 ms.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound, self.port = self.socket.getsockname()[:2]
        self._bound = ip_address(bound)
        self.is_private = self._bound.is_loopback
        """True if only this machine can connect."""

    @property
    def url(self) -> str:
        """The URL at which a browser on this machine reaches the dashboard."""
        host = self._host
        if self._bound.is_unspecified:
            host = "127.0.0.1" if self._bound.version == 4 else "::1"
        return f"http://[{host}]:{self.port}/" if ":" in host else f"http://{host}:{self.port}/"

    def answers_to(self, header: str) -> bool:
        """Return True if a Host header names this machine in a way that no other site can control.

        The port is not checked, since a tunnel may change it.
        """
        if (found := _HOST_HEADER.fullmatch(header)) is None:
            return False
        name = found["six"] or found["name"]
        if address := _as_address(name):
            return address.is_loopback or not self.is_private
        return name in ("localhost", self._host) or (
            not self.is_private and name == socket.gethostname().lower()
        )


def _listen(host: str, port: int | None) -> socket.socket:
    """Open the socket, preferring IPv4. Raise an `InputError` that says why if that fails."""
    try:
        choices = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        if port is None:
            with suppress(OSError):
                return socket.create_server((str(address[0]), _DEFAULT_PORT), family=family)
        return socket.create_server((str(address[0]), port or 0), family=family)
    except (OSError, UnicodeError) as error:
        if (number := getattr(error, "errno", None)) in (errno.EADDRINUSE, errno.EACCES):
            state = "is in use" if number == errno.EADDRINUSE else "needs privileges"
            cause = f"port {port} {state}. Give another, or 0 for any free one."
            raise InputError(cause, ("--port",)) from None
        cause = f"can't listen at {host!r:.80}. Give this machine's address, or 0.0.0.0 for all."
        raise InputError(cause, ("--host",)) from None


def _as_address(name: str) -> IPv4Address | IPv6Address | None:
    """Parse an IP address. Return None if `name` is not one."""
    with suppress(ValueError):
        return ip_address(name)
    return None
