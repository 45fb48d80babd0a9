"""`tunery worker`."""

import math
import os
import signal
import sys
from argparse import Namespace
from pathlib import Path

from msgspec.structs import replace

from tunery.display.text import printable, write
from tunery.executors.local.machine import capacity
from tunery.executors.registry import storage_at
from tunery.executors.remote.agent import Agent, own_offer
from tunery.model import layout
from tunery.model.errors import InputError, under
from tunery.model.resources import Capacity
from tunery.model.units import counted, parse_duration, parse_size
from tunery.record.token import TOKEN_VARIABLE
from tunery.transport.addresses import parse_address
from tunery.transport.agent_messages import ADDRESS_VARIABLE
from tunery.transport.connection import Connector
from tunery.transport.mailbox import MailboxConnector
from tunery.transport.tcp import TcpConnector


def worker(arguments: Namespace) -> int:
    with under("--patience"):
        patience = parse_duration(arguments.patience)
    with under("--notice"):
        notice = parse_duration(arguments.notice)
    lease = arguments.lease
    if not (address := arguments.address or os.environ.pop(ADDRESS_VARIABLE, None)):
        raise InputError("give the sweep's ADDRESS. See `tunery worker --help`.")
    host = Agent(_connector(address, lease), own_offer(_lent(arguments), lease), say=_say)
    interrupts = 0

    def warn(number: int, _: object) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        if interrupts > 1:
            host.stop()
        else:
            host.warn(f"was told to leave by {signal.Signals(number).name}", notice)

    # SIGURG is Slurm's warning, which may reach the trials too, and which they ignore.
    for number in (signal.SIGUSR1, signal.SIGURG, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, warn)
    host.run(patience)
    return 0


def _say(text: str) -> None:
    write([printable(text)], sys.stderr)


def _connector(address: str, lease: str | None) -> Connector:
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
    # Trials have no use for it.
    if not (token := os.environ.pop(TOKEN_VARIABLE, "").strip()):
        raise InputError(
            f"{TOKEN_VARIABLE} is not set. Set it as it is for the sweep, or else to the text of "
            f"the file `{layout.TOKEN}` in the sweep's folder."
        )
    return TcpConnector(host, port, token)


def _lent(arguments: Namespace) -> Capacity:
    has = capacity()
    if (cpus := arguments.cpus) is not None:
        if not 0 < cpus < math.inf:
            raise InputError(f"must be more than 0, not {cpus:g}.", ("--cpus",))
        has = replace(has, cpus=cpus)
    if arguments.memory is not None:
        with under("--memory"):
            has = replace(has, memory=parse_size(arguments.memory))
    if (gpus := arguments.gpus) is not None:
        if not 0 <= gpus <= len(has.devices):
            there = counted(len(has.devices), "GPU")
            raise InputError(f"this machine shows {there}, not {gpus:g}. Lend fewer.", ("--gpus",))
        has = replace(has, devices=has.devices[: math.ceil(gpus)])
    if (tpus := arguments.tpus or 0) < 0:
        raise InputError(f"must be 0 or more, not {tpus}.", ("--tpus",))
    return replace(has, tpus=tpus)
