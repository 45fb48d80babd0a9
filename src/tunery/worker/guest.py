"""The in-trial calls in a script that was started as a command."""

import atexit
import os
import socket
import sys
from pathlib import Path

from msgspec import msgpack

from tunery.protocol.channel import Channel
from tunery.protocol.local import TO_WORKER, Invitation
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

    @atexit.register
    def leave() -> None:
        if not hasattr(sys, "last_value"):
            session.keep_last_state()
        if session.exit:
            link.send(session.exit)

    return session
