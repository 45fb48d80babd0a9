"""A worker's end of one attempt: news goes out, and orders are taken in."""

from collections.abc import Callable

from msgspec import msgpack, structs

from tunery.model.errors import InputError
from tunery.model.units import format_size
from tunery.model.values import Step
from tunery.transport.channel import Channel
from tunery.transport.local_messages import Rules, ToWorker
from tunery.transport.messages import (
    Continue,
    ControlMessage,
    Halt,
    Listening,
    Peers,
    Start,
    WorkerMessage,
)

_MAX_REPORT_BYTES = 1_000_000
_encode = msgpack.Encoder().encode


def encode_within_limit(report: object, what: str = "report") -> bytes:
    body = _encode(report)
    if len(body) > _MAX_REPORT_BYTES:
        raise InputError(
            f"a {what} may hold 1 MB, and this one has {format_size(len(body))}. "
            "Write large values to a file in tn.trial().dir."
        )
    return body


class Link:
    def __init__(self, channel: Channel[ToWorker], rules: Rules, start: Start) -> None:
        self.channel = channel
        self.rules = structs.replace(rules, max_steps=start.max_steps or rules.max_steps)
        self.start = start
        self.until = start.until
        self.halt: Halt | None = None
        self.save_asked = False
        self.peers: list[Listening] = []
        self.relay: Callable[[ControlMessage], None] | None = None
        """Told of each order, where another process has to obey it."""

    def send(self, message: WorkerMessage) -> None:
        self.channel.send(message)

    def send_limited(self, message: WorkerMessage) -> None:
        """For news whose size is the user's doing."""
        self.channel.send_encoded(encode_within_limit(message))

    def is_last(self, step: Step) -> bool:
        return self.rules.max_steps is not None and step >= self.rules.max_steps

    def await_grant(self, step: Step) -> None:
        """After a report of the objective: returns once the trial may go on, or must not."""
        self.receive_messages()
        while self.until is not None and step >= self.until:
            if self.halt or self.is_last(step):
                return
            self.receive_messages(wait=True)

    def receive_messages(self, wait: bool = False) -> None:
        channel = self.channel
        if not channel.inbox:
            channel.fill(wait)
        while channel.inbox:
            message = channel.inbox.popleft()
            assert isinstance(message, ControlMessage), (
                "an attempt starts only when the last one is over"
            )
            if isinstance(message, Continue):
                self.until = message.until
                self.save_asked |= message.save
            elif isinstance(message, Peers):
                self.peers = message.replicas
            else:
                self.halt = message
            if self.relay:
                self.relay(message)
        if channel.ended:
            self.halt = Halt(save=False, grace=0)
