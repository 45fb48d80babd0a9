"""Takes an Oracle's calls from another job to the chief's, across its restarts too."""

import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from msgspec import msgpack

from tunery.api.clones.oracle_calls import Answer, Call
from tunery.api.clones.part import PATIENCE, Part
from tunery.model import layout
from tunery.model.errors import SweepError
from tunery.model.units import format_duration
from tunery.transport.connection import Connection, Unreachable
from tunery.transport.mailbox import MailboxConnector

_SECONDS_BETWEEN_LOOKS = 1.0


class OracleGuest:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._dialer = MailboxConnector(part.home.below(layout.MAILBOX))
        self._line: Connection | None = None
        self._answers: SimpleQueue[Answer | None] = SimpleQueue()
        self._is_over = False

    def send(self, call: Call) -> Answer:
        deadline, is_repeated = time.monotonic() + PATIENCE, False
        while time.monotonic() < deadline:
            self._is_over = self._is_over or (self._line is None and self._part.is_over())
            if self._is_over:
                return Answer(call.number, False if call.verb == "report" else None)
            try:
                line = self._line = self._line or self._dialer.dial(self)
            except Unreachable:
                time.sleep(self._part.interval)
                continue
            line.send(msgpack.encode(call))
            if answer := self._answer_to(call, deadline):
                # The chief that was lost may have taken it, and the trial has ended since.
                is_echo = is_repeated and answer.refusal and call.verb in ("tell", "fail")
                return Answer(call.number) if is_echo else answer
            self._line, is_repeated = None, True
        raise SweepError(
            f"the first job has not answered for {format_duration(PATIENCE)}. `tunery jobs` says "
            "how it stands."
        )

    def close(self) -> None:
        self._dialer.close()

    def heard(self, line: Connection, frame: bytes) -> None:
        self._answers.put(msgpack.decode(frame, type=Answer))

    def lost(self, line: Connection, cause: str) -> None:
        self._answers.put(None)

    def _answer_to(self, call: Call, deadline: float) -> Answer | None:
        while time.monotonic() < deadline:
            with suppress(Empty):
                answer = self._answers.get(timeout=_SECONDS_BETWEEN_LOOKS)
                # An earlier call may have been given up, by Ctrl-C for one.
                if answer is None or answer.number == call.number:
                    return answer
                continue
            if self._part.is_over():
                break
        return None
