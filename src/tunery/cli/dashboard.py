"""`tunery dashboard`, which serves a live page, and `tunery report`, which saves it as a file."""

import gc
import os
import secrets
import signal
import sys
from argparse import Namespace
from typing import NoReturn
from urllib.parse import urlencode

from tunery.display.text import printable, write
from tunery.model.errors import InputError
from tunery.record.token import TOKEN_VARIABLE
from tunery.web.listener import Listener
from tunery.web.registry import SweepRegistry

_EXPOSED_WARNING = (
    "warning: other machines can reach this dashboard, and nothing is encrypted. Whoever sees the "
    "token can read and steer the sweep. An SSH tunnel to loopback is safer."
)


def dashboard(arguments: Namespace) -> NoReturn:
    """Run `tunery dashboard`: print its URL, and serve until the process is told to end."""
    token, registry = _token(), SweepRegistry(arguments.folder)
    registry.check()
    # Libraries and records load as long-lived objects, so frequent garbage collection is wasted.
    gc.set_threshold(100_000)
    listener = Listener(arguments.host, arguments.port)
    # Exit normally on SIGTERM, so that the local copy of a launched sweep is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with listener.socket:
        if not listener.is_private:
            write([_EXPOSED_WARNING], sys.stderr)
        write([f"{listener.url}?{urlencode({'token': token})}"], sys.stdout)
        from tunery.web.server import serve  # It is slow to load, and the URL need not wait.

        serve(registry, listener, token)


def _token() -> str:
    """Return the access token from the environment, or a new random one if none is set."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or secrets.token_urlsafe()
    if not (token.isascii() and token.isprintable()):
        raise InputError("goes in an HTTP header, so use only printable ASCII.", (TOKEN_VARIABLE,))
    return token


def report(arguments: Namespace) -> int:
    """Run `tunery report`: write the dashboard's views as one HTML file."""
    # These are imported here so that `tunery dashboard` prints its URL sooner.
    from tunery.cli.output import write_file
    from tunery.web.report import report_of

    registry = SweepRegistry(arguments.folder)
    registry.check()
    sweeps = [registry.get(name) for name in registry.names()]
    write_file(arguments.output, report_of(sweeps).encode())
    write([f"Wrote {printable(arguments.output)}. It opens in a browser, offline."], sys.stderr)
    return 0
