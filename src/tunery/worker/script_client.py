"""The in-trial calls in a script that was started as a command."""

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


def connect_to_worker(invitation_file: str) -> Session:
    """Connects to the worker that started this script, once, however many threads ask."""
    with _connect_lock:
        return _connect(invitation_file)


@cache
def _connect(invitation_file: str) -> Session:
    invitation = msgpack.decode(Path(invitation_file).read_bytes(), type=AttachInfo)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(invitation.address)
    link = Link(Channel(connection, TO_WORKER), invitation.rules, invitation.start)
    # Under torchrun and its kin, several processes of one replica run the same calls.
    kind, place = (Follower, "LOCAL_RANK") if link.start.rank else (Session, "RANK")
    session = kind(link, link.start.config, reports=os.environ.get(place, "0") == "0")
    atexit.register(_on_exit, link, session, _watch_for_sigterm(session))
    return session


def _watch_for_sigterm(session: Session) -> SigtermHandler | None:
    if threading.current_thread() is not threading.main_thread():
        return None
    own_handler = signal.getsignal(signal.SIGTERM)
    sigterm = SigtermHandler()
    sigterm.watch(defer=session.halt_to_save)
    if own_handler != signal.SIG_DFL:
        signal.signal(signal.SIGTERM, own_handler)
    return sigterm


def _on_exit(link: Link, session: Session, sigterm: SigtermHandler | None) -> None:
    # After an error, or a handler of the script's own, the state may be that of half a step.
    is_whole = not hasattr(sys, "last_value") and not (sigterm and sigterm.was_received())
    try:
        if is_whole:
            session.keep_last_state()
    except TuneryError as error:
        # An exit handler can't change the exit status.
        link.send(Finished("failed", str(error), str(error)))
    session.close()
    if session.exit:
        link.send(session.exit)
