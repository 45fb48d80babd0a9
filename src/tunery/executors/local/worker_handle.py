"""What the local executor keeps for each worker: its channel, its attempt and the attempt's log.

This runs in the executor's process. The worker's own code is in `worker/process.py`.
"""

import math
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tunery.model.secrets import Redactor
from tunery.model.values import Step
from tunery.storage.checkpoints import make_inside
from tunery.transport.channel import Channel
from tunery.transport.messages import (
    FROM_WORKER,
    AttemptSettings,
    Continue,
    ControlMessage,
    Envelope,
    Finished,
    FromForkServer,
    Halt,
    NewWorker,
    Progress,
    Start,
    WorkerMessage,
)
from tunery.worker.signals import killed_by

CAP = 100_000_000
"""The largest size of a trial's log, in bytes."""
_CUT_MARKER = b"\n[tunery: output is left out here, to keep this log small]\n"
_TAIL_BYTES = 4000

_CHUNK = 1 << 16
# A process that escaped the kill could otherwise keep the executor reading for ever.
_MAX_CHUNKS = 64

_OOM_COUNTER_FILES = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


class TrialLog:
    """A trial's output, with secrets redacted.

    If `path` is None, only the end of the output is kept, in memory. When the file would exceed
    `cap` bytes, its middle is cut out.
    """

    def __init__(self, path: str | None, redactor: Redactor, cap: int = CAP) -> None:
        self._path = path
        self._redactor = redactor
        self._cap = cap
        self._file: BinaryIO | None = None
        self._held_back = b""
        """Output that is not written yet, because it may be the start of a secret."""
        self._tail = b""

    @property
    def end(self) -> str:
        """The last few thousand bytes of the output, as text."""
        rest, _ = self._redactor.stream(self._held_back, is_last=True)
        return (self._tail + rest).decode(errors="replace")

    def write(self, data: bytes) -> None:
        safe, self._held_back = self._redactor.stream(self._held_back + data)
        self._append(safe)

    def close(self) -> None:
        try:
            if self._held_back:
                self._append(self._redactor.stream(self._held_back, is_last=True)[0])
            self._held_back = b""
        finally:
            if self._file:
                self._file.close()

    def _append(self, data: bytes) -> None:
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        if not data or self._path is None:
            return
        file = self._file = self._file or _open_at_end(Path(self._path))
        if file.tell() + len(data) > self._cap:
            self._cut_middle(file)
        file.write(data)
        file.flush()

    def _cut_middle(self, file: BinaryIO) -> None:
        kept = self._cap // 10
        file.seek(-kept, os.SEEK_END)
        tail = file.read()
        file.seek(kept)
        file.write(_CUT_MARKER + tail)
        file.truncate()


def _open_at_end(path: Path) -> BinaryIO:
    make_inside(path.parents[2], path.parent)
    path.touch()
    file = path.open("r+b")
    file.seek(0, os.SEEK_END)
    return file


@dataclass
class Attempt:
    """One replica's attempt while a worker runs it, with the deadline for killing it."""

    start: Start
    log: TrialLog
    now: Callable[[], float]
    """The clock by which `deadline` is measured."""
    began: float = 0.0
    """When this machine was told to start the attempt, by `time.monotonic`."""
    sent: int = 0
    finished: Finished | None = None
    """The worker's `Finished` message. It is passed on when the worker exits or is free again."""
    deadline: float = math.inf
    on_deadline: Finished | None = None
    """The outcome to report if the worker is killed at the deadline."""
    was_killed: bool = False
    is_halted: bool = False
    until: Step | None = None
    """The step at which the worker next waits for the controller. Set only under a time limit."""
    waiting_since: float | None = None
    """When the worker began to wait for the controller, or None if it is not waiting."""

    def wrap(self, message: WorkerMessage) -> Envelope:
        """Put `message` in the attempt's next numbered envelope."""
        self.sent += 1
        return Envelope(self.start.trial, self.start.attempt, self.sent, message, self.start.rank)

    def begin_timing(self) -> None:
        """Start counting the attempt's time limit, if it has one."""
        if (limit := self.start.time_limit) is not None:
            self.until = self.start.until
            # The reason gives no number, since a resumed attempt's limit is only the time left.
            self.end_within(limit, Finished("failed", "ran past trial_timeout, and was killed"))

    def note_report(self, report: Progress, rules: AttemptSettings) -> None:
        """Pause the time limit if the worker waits at `report`.

        The wait must not count, since the controller may be suspended.
        """
        end = self.start.max_steps or rules.max_steps or math.inf
        if self.until is None or not self.until <= report.step < end:
            return
        if self.waiting_since is None and (rules.metric is None or rules.metric in report.metrics):
            self.waiting_since = self.now()

    def note_order(self, order: ControlMessage) -> None:
        """Resume the time limit now that the controller has answered, and note the new grant."""
        if self.waiting_since is not None:
            self.deadline += self.now() - self.waiting_since
            self.waiting_since = None
        if isinstance(order, Halt):
            self.until, self.is_halted = None, True
        elif isinstance(order, Continue) and self.start.time_limit is not None:
            self.until = None if self.is_halted else order.until

    def end_within(self, seconds: float, otherwise: Finished) -> None:
        """Set the deadline, unless there is an earlier one. `otherwise` is a kill's outcome."""
        if (deadline := self.now() + seconds) < self.deadline and not self.was_killed:
            self.deadline, self.on_deadline = deadline, otherwise

    def outcome(self, status: int) -> Finished:
        """Return how the attempt ended, now that its worker has exited with `status`."""
        if self.finished:
            return self.finished
        if self.was_killed and self.on_deadline:
            finished = self.on_deadline
        elif status < 0:
            finished = killed_by(-status)
        else:
            finished = Finished("failed", f"its process exited with status {status} mid-trial")
        return Finished(finished.kind, finished.reason, "\n".join(self.log.end.splitlines()[-30:]))


class WorkerHandle:
    """The channel to one worker, and the pipe of its output.

    Creating the handle asks the fork server for the worker. `pid` is None until the worker is
    ready.
    """

    def __init__(self, number: int, fork_server: Channel[FromForkServer]) -> None:
        self.number = number
        self.pid: int | None = None
        self.attempt: Attempt | None = None
        self.resources: tuple[float, tuple[str, ...] | None] | None = None
        """The CPUs and GPUs of its attempts, or None before the first. Its GPUs can't change."""
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, FROM_WORKER)
        self.output, their_output = os.pipe()
        os.set_blocking(self.output, False)
        with theirs:
            fork_server.send(NewWorker(number), [theirs.fileno(), their_output])
        os.close(their_output)

    def read_output(self) -> bytes | None:
        """Read some output, log it and return it. Return b"" at the end, or None if none waits."""
        with suppress(BlockingIOError):
            data = os.read(self.output, _CHUNK)
            if data and self.attempt:
                self.attempt.log.write(data)
            return data
        return None

    def drain_output(self) -> None:
        for _ in range(_MAX_CHUNKS):
            if not self.read_output():
                return

    def close(self) -> None:
        self.channel.close()
        os.close(self.output)


class MemoryWatch:
    """Detects trials that the kernel killed because memory ran out."""

    def __init__(self) -> None:
        self._explained = _count_oom_kills()

    def explain(self, finished: Finished) -> None:
        """Say in `finished.reason` that memory ran out, if the kernel counts a new such kill."""
        if finished.reason.startswith("killed by SIGKILL") and _count_oom_kills() > self._explained:
            self._explained += 1
            finished.reason = f"ran out of memory, and was {finished.reason}"


def _count_oom_kills() -> int:
    """Return the number of out-of-memory kills in this cgroup, or 0 if that is unknown."""
    for file in _OOM_COUNTER_FILES:
        with suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", Path(file).read_text(), re.MULTILINE):
                return int(count[1])
    return 0
