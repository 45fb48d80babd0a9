"""Runs a job's replicas so that they fail together, and restarts a job that was killed.

Local jobs and Ray jobs use this on the job's machines, because nothing else does it for them. Run
as a program, this module is the wrapper process around one replica. It needs only the standard
library, because a machine may lack Tunery's dependencies.

It also has the helpers that give replicas their ports and addresses, which Slurm's jobs use too.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NoReturn, Protocol

from tunery import process_tree

RANK, PEERS = "TUNERY_RANK", "TUNERY_PEERS"
"""The variables that give a replica its rank, and the addresses of all the replicas."""

_MAX_RESTARTS = 3

_POLL_INTERVAL = 0.1

_NOT_FOUND = 127
"""The status that a shell gives to a command that it can't find."""


class ReplicaProcess(Protocol):
    """The part of `subprocess.Popen` that is needed to supervise a replica's wrapper process.

    The process must be sure to end after `terminate`.
    """

    def poll(self) -> int | None: ...

    def terminate(self) -> None: ...


def run_together(replicas: Sequence[ReplicaProcess], is_cancelled: Callable[[], bool]) -> int:
    """Wait for the replicas, and stop them all if one fails or the job is cancelled.

    Return the exit status of the replica that failed first, or 0.
    """
    while None in (statuses := [replica.poll() for replica in replicas]):
        if any(statuses) or is_cancelled():
            break
        time.sleep(_POLL_INTERVAL)
    for replica in replicas:
        replica.terminate()
    while None in (final := [replica.poll() for replica in replicas]):
        time.sleep(_POLL_INTERVAL)
    # When a replica is killed, its peers may fail in the same instant. Report the killed one.
    return max(filter(None, statuses if any(statuses) else final), key=was_killed, default=0)


def with_restarts(run: Callable[[], int], should_restart: Callable[[], bool]) -> int:
    """Call `run` and return its exit status. If it was killed, call it again, up to a limit."""
    status = run()
    for restart in range(1, _MAX_RESTARTS + 1):
        if not (was_killed(status) and should_restart()):
            break
        log_message(f"{describe_exit(status)}, and starts again ({restart} of {_MAX_RESTARTS}).")
        status = run()
    return status


def was_killed(status: int) -> bool:
    """Return True if the status means that a signal ended the program.

    A program that saves on SIGTERM exits with the status that a shell reports for that signal.
    """
    return status < 0 or status == 128 + signal.SIGTERM


def describe_exit(status: int) -> str:
    """Put an exit status into words. A negative status is a signal, as in `subprocess`."""
    if status >= 0:
        return f"it exited with status {status}" if status else "it finished"
    with suppress(ValueError):
        return f"it was killed by {signal.Signals(-status).name}"
    return f"it was killed by signal {-status}"


def log_message(message: str) -> None:
    """Write a line from Tunery to the job's log."""
    print(f"tunery: {message}", file=sys.stderr, flush=True)


def free_ports(count: int) -> list[int]:
    """Return `count` different TCP ports that are free at this moment."""
    with ExitStack() as held:
        probes = [held.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("", 0))
        return [probe.getsockname()[1] for probe in probes]


def address(host: str, port: int) -> str:
    """Return `host:port`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def replica_variables(rank: int, peers: Sequence[str]) -> dict[str, str]:
    """Return the variables that tell a replica about its peers. A single replica gets none."""
    return {RANK: str(rank), PEERS: ",".join(peers)} if len(peers) > 1 else {}


def wrapper_command(argv: Sequence[str], grace: float) -> list[str]:
    """Return a command that runs `argv` under a wrapper process, and exits with its status.

    The wrapper forwards SIGTERM, and kills the program `grace` seconds later.
    """
    return [sys.executable, "-P", "-m", "tunery.jobs.supervision", str(grace), *argv]


def run_program(argv: Sequence[str], env: Mapping[str, str], grace: float | None = None) -> int:
    """Run a program, kill what it leaves behind, and return its status as `subprocess` does.

    With `grace`, SIGTERM is forwarded and SIGKILL follows that many seconds later. Without it, the
    caller must handle SIGTERM.
    """
    process_tree.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTERM})
    try:
        program = subprocess.Popen(argv, env=env, preexec_fn=_prepare_child)
        if grace is not None:
            _forward_sigterm(program.pid, grace)
    except OSError as error:
        print(f"tunery: can't run {argv[0]}: {error.strerror}.", file=sys.stderr, flush=True)
        return _NOT_FOUND
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
    while (ended := os.wait())[0] != program.pid:
        pass
    program.returncode = os.waitstatus_to_exitcode(ended[1])
    process_tree.kill_other_children(spared=())
    return program.returncode


def exit_as(status: int) -> NoReturn:
    """Exit with the status. For a negative status, end this process by that signal."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to remove.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _prepare_child() -> None:
    """Make the program die with its parent, and unblock the SIGTERM that it would inherit."""
    process_tree.die_with_parent()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _forward_sigterm(pid: int, grace: float) -> None:
    """Pass the first SIGTERM on to the process, and kill it `grace` seconds later."""

    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, max(grace, 0.001))
        send(signal.SIGTERM)

    signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGKILL))
    signal.signal(signal.SIGTERM, terminate)


if __name__ == "__main__":
    process_tree.die_with_parent_and_kill_descendants()
    exit_as(run_program(sys.argv[2:], os.environ, float(sys.argv[1])))
