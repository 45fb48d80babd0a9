"""The executor's side of the template process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tunery.protocol.channel import Channel
from tunery.protocol.local import FROM_TEMPLATE, INVITATION_VARIABLE
from tunery.worker.libraries import THREAD_VARIABLES
from tunery.worker.process import python_calling

_EXIT_WAIT = 30


def forking_is_allowed() -> bool:
    return sys.platform == "linux" and os.environ.get("TUNERY_FORK") != "0"


class TemplateHandle:
    def __init__(self, scratch: Path, forks: bool) -> None:
        self._output = scratch / "template.log"
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, FROM_TEMPLATE)
        method = "fork" if forks else "spawn"
        with theirs, self._output.open("wb") as output:
            self._process = subprocess.Popen(
                python_calling("tunery.worker.template.main", scratch, theirs.fileno(), method),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=_environment(),
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for the controller, which then asks the trials to save.
                start_new_session=True,
            )

    def last_words(self) -> str:
        try:
            return self._output.read_text(errors="replace")[-2000:].strip()
        except OSError:
            return ""

    def close(self) -> int:
        """Has it kill the workers and leave. Returns its exit status."""
        self.channel.hang_up()
        try:
            return self._process.wait(_EXIT_WAIT)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self) -> int:
        self._process.kill()
        return self._process.wait()


def _environment() -> dict[str, str]:
    environment = dict(os.environ)
    environment.pop(INVITATION_VARIABLE, None)
    # A library that starts a thread pool on import would make forking unsafe.
    environment.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    environment.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    # Output reaches the log as it is printed, and a crash loses none.
    environment["PYTHONUNBUFFERED"] = "1"
    return environment
