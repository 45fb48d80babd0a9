"""What this machine has to give."""

import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from msgspec import DecodeError, msgpack

from tunery.executors.local.executor import LocalExecutor
from tunery.executors.local.worker_handle import TrialLog
from tunery.executors.remote.file_transfer import FileTransferClient
from tunery.executors.remote.relay import AgentWorkspace, CheckpointRelay, Fetch
from tunery.model.errors import SweepError, TuneryError
from tunery.model.resources import Capacity
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.units import format_duration
from tunery.storage.location import Storage
from tunery.transport import agent_messages
from tunery.transport.addresses import own_addresses
from tunery.transport.agent_messages import (
    AgentLeaving,
    Dismissed,
    Offer,
    ToAttempt,
    Welcome,
    frame,
)
from tunery.transport.connection import Connection, Connector, Unreachable
from tunery.transport.messages import Start
from tunery.version import __version__


def own_offer(has: Capacity, lease: str | None = None) -> Offer:
    node, address = socket.gethostname(), own_addresses()[0]
    return Offer(node, address, has.cpus, has.memory, has.devices, has.tpus, lease)


_FIRST_PAUSE, _MAX_PAUSE = 0.05, 2.0


class Agent:
    def __init__(
        self,
        connector: Connector,
        offer: Offer,
        fetch_bundle: Fetch | None = None,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._connector = connector
        self._say = say
        self._new_visit = partial(AgentSession, offer, fetch_bundle, say)
        self._visit = self._new_visit()
        self._is_going = False

    def run(self, patience: float) -> None:
        """Raises if it can't run trials, or if no controller answers for `patience` seconds."""
        deadline, pause = time.monotonic() + patience, _FIRST_PAUSE
        with closing(self._connector):
            while not self._is_going:
                try:
                    return self._visit.run(self._connector)
                except Unreachable as error:
                    cause = str(error).rstrip(".")
                    if self._visit.was_welcomed:
                        deadline, pause = time.monotonic() + patience, _FIRST_PAUSE
                    if pause == _FIRST_PAUSE:
                        self._say(f"Waiting for the sweep: {cause}.")
                    if time.monotonic() >= deadline and not self._is_going:
                        raise SweepError(
                            f"no controller has answered for {format_duration(patience)} "
                            f"({cause}). Check that the sweep runs, and its address."
                        ) from None
                time.sleep(pause)
                pause = min(2 * pause, _MAX_PAUSE)
                self._visit = self._new_visit()
        return None

    def warn(self, reason: str, grace: float) -> None:
        """The machine is about to go, so its trials save. Any thread or signal handler may call."""
        self._is_going = True
        self._visit.tell(AgentLeaving(reason, grace))

    def stop(self) -> None:
        self._is_going = True
        self._visit.tell(Dismissed("it was stopped"))


_MAX_BACKLOG = 16_000_000
_GAP = b"\n[tunery: output is left out here, since it came faster than it could be sent]\n"


class _SessionOver(Exception):
    """The controller needs this host no more."""


class AgentSession:
    def __init__(self, offer: Offer, fetch: Fetch | None, say: Callable[[str], None]) -> None:
        self._say = say
        self.was_welcomed = False
        self._offer = offer
        self._fetch = fetch or self._pull_bundle
        self._inbox: SimpleQueue[agent_messages.ToAgent | AgentLeaving | Unreachable] = (
            SimpleQueue()
        )
        self._wake: Callable[[], None] = lambda: None
        self._depot: FileTransferClient | None = None
        self._is_lost = False
        self._redactor = Redactor(secrets_in(os.environ))

    def run(self, connector: Connector) -> None:
        """Returns when dismissed. Raises `Unreachable` if the line is lost, or never made."""
        with closing(connector.connect(self)) as self._line, ExitStack() as cleanup:
            depot = self._depot = cleanup.enter_context(closing(FileTransferClient(self._line)))
            offer = self._offer
            greeting = (
                __version__,
                agent_messages.PYTHON,
                offer.node,
                offer.lease,
                msgpack.encode(offer),
            )
            self._line.send(frame(agent_messages.Hello(*greeting)))
            try:
                self._serve(self._settle_in(depot, cleanup))
            except _SessionOver as over:
                self._say(f"Leaving: {over}.")
            except Unreachable:
                raise
            except (OSError, TuneryError) as error:
                if self._is_lost:
                    raise Unreachable(str(error)) from None
                reason = self._redactor.text(str(error))
                self._line.send(frame(agent_messages.CannotRun(reason)))
                raise SweepError(reason) from None

    def tell(self, message: agent_messages.ToAgent | AgentLeaving | Unreachable) -> None:
        """Any thread or signal handler may."""
        self._inbox.put(message)
        self._wake()

    # As the line's receiver

    def on_frame(self, line: Connection, frame: bytes) -> None:
        try:
            messages = agent_messages.TO_AGENT.decode(frame)
        except DecodeError as error:
            messages = [Dismissed(f"the controller can't be understood: {error}.", is_error=True)]
        for message in messages:
            if isinstance(message, agent_messages.TransferReply) and self._depot:
                self._depot.answered(message)
            else:
                self.tell(message)

    def on_lost(self, line: Connection, cause: str) -> None:
        self._is_lost = True
        self.tell(Unreachable(f"the controller was lost: {cause}"))
        if self._depot:
            self._depot.close()

    # Serving

    def _settle_in(self, depot: FileTransferClient, cleanup: ExitStack) -> CheckpointRelay:
        while not isinstance(welcome := self._inbox.get(), Welcome):
            self._obey(welcome, None)
        self.was_welcomed = True
        if welcome.storage:
            depot.storage = Storage(welcome.storage)
            depot.storage.check()
        place = AgentWorkspace(welcome, self._offer.address, self._fetch, cleanup)
        executor = LocalExecutor(
            place.scratch, place.setup, self._redactor, self._say, open_log=self._open_log
        )
        cleanup.callback(executor.close)
        finished = executor.check(while_loading=lambda _: self._take_orders(None))
        if finished.kind != "returned":
            raise SweepError(f"the target can't be loaded there: {finished.reason}")
        self._wake = executor.wake
        self._line.send(frame(agent_messages.TargetLoaded()))
        self._say(f"Working for the sweep {os.path.basename(welcome.setup.rules.folder)}.")
        return CheckpointRelay(executor, place, depot)

    def _serve(self, relay: CheckpointRelay) -> None:
        while True:
            self._take_orders(relay)
            if news := relay.poll(None):
                self._line.send(frame(*news))

    def _take_orders(self, relay: CheckpointRelay | None) -> None:
        while not self._inbox.empty():
            self._obey(self._inbox.get(), relay)

    def _obey(
        self,
        message: agent_messages.ToAgent | AgentLeaving | Unreachable,
        relay: CheckpointRelay | None,
    ) -> None:
        match message:
            case Start() if relay:
                relay.start(message)
            case ToAttempt(trial, rank, order) if relay:
                relay.order(trial, rank, order)
            case AgentLeaving() if relay:
                self._line.send(frame(message))
                self._say("Leaving once the running trials have saved, or else ended.")
            case Dismissed(reason, is_error=True):
                raise SweepError(reason)
            case Dismissed(reason) | AgentLeaving(reason):
                raise _SessionOver(reason)
            case Unreachable():
                raise message

    def _open_log(self, start: Start) -> TrialLog:
        return _SentLog(self._line, start, self._redactor)

    def _pull_bundle(self, name: str, file: Path) -> None:
        assert self._depot is not None
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            self._depot.pull(name, Path(scratch, name))
            Path(scratch, name, agent_messages.BUNDLE_FILE).rename(file)


class _SentLog(TrialLog):
    def __init__(self, line: Connection, start: Start, redactor: Redactor) -> None:
        super().__init__(None, redactor)
        self._line = line
        self._start = start
        self._is_skipping = False

    def _append(self, data: bytes) -> None:
        super()._append(data)
        was_skipping, self._is_skipping = self._is_skipping, self._line.backlog > _MAX_BACKLOG
        if self._is_skipping:
            data = b"" if was_skipping else _GAP
        if data:
            self._line.send(frame(agent_messages.Output(self._start.trial, self._start.rank, data)))
