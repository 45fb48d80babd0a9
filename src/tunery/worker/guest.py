"""The in-trial calls in a script that was started as a command."""

import atexit
import os
import signal
import socket
import sys
import threading
from pathlib import Path

from msgspec import msgpack

from tunery.model.errors import TuneryError
from tunery.protocol.channel import Channel
from tunery.protocol.local import TO_WORKER, Invitation
from tunery.protocol.messages import Finished, Halt
from tunery.worker.link import Link
from tunery.worker.session import Session


def join(invitation_file: str) -> Session:
    """Connects to the worker that started this script."""
    invitation = msgpack.decode(Path(invitation_file).read_bytes(), type=Invitation)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(invitation.address)
    link = Link(Channel(connection, TO_WORKER), invitation.rules, invitation.start)
    # Under torchrun and its kin, every rank runs the same calls.
    session = Session(link, invitation.start.config, reports=os.environ.get("RANK", "0") == "0")
    atexit.register(_leave, link, session)
    _save_on_sigterm(link, session)
    return session


def _leave(link: Link, session: Session) -> None:
    has_raised = hasattr(sys, "last_value")
    try:
        if not has_raised:
            session.keep_last_state()
    except TuneryError as error:
        # An exit handler can't change the exit status.
        link.send(Finished("failed", str(error), str(error)))
    if session.exit:
        link.send(session.exit)


def _save_on_sigterm(link: Link, session: Session) -> None:
    """A warning of preemption: save at the next report, unless the script has its own answer."""
    pid = os.getpid()

    def on_sigterm(*_: object) -> None:
        if session.resumable and os.getpid() == pid:
            link.halt = Halt(save=True, grace=0)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, on_sigterm)
