"""The Ray driver, which makes all calls to Ray on behalf of one controller.

It runs in a process of its own, or in a thread if the user's process is already connected to Ray.
It releases all its leases when the pipe to the controller closes.
"""

import asyncio
import os
import re
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

from tunery.executors.ray.connecting import Message, Pipe, RaySettings, connect
from tunery.jobs.ray_jobs.bundles import Amounts
from tunery.jobs.ray_jobs.node import summarize_error
from tunery.model.errors import InputError, TuneryError

if TYPE_CHECKING:
    from tunery.executors.ray.cluster import RayCluster


def main(descriptor: str) -> None:
    """Run the driver as a process of its own, whose output must go to a file.

    `descriptor` is the file descriptor of its socket to the controller.
    """
    os.set_inheritable(int(descriptor), False)
    end = socket.socket(fileno=int(descriptor))
    asyncio.run(
        _Driver(AutoscalerErrors(sys.stdout.fileno()).has_refused, _kill_session_and_exit).serve(
            end
        )
    )
    if ray := sys.modules.get("ray"):
        ray.shutdown()
    _kill_session_and_exit()


def _kill_session_and_exit() -> None:
    """Kill the other processes of this Unix session, and exit.

    They include any Ray that the driver began to start.
    """
    for pid in psutil.pids():
        with suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == os.getpid():
                os.kill(pid, signal.SIGKILL)
    os._exit(0)


def serve(end: socket.socket) -> None:
    """Run the driver in a thread of a process that the user has connected to Ray."""
    asyncio.run(_Driver(lambda _: False, lambda: None).serve(end))


class _Driver:
    """Answers the controller's calls.

    Args:
        is_refused: Tells whether the autoscaler has said that no node type has the given resources.
        give_up: Called if the pipe closes before the driver has connected to Ray.
    """

    def __init__(self, is_refused: Callable[[Amounts], bool], give_up: Callable[[], None]) -> None:
        self._is_refused = is_refused
        self._give_up = give_up
        self._cluster: RayCluster | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._is_over = asyncio.Event()

    async def serve(self, end: socket.socket) -> None:
        loop = asyncio.get_running_loop()

        def on_message(message: Message | None) -> None:
            if message is None and self._cluster is None:
                self._give_up()  # `ray.init` can't be interrupted.
            loop.call_soon_threadsafe(self._dispatch, message)

        self._pipe = Pipe(end, on_message)
        try:
            await self._is_over.wait()
            if self._cluster:
                await self._cluster.close()
        finally:
            self._pipe.hang_up()

    def _dispatch(self, message: Message | None) -> None:
        if message is None:
            self._is_over.set()
        elif message[0] == "call":
            self._calls.add(task := asyncio.create_task(self._answer(*message[1:])))
            task.add_done_callback(self._calls.discard)
        elif self._cluster:
            self._cluster.handle_message(message)

    async def _answer(self, number: int, name: str, arguments: Message) -> None:
        """Run the call `name`, and send its result or error back under `number`."""
        method = self._connect if name == "connect" else getattr(self._cluster, name)
        try:
            answer = await method(*arguments)
        except TuneryError as error:
            answer = error
        except Exception as error:
            # Don't send Ray's own error, since unpickling it would import Ray in the controller.
            kind = InputError if name in ("connect", "check") else OSError
            answer = kind(f"Ray failed: {summarize_error(error)}")
        self._pipe.send("answer", number, answer)

    async def _connect(self, settings: RaySettings) -> None:
        if not settings.reuses_connection:
            connect(settings)
        from tunery.executors.ray.cluster import RayCluster

        self._cluster = RayCluster(settings, self._pipe, self._is_refused)


_REFUSAL = b"No available node types can fulfill"
_AMOUNTS = re.compile(r"\{[^{}]*\}")
_AMOUNT = re.compile(r"'([^']+)': ([\d.e+]+)")


class AutoscalerErrors:
    """Finds the autoscaler's refusals in the driver's output, whose descriptor is `output`."""

    def __init__(self, output: int) -> None:
        self._output = output
        self._offset = 0
        self._refused: list[Amounts] = []

    def has_refused(self, bundle: Amounts) -> bool:
        """Return True if the autoscaler has said that no node type can hold `bundle`.

        The output also has the refusals of other jobs, so the amounts have to match.
        """
        new_output = os.pread(
            self._output, os.fstat(self._output).st_size - self._offset, self._offset
        )
        lines = new_output[: new_output.rfind(b"\n") + 1]
        self._offset += len(lines)
        for line in lines.splitlines():
            for amounts in _AMOUNTS.findall(line.partition(_REFUSAL)[2].decode(errors="replace")):
                self._refused.append({name: float(n) for name, n in _AMOUNT.findall(amounts)})
        return bundle in self._refused
