"""`tn.Oracle` in a launched job, where all the jobs call the chief's Oracle."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Literal, TypeVar

from msgspec import Struct, msgpack

from tunery.model import layout
from tunery.model.errors import InputError, SweepError, TuneryError
from tunery.model.launched_job import LaunchedJob
from tunery.model.options import Options
from tunery.model.trials import TrialState
from tunery.model.units import format_duration
from tunery.model.values import Metrics, Step
from tunery.results.mirror_source import MirrorSource
from tunery.runtime.ask_tell import OWNER, AskTell, AskTellService, TunerId
from tunery.runtime.job_notices import SweepBegun, SweepFinished, before_exit, is_terminated
from tunery.runtime.job_role import PATIENCE, Chief, JobRole
from tunery.runtime.oracle_sweep import OracleSweep
from tunery.runtime.plan import Plan
from tunery.transport.connection import Connection, Unreachable
from tunery.transport.mailbox import MailboxConnector, MailboxListener

Verb = Literal["ask", "report", "tell", "fail"]

_SECONDS_BETWEEN_LOOKS = 1.0

_Seat = tuple[str, int, int]
"""A tuner, a rank and a call's number."""

_LAST_ANSWERS = 5.0
"""Seconds for the calls that have come in when it closes."""

T = TypeVar("T")


class Call(Struct):
    tuner: str
    rank: int
    replicas: int
    number: int
    """Of this process's calls. A job's other replicas get the answer that its first got."""
    verb: Verb
    arguments: list[Any]


class Answer(Struct):
    number: int
    value: int | bool | None = None
    """The trial's id for `ask`, and whether to go on for `report`."""
    refusal: str = ""


class OracleClient:
    def __init__(self, role: JobRole) -> None:
        self._role = role
        self._connector = MailboxConnector(role.home.below(layout.MAILBOX))
        self._line: Connection | None = None
        self._answers: SimpleQueue[Answer | None] = SimpleQueue()
        self._is_over = False

    def send(self, call: Call) -> Answer:
        deadline, is_repeated = time.monotonic() + PATIENCE, False
        while time.monotonic() < deadline:
            self._is_over = self._is_over or (self._line is None and self._role.is_over())
            if self._is_over:
                return Answer(call.number, False if call.verb == "report" else None)
            try:
                line = self._line = self._line or self._connector.connect(self)
            except Unreachable:
                time.sleep(self._role.interval)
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
        self._connector.close()

    def on_frame(self, line: Connection, frame: bytes) -> None:
        self._answers.put(msgpack.decode(frame, type=Answer))

    def on_lost(self, line: Connection, cause: str) -> None:
        self._answers.put(None)

    def _answer_to(self, call: Call, deadline: float) -> Answer | None:
        while time.monotonic() < deadline:
            with suppress(Empty):
                answer = self._answers.get(timeout=_SECONDS_BETWEEN_LOOKS)
                # An earlier call may have been given up, by Ctrl-C for one.
                if answer is None or answer.number == call.number:
                    return answer
                continue
            if self._role.is_over():
                break
        return None


class OracleServer:
    def __init__(self, role: JobRole, sweep: OracleSweep) -> None:
        if not role.begun:
            with sweep.reading() as sweep_state:
                sweep.call(lambda service: service.release([*sweep_state.running]))
        self._role = role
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
        self._listener = MailboxListener(role.home.below(layout.MAILBOX), self, tag=None)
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
                time.sleep(self._role.interval)
        self._work.put(None)
        # Or a call that has come in would be refused, where it should be sent again.
        self._server.join(_LAST_ANSWERS)
        self._sweep.close()
        if is_final:
            with suppress(OSError):
                self._role.notices.post(SweepFinished())
        self._listener.close()

    def on_frame(self, line: Connection, frame: bytes) -> None:
        call, self._heard_at = msgpack.decode(frame, type=Call), time.monotonic()
        if not call.rank:
            self._lines.add(line)
        self._work.put(partial(self._reply, line, call))

    def on_lost(self, line: Connection, cause: str) -> None:
        self._work.put(partial(self._release, line))

    def _obey(self, call: Call, caller: Connection | None, service: AskTellService) -> int | None:
        value: TrialState | bool | None = getattr(service, call.verb)(*call.arguments)
        if not isinstance(value, TrialState):
            return value
        self._holders[value.id] = caller
        return value.id

    def _release(self, gone: Connection | None) -> None:
        def release(service: AskTellService) -> None:
            service.release([trial for trial, holder in self._holders.items() if holder is gone])

        self._lines.discard(gone)
        self._sweep.call(release)

    def _is_needed(self) -> bool:
        with self._sweep.reading() as sweep_state:
            owners = {trial.notes.get(OWNER) for trial in sweep_state.running.values()}
        # One whose job is being restarted will be back for its trial.
        is_owed = any(str(owner).partition("/")[0] != self._role.tuner for owner in owners - {None})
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


class SharedOracle:
    """It passes each call on to the chief's desk."""

    def __init__(
        self,
        launched_job: LaunchedJob,
        space: Mapping[str, object],
        options: Options,
        notify: Callable[[str], None],
    ) -> None:
        role = self._role = JobRole(launched_job, options.path)
        plan = self.plan = Plan(space, role.adapted(options), Path.cwd())
        self.is_chief = role.is_chief
        self.source: OracleSweep | MirrorSource
        self._way: OracleServer | OracleClient
        if role.is_chief and not role.notices.read(SweepFinished):
            chief = Chief(role, SweepBegun(role.name), report_delay=0)
            self.source = OracleSweep(plan, chief.folder, notify, chief)
            self._way = OracleServer(role, self.source)
        else:
            role.await_chief()
            self.source, self._way = role.read(plan.space.objects), OracleClient(role)
        self._lock = threading.RLock()
        self._numbers = count(1)
        self._hands: dict[int, int] = {}
        """By trial, for those that were asked for with no `tuner_id`."""
        self._is_closed = False
        before_exit.append(self.close)

    def call(self, request: Callable[[AskTell], T]) -> T:
        with self._lock:
            if self._is_closed and self.source.is_live:
                raise InputError("this Oracle is closed.")
            return request(self)

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._way.close()

    def ask(self, tuner: TunerId | None) -> TrialState | None:
        # Each trial has an owner, or a chief that is started again would hand it out twice.
        hand = next(hand for hand in count() if hand not in self._hands.values())
        trial = self._send("ask", f"{self._role.tuner}/{hand}" if tuner is None else tuner)
        self._refresh()
        if trial is None:
            return None
        if tuner is None:
            self._hands[trial] = hand
        with self.source.reading() as sweep_state:
            return sweep_state.trial(trial)

    def report(self, trial_id: int, metrics: Metrics, step: Step | None) -> bool:
        if not (goes_on := bool(self._send("report", trial_id, metrics, step))):
            self._let_go(trial_id)
        return goes_on

    def tell(self, trial_id: int, metrics: Metrics) -> None:
        self._send("tell", trial_id, metrics)
        self._let_go(trial_id)

    def fail(self, trial_id: int, reason: str, error: str) -> None:
        self._send("fail", trial_id, reason, error)
        self._let_go(trial_id)

    def _let_go(self, trial_id: int) -> None:
        self._hands.pop(trial_id, None)
        self._refresh()

    def _refresh(self) -> None:
        if isinstance(self.source, MirrorSource):
            self.source.refresh()

    def _send(self, verb: Verb, *arguments: object) -> int | None:
        role = self._role
        call = Call(role.tuner, role.rank, role.replicas, next(self._numbers), verb, [*arguments])
        if (answer := self._way.send(call)).refusal:
            raise InputError(answer.refusal)
        return answer.value
