"""`tunery worker`, which lends this machine to a sweep by running an agent on it."""

import math
import os
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from tunery.display.text import printable, write
from tunery.executors.local.machine import capacity
from tunery.executors.registry import storage_at
from tunery.executors.remote.agent import Agent, leave_on_signals, own_offer
from tunery.model import layout
from tunery.model.errors import InputError, SweepError, under
from tunery.model.resources import Capacity
from tunery.model.units import counted, parse_duration, parse_size
from tunery.record.token import TOKEN_VARIABLE
from tunery.transport.addresses import parse_address
from tunery.transport.agent_messages import ADDRESS_VARIABLE
from tunery.transport.connection import Connector
from tunery.transport.mailbox import MailboxConnector
from tunery.transport.tcp import TcpConnector


def worker(arguments: Namespace) -> int:
    """Run `tunery worker`: run the sweep's trials here until it ends or a signal arrives."""
    with under("--patience"):
        patience = parse_duration(arguments.patience)
    with under("--notice"):
        notice = parse_duration(arguments.notice)
    lease = arguments.lease
    if not (address := arguments.address or os.environ.pop(ADDRESS_VARIABLE, None)):
        raise InputError("give the sweep's ADDRESS. See `tunery worker --help`.")
    agent = Agent(
        _connector(address, lease), own_offer(_lent_capacity(arguments), lease), say=_print_notice
    )
    # A trial's `python` is then found even if this environment was not activated.
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join([path, os.path.dirname(sys.executable)])
    leave_on_signals(agent, notice)
    try:
        agent.run(patience)
    except SweepError as error:
        if not lease:
            raise
        # Vertex AI would restart a job that fails, and bill for each wait.
        _print_notice(f"Error: {error}")
    return 0


def _print_notice(text: str) -> None:
    with suppress(OSError):  # The terminal may have closed.
        write([printable(text)], sys.stderr)


def _connector(address: str, lease: str | None) -> Connector:
    """Choose how to reach the controller: a mailbox for a folder or a URL, TCP for host:port.

    `lease` is the name of the lease that an executor started this worker for. It is None on a lent
    machine.
    """
    if "/" in address or ":" not in address or os.path.isdir(address):
        storage = storage_at(address, Path.cwd())
        if storage.is_folder and not os.path.isdir(storage.url):
            raise InputError(
                f"there is no folder {address}. Give the host:port of the sweep's `listen`, or its "
                "folder, or its place in `storage`."
            )
        if not storage.is_folder:
            storage.check()
        # A lease's name is its sweep's tag and two more parts.
        return MailboxConnector(storage.below(layout.MAILBOX), lease and lease.rsplit("-", 2)[0])
    host, port = parse_address(address)
    # Remove the token from the environment, since the trials don't need it.
    if not (token := os.environ.pop(TOKEN_VARIABLE, "").strip()):
        raise InputError(
            f"{TOKEN_VARIABLE} is not set. Set it as it is for the sweep, or else to the text of "
            f"the file `{layout.TOKEN}` in the sweep's folder."
        )
    return TcpConnector(host, port, token)


def _lent_capacity(arguments: Namespace) -> Capacity:
    """Return the resources to lend: this machine's own, as changed by the flags."""
    lent = capacity()
    if (cpus := arguments.cpus) is not None:
        if not 0 < cpus < math.inf:
            raise InputError(f"must be more than 0, not {cpus:g}.", ("--cpus",))
        lent = replace(lent, cpus=cpus)
    if arguments.memory is not None:
        with under("--memory"):
            lent = replace(lent, memory=parse_size(arguments.memory))
    if (gpus := arguments.gpus) is not None:
        if not 0 <= gpus <= len(lent.devices):
            there = counted(len(lent.devices), "GPU")
            raise InputError(f"this machine shows {there}, not {gpus:g}. Lend fewer.", ("--gpus",))
        lent = replace(lent, devices=lent.devices[: math.ceil(gpus)])
    if (tpus := arguments.tpus or 0) < 0:
        raise InputError(f"must be 0 or more, not {tpus}.", ("--tpus",))
    return replace(lent, tpus=tpus)
