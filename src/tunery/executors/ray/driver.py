"""The Ray driver. It serves one controller, and gives everything back when their pipe closes."""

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
    """In a process of its own, whose output goes to a file."""
    os.set_inheritable(int(descriptor), False)
    end = socket.socket(fileno=int(descriptor))
    asyncio.run(_Driver(AutoscalerErrors(sys.stdout.fileno()).covers, _leave).serve(end))
    if ray := sys.modules.get("ray"):
        ray.shutdown()
    _leave()


def _leave() -> None:
    """With the rest of its own session, which holds any Ray that it began to start."""
    for pid in psutil.pids():
        with suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == os.getpid():
                os.kill(pid, signal.SIGKILL)
    os._exit(0)


def serve(end: socket.socket) -> None:
    """In a thread of a process that the user has connected to Ray."""
    asyncio.run(_Driver(lambda _: False, lambda: None).serve(end))


class _Driver:
    def __init__(self, is_refused: Callable[[Amounts], bool], give_up: Callable[[], None]) -> None:
        self._is_refused = is_refused
        self._give_up = give_up
        self._cluster: RayCluster | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._is_over = asyncio.Event()

    async def serve(self, end: socket.socket) -> None:
        loop = asyncio.get_running_loop()

        def hear(message: Message | None) -> None:
            if message is None and self._cluster is None:
                self._give_up()  # `ray.init` can't be interrupted.
            loop.call_soon_threadsafe(self._hear, message)

        self._pipe = Pipe(end, hear)
        try:
            await self._is_over.wait()
            if self._cluster:
                await self._cluster.close()
        finally:
            self._pipe.hang_up()

    def _hear(self, message: Message | None) -> None:
        if message is None:
            self._is_over.set()
        elif message[0] == "call":
            self._calls.add(task := asyncio.create_task(self._answer(*message[1:])))
            task.add_done_callback(self._calls.discard)
        elif self._cluster:
            self._cluster.hear(message)

    async def _answer(self, number: int, name: str, arguments: Message) -> None:
        method = self._connect if name == "connect" else getattr(self._cluster, name)
        try:
            answer = await method(*arguments)
        except TuneryError as error:
            answer = error
        except Exception as error:
            # Not Ray's own error, since unpickling that would import Ray.
            kind = InputError if name in ("connect", "check") else OSError
            answer = kind(f"Ray failed: {summarize_error(error)}")
        self._pipe.send("answer", number, answer)

    async def _connect(self, settings: RaySettings) -> None:
        if not settings.is_users:
            connect(settings)
        from tunery.executors.ray.cluster import RayCluster

        self._cluster = RayCluster(settings, self._pipe, self._is_refused)


_REFUSAL = b"No available node types can fulfill"
_AMOUNTS = re.compile(r"\{[^{}]*\}")
_AMOUNT = re.compile(r"'([^']+)': ([\d.e+]+)")


class AutoscalerErrors:
    def __init__(self, output: int) -> None:
        self._output = output
        self._read = 0
        self._refused: list[Amounts] = []

    def covers(self, bundle: Amounts) -> bool:
        """Other jobs' refusals are heard too, so the amounts have to match."""
        news = os.pread(self._output, os.fstat(self._output).st_size - self._read, self._read)
        lines = news[: news.rfind(b"\n") + 1]
        self._read += len(lines)
        for line in lines.splitlines():
            for amounts in _AMOUNTS.findall(line.partition(_REFUSAL)[2].decode(errors="replace")):
                self._refused.append({name: float(n) for name, n in _AMOUNT.findall(amounts)})
        return bundle in self._refused
