"""A worker's connection for one attempt: it sends reports and receives control messages.

The `plain_*` functions convert what the user reports to JSON values that the record can hold.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

from msgspec import msgpack, structs

from tunery.model.errors import InputError
from tunery.model.units import format_size
from tunery.model.values import Json, Metrics, Step
from tunery.transport.channel import Channel
from tunery.transport.messages import (
    AttemptSettings,
    Continue,
    ControlMessage,
    Halt,
    Listening,
    Peers,
    Start,
    ToWorker,
    WorkerMessage,
)

_MAX_REPORT_BYTES = 1_000_000
_encode = msgpack.Encoder().encode

_MAX_DEPTH = 32


class Link:
    """The channel of one attempt, with its settings and the latest control messages."""

    def __init__(self, channel: Channel[ToWorker], rules: AttemptSettings, start: Start) -> None:
        self.channel = channel
        self.rules = structs.replace(rules, max_steps=start.max_steps or rules.max_steps)
        self.start = start
        self.until = start.until
        """The step at which the trial must wait for the scheduler. None means no limit."""
        self.halt: Halt | None = None
        """The request to end the attempt, once one has arrived."""
        self.save_asked = False
        """True while the controller waits for a checkpoint that it has asked for."""
        self.peers: list[Listening] = []
        self.relay: Callable[[ControlMessage], None] | None = None
        """Called with each control message, if another process has to obey it."""

    def send(self, message: WorkerMessage) -> None:
        self.channel.send(message)

    def send_limited(self, message: WorkerMessage) -> None:
        """Send a message that holds the user's data. Raise `InputError` if it is over 1 MB."""
        self.channel.send_encoded(encode_within_limit(message))

    def is_last(self, step: Step) -> bool:
        """Return True if `step` is at or past `max_steps`."""
        return self.rules.max_steps is not None and step >= self.rules.max_steps

    def await_grant(self, step: Step) -> None:
        """Wait until the trial may go on from `step`, or is told to halt.

        Call it after a report of the objective.
        """
        self.receive_messages()
        while self.until is not None and step >= self.until:
            if self.halt or self.is_last(step):
                return
            self.receive_messages(wait=True)

    def receive_messages(self, wait: bool = False) -> None:
        """Apply the control messages that have arrived. With `wait`, block until one does.

        A closed channel counts as a request to halt.
        """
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
            elif isinstance(message, Halt):
                self.halt = message
            if self.relay:
                self.relay(message)
        if channel.ended:
            self.halt = Halt(save=False, grace=0)


def encode_within_limit(report: object, what: str = "report") -> bytes:
    """Encode a message. Raise `InputError`, which calls it `what`, if it is over 1 MB."""
    body = _encode(report)
    if len(body) > _MAX_REPORT_BYTES:
        raise InputError(
            f"a {what} may hold 1 MB, and this one has {format_size(len(body))}. "
            "Write large values to a file in tn.trial().dir."
        )
    return body


def plain_metrics(metrics: object, objective: str | None, others: Sequence[str] = ()) -> Metrics:
    """Convert metrics to JSON values. `objective` and the `others` must be single numbers."""
    # Check `dict` first: a new fork's first check against an abstract class is slow.
    if not isinstance(metrics, (dict, Mapping)):
        raise InputError(
            f"metrics must be a dict such as {{{objective or 'loss'!r}: 0.3}}, "
            f"not a {type(metrics).__name__}."
        )
    plain = {
        str(name): value if type(value) is float else plain_value(value, str(name))
        for name, value in metrics.items()
    }
    for name in (objective, *others):
        if name in plain and type(plain[name]) is not float:
            plain[name] = _number(plain[name], name)
    return plain


def plain_value(value: Any, name: str, depth: int = 0) -> Json:
    """Convert a value to JSON, or raise an `InputError` that calls it `name`."""
    if depth > _MAX_DEPTH:
        raise InputError(f"{name!r} is nested more than {_MAX_DEPTH} deep. Flatten it.")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if abs(value) > sys.float_info.max:
            raise InputError(f"{name!r} is too large for a float. Give its logarithm.")
        return int(value) if abs(value) < 2**63 else float(value)
    if isinstance(value, str | os.PathLike):
        return plain_text(os.fsdecode(value))
    if isinstance(value, Mapping):
        return {str(key): plain_value(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_value(item, name, depth + 1) for item in value]
    # Scalars and arrays of numpy, torch and JAX; and of TensorFlow, by way of numpy.
    for conversion in ("tolist", "numpy"):
        if hasattr(value, conversion):
            return plain_value(getattr(value, conversion)(), name, depth + 1)
    if isinstance(value, Number) and hasattr(value, "__float__"):
        return float(value)
    raise InputError(
        f"{name!r} is a {type(value).__name__}, which the record can't hold. "
        "Give numbers, text, lists and dicts; a model goes in `state=`."
    )


def plain_text(text: str) -> str:
    """Replace the lone surrogates that odd file names contain, which UTF-8 can't encode."""
    return text.encode(errors="replace").decode()


def _number(value: Json, name: str) -> float:
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, int | float):
        raise InputError(f"the objective {name!r} must be one number, not {value!r:.60}.")
    return float(value) if isinstance(value, bool) else value
