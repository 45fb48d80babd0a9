"""`tn.Oracle` in a launched job, where all the jobs share one sweep.

Each job has a `SharedOracle`. The first job, the chief, holds the sweep and runs an `OracleServer`.
The other jobs call it through an `OracleClient`, over a mailbox in `storage`.
"""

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

_POLL_SECONDS = 1.0
"""How often a client that waits for an answer checks if the sweep is over."""

_CallKey = tuple[str, int, int]
"""The identity of one replica's call: its job's tuner id, its rank and the call's number."""

_CLOSE_TIMEOUT = 5.0
"""Seconds that a closing server gets to answer the calls that it has received."""

T = TypeVar("T")


class Call(Struct):
    """One ask-and-tell call from one replica of a job."""

    tuner: str
    rank: int
    replicas: int
    number: int
    """The count of this process's calls.

    A job's replicas make the same calls. Only rank 0's is carried out, and all get its answer.
    """
    verb: Verb
    arguments: list[Any]


class Answer(Struct):
    """The server's reply to the `Call` with the same `number`."""

    number: int
    value: int | bool | None = None
    """The trial's id for `ask`. For `report`, True if the trial should continue."""
    refusal: str = ""
    """The error message if the call was refused."""


class SharedOracle:
    """The ask-and-tell service of one job, which passes each call to the chief's server."""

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
        self._endpoint: OracleServer | OracleClient
        if role.is_chief and not role.notices.read(SweepFinished):
            chief = Chief(role, SweepBegun(role.name), report_delay=0)
            self.source = OracleSweep(plan, chief.folder, notify, chief)
            self._endpoint = OracleServer(role, self.source)
        else:
            role.await_chief()
            self.source, self._endpoint = role.read(plan.space.objects), OracleClient(role)
        self._lock = threading.RLock()
        self._numbers = count(1)
        self._tuner_numbers: dict[int, int] = {}
        """For each trial that was asked for with no `tuner_id`, the number in its made-up id."""
        self._is_closed = False
        before_exit.append(self.close)

    def call(self, request: Callable[[AskTell], T]) -> T:
        """Run `request` with this object as its `AskTell`, one call at a time."""
        with self._lock:
            if self._is_closed and self.source.is_live:
                raise InputError("this Oracle is closed.")
            return request(self)

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._endpoint.close()

    def ask(self, tuner: TunerId | None) -> TrialState | None:
        # Every trial needs a tuner id, or a restarted chief would hand it out twice.
        number = next(number for number in count() if number not in self._tuner_numbers.values())
        trial = self._send("ask", f"{self._role.tuner}/{number}" if tuner is None else tuner)
        self._refresh()
        if trial is None:
            return None
        if tuner is None:
            self._tuner_numbers[trial] = number
        with self.source.reading() as sweep_state:
            return sweep_state.trial(trial)

    def report(self, trial_id: int, metrics: Metrics, step: Step | None) -> bool:
        if not (goes_on := bool(self._send("report", trial_id, metrics, step))):
            self._forget(trial_id)
        return goes_on

    def tell(self, trial_id: int, metrics: Metrics) -> None:
        self._send("tell", trial_id, metrics)
        self._forget(trial_id)

    def fail(self, trial_id: int, reason: str, error: str) -> None:
        self._send("fail", trial_id, reason, error)
        self._forget(trial_id)

    def _forget(self, trial_id: int) -> None:
        """Free an ended trial's made-up tuner id, and bring the results up to date."""
        self._tuner_numbers.pop(trial_id, None)
        self._refresh()

    def _refresh(self) -> None:
        if isinstance(self.source, MirrorSource):
            self.source.refresh()

    def _send(self, verb: Verb, *arguments: object) -> int | None:
        role = self._role
        call = Call(role.tuner, role.rank, role.replicas, next(self._numbers), verb, [*arguments])
        if (answer := self._endpoint.send(call)).refusal:
            raise InputError(answer.refusal)
        return answer.value


class OracleClient:
    """The connection from another job to the chief's server. It survives a restart of the chief."""

    def __init__(self, role: JobRole) -> None:
        self._role = role
        self._connector = MailboxConnector(role.home.below(layout.MAILBOX))
        self._connection: Connection | None = None
        self._answers: SimpleQueue[Answer | None] = SimpleQueue()
        self._is_over = False

    def send(self, call: Call) -> Answer:
        """Send a call and wait for its answer. If the connection is lost, send it again.

        Once the sweep is over, answer as an ended sweep would.
        """
        deadline, is_repeated = time.monotonic() + PATIENCE, False
        while time.monotonic() < deadline:
            self._is_over = self._is_over or (self._connection is None and self._role.is_over())
            if self._is_over:
                return Answer(call.number, False if call.verb == "report" else None)
            try:
                connection = self._connection = self._connection or self._connector.connect(self)
            except Unreachable:
                time.sleep(self._role.interval)
                continue
            connection.send(msgpack.encode(call))
            if answer := self._answer_to(call, deadline):
                # The lost chief may have carried out the call. Then its repeat is refused.
                was_applied = is_repeated and answer.refusal and call.verb in ("tell", "fail")
                return Answer(call.number) if was_applied else answer
            self._connection, is_repeated = None, True
        raise SweepError(
            f"the first job has not answered for {format_duration(PATIENCE)}. `tunery jobs` says "
            "how it stands."
        )

    def close(self) -> None:
        self._connector.close()

    def on_frame(self, connection: Connection, frame: bytes) -> None:
        self._answers.put(msgpack.decode(frame, type=Answer))

    def on_lost(self, connection: Connection, cause: str) -> None:
        self._answers.put(None)

    def _answer_to(self, call: Call, deadline: float) -> Answer | None:
        """Wait for the call's answer.

        Return None on a lost connection, a timeout or the sweep's end.
        """
        while time.monotonic() < deadline:
            with suppress(Empty):
                answer = self._answers.get(timeout=_POLL_SECONDS)
                # Skip answers to earlier calls that were abandoned, for example by Ctrl-C.
                if answer is None or answer.number == call.number:
                    return answer
                continue
            if self._role.is_over():
                break
        return None


class OracleServer:
    """The chief's side, which carries out the calls of all jobs on its `OracleSweep`."""

    def __init__(self, role: JobRole, sweep: OracleSweep) -> None:
        if not role.begun:
            with sweep.reading() as sweep_state:
                sweep.call(lambda service: service.release([*sweep_state.running]))
        self._role = role
        self._sweep = sweep
        self._lock = threading.Lock()
        self._early_answers: dict[_CallKey, Answer] = {}
        """Answers for replicas whose calls have not arrived yet."""
        self._waiting: dict[_CallKey, Connection] = {}
        """The connections of replicas whose calls arrived before that of their rank 0."""
        self._connections: set[Connection] = set()
        """The connections from rank 0 of each other job."""
        self._holders: dict[int, Connection | None] = {}
        """The connection that each trial was last handed out over. None means this job."""
        self._last_call_at = time.monotonic()
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._listener = MailboxListener(role.home.below(layout.MAILBOX), self, tag=None)
        self._thread = threading.Thread(target=self._serve, name="tunery-oracle", daemon=True)
        self._thread.start()

    def send(self, call: Call, caller: Connection | None = None) -> Answer:
        """Carry out a call from a job's rank 0, and share the answer with its other replicas."""
        try:
            answer = Answer(call.number, self._sweep.call(partial(self._apply, call, caller)))
        except InputError as error:
            answer = Answer(call.number, refusal=str(error))
        with self._lock:
            for key in ((call.tuner, rank, call.number) for rank in range(1, call.replicas)):
                if connection := self._waiting.pop(key, None):
                    connection.send(msgpack.encode(answer))
                else:
                    self._early_answers[key] = answer
        return answer

    def close(self) -> None:
        """Wait until the other jobs are done with the sweep, and then close it.

        After SIGTERM, close at once. The other jobs then wait for this one to be restarted.
        """
        if is_final := not is_terminated():
            with suppress(TuneryError):
                self._release(None)
            while self._is_needed():
                time.sleep(self._role.interval)
        self._tasks.put(None)
        # Answer the received calls first. A closed sweep would refuse them, and none would retry.
        self._thread.join(_CLOSE_TIMEOUT)
        self._sweep.close()
        if is_final:
            with suppress(OSError):
                self._role.notices.post(SweepFinished())
        self._listener.close()

    def on_frame(self, connection: Connection, frame: bytes) -> None:
        call, self._last_call_at = msgpack.decode(frame, type=Call), time.monotonic()
        if not call.rank:
            self._connections.add(connection)
        self._tasks.put(partial(self._reply, connection, call))

    def on_lost(self, connection: Connection, cause: str) -> None:
        self._tasks.put(partial(self._release, connection))

    def _apply(self, call: Call, caller: Connection | None, service: AskTellService) -> int | None:
        """Apply a call to the service, and note who gets any trial that it hands out."""
        value: TrialState | bool | None = getattr(service, call.verb)(*call.arguments)
        if not isinstance(value, TrialState):
            return value
        self._holders[value.id] = caller
        return value.id

    def _release(self, gone: Connection | None) -> None:
        """Let others have the trials of a lost connection, or of this job if `gone` is None."""

        def release(service: AskTellService) -> None:
            service.release([trial for trial, holder in self._holders.items() if holder is gone])

        self._connections.discard(gone)
        self._sweep.call(release)

    def _is_needed(self) -> bool:
        """Return True if the sweep is live, and another job is connected or may come back."""
        with self._sweep.reading() as sweep_state:
            owners = {trial.notes.get(OWNER) for trial in sweep_state.running.values()}
        # A job that is being restarted will come back for its trial.
        others_hold_trials = any(
            str(owner).partition("/")[0] != self._role.tuner for owner in owners - {None}
        )
        is_awaited = others_hold_trials and time.monotonic() - self._last_call_at < PATIENCE
        return self._sweep.is_live and (bool(self._connections) or is_awaited)

    def _serve(self) -> None:
        for task in iter(self._tasks.get, None):
            with suppress(TuneryError):  # The caller learns of it from the chief's notice.
                task()

    def _reply(self, connection: Connection, call: Call) -> None:
        if call.rank:
            return self._reply_to_replica(connection, call)
        return connection.send(msgpack.encode(self.send(call, connection)))

    def _reply_to_replica(self, connection: Connection, call: Call) -> None:
        """Give a replica the answer that its rank 0 got, now or as soon as there is one."""
        with self._lock:
            if answer := self._early_answers.pop(key := (call.tuner, call.rank, call.number), None):
                connection.send(msgpack.encode(answer))
            else:
                self._waiting[key] = connection
