"""For services that leave it to Tunery: replicas that fail together, and starting again.

It uses the standard library alone, since it also runs on machines that may lack the rest.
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

from tunery.transport import process_tree

RANK, PEERS = "TUNERY_RANK", "TUNERY_PEERS"

_MAX_RESTARTS = 3

_POLL_INTERVAL = 0.1


class ReplicaProcess(Protocol):
    """As a `subprocess.Popen` of a keeper, which is sure to end after `terminate`."""

    def poll(self) -> int | None: ...

    def terminate(self) -> None: ...


def run_together(replicas: Sequence[ReplicaProcess], is_cancelled: Callable[[], bool]) -> int:
    """Waits for them all, and returns the status of the one that failed first."""
    while None in (statuses := [replica.poll() for replica in replicas]):
        if any(statuses) or is_cancelled():
            break
        time.sleep(_POLL_INTERVAL)
    for replica in replicas:
        replica.terminate()
    while None in (final := [replica.poll() for replica in replicas]):
        time.sleep(_POLL_INTERVAL)
    # The peers of one that was killed may fail in the same instant, for its loss.
    return max(filter(None, statuses if any(statuses) else final), key=was_killed, default=0)


def with_restarts(run: Callable[[], int], should_restart: Callable[[], bool]) -> int:
    status = run()
    for restart in range(1, _MAX_RESTARTS + 1):
        if not (was_killed(status) and should_restart()):
            break
        log_message(f"{describe_exit(status)}, and starts again ({restart} of {_MAX_RESTARTS}).")
        status = run()
    return status


def was_killed(status: int) -> bool:
    """A program that saves on SIGTERM exits as a shell would report that signal."""
    return status < 0 or status == 128 + signal.SIGTERM


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}" if status else "it finished"
    with suppress(ValueError):
        return f"it was killed by {signal.Signals(-status).name}"
    return f"it was killed by signal {-status}"


def log_message(message: str) -> None:
    """In the job's log."""
    print(f"tunery: {message}", file=sys.stderr, flush=True)


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        probes = [held.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("", 0))
        return [probe.getsockname()[1] for probe in probes]


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def replica_variables(rank: int, peers: Sequence[str]) -> dict[str, str]:
    return {RANK: str(rank), PEERS: ",".join(peers)} if len(peers) > 1 else {}


_NOT_FOUND = 127


def wrapper_command(argv: Sequence[str], grace: float) -> list[str]:
    """It ends as `argv` does. It passes SIGTERM on, and kills `grace` seconds later."""
    return [sys.executable, "-P", "-m", "tunery.jobs.supervision", str(grace), *argv]


def run_program(argv: Sequence[str], env: Mapping[str, str], grace: float | None = None) -> int:
    """Returns a status as `subprocess` does. With no `grace`, SIGTERM is left to the caller."""
    process_tree.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTERM})
    try:
        program = subprocess.Popen(argv, env=env, preexec_fn=_prepare_child)
        if grace is not None:
            _pass_on_sigterm(program.pid, grace)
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
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to remove.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _prepare_child() -> None:
    process_tree.die_with_parent()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _pass_on_sigterm(pid: int, grace: float) -> None:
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
