"""Opens the ways in which hosts reach a controller, and says how to lend it a machine."""

import secrets
import shlex
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from tunery.api.executor_choice import ExecutorChoice
from tunery.display.text import short_path
from tunery.executors.remote.executor import RemoteExecutor
from tunery.model import layout
from tunery.model.errors import SweepError, under
from tunery.record.token import TOKEN_VARIABLE, token_of
from tunery.storage.location import Storage
from tunery.transport.addresses import format_address, own_addresses
from tunery.transport.mailbox import MailboxListener, is_taken
from tunery.transport.mailbox_connection import LISTENERS
from tunery.transport.tcp import TcpListener

_EVERYWHERE = ("", "0.0.0.0", "::")


def open_doors(
    choice: ExecutorChoice,
    transport: str,
    folder: Path,
    home: Storage | None,
    tag: str,
    fleet: RemoteExecutor,
    cleanup: ExitStack,
    notify: Callable[[str], None],
) -> str | None:
    """`home` is the sweep's place in `storage`. Returns where the mailbox is, if anywhere."""
    if choice.listen:
        (host, port), (token, file) = choice.listen, token_of(folder)
        with under("listen"):
            door = cleanup.enter_context(closing(TcpListener(host, port, token, fleet)))
        address = format_address(socket.gethostname() if host in _EVERYWHERE else host, door.port)
        source = f"to the text of {short_path(file)}" if file else "as it is here"
        notify(
            f"To lend a machine, run `tunery worker {address}` on it, with "
            f"{TOKEN_VARIABLE} set {source}."
        )
    needs_mailbox = transport != "own" or (choice.name == "lent" and not choice.listen)
    if home is None and not needs_mailbox:
        return None
    usual, direct = home or Storage(str(folder)), None
    home = _unshared(usual, tag)
    if transport == "direct":
        token = secrets.token_urlsafe()
        door = cleanup.enter_context(closing(TcpListener("0.0.0.0", 0, token, fleet)))
        direct = (own_addresses(), door.port, token)
    taken = SweepError(f"another controller has taken the mailbox at {home.shown}. Run again.")
    mailbox, on_replaced = home.below(layout.MAILBOX), partial(fleet.fail, taken)
    cleanup.callback(MailboxListener(mailbox, fleet, tag, direct, on_replaced=on_replaced).close)
    if not (choice.listen or choice.provider) and (choice.name == "lent" or home is not usual):
        notify(f"To lend a machine, run `tunery worker {shlex.quote(home.shown)}` on it.")
    return home.url


def _unshared(usual: Storage, tag: str) -> Storage:
    """Sweeps whose folders have the same name have the same place in `storage`."""
    own = usual.below(tag)
    with suppress(OSError):
        # Workers of a controller that was killed are still waiting there.
        if own.names(f"{layout.MAILBOX}/{LISTENERS}"):
            return own
    return own if is_taken(usual.below(layout.MAILBOX), tag) else usual
