"""The checkpoint relay, which moves checkpoints to and from an agent as its attempts need them.

This runs in the agent, and passes messages between the controller and the local executor.

An attempt starts once its checkpoint has been downloaded. The controller learns of a new
checkpoint, and of every later message, only once the checkpoint is safe elsewhere.
"""

import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Literal

from tunery.executors.local.executor import LocalExecutor
from tunery.executors.remote.file_transfer import FileTransferClient
from tunery.executors.remote.workspace import AgentWorkspace
from tunery.model import layout
from tunery.transport.agent_messages import FromAttempt
from tunery.transport.messages import (
    ControlMessage,
    Envelope,
    Finished,
    Halt,
    Published,
    Start,
    TimedSpan,
    WorkerMessage,
)


@dataclass
class _Replica:
    start: Start
    requested_at: float = field(default_factory=time.monotonic)
    early_orders: list[ControlMessage] | None = field(default_factory=list)
    """The controller's messages that came before the replica started. None once it runs."""
    held: deque[WorkerMessage] = field(default_factory=deque)
    """The worker's messages that wait for a transfer to finish."""
    is_transferring: bool = False
    uploaded: str | None = None
    """The path of the last checkpoint that was uploaded, if any."""
    failure: str = ""
    """Why a transfer failed, or "" if none has."""


class CheckpointRelay:
    """Wraps a local executor, and adds downloads before attempts and uploads after saves."""

    def __init__(
        self, executor: LocalExecutor, workspace: AgentWorkspace, transfers: FileTransferClient
    ) -> None:
        self._executor = executor
        self._folder = workspace.folder
        self._is_private = not workspace.sees_folder
        """True if this host uses a temporary folder in place of the sweep's."""
        self._needs_transfers = self._is_private or transfers.storage is not None
        self._transfers = transfers
        self._replicas: dict[tuple[int, int], _Replica] = {}
        self._pending_calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        """Calls that the transfer threads have left for `poll` to make."""
        self._outbox: list[FromAttempt] = []

    def start(self, start: Start) -> None:
        replica = self._replicas[start.trial, start.rank] = _Replica(start)
        if self._needs_transfers and (start.checkpoint or start.attempt > 1):
            self._start_transfer(replica, partial(self._fetch, replica), self._begin)
        else:
            self._begin(replica)

    def order(self, trial: int, rank: int, order: ControlMessage) -> None:
        if (replica := self._replicas.get((trial, rank))) is None:
            return
        if replica.early_orders is None:
            self._executor.order(trial, order, rank)
        elif isinstance(order, Halt):
            self._send(replica, Finished("halted"))
        else:
            replica.early_orders.append(order)

    def poll(self, timeout: float | None) -> list[FromAttempt]:
        """Wait up to `timeout` seconds, or for ever if None. Return messages for the controller."""
        for envelope in self._executor.poll(0 if self._outbox else timeout):
            replica = self._replicas[envelope.trial, envelope.rank]
            replica.held.append(envelope.news)
            self._forward_held(replica)
        while not self._pending_calls.empty():
            self._pending_calls.get()()
        messages, self._outbox = self._outbox, []
        return messages

    def _fetch(self, replica: _Replica) -> None:
        """Download the replica's checkpoint and work folder, unless they are here already."""
        start = replica.start
        path, work = start.checkpoint, layout.work_of(start.trial)
        if path and not (self._folder / path).exists():
            self._download(replica, path)  # If it is missing, the worker will report that.
        if start.attempt > 1 and not self._has_latest_work(start):
            self._download(replica, work)

    def _download(self, replica: _Replica, path: str) -> bool:
        began = time.monotonic()
        if was_there := self._transfers.get(path, self._folder / path):
            self._report_transfer(replica, "download", path, began)
        return was_there

    def _upload(self, replica: _Replica, path: str) -> None:
        began = time.monotonic()
        self._transfers.put(self._folder / path, path)
        self._report_transfer(replica, "upload", path, began)

    def _report_transfer(
        self, replica: _Replica, kind: Literal["upload", "download"], path: str, began: float
    ) -> None:
        """Report a finished transfer as a span of the timeline. This runs in its thread."""
        what = "files" if path == layout.work_of(replica.start.trial) else "checkpoint"
        timed = TimedSpan(
            f"{kind} {what}", began, time.monotonic(), kind, "transfers", {"path": path}
        )
        message = timed.since(replica.requested_at, replica.start.rank)
        self._pending_calls.put(partial(self._send, replica, message))

    def _has_latest_work(self, start: Start) -> bool:
        """Return True if this host has the trial's current work folder.

        The sweep's own folder keeps an old copy while the trial runs elsewhere through `storage`.
        """
        is_here = (self._folder / layout.work_of(start.trial)).exists()
        if not is_here or start.rank or self._is_private or self._transfers.storage is None:
            return is_here
        attempt_file = self._folder / layout.attempt_of(start.trial)
        return attempt_file.exists() and attempt_file.read_text() == str(start.attempt - 1)

    def _begin(self, replica: _Replica) -> None:
        """Start the replica in the local executor, now that its downloads are over."""
        start = replica.start
        if self._replicas.get((start.trial, start.rank)) is not replica:
            return  # It was halted meanwhile.
        if replica.failure:
            self._send(replica, Finished("killed", replica.failure))
            return
        if self._transfers.storage and not (self._is_private or start.rank):
            attempt_file = self._folder / layout.attempt_of(start.trial)
            attempt_file.parent.mkdir(parents=True, exist_ok=True)
            attempt_file.write_text(str(start.attempt))
        orders, replica.early_orders = replica.early_orders or [], None
        self._executor.start(start, replica.requested_at)
        for order in orders:
            self._executor.order(start.trial, order, start.rank)

    def _forward_held(self, replica: _Replica) -> None:
        """Forward the replica's held messages in order, until one has to wait for an upload."""
        while replica.held and not replica.is_transferring:
            message = replica.held.popleft()
            if replica.failure:
                if isinstance(message, Finished):
                    self._send(replica, Finished("killed", replica.failure))
            elif (
                isinstance(message, Published)
                and self._needs_transfers
                and _is_outdated(message, replica)
            ):
                self._remove_local_copy(message.path, force=True)
            elif path := self._path_to_upload(replica, message):
                put = partial(self._upload, replica, path)
                self._start_transfer(replica, put, partial(self._after_upload, message))
            else:
                self._send(replica, message)

    def _path_to_upload(self, replica: _Replica, message: WorkerMessage) -> str | None:
        """Return the path to upload before `message` is forwarded, or None if there is none."""
        if not self._needs_transfers or replica.start.rank:
            return None
        if isinstance(message, Published):
            return message.path
        work = layout.work_of(replica.start.trial)
        return work if isinstance(message, Finished) and (self._folder / work).is_dir() else None

    def _after_upload(self, message: WorkerMessage, replica: _Replica) -> None:
        """Forward `message` now that its upload is over, or halt the replica if that failed."""
        start = replica.start
        if replica.failure:
            self._executor.order(start.trial, Halt(save=False, grace=0), start.rank)
            replica.held.appendleft(message)
        else:
            if isinstance(message, Published):
                self._remove_local_copy(replica.uploaded)
                replica.uploaded = message.path
            self._send(replica, message)
        self._forward_held(replica)

    def _send(self, replica: _Replica, message: WorkerMessage) -> None:
        """Queue `message` for the controller, and clean up if it is the replica's last."""
        start = replica.start
        self._outbox.append(
            FromAttempt(Envelope(start.trial, start.attempt, 0, message, start.rank))
        )
        if isinstance(message, Finished):
            del self._replicas[start.trial, start.rank]
            self._remove_local_files(replica)

    def _remove_local_files(self, replica: _Replica) -> None:
        if not self._is_private:
            return
        others = [other.start for other in self._replicas.values()]
        for path in (replica.start.checkpoint, replica.uploaded):
            self._remove_local_copy(path)
        if all(other.trial != replica.start.trial for other in others):
            self._remove_local_copy(layout.work_of(replica.start.trial))

    def _remove_local_copy(self, path: str | None, force: bool = False) -> None:
        """Remove this host's copy of `path`, unless it is None or a replica starts from it.

        In the sweep's own folder, removal is left to the controller unless `force` is true.
        """
        is_needed = any(other.start.checkpoint == path for other in self._replicas.values())
        if path and (self._is_private or force) and not is_needed:
            shutil.rmtree(self._folder / path, ignore_errors=True)

    def _start_transfer(
        self, replica: _Replica, work: Callable[[], None], then: Callable[[_Replica], None]
    ) -> None:
        """Run `work` in a new thread. When it has ended, have `poll` call `then`."""

        def finish(failure: str) -> None:
            replica.is_transferring, replica.failure = False, failure
            then(replica)

        def run() -> None:
            failure = ""
            try:
                work()
            except Exception as error:
                failure = f"its files could not be moved between machines: {error}"
            self._pending_calls.put(partial(finish, failure))
            self._executor.wake()

        replica.is_transferring = True
        threading.Thread(target=run, name="tunery-transfer", daemon=True).start()


def _is_outdated(checkpoint: Published, replica: _Replica) -> bool:
    """Return True if a later held checkpoint replaces this one, so its upload can be skipped.

    Otherwise a trial that saves faster than the network can carry would fall ever further behind.
    """
    later = (message for message in replica.held if isinstance(message, Published))
    return any(message.best or not checkpoint.best for message in later)
