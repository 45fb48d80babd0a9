"""The folder for what a machine's workers need only while the sweep runs."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from tunery.storage.temporary import TemporaryFolder

# Workers listen on sockets in it, and a socket's path holds about 100 bytes.
_LONGEST_PARENT = 50


def make_scratch(cleanup: ExitStack) -> Path:
    """Makes one that the next run removes, should this process be killed with its template."""
    fits = len(tempfile.gettempdir()) <= _LONGEST_PARENT
    # With its lock, so that a template which removes it leaves nothing behind.
    return cleanup.enter_context(closing(TemporaryFolder(parent=None if fits else "/tmp"))).root
