"""A container's first process: `python -m tunery.jobs.kubernetes.entrypoint GRACE COMMAND...`.

A Job decides whether to replace a pod by its exit status alone. Without this wrapper, a script that
saves on SIGTERM and exits with 0 would count as finished. A script that is slow to exit would count
as out of memory.
"""

import os
import signal
import sys
from contextlib import suppress

TERMINATED_STATUS = 128 + signal.SIGTERM
"""The container's exit status if, and only if, the pod was told to stop."""
MARGIN = 3
"""The seconds between the end of the command's grace period and the end of the pod's."""


def supervise(grace: float, command: list[str]) -> int:
    """Run the command, and return the container's exit status.

    SIGTERM is forwarded to the command, and SIGKILL follows `grace` seconds later.
    """
    was_terminated = False

    def forward_signal(number: int, _: object) -> None:
        nonlocal was_terminated
        if not was_terminated:
            signal.setitimer(signal.ITIMER_REAL, grace)
        was_terminated = True
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL if number == signal.SIGALRM else number)

    # The kernel drops signals to a container's first process until it has a handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        child = os.posix_spawnp(
            command[0], command, os.environ, setsigmask=(), setsigdef=[signal.SIGPIPE]
        )
    except OSError as error:
        sys.exit(f"tunery: {command[0]} can't be started: {error.strerror}.")
    signal.signal(signal.SIGTERM, forward_signal)
    signal.signal(signal.SIGALRM, forward_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    while (ended := os.wait())[0] != child:
        pass  # This process also has to reap the container's orphans.
    if was_terminated:
        return TERMINATED_STATUS
    code = os.waitstatus_to_exitcode(ended[1])
    status = code if code >= 0 else 128 - code
    return 1 if status == TERMINATED_STATUS else status


if __name__ == "__main__":
    sys.exit(supervise(float(sys.argv[1]), sys.argv[2:]))
