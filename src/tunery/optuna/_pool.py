"""Runs attempts of one function on a sweep's executor, for `optimize(..., workers=N)`.

Optuna's loop decides what runs, so there is no engine here. Each of that loop's threads starts a
`Job`, and answers its worker's questions. One thread of the pool serves the executor.
"""

import threading
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue

from tunery.engine.slots import Slots
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.errors import SweepError
from tunery.model.resources import Allocation, CapacityRequest
from tunery.runtime.backends import Backend, LocalBackend
from tunery.runtime.plan import Plan
from tunery.targets.prepared import PreparedTarget
from tunery.transport.messages import Answer, Envelope, Finished, Notice, Question, Start
from tunery.version import __version__


@dataclass
class Job:
    """One attempt of a trial, from its wait for resources to its end."""

    trial: int
    attempt: int
    inbox: SimpleQueue[Question | Finished | BaseException] = field(default_factory=SimpleQueue)
    """The worker's messages. An error means that the pool has ended, and the worker with it."""
    allocation: Allocation | None = None


class Pool:
    """The workers of one call of `optimize`. Creating it raises if the function can't run there.

    Args:
        plan: The options that say where trials run, and with which resources.
        target: The function that the workers call.
        folder: The folder for the trials' logs.
        notify: Shows a message to the user.
    """

    def __init__(
        self, plan: Plan, target: PreparedTarget, folder: Path, notify: Callable[[str], None]
    ) -> None:
        self._notify = notify
        self._request = plan.demand.least
        self._time_limit = plan.options.trial_timeout
        self._requests: deque[Callable[[], None]] = deque()
        self._waiting: deque[Job] = deque()
        self._jobs: dict[int, Job] = {}
        """The jobs that wait or run, by trial."""
        self._lock = threading.Lock()
        self._ending: BaseException | None = None
        backend = _backend_for(plan, target, folder, notify)
        self._spec = plan.spec(backend.target, name=folder.name)
        with ExitStack() as cleanup:
            self._executor = backend.start(cleanup)
            backend.check()
            folder.mkdir(parents=True, exist_ok=True)
            opened = facts.Opened(uuid.uuid4().hex, 1, self._spec, __version__, "", 0)
            backend.open(SweepState(), opened)
            self._cleanup = cleanup.pop_all()
        self._slots = Slots(backend.hosts, plan.options.workers, self._request)
        room = self._slots.places(self._request) if backend.hosts else None
        self.size = min(filter(None, (plan.options.workers, room)))
        """The most trials that can run at once."""
        self._thread = threading.Thread(target=self._run, name="tunery-pool", daemon=True)
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return self._ending is not None

    def start(self, trial: int, attempt: int) -> Job:
        """Queue an attempt of the trial with this id in the sweep."""
        job = Job(trial, attempt)
        with self._lock:
            if self._ending:
                raise self._ending
            self._jobs[trial] = job
            self._waiting.append(job)
        self._executor.wake()
        return job

    def answer(self, job: Job, body: bytes) -> None:
        self._requests.append(lambda: self._executor.order(job.trial, Answer(body)))
        self._executor.wake()

    def cancel(self, error: BaseException) -> None:
        """End all workers, and have each job raise `error`. This is safe in a signal handler."""
        self._ending = self._ending or error
        self._executor.wake()

    def close(self) -> None:
        """End all workers, and wait until they are gone."""
        self.cancel(SweepError("`optimize` has ended."))
        self._thread.join()

    def _run(self) -> None:
        try:
            with self._cleanup:
                while not self._ending:
                    self._turn()
        except BaseException as error:
            self._ending = self._ending or error
        assert self._ending is not None
        with self._lock:
            for job in self._jobs.values():
                job.inbox.put(self._ending)

    def _turn(self) -> None:
        while self._requests:
            self._requests.popleft()()
        while self._waiting and self._slots.fits(self._request):
            self._launch(self._waiting.popleft())
        self._executor.request_capacity(self._capacity_request)
        for event in self._executor.poll(None):
            if isinstance(event, Envelope):
                self._receive(event)
            else:
                self._handle(event)

    def _capacity_request(self) -> CapacityRequest:
        # A thread is without a job for a moment between two trials, and its host must stay.
        return CapacityRequest(len(self._jobs) or 1, self._request)

    def _launch(self, job: Job) -> None:
        job.allocation = allocation = self._slots.take(self._request)
        start = Start(job.trial, job.attempt, {}, self._spec.seed_of(job.trial))
        start.cpus, start.time_limit = allocation.cpus, self._time_limit
        start.seats = tuple((seat.host, seat.devices) for seat in allocation.seats)
        self._executor.start(start)

    def _receive(self, envelope: Envelope) -> None:
        job = self._jobs.get(envelope.trial)
        if job is None or job.attempt != envelope.attempt or job.allocation is None:
            return
        match news := envelope.news:
            case Question():
                job.inbox.put(news)
            case Notice(text):
                self._notify(text)
            case Finished():
                self._slots.release(job.allocation)
                del self._jobs[job.trial]
                job.inbox.put(news)

    def _handle(self, event: facts.HostEvent) -> None:
        match event:
            case facts.Joined():
                self._slots.join(event)
            case facts.Left():
                self._slots.leave(event.host)
            case facts.Awaited(text) if text:
                self._notify(f"Waiting for workers: {text}.")
            case facts.Warned(text):
                self._notify(text)
            case facts.Closed():
                raise SweepError(f"{event.reason}\n\n{event.error}".rstrip())


def _backend_for(
    plan: Plan, target: PreparedTarget, folder: Path, notify: Callable[[str], None]
) -> Backend:
    if plan.executor.is_one_machine:
        return LocalBackend(plan, target, folder, notify)
    from tunery.runtime.remote_backend import RemoteBackend

    return RemoteBackend(plan, target, folder, notify)
