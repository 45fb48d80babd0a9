"""What runs in an actor: a host, and its end of the line. It only ever has one line."""

import os
import signal
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import ray

from tunery.executors.remote.agent import Agent
from tunery.model.errors import SweepError, TuneryError
from tunery.transport.agent_messages import Offer
from tunery.transport.connection import Connection, Receiver

MAX_POLL = 5.0
MAX_SILENCE = 60.0
"""A line that has carried nothing for this long, not even an empty answer, is lost."""

_MAX_BATCH_BYTES = 16_000_000


class BundleRequest(NamedTuple):
    bundle: str


class BundleDelivery(NamedTuple):
    bundle: str
    chunks: list[Any]
    """References into the object store."""
    error: str = ""


class End(NamedTuple):
    """From the driver, an order to stop. From an actor, word that its processes are gone."""

    error: str = ""


Item = bytes | BundleRequest | BundleDelivery | End


class Outbox:
    """Keeps each item until it is known to have arrived, since a call that fails may have run."""

    def __init__(self) -> None:
        self.arrived = 0
        self.backlog = 0
        self._items: deque[Item] = deque()

    def __bool__(self) -> bool:
        return bool(self._items)

    def put(self, item: Item) -> None:
        self._items.append(item)
        self.backlog += _size(item)

    def batch(self) -> list[Item]:
        """The items from number `arrived` on."""
        items, size = [], 0
        for item in self._items:
            items.append(item)
            if (size := size + _size(item)) >= _MAX_BATCH_BYTES:
                break
        return items

    def acknowledge(self, count: int) -> None:
        while self.arrived < count:
            self.backlog -= _size(self._items.popleft())
            self.arrived += 1


def _size(item: Item) -> int:
    return len(item) if isinstance(item, bytes) else 0


class ActorAgent:
    """The host's dialer and line. The driver calls `push` and `pull`, and may repeat either."""

    def __init__(
        self, clean_up: Callable[[], None], lease: str, cpus: float, memory: int, tpus: int
    ) -> None:
        self._clean_up = clean_up
        self._outbox = Outbox()
        self._sending = threading.Condition()
        self._hearing = threading.Lock()
        self._heard = 0
        self._last_pull = time.monotonic()
        self._receiver: Receiver | None = None
        self._deliveries: SimpleQueue[BundleDelivery] = SimpleQueue()
        self._is_open = True
        self._host = Agent(self, _offer(lease, cpus, memory, tpus), self._fetch)
        for work in (self._run, self._watch):
            threading.Thread(target=work, daemon=True).start()

    # For the driver

    def push(self, first: int, items: list[Item]) -> None:
        with self._hearing:
            for item in items[self._heard - first :]:
                self._heard += 1
                if isinstance(item, BundleDelivery):
                    self._deliveries.put(item)
                elif isinstance(item, End):
                    self._lose("it closed the line")
                elif isinstance(item, bytes) and self._receiver and self._is_open:
                    self._receiver.on_frame(self, item)

    def pull(self, arrived: int) -> list[Item]:
        with self._sending:
            self._last_pull = time.monotonic()
            self._outbox.acknowledge(arrived)
            self._sending.wait_for(lambda: self._outbox, MAX_POLL)
            return self._outbox.batch()

    # For the host

    def connect(self, receiver: Receiver) -> Connection:
        with self._hearing:
            if not self._is_open:
                raise SweepError("its line was closed")
            self._receiver = receiver
        return self

    @property
    def backlog(self) -> int:
        return self._outbox.backlog

    def send(self, frame: bytes) -> None:
        if self._is_open:
            self._post(frame)

    def close(self) -> None:
        """There is no need to wait, since the actor outlasts its host."""
        self._is_open = False

    def _fetch(self, name: str, file: Path) -> None:
        self._post(BundleRequest(name))
        delivery = self._deliveries.get()
        if delivery.error:
            raise SweepError(delivery.error)
        with file.open("wb") as bundle:
            for chunk in delivery.chunks:
                bundle.write(ray.get(chunk))

    def _run(self) -> None:
        # Ray blocks SIGINT in its processes, and trials would inherit that.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        error = ""
        try:
            self._host.run(patience=0)
        except TuneryError as fault:
            error = str(fault)
        except Exception:
            error = traceback.format_exc()
        self._clean_up()
        self._post(End(error))

    def _watch(self) -> None:
        while time.monotonic() - self._last_pull < MAX_SILENCE + MAX_POLL:
            time.sleep(MAX_POLL)
        with self._hearing:
            self._lose("it fell silent")

    def _post(self, item: Item) -> None:
        with self._sending:
            self._outbox.put(item)
            self._sending.notify_all()

    def _lose(self, cause: str) -> None:
        self._host.stop()
        if self._is_open and self._receiver:
            self._receiver.on_lost(self, cause)
        self._is_open = False
        self._deliveries.put(BundleDelivery("", [], cause))


def _offer(lease: str, cpus: float, memory: int, tpus: int) -> Offer:
    devices = tuple(ray.get_runtime_context().get_accelerator_ids().get("GPU", ()))
    # A trial that asked for none must not see the GPUs that Ray gave to others.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    return Offer(
        node=socket.gethostname(),
        address=ray.util.get_node_ip_address(),
        cpus=cpus,
        memory=memory,
        devices=devices,
        tpus=tpus,
        lease=lease,
    )
