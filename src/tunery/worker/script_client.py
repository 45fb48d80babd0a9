"""Gives a script that runs as a command its own `Session`, so that it can call `tn.report`.

This runs in the script's process. The worker's end is `commands.listeners.ScriptListener`.
"""

import atexit
import os
import signal
import socket
import sys
import threading
from functools import cache
from pathlib import Path

from msgspec import msgpack

from tunery.model.errors import TuneryError
from tunery.transport.channel import Channel
from tunery.transport.messages import TO_WORKER, AttachInfo, Finished
from tunery.worker.link import Link
from tunery.worker.session import Follower, Session
from tunery.worker.signals import SigtermHandler

_connect_lock = threading.RLock()


def connect_to_worker(attach_file: str) -> Session:
    """Connect to the worker that started this script. All calls return the same session.

    `attach_file` holds the `AttachInfo` that the worker wrote.
    """
    with _connect_lock:
        return _connect(attach_file)


@cache
def _connect(attach_file: str) -> Session:
    info = msgpack.decode(Path(attach_file).read_bytes(), type=AttachInfo)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(info.address)
    link = Link(Channel(connection, TO_WORKER), info.rules, info.start)
    # Under torchrun and similar launchers, several processes of one replica run the same calls.
    session_class, rank_variable = (
        (Follower, "LOCAL_RANK") if link.start.rank else (Session, "RANK")
    )
    reports = os.environ.get(rank_variable, "0") == "0"
    session = session_class(link, link.start.config, reports=reports)
    atexit.register(_on_exit, link, session, _watch_for_sigterm(session))
    return session


def _watch_for_sigterm(session: Session) -> SigtermHandler | None:
    """Save on SIGTERM, unless the script has its own handler. Return None off the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return None
    own_handler = signal.getsignal(signal.SIGTERM)
    sigterm = SigtermHandler()
    sigterm.watch(defer=session.halt_to_save)
    if own_handler != signal.SIG_DFL:
        signal.signal(signal.SIGTERM, own_handler)
    return sigterm


def _on_exit(link: Link, session: Session, sigterm: SigtermHandler | None) -> None:
    """Save the last state as the script exits, and tell the worker if the session ended it."""
    # After an error, or a handler of the script's own, the state may be that of half a step.
    is_complete = not hasattr(sys, "last_value") and not (sigterm and sigterm.was_received())
    try:
        if is_complete:
            session.keep_last_state()
    except TuneryError as error:
        # An exit handler can't change the exit status.
        link.send(Finished("failed", str(error), str(error)))
    session.close()
    if session.exit:
        link.send(session.exit)
