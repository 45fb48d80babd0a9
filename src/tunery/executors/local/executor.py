"""The local executor: gives attempts to workers, and gathers their news and their output."""

import errno
import math
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from msgspec import msgpack

from tunery.executors.clock import AwakeClock
from tunery.executors.local.fork_server_handle import forking_is_allowed, start_fork_server
from tunery.executors.local.loaded_files import LoadedFiles
from tunery.executors.local.worker_handle import Attempt, MemoryWatch, TrialLog, WorkerHandle
from tunery.model import layout
from tunery.model.errors import InputError, Key, SweepError
from tunery.model.secrets import Redactor
from tunery.model.units import format_duration
from tunery.storage.checkpoints import CANNOT_WRITE, draft_of
from tunery.transport.channel import Poller
from tunery.transport.messages import (
    SETUP_FILE,
    CannotFork,
    Check,
    ControlMessage,
    Envelope,
    FilesLoaded,
    Finished,
    Halt,
    HoldLock,
    Imported,
    NoChildren,
    Notes,
    Progress,
    Ready,
    Setup,
    Start,
    TimedSpan,
    WorkerMessage,
)
from tunery.transport.process_tree import kill_group
from tunery.worker.process import is_reusable

_EXIT_GRACE = 10.0
"""Seconds for a worker's exit handlers."""
_BRIEF = 0.05
"""Seconds in which an attempt takes no GPU and little memory, so the next needn't wait for them."""
_CHECK_INTERVAL = 0.1
_MAX_SPARES = 4
_MAX_FORK_SERVER_FAILURES = 3


class LocalExecutor:
    """Runs single replicas. It owns the `scratch` folder, which goes when the executor does."""

    def __init__(
        self,
        scratch: Path,
        setup: Setup,
        redactor: Redactor,
        notify: Callable[[str], None],
        *,
        open_log: Callable[[Start], TrialLog] | None = None,
    ) -> None:
        self._scratch = scratch
        self._setup = setup
        self._redactor = redactor
        self._notify = notify
        self._open_log = open_log or self._log_in_folder
        self._forks = forking_is_allowed()
        self._lock: int | None = None
        self._learned: set[str] = set()
        self._barren_templates = 0
        self._memory = MemoryWatch()
        self._loaded = LoadedFiles(scratch, setup)

        self._numbers = count(1)
        self._workers: dict[int, WorkerHandle] = {}
        self._idle: list[WorkerHandle] = []
        self._busy: dict[tuple[int, int], WorkerHandle] = {}
        """By trial and rank."""
        self._outbox: list[Envelope] = []

        self._poller = Poller()
        self._is_woken = False
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._poller.listen(self._bell.fileno(), self._on_bell)
        (scratch / SETUP_FILE).write_bytes(msgpack.encode(setup))
        self._start_template()
        self._clock = AwakeClock()

    def now(self) -> float:
        return self._clock.now()

    def check(self, while_loading: Callable[[float], None]) -> Finished:
        """Loads the target in a worker, to find out before anything runs whether trials could.

        `while_loading` is told now and then how many seconds the user's code has taken.
        """
        while True:
            worker = self._new_worker()
            attempt = worker.attempt = Attempt(
                Start(0, 0, {}, 0), TrialLog(None, self._redactor), self.now
            )
            worker.channel.send(Check())
            self._busy[0, 0] = worker
            template, began = self._template, self.now()
            while not (envelopes := self.poll(_CHECK_INTERVAL)):
                if worker.pid is None:
                    began = self.now()  # The libraries are still being imported.
                elif not attempt.finished:
                    while_loading(self.now() - began)
            if self._template is template:
                assert isinstance(envelopes[0].news, Finished)
                return envelopes[0].news

    def hold(self, lock: int) -> None:
        """Keeps the folder locked while any worker lives, even if the controller doesn't."""
        self._lock = lock
        self._template.channel.send(HoldLock(), [lock])

    def start(self, start: Start, told_at: float | None = None) -> None:
        """`told_at` is when the order came, if it has had to wait."""
        began = told_at or time.monotonic()
        worker = self._worker_for(start)
        log = self._open_log(start)
        worker.attempt, worker.has_run = (
            Attempt(start, log, self.now, began),
            (start.cpus, start.devices),
        )
        self._busy[start.trial, start.rank] = worker
        worker.channel.send(start)
        if worker.pid is not None:
            worker.attempt.begin_timing()
        # Starting a process ahead of need takes it off the next trial's path.
        spares = 0 if self._setup.reuse else min(len(self._busy), _MAX_SPARES)
        while len(self._idle) < spares:
            self._idle.append(self._new_worker())

    def order(self, trial: int, order: ControlMessage, rank: int = 0) -> None:
        if (worker := self._busy.get((trial, rank))) and worker.attempt:
            worker.channel.send(order)
            worker.attempt.note_order(order)
            if isinstance(order, Halt):
                worker.attempt.end_within(order.grace, Finished("halted"))

    def poll(self, timeout: float | None) -> list[Envelope]:
        end = self.now() + (math.inf if timeout is None else timeout)
        while True:
            self._poller.dispatch(min(self._enforce_deadlines(), end - self.now()))
            if self._outbox or self._is_woken or self.now() >= end:
                break
        self._is_woken = False
        envelopes, self._outbox = self._outbox, []
        return envelopes

    def request_capacity(self, capacity_request: object) -> None:
        pass

    def wake(self) -> None:
        """Makes `poll` return. Any thread may call it."""
        with suppress(OSError):
            self._bell_push.send(b"!")

    def close(self) -> None:
        with suppress(OSError, SweepError):
            self._let_reused_workers_exit()
        # A template that is still importing has no workers yet, and need not be waited for.
        if all(worker.pid is None for worker in self._workers.values()) and self._lock is None:
            self._template.kill()
        self._template.close()
        for worker in self._workers.values():
            worker.close()
            if worker.attempt:
                with suppress(OSError):
                    worker.attempt.log.close()
        for resource in (self._bell, self._bell_push, self._clock):
            resource.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _log_in_folder(self, start: Start) -> TrialLog:
        path = layout.log_of(start.trial, start.rank)
        return TrialLog(f"{self._setup.rules.folder}/{path}", self._redactor)

    # Workers

    def _worker_for(self, start: Start) -> WorkerHandle:
        for worker in self._idle:
            if worker.has_run in (None, (start.cpus, start.devices)):
                self._idle.remove(worker)
                return worker
        # Those that are left hold memory on GPUs that this attempt may be about to use.
        self._dismiss_idle()
        return self._new_worker()

    def _new_worker(self) -> WorkerHandle:
        worker = WorkerHandle(next(self._numbers), self._template.channel)
        self._workers[worker.number] = worker
        self._poller.listen(worker.channel.fileno(), partial(self._on_messages, worker))
        self._poller.listen(worker.output, partial(self._on_output, worker))
        return worker

    def _dismiss_idle(self) -> None:
        while self._idle:
            channel = self._idle.pop().channel
            self._poller.ignore(channel.fileno())
            channel.hang_up()

    def _let_reused_workers_exit(self) -> None:
        used = [worker.number for worker in self._idle if worker.has_run]
        self._dismiss_idle()
        deadline = self.now() + _EXIT_GRACE
        while any(number in self._workers for number in used) and self.now() < deadline:
            self._poller.dispatch(deadline - self.now())

    def _on_output(self, worker: WorkerHandle) -> None:
        if worker.read_output() == b"":
            self._poller.ignore(worker.output)

    def _on_messages(self, worker: WorkerHandle) -> bool:
        channel = worker.channel
        had_any = channel.fill()
        if channel.ended:
            self._poller.ignore(channel.fileno())
        if worker.attempt and channel.inbox and type(channel.inbox[0]) is not Finished:
            self._tell_of_files(worker, worker.attempt)
        while channel.inbox:
            message, attempt = channel.inbox.popleft(), worker.attempt
            if attempt and type(message) is Progress:
                message.metrics = self._redactor.metrics(message.metrics)
                self._outbox.append(attempt.wrap(message))
                if attempt.until is not None:
                    attempt.note_report(message, self._setup.rules)
            elif isinstance(message, Ready):
                worker.pid, self._barren_templates = message.pid, 0
                if attempt:
                    attempt.begin_timing()
            elif isinstance(message, Imported):
                self._learn(message.modules)
            elif attempt:
                self._on_news(worker, attempt, message)
        return had_any

    def _tell_of_files(self, worker: WorkerHandle, attempt: Attempt, is_last: bool = False) -> None:
        """Passes on what the attempt has loaded, ahead of the results that came from it."""
        if worker.pid and (parts := self._loaded.take(worker.pid, attempt.began, is_last)):
            self._outbox.append(attempt.wrap(FilesLoaded(parts)))

    def _on_news(
        self, worker: WorkerHandle, attempt: Attempt, news: WorkerMessage | NoChildren
    ) -> None:
        if isinstance(news, Finished):
            self._on_finished(worker, attempt, news)
        elif isinstance(news, NoChildren):
            is_light = not self._setup.reuse and time.monotonic() - attempt.began < _BRIEF
            if attempt.finished and is_light:
                self._finish(worker, attempt.finished)
        elif isinstance(news, Notes):
            self._outbox.append(attempt.wrap(Notes(self._redactor.value(news.values))))
        elif isinstance(news, TimedSpan):
            timed = news.since(attempt.began, attempt.start.rank)
            self._outbox.append(attempt.wrap(timed.redacted(self._redactor.value)))
        else:
            self._outbox.append(attempt.wrap(news))

    def _on_finished(self, worker: WorkerHandle, attempt: Attempt, finished: Finished) -> None:
        stays = self._setup.reuse and worker.has_run and is_reusable(finished)
        if stays and not attempt.was_killed:
            self._finish(worker, finished)
            self._idle.append(worker)
        else:
            attempt.finished, attempt.deadline, attempt.waiting_since = finished, math.inf, None
            attempt.end_within(_EXIT_GRACE, finished)

    def _on_exit(self, worker: WorkerHandle, status: int) -> None:
        while worker.attempt and self._on_messages(worker):
            pass
        if worker.attempt:
            if not worker.attempt.finished:
                self._remove_draft(worker.attempt.start)
            worker.drain_output()
            self._finish(worker, worker.attempt.outcome(status))
        if worker in self._idle:
            self._idle.remove(worker)
        del self._workers[worker.number]
        self._loaded.remove(worker.pid or 0)
        self._poller.ignore(worker.channel.fileno())
        self._poller.ignore(worker.output)
        worker.close()

    def _remove_draft(self, start: Start) -> None:
        """A worker that died as it saved would leave a model's worth of disk behind each time."""
        draft = draft_of(Path(self._setup.rules.folder), start.trial, start.attempt, start.rank)
        shutil.rmtree(draft, ignore_errors=True)

    def _finish(self, worker: WorkerHandle, finished: Finished) -> None:
        worker.drain_output()
        attempt, worker.attempt = worker.attempt, None
        assert attempt is not None
        del self._busy[attempt.start.trial, attempt.start.rank]
        attempt.log.close()
        self._tell_of_files(worker, attempt, is_last=True)
        if finished.kind == "failed" and attempt.start.trial:
            _raise_if_disk_is_full(finished.error, self._setup.rules.folder)
        self._memory.explain(finished)
        finished.reason = self._redactor.text(finished.reason)
        finished.error = self._redactor.text(finished.error)
        finished.result = finished.result and self._redactor.metrics(finished.result)
        self._outbox.append(attempt.wrap(finished))

    def _enforce_deadlines(self) -> float:
        """Kills what is overdue, and returns the seconds until the next deadline."""
        now, soonest = self.now(), math.inf
        for worker in self._busy.values():
            attempt = worker.attempt
            if attempt is None or worker.pid is None or attempt.waiting_since is not None:
                continue
            if attempt.deadline <= now:
                attempt.deadline, attempt.was_killed = math.inf, True
                kill_group(worker.pid)
            soonest = min(soonest, attempt.deadline - now)
        return soonest

    # The template

    def _start_template(self) -> None:
        self._template = start_fork_server(self._scratch, self._forks)
        self._learned.clear()
        self._poller.listen(self._template.channel.fileno(), self._on_template)
        if self._lock is not None:
            self.hold(self._lock)

    def _on_template(self) -> None:
        channel = self._template.channel
        channel.fill()
        while channel.inbox:
            message = channel.inbox.popleft()
            if isinstance(message, CannotFork):
                self._forks = False
                self._notify(f"Trials start in new interpreters, as {message.reason}.")
            else:
                self._on_exit(self._workers[message.worker], message.status)
        if channel.ended:
            self._replace_template()

    def _replace_template(self) -> None:
        self._poller.ignore(self._template.channel.fileno())
        status, log_tail = self._template.close()
        for worker in list(self._workers.values()):
            if worker.pid is not None:
                kill_group(worker.pid)
            self._on_exit(worker, -signal.SIGKILL)
        self._barren_templates += 1
        if self._barren_templates == _MAX_FORK_SERVER_FAILURES or not self._scratch.exists():
            raise SweepError(f"workers can't be started (status {status}).\n{log_tail}".strip())
        # If it crashed, a library did that, and is better left to processes that can be spared.
        self._forks = self._forks and status == -signal.SIGKILL
        self._start_template()

    def _learn(self, modules: list[str]) -> None:
        new = [name for name in modules if name not in self._learned]
        if new and self._forks and not self._setup.reuse:
            self._learned.update(new)
            self._template.channel.send(Imported(new))
            self._dismiss_idle()

    def _on_bell(self) -> None:
        self._bell.recv(4096)
        self._is_woken = True


def _raise_if_disk_is_full(error: str, folder: str) -> None:
    """A trial that failed for want of room in the sweep's folder is not at fault."""
    for number in (errno.ENOSPC, errno.EDQUOT):
        if os.strerror(number) in error and (
            CANNOT_WRITE in error or shutil.disk_usage(folder).free < 10_000_000
        ):
            raise OSError(number, os.strerror(number))


_SLOW_IMPORT_SECONDS = 5.0
_SLOW_IMPORT_FIX = (
    'If it trains or waits when imported, put that code under `if __name__ == "__main__":`.'
)


class SlowImportWatch:
    """`limits` are seconds, by the name of their option."""

    def __init__(self, target: str, key: Key, limits: Mapping[str, float | None]) -> None:
        self._target = target
        self._key = key
        self._limits = {name: limit for name, limit in limits.items() if limit is not None}
        self._has_spoken = False

    def after(self, seconds: float) -> None:
        # However short a limit is: the first load imports libraries that trials will find ready.
        if seconds < _SLOW_IMPORT_SECONDS:
            return
        for name, limit in self._limits.items():
            if seconds >= limit:
                raise InputError(
                    f"can't load {self._target}: it was still being imported when `{name}` "
                    f"({format_duration(limit)}) had passed. {_SLOW_IMPORT_FIX}",
                    self._key,
                )
        if not self._has_spoken:
            self._has_spoken = True
            # Not a notice: those are shown only once the sweep has begun.
            print(
                f"Waiting for {self._target} to be imported. {_SLOW_IMPORT_FIX}",
                file=sys.stderr,
                flush=True,
            )
