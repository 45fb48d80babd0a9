"""How busy one real controller keeps 1,000 simulated workers, in real time.

The controller is `tunery run` with the default scheduler, and its record on disk. The workers are
in this process, each with its own TCP connection. One is busy only during a step, which takes about
a second: all its waits, for a trial, at a rung or for this process, count against it.
"""

import argparse
import heapq
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from random import Random

import psutil
from harness import scratch_folder
from msgspec import msgpack

import tunery as tn
from tunery.transport import agent_messages
from tunery.transport.connection import Connection
from tunery.transport.messages import (
    Continue,
    Envelope,
    Finished,
    Halt,
    Progress,
    Start,
    WorkerMessage,
)
from tunery.transport.tcp import TcpConnector, allow_many_descriptors

MAX_STEPS = 27
WARM_UP = 5.0
SWEEP = {
    "command": "true",
    "space": {name: {"float": [0, 1]} for name in "wxyz"},
    "minimize": "loss",
    "trials": 1_000_000,
    "max_steps": MAX_STEPS,
    "executor": "lent",
    "listen": "127.0.0.1:0",
    "seed": 0,
}


class Farm:
    """One thread does what all the workers do, each thing at its time."""

    def __init__(self) -> None:
        self.random = Random(0)
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.steps: list[tuple[float, float]] = []
        self.starts: list[float] = []
        self.waits: list[tuple[float, float]] = []
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._ties = count()

    def at(self, when: float, work: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (when, next(self._ties), work))

    def run_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (now := time.monotonic()) < end:
            while self._agenda and self._agenda[0][0] <= now:
                heapq.heappop(self._agenda)[2]()
            wait = min(self._agenda[0][0] if self._agenda else end, end) - time.monotonic()
            with suppress(Empty):
                self.inbox.get(timeout=max(wait, 0))()


class Worker:
    """A host with one CPU, whose trials can't pause."""

    def __init__(self, farm: Farm, dialer: TcpConnector, node: str) -> None:
        self._farm = farm
        self._start: Start | None = None
        self._step = 0
        self._until: float | None = None
        self._is_halted = self._is_working = False
        self._idle_since = time.monotonic()
        self._line = dialer.connect(self)
        offer = msgpack.encode(agent_messages.Offer(node, "127.0.0.1", cpus=1, memory=1 << 30))
        self._line.send(
            agent_messages.frame(
                agent_messages.Hello(tn.__version__, agent_messages.PYTHON, node, None, offer)
            )
        )

    def on_frame(self, connection: Connection, frame: bytes) -> None:
        for message in agent_messages.TO_AGENT.decode(frame):
            self._farm.inbox.put(partial(self._obey, message))

    def on_lost(self, connection: Connection, cause: str) -> None:
        """It then stays idle, which the figure shows."""

    def _obey(self, message: agent_messages.ToAgent) -> None:
        match message:
            case agent_messages.Welcome():
                self._line.send(agent_messages.frame(agent_messages.TargetLoaded()))
            case Start():
                self._start, self._step, self._until = message, 0, message.until
                self._is_halted = False
                self._farm.starts.append(time.monotonic())
            case agent_messages.ToAttempt(trial, _, order) if (
                self._start and trial == self._start.trial
            ):
                self._until = order.until if isinstance(order, Continue) else self._until
                self._is_halted |= isinstance(order, Halt)
        if not self._is_working:
            self._go_on()

    def _go_on(self) -> None:
        if self._start is None:
            return
        if self._is_halted or self._step == MAX_STEPS:
            self._say(Finished("halted" if self._is_halted else "returned"))
            self._start = None
        elif self._until is None or self._step < self._until:
            now = time.monotonic()
            end = now + self._farm.random.uniform(0.9, 1.1)
            self._farm.waits.append((now, now - self._idle_since))
            self._farm.steps.append((now, end))
            self._is_working, self._idle_since = True, end
            self._farm.at(end, self._report)

    def _report(self) -> None:
        assert self._start is not None
        self._step, self._is_working = self._step + 1, False
        floor = sum((value - 0.3) ** 2 for value in self._start.config.values())
        loss = floor + 1 / self._step + self._farm.random.gauss(0, 0.02)
        self._say(Progress(self._step, {"loss": loss}))
        self._go_on()

    def _say(self, news: WorkerMessage) -> None:
        assert self._start is not None
        envelope = Envelope(self._start.trial, self._start.attempt, 0, news)
        self._line.send(agent_messages.frame(agent_messages.FromAttempt(envelope)))


def port_in(log: Path, controller: subprocess.Popen[bytes]) -> int:
    while not (found := re.search(r"127\.0\.0\.1:(\d+)", log.read_text())):
        if controller.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.05)
    return int(found[1])


def measure(folder: Path, search: str, workers: int, seconds: float) -> list[str]:
    (folder / "sweep.json").write_text(json.dumps(SWEEP | {"search": search}))
    farm, token, log = Farm(), secrets.token_urlsafe(), folder / "log"
    with log.open("w") as output:
        controller = subprocess.Popen(
            [sys.executable, "-m", "tunery", "run", "sweep.json", "--path", "run"],
            cwd=folder,
            env=os.environ | {"TUNERY_TOKEN": token},
            stdout=output,
            stderr=output,
        )
    try:
        with closing(TcpConnector("127.0.0.1", port_in(log, controller), token)) as dialer:
            for number in range(workers):
                Worker(farm, dialer, f"node{number}")
                farm.run_for(1 / workers)
            farm.run_for(WARM_UP)
            process = psutil.Process(controller.pid)
            began, cpu = time.monotonic(), sum(process.cpu_times()[:2])
            farm.run_for(seconds)
            ended, cpu = time.monotonic(), sum(process.cpu_times()[:2]) - cpu
            memory = process.memory_info().rss
            controller.send_signal(signal.SIGINT)
            while controller.poll() is None and time.monotonic() < ended + 60:
                farm.run_for(0.1)
    finally:
        controller.kill()
        controller.wait()
    trials = tn.load(folder / "run").trials
    if controller.returncode != 130 or len(trials) < len(farm.starts):
        sys.exit(f"The sweep did not run to its interruption:\n{log.read_text()[-2000:]}")
    span = ended - began
    busy = sum(max(min(end, ended) - max(start, began), 0) for start, end in farm.steps)
    waits = sorted(wait for when, wait in farm.waits if began <= when < ended)
    return [
        f"`{search}`",
        f"{busy / span / workers:.1%}",
        f"{sum(began <= end < ended for _, end in farm.steps) / span:,.0f}",
        f"{sum(began <= when < ended for when in farm.starts) / span:,.0f}",
        f"{waits[len(waits) * 99 // 100] * 1000:,.0f} ms",
        f"{cpu / span:.0%}",
        f"{memory / 1e6:,.0f} MB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--search", nargs="+", default=["sobol", "auto"])
    arguments = parser.parse_args()
    allow_many_descriptors()
    # A background job ignores it, and the controller would inherit that and never stop.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print(f"{arguments.workers:,} workers for {arguments.seconds:g} s, on {os.cpu_count()} cores\n")
    print("| Search | Busy | Reports/s | Trials/s | Wait, 99th percentile | CPU | Memory |")
    print("|---" * 7 + "|")
    for search in arguments.search:
        with scratch_folder() as folder:
            row = measure(Path(folder), search, arguments.workers, arguments.seconds)
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
