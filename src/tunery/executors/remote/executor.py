"""The controller's side of one host, and of the replicas that it runs."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from msgspec import DecodeError, msgpack

from tunery.executors.clock import AwakeClock
from tunery.executors.local.worker_handle import TrialLog
from tunery.executors.remote.file_transfer import FileTransferServer
from tunery.executors.remote.provider import BundleSource
from tunery.executors.remote.provisioner import Provisioner
from tunery.model import facts, layout
from tunery.model.errors import TuneryError
from tunery.model.facts import HostEvent
from tunery.model.resources import LOCAL, Capacity, CapacityRequest
from tunery.model.secrets import Redactor
from tunery.transport import agent_messages
from tunery.transport.agent_messages import Dismissed, Hello, Offer, ToAgent, Welcome, frame
from tunery.transport.connection import Connection
from tunery.transport.messages import (
    ControlMessage,
    Envelope,
    Finished,
    Halt,
    Notes,
    Progress,
    Start,
    TimedSpan,
    WorkerMessage,
)
from tunery.version import __version__


@dataclass
class RemoteReplica:
    start: Start
    log: TrialLog
    sent: int = 0

    def wrap(self, news: WorkerMessage) -> Envelope:
        self.sent += 1
        return Envelope(self.start.trial, self.start.attempt, self.sent, news, self.start.rank)


@dataclass
class AgentHandle:
    name: str
    line: Connection
    offer: Offer
    is_fit: bool = False
    has_joined: bool = False
    is_leaving: bool = False
    replicas: dict[tuple[int, int], RemoteReplica] = field(default_factory=dict)
    """By trial and rank."""
    deadline: float = math.inf
    """For a replica that was to end at once. After this the host is given up."""

    def send(self, message: ToAgent) -> None:
        self.line.send(frame(message))


_LAST_WAIT = 5.0
_TICK = 0.25


class RemoteExecutor:
    """Transports call `heard` and `lost` from their threads. All else is the controller's."""

    def __init__(
        self,
        folder: Path,
        bundles: Mapping[str, BundleSource],
        redactor: Redactor,
        python: str | None,
    ) -> None:
        """`python` is the version that hosts must have, where the target needs that."""
        self.provisioner: Provisioner | None = None
        self.welcome: Welcome
        self.welcome_here: Welcome | None = None
        """For hosts that have the user's files anyway, and so may be sent any of its modules."""
        self.jobs_are_here = False
        self.hint: Callable[[str], str | None] = lambda error: None
        """Explains an error that is due to a file which hosts were not sent."""
        self._folder = folder
        self._redactor = redactor
        self._python = python
        self._desk = FileTransferServer(folder, bundles, self.fail)
        self._events: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._by_line: dict[Connection, AgentHandle] = {}
        self._by_name: dict[str, AgentHandle] = {}
        self._seats: dict[tuple[int, int], AgentHandle] = {}
        self._visits: Counter[str] = Counter()
        self._has_had_host = False
        self._event: list[HostEvent] = []
        self._warnings: set[str] = set()
        self._news: list[Envelope] = []
        self._tick_due = 0.0
        self._clock = AwakeClock()

    def now(self) -> float:
        return self._clock.now()

    def start(self, start: Start) -> None:
        path = self._folder / layout.log_of(start.trial, start.rank)
        replica = RemoteReplica(start, TrialLog(str(path), self._redactor))
        if (member := self._by_name.get(start.host)) is None:
            self._news.append(replica.wrap(Finished("killed", f"worker {start.host} had left")))
            return
        member.replicas[start.trial, start.rank] = replica
        self._seats[start.trial, start.rank] = member
        member.send(start)

    def order(self, trial: int, order: ControlMessage, rank: int = 0) -> None:
        if member := self._seats.get((trial, rank)):
            member.send(agent_messages.ToAttempt(trial, rank, order))
            if isinstance(order, Halt) and not order.grace:
                member.deadline = min(member.deadline, self.now() + _LAST_WAIT)

    def poll(self, timeout: float | None) -> list[Envelope | HostEvent]:
        wait = min(math.inf if timeout is None else timeout, _TICK)
        with suppress(Empty):
            events = [self._events.get(timeout=0 if self._event or self._news else wait)]
            events += [self._events.get() for _ in range(self._events.qsize())]
            for event in filter(None, events):
                event()
        # Hosts that have gone come first, so that nothing which the news sets off is put on them.
        found = [*self._event, *self._news]
        self._event, self._news = [], []
        return found

    def request_capacity(self, capacity_request: Callable[[], CapacityRequest]) -> None:
        if (now := self.now()) < self._tick_due:
            return
        self._tick_due = now + _TICK
        for member in [member for member in self._by_name.values() if member.deadline <= now]:
            self.drop(member.name, "it did not answer")
        if self.provisioner:
            seated = {
                member.name: 0 if member.is_leaving else len(member.replicas)
                for member in self._seats.values()
            }
            self.provisioner.meet(capacity_request(), seated, now)

    def wake(self) -> None:
        self._events.put(None)

    def close(self) -> None:
        for member in list(self._by_name.values()):
            with suppress(OSError):
                self.drop(member.name, "the sweep has ended, or its controller is leaving")
        self._desk.close()
        self._clock.close()

    # For the supplier and other threads

    def call_soon(self, call: Callable[[], None]) -> None:
        """Has the controller's thread make the call."""
        self._tick_due = 0.0
        self._events.put(call)

    def fail(self, error: Exception) -> None:
        self.call_soon(partial(self._fail, error))

    def post_event(self, event: HostEvent) -> None:
        self._event.append(event)

    def report_problem(self, text: str, details: str, is_fatal: bool) -> None:
        text, details = self._redactor.text(text), self._redactor.text(details)
        if is_fatal:
            self.post_event(facts.Closed(text, "refused", details))
        elif text not in self._warnings:
            self._warnings.add(text)
            self.post_event(facts.Warned(f"{text[0].upper()}{text[1:]}"))

    @property
    def has_hosts(self) -> bool:
        return any(member.has_joined for member in self._by_name.values())

    def drop(self, host: str, cause: str) -> None:
        """The host is sent away if it can still hear, and its replicas count as killed."""
        if (member := self._by_name.pop(host, None)) is None:
            return
        del self._by_line[member.line]
        member.send(Dismissed(cause))
        member.line.close()
        self._desk.forget(member.line)
        if member.has_joined and not member.is_leaving:
            self.post_event(facts.Left(host, cause))
        if self.provisioner and member.offer.lease:
            self.provisioner.leases.leave(member.offer.lease, host)
        for replica in list(member.replicas.values()):
            self._finish(member, replica, Finished("killed", f"worker {host} was lost: {cause}"))

    # As the lines' receiver

    def on_frame(self, line: Connection, frame: bytes) -> None:
        try:
            messages = agent_messages.FROM_AGENT.decode(frame)
        except DecodeError as error:
            self.on_lost(line, f"it could not be understood: {error}")
            return
        if messages and isinstance(messages[0], agent_messages.Push | agent_messages.Pull):
            self._desk.take(line, messages[0])
        else:
            self._events.put(partial(self._on_messages, line, messages))

    def on_lost(self, line: Connection, cause: str) -> None:
        self.call_soon(partial(self._on_lost, line, cause))

    # Events

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, TuneryError):
            raise error
        self.report_problem(str(error), "", is_fatal=True)

    def _on_lost(self, line: Connection, cause: str) -> None:
        if member := self._by_line.get(line):
            self.drop(member.name, cause)
        line.close()

    def _on_messages(self, line: Connection, messages: list[agent_messages.FromAgent]) -> None:
        for message in messages:
            if member := self._by_line.get(line):
                self._on_message(member, message)
            elif isinstance(message, Hello):
                self._on_hello(line, message)

    def _on_message(self, member: AgentHandle, message: agent_messages.FromAgent) -> None:
        match message:
            case agent_messages.FromAttempt(envelope):
                replica = member.replicas.get((envelope.trial, envelope.rank))
                if replica and replica.start.attempt == envelope.attempt:
                    self._on_news(member, replica, envelope)
            case agent_messages.Output(trial, rank, data) if (trial, rank) in member.replicas:
                member.replicas[trial, rank].log.write(data)
            case agent_messages.TargetLoaded():
                self._on_fit(member)
            case agent_messages.CannotRun(reason):
                self._on_unfit(member.offer.node, member.offer.lease, reason)
                self.drop(member.name, reason)
            case agent_messages.AgentLeaving(reason, grace) if not member.is_leaving:
                member.is_leaving, self._tick_due = True, 0.0
                self.post_event(facts.Left(member.name, f"worker {member.name} {reason}", grace))
                if self.provisioner and member.offer.lease:
                    self.provisioner.leases.retire(member.offer.lease)
                self._let_go_if_done(member)

    def _on_hello(self, line: Connection, hello: Hello) -> None:
        refusal = None
        if mismatch := _mismatch(hello, self._python):
            self._on_unfit(hello.node, hello.lease, mismatch)
            refusal = Dismissed(mismatch, is_error=True)
        elif hello.lease and not (self.provisioner and self.provisioner.leases.admit(hello.lease)):
            refusal = Dismissed("the sweep no longer needs it")
        if refusal:
            line.send(frame(refusal))
            line.close()
            return
        if hello.lease and self.provisioner:
            for host in self.provisioner.leases.superseded(hello.lease):
                self.drop(host, "its job was started again")
        self._visits[hello.node] += 1
        name = hello.node if hello.node == LOCAL else f"{hello.node}#{self._visits[hello.node]}"
        member = AgentHandle(name, line, msgpack.decode(hello.offer, type=Offer))
        self._by_line[line] = self._by_name[name] = member
        is_here = hello.node == LOCAL or (hello.lease and self.jobs_are_here)
        member.send((is_here and self.welcome_here) or self.welcome)

    def _on_fit(self, member: AgentHandle) -> None:
        member.is_fit, node, team = True, member.offer.node, [member]
        if member.offer.team > 1:
            team = [each for each in self._by_name.values() if each.offer.node == node]
        if sum(each.is_fit for each in team) >= member.offer.team:
            for each in team:
                if each.is_fit and not each.has_joined:
                    self._join(each)

    def _join(self, member: AgentHandle) -> None:
        offer = member.offer
        member.has_joined = self._has_had_host = True
        capacity = Capacity(offer.cpus, offer.memory, offer.devices, offer.tpus)
        self.post_event(facts.Joined(member.name, offer.node, capacity))
        if self.provisioner and offer.lease:
            self.provisioner.leases.join(offer.lease, member.name)

    def _on_unfit(self, node: str, lease: str | None, reason: str) -> None:
        # Anyone may lend a machine that won't do. Those that the sweep asks for are all alike.
        is_fatal = node == LOCAL or (lease is not None and not self._has_had_host)
        if hint := self.hint(reason):
            reason = f"{reason.rstrip('.')}. {hint}"
        self.report_problem(f"the worker on {node} can't run trials: {reason}", "", is_fatal)

    def _on_news(self, member: AgentHandle, replica: RemoteReplica, envelope: Envelope) -> None:
        match news := envelope.news:
            case Finished():
                self._finish(member, replica, news)
                self._let_go_if_done(member)
            case Progress():
                news.metrics = self._redactor.metrics(news.metrics)
                self._news.append(replica.wrap(news))
            case Notes(values):
                self._news.append(replica.wrap(Notes(self._redactor.value(values))))
            case TimedSpan():
                self._news.append(replica.wrap(news.redacted(self._redactor.value)))
            case _:
                self._news.append(replica.wrap(news))

    def _finish(self, member: AgentHandle, replica: RemoteReplica, finished: Finished) -> None:
        key = (replica.start.trial, replica.start.rank)
        del member.replicas[key], self._seats[key]
        member.deadline = math.inf
        is_remote_failure = finished.kind == "failed" and member.name != LOCAL
        if is_remote_failure and (hint := self.hint(f"{finished.reason}\n{finished.error}")):
            finished.reason = f"{finished.reason.rstrip('.')}. {hint}"
        finished.reason = self._redactor.text(finished.reason)
        finished.error = self._redactor.text(finished.error)
        finished.result = finished.result and self._redactor.metrics(finished.result)
        self._news.append(replica.wrap(finished))
        replica.log.close()

    def _let_go_if_done(self, member: AgentHandle) -> None:
        if member.is_leaving and not member.replicas:
            self.drop(member.name, "it is leaving")


def _mismatch(hello: Hello, python: str | None) -> str | None:
    if hello.release != __version__:
        return f"it has Tunery {hello.release}, and the sweep {__version__}. Install the same."
    if python and hello.python != python:
        return (
            f"it has Python {hello.python}, and the sweep {python}. A function can't travel "
            "between versions: install the same, or run a command."
        )
    return None
