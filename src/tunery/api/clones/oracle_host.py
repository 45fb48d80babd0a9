"""Answers the calls that all the jobs make to the chief's Oracle."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from msgspec import msgpack

from tunery.api.clones.notices import Finished, is_terminated
from tunery.api.clones.oracle_calls import Answer, Call
from tunery.api.clones.part import PATIENCE, Part
from tunery.api.oracle_desk import OWNER, Desk
from tunery.api.oracle_sweep import AskedSweep
from tunery.model import layout
from tunery.model.errors import InputError, TuneryError
from tunery.model.trials import TrialState
from tunery.transport.connection import Connection
from tunery.transport.mailbox import MailboxListener

_Seat = tuple[str, int, int]
"""A tuner, a rank and a call's number."""
_LAST_ANSWERS = 5.0
"""Seconds for the calls that have come in when it closes."""


class OracleHost:
    def __init__(self, part: Part, sweep: AskedSweep) -> None:
        if not part.begun:
            with sweep.reading() as sweep_state:
                sweep.call(lambda desk: desk.release([*sweep_state.running]))
        self._part = part
        self._sweep = sweep
        self._lock = threading.Lock()
        self._kept: dict[_Seat, Answer] = {}
        self._waiting: dict[_Seat, Connection] = {}
        self._lines: set[Connection] = set()
        """Of each job's first machine."""
        self._holders: dict[int, Connection | None] = {}
        """By trial, the line that it was last handed out over. None is this job."""
        self._heard_at = time.monotonic()
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._door = MailboxListener(part.home.below(layout.MAILBOX), self, tag=None)
        self._server = threading.Thread(target=self._serve, name="tunery-oracle", daemon=True)
        self._server.start()

    def send(self, call: Call, caller: Connection | None = None) -> Answer:
        try:
            answer = Answer(call.number, self._sweep.call(partial(self._obey, call, caller)))
        except InputError as error:
            answer = Answer(call.number, refusal=str(error))
        with self._lock:
            for seat in ((call.tuner, rank, call.number) for rank in range(1, call.replicas)):
                if line := self._waiting.pop(seat, None):
                    line.send(msgpack.encode(answer))
                else:
                    self._kept[seat] = answer
        return answer

    def close(self) -> None:
        """Not before the other jobs are done with it, unless they are to wait for a restart."""
        if is_final := not is_terminated():
            with suppress(TuneryError):
                self._release(None)
            while self._is_needed():
                time.sleep(self._part.interval)
        self._work.put(None)
        # Or a call that has come in would be refused, where it should be sent again.
        self._server.join(_LAST_ANSWERS)
        self._sweep.close()
        if is_final:
            with suppress(OSError):
                self._part.notices.post(Finished())
        self._door.close()

    def heard(self, line: Connection, frame: bytes) -> None:
        call, self._heard_at = msgpack.decode(frame, type=Call), time.monotonic()
        if not call.rank:
            self._lines.add(line)
        self._work.put(partial(self._reply, line, call))

    def lost(self, line: Connection, cause: str) -> None:
        self._work.put(partial(self._release, line))

    def _obey(self, call: Call, caller: Connection | None, desk: Desk) -> int | None:
        value: TrialState | bool | None = getattr(desk, call.verb)(*call.arguments)
        if not isinstance(value, TrialState):
            return value
        self._holders[value.id] = caller
        return value.id

    def _release(self, gone: Connection | None) -> None:
        def release(desk: Desk) -> None:
            desk.release([trial for trial, holder in self._holders.items() if holder is gone])

        self._lines.discard(gone)
        self._sweep.call(release)

    def _is_needed(self) -> bool:
        with self._sweep.reading() as sweep_state:
            owners = {trial.notes.get(OWNER) for trial in sweep_state.running.values()}
        # One whose job is being restarted will be back for its trial.
        is_owed = any(str(owner).partition("/")[0] != self._part.tuner for owner in owners - {None})
        is_awaited = is_owed and time.monotonic() - self._heard_at < PATIENCE
        return self._sweep.is_live and (bool(self._lines) or is_awaited)

    def _serve(self) -> None:
        for work in iter(self._work.get, None):
            with suppress(TuneryError):  # The caller learns of it from the chief's notice.
                work()

    def _reply(self, line: Connection, call: Call) -> None:
        if call.rank:
            return self._reply_as_to_the_first(line, call)
        return line.send(msgpack.encode(self.send(call, line)))

    def _reply_as_to_the_first(self, line: Connection, call: Call) -> None:
        with self._lock:
            if answer := self._kept.pop(seat := (call.tuner, call.rank, call.number), None):
                line.send(msgpack.encode(answer))
            else:
                self._waiting[seat] = line
