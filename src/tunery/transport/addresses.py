"""Parsing network addresses, and finding this machine's own.

The controller uses this to listen, and an agent uses it to connect.
"""

import ipaddress
import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from tunery.model.errors import InputError

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+(?:%[\w.-]+)?)\]|([\w.-]*)):([0-9]{1,5})")


def parse_address(text: str) -> tuple[str, int]:
    """Split "host:port" into its host and port.

    The host of ":7000" is empty. For a listener, that means every interface.
    """
    match = _ADDRESS.fullmatch(text.strip())
    if not match or int(match[3]) > 65535:
        raise InputError(
            f"{text!r} is not a host and a port up to 65535. Write it like node1:7000, "
            "10.0.0.5:7000 or [::1]:7000."
        )
    return match[1] or match[2], int(match[3])


def format_address(host: str, port: int) -> str:
    """Join a host and a port, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def own_addresses() -> list[str]:
    """List this machine's addresses, starting with the likeliest to be reachable.

    Loopback is listed only if there is no other address. Nothing is sent over the network.
    """
    states, default_interfaces = psutil.net_if_stats(), _interfaces_with_a_default_route()
    ranked = []
    for interface, entries in psutil.net_if_addrs().items():
        if interface in states and not states[interface].isup:
            continue
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(entry.address.partition("%")[0])
                if not (address.is_loopback or address.is_link_local):
                    is_bridge = interface.startswith(("docker", "br-", "virbr", "veth", "cni"))
                    rank = (is_bridge, address.version, interface not in default_interfaces)
                    ranked.append((rank, str(address)))
    return list(dict.fromkeys(address for _, address in sorted(ranked))) or ["127.0.0.1"]


def _interfaces_with_a_default_route() -> set[str]:
    with suppress(OSError):
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        return {route[0] for route in routes if route[1:2] == ["00000000"]}
    return set()
