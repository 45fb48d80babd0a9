"""The fork server: a process that imports the libraries once, and starts workers by forking.

The local executor starts it. It never runs the user's code, because the forks would share that
code's open files and random generators. It also supervises the workers: it kills the processes that
they leave behind, and kills all of them when the controller exits.
"""

import atexit
import gc
import os
import signal
import socket
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from tunery.process_tree import adopt_orphans, kill_group, kill_other_children
from tunery.storage.checkpoints import remove_folder
from tunery.transport.channel import Channel, Poller
from tunery.transport.messages import (
    TO_FORK_SERVER,
    CannotFork,
    Exited,
    HoldLock,
    Imported,
    NewWorker,
    Prepare,
    ToForkServer,
)
from tunery.worker.libraries import has_threads, holds_cuda, preload
from tunery.worker.process import prepare, python_command, serve
from tunery.worker.signals import SignalPipe


class ForkServer:
    """Starts a worker whenever the executor asks, and reports each worker's exit.

    Where forking is unsafe, it spawns a new interpreter for each worker instead.
    """

    def __init__(self, channel: Channel[ToForkServer], scratch: Path, forks: bool) -> None:
        adopt_orphans()
        self._scratch = scratch
        self._controller = os.getppid()
        self._channel = channel
        # A batch system signals every process. This one must survive while the workers save.
        self._signals = SignalPipe(signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        self._setup, self._runner = prepare(scratch)
        self._environment = dict(os.environ)
        self._forks = forks
        self._spawned_workers_preload = True
        self._locks: list[int] = []
        """Descriptors of the sweep folder's lock, held until the last worker is gone."""
        self._workers: dict[int, int] = {}
        """The executor's number for each live worker, by process id."""

    def run(self) -> None:
        """Handle the executor's messages until the controller exits or closes the channel."""
        self._preload(self._setup.libraries or ())
        self._handle_messages()  # Others may have arrived with the first message.
        poller = Poller()
        poller.listen(self._signals.fileno(), self._reap)
        poller.listen(self._channel.fileno(), self._handle_messages)
        # The socket stays open if the controller has forked, so look at the parent as well.
        while not self._channel.ended and os.getppid() == self._controller:
            poller.dispatch(timeout=1)

    def close(self) -> None:
        """Kill all workers and their children, and remove the scratch folder."""
        for pid in self._workers:
            kill_group(pid)
        kill_other_children(spared=())
        remove_folder(self._scratch)

    def _handle_messages(self) -> None:
        self._channel.fill()
        files = self._channel.files
        for descriptor in files:
            os.set_inheritable(descriptor, False)
        while self._channel.inbox:
            match self._channel.inbox.popleft():
                case NewWorker(worker):
                    self._start(worker, files.popleft(), files.popleft())
                case HoldLock():
                    self._locks.append(files.popleft())
                case Imported(modules):
                    self._preload(modules)

    def _preload(self, modules: Iterable[str]) -> None:
        """Import libraries ahead of the workers. Stop forking if they make it unsafe."""
        if not self._forks:
            return
        preload(modules)
        if holds_cuda():
            # A spawned worker must not import them ahead either, before its GPUs are known.
            self._forks = self._spawned_workers_preload = False
            self._channel.send(CannotFork("a library starts CUDA when it is imported"))
        elif has_threads():
            self._forks = False
            self._channel.send(CannotFork("a library starts a thread when it is imported"))
        # A fork whose collector never visits these objects never has to copy them.
        gc.freeze()

    def _start(self, worker: int, connection: int, output: int) -> None:
        """Start a worker with the descriptors of its socket and of its output pipe."""
        try:
            pid = self._fork(connection, output) if self._forks else self._spawn(connection, output)
        except OSError as error:
            os.write(output, f"could not start a process: {error.strerror}\n".encode())
            self._channel.send(Exited(worker, 1))
        else:
            self._workers[pid] = worker
        os.close(connection)
        os.close(output)

    def _fork(self, connection: int, output: int) -> int:
        return os.fork() or self._become_worker(connection, output)

    def _become_worker(self, connection: int, output: int) -> NoReturn:
        """Drop the fork server's state in a new fork, and serve as a worker."""
        os.setpgid(0, 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        self._signals.close()
        self._channel.close()
        for descriptor in (output, *self._locks, *self._channel.files):
            os.close(descriptor)
        # These handlers would remove files that the fork server and other workers still use.
        atexit._clear()
        serve(connection, self._setup, self._runner)

    def _spawn(self, connection: int, output: int) -> int:
        os.set_inheritable(connection, True)
        start_mode = "warm" if self._spawned_workers_preload else "cold"
        arguments = (self._scratch, connection, os.getpid(), start_mode)
        return os.posix_spawn(
            sys.executable,
            python_command("tunery.worker.process.run_spawned", *arguments),
            self._environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, output, 2)],
            setpgroup=0,
        )

    def _reap(self) -> None:
        """Collect the workers that have exited, kill their children, and tell the executor."""
        self._signals.take()
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if (worker := self._workers.pop(pid, None)) is not None:
                    kill_group(pid)
                    kill_other_children(spared=self._workers)
                    self._channel.send(Exited(worker, os.waitstatus_to_exitcode(status)))


def main(descriptor: str) -> NoReturn:
    """Run the fork server process. `descriptor` is its socket to the executor."""
    # Most sweeps need this module. Import it while the controller is still starting.
    import_module("tunery.worker.function")
    os.set_inheritable(int(descriptor), False)
    channel = Channel(socket.socket(fileno=int(descriptor)), TO_FORK_SERVER, takes_files=True)
    if not isinstance(first := channel.receive(), Prepare):
        os._exit(0)
    server = ForkServer(channel, Path(first.scratch), first.forks)
    try:
        server.run()
    finally:
        server.close()
    atexit._run_exitfuncs()
    os._exit(0)
