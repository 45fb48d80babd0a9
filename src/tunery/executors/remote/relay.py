"""Stands between the controller and a host's executor, and moves folders as attempts need them.

An attempt starts once its checkpoint is here. The controller hears of a checkpoint, and of all that
came after it, only once the checkpoint is safe elsewhere.
"""

import fcntl
import os
import shutil
import sys
import tarfile
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Literal

from msgspec.structs import replace

from tunery.executors.local.executor import LocalExecutor
from tunery.executors.remote.file_transfer import FileTransferClient
from tunery.model import layout
from tunery.storage.temporary import TemporaryFolder, make_scratch
from tunery.transport.agent_messages import PROJECT, RUNNER, SHARED, FromAttempt, Welcome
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

Fetch = Callable[[str, Path], None]
"""Writes the parcel of that name to a file."""


class BundleCache:
    def __init__(self, controller: str, fetch: Fetch) -> None:
        self._fetch = fetch
        self._temporary = TemporaryFolder(controller)
        self._folder = self._temporary.path

    def unpacked(self, name: str) -> Path:
        place = self._folder / name
        with (self._folder / f"{name}.lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if not place.exists():
                with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                    file, draft = Path(scratch, "tar"), Path(scratch, "files")
                    self._fetch(name, file)
                    draft.mkdir()
                    with tarfile.open(file) as archive:
                        archive.extraction_filter = getattr(tarfile, "data_filter", None)
                        archive.extractall(draft)
                    draft.rename(place)
        return place

    def close(self) -> None:
        self._temporary.close()


class AgentWorkspace:
    def __init__(self, welcome: Welcome, address: str, fetch: Fetch, cleanup: ExitStack) -> None:
        setup = welcome.setup
        self.scratch = make_scratch(cleanup)
        self.sees_folder = os.path.exists(os.path.join(setup.rules.folder, welcome.controller))
        self.folder = Path(setup.rules.folder)
        if not self.sees_folder:
            # In the scratch folder, which goes even if this process is killed.
            self.folder = Path(tempfile.mkdtemp(prefix="sweep-", dir=self.scratch))
        sees_project = self._sees_project(welcome)
        root = ""
        if welcome.has_shared or not sees_project:
            bundles = cleanup.enter_context(closing(BundleCache(welcome.controller, fetch)))
            for file in bundles.unpacked(SHARED).iterdir() if welcome.has_shared else ():
                (self.scratch / file.name).symlink_to(file)
            # The project's files keep their whole paths below this, and so find each other.
            root = "" if sees_project else str(bundles.unpacked(PROJECT))
        own_path = [root + entry for entry in setup.import_path]
        self.setup = replace(
            setup,
            runner=setup.runner or (self.scratch / RUNNER).read_bytes(),
            rules=replace(setup.rules, folder=str(self.folder), address=address),
            directory=root + setup.directory,
            import_path=list(dict.fromkeys([*own_path, *filter(os.path.isabs, sys.path)])),
            sources={root + path: source for path, source in setup.sources.items()},
        )

    def _sees_project(self, welcome: Welcome) -> bool:
        setup = welcome.setup
        if not all(map(os.path.exists, (setup.directory, *setup.sources))):
            return False
        marks = {name: file_stamp(Path(setup.directory, name)) for name in welcome.file_stamps}
        return self.sees_folder or (bool(marks) and marks == welcome.file_stamps)


def file_stamp(file: Path) -> tuple[int, int]:
    with suppress(OSError):
        status = file.stat()
        return status.st_size, int(status.st_mtime)
    return -1, -1


@dataclass
class _Replica:
    start: Start
    told_at: float = field(default_factory=time.monotonic)
    early_orders: list[ControlMessage] | None = field(default_factory=list)
    """None once it runs."""
    held: deque[WorkerMessage] = field(default_factory=deque)
    is_moving: bool = False
    uploaded: str | None = None
    failure: str = ""


class CheckpointRelay:
    def __init__(
        self, executor: LocalExecutor, place: AgentWorkspace, depot: FileTransferClient
    ) -> None:
        self._executor = executor
        self._folder = place.folder
        self._is_private = not place.sees_folder
        self._moves = self._is_private or depot.storage is not None
        self._depot = depot
        self._replicas: dict[tuple[int, int], _Replica] = {}
        self._moved: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._outbox: list[FromAttempt] = []

    def start(self, start: Start) -> None:
        replica = self._replicas[start.trial, start.rank] = _Replica(start)
        if self._moves and (start.checkpoint or start.attempt > 1):
            self._move(replica, partial(self._fetch, replica), self._begin)
        else:
            self._begin(replica)

    def order(self, trial: int, rank: int, order: ControlMessage) -> None:
        if (replica := self._replicas.get((trial, rank))) is None:
            return
        if replica.early_orders is None:
            self._executor.order(trial, order, rank)
        elif isinstance(order, Halt):
            self._say(replica, Finished("halted"))
        else:
            replica.early_orders.append(order)

    def poll(self, timeout: float | None) -> list[FromAttempt]:
        for envelope in self._executor.poll(0 if self._outbox else timeout):
            replica = self._replicas[envelope.trial, envelope.rank]
            replica.held.append(envelope.news)
            self._pass_on(replica)
        while not self._moved.empty():
            self._moved.get()()
        news, self._outbox = self._outbox, []
        return news

    def _fetch(self, replica: _Replica) -> None:
        start = replica.start
        path, work = start.checkpoint, layout.work_of(start.trial)
        if path and not (self._folder / path).exists():
            self._download(replica, path)  # If it is nowhere, the worker will say so.
        if start.attempt > 1 and not self._has_latest_work(start):
            self._download(replica, work)

    def _download(self, replica: _Replica, path: str) -> bool:
        began = time.monotonic()
        if was_there := self._depot.get(path, self._folder / path):
            self._tell_of_transfer(replica, "download", path, began)
        return was_there

    def _upload(self, replica: _Replica, path: str) -> None:
        began = time.monotonic()
        self._depot.put(self._folder / path, path)
        self._tell_of_transfer(replica, "upload", path, began)

    def _tell_of_transfer(
        self, replica: _Replica, kind: Literal["upload", "download"], path: str, began: float
    ) -> None:
        """From the transfer's thread."""
        what = "files" if path == layout.work_of(replica.start.trial) else "checkpoint"
        timed = TimedSpan(
            f"{kind} {what}", began, time.monotonic(), kind, "transfers", {"path": path}
        )
        news = timed.since(replica.told_at, replica.start.rank)
        self._moved.put(partial(self._say, replica, news))

    def _has_latest_work(self, start: Start) -> bool:
        """The sweep's own folder keeps a copy while the trial runs elsewhere through `storage`."""
        is_here = (self._folder / layout.work_of(start.trial)).exists()
        if not is_here or start.rank or self._is_private or self._depot.storage is None:
            return is_here
        mark = self._folder / layout.attempt_of(start.trial)
        return mark.exists() and mark.read_text() == str(start.attempt - 1)

    def _begin(self, replica: _Replica) -> None:
        start = replica.start
        if self._replicas.get((start.trial, start.rank)) is not replica:
            return  # It was halted meanwhile.
        if replica.failure:
            self._say(replica, Finished("killed", replica.failure))
            return
        if self._depot.storage and not (self._is_private or start.rank):
            mark = self._folder / layout.attempt_of(start.trial)
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.write_text(str(start.attempt))
        orders, replica.early_orders = replica.early_orders or [], None
        self._executor.start(start, replica.told_at)
        for order in orders:
            self._executor.order(start.trial, order, start.rank)

    def _pass_on(self, replica: _Replica) -> None:
        while replica.held and not replica.is_moving:
            news = replica.held.popleft()
            if replica.failure:
                if isinstance(news, Finished):
                    self._say(replica, Finished("killed", replica.failure))
            elif isinstance(news, Published) and self._moves and _is_outdated(news, replica):
                self._forget(news.path, force=True)
            elif path := self._folder_to_send(replica, news):
                put = partial(self._upload, replica, path)
                self._move(replica, put, partial(self._after_sending, news))
            else:
                self._say(replica, news)

    def _folder_to_send(self, replica: _Replica, news: WorkerMessage) -> str | None:
        if not self._moves or replica.start.rank:
            return None
        if isinstance(news, Published):
            return news.path
        work = layout.work_of(replica.start.trial)
        return work if isinstance(news, Finished) and (self._folder / work).is_dir() else None

    def _after_sending(self, news: WorkerMessage, replica: _Replica) -> None:
        start = replica.start
        if replica.failure:
            self._executor.order(start.trial, Halt(save=False, grace=0), start.rank)
            replica.held.appendleft(news)
        else:
            if isinstance(news, Published):
                self._forget(replica.uploaded)
                replica.uploaded = news.path
            self._say(replica, news)
        self._pass_on(replica)

    def _say(self, replica: _Replica, news: WorkerMessage) -> None:
        start = replica.start
        self._outbox.append(FromAttempt(Envelope(start.trial, start.attempt, 0, news, start.rank)))
        if isinstance(news, Finished):
            del self._replicas[start.trial, start.rank]
            self._tidy(replica)

    def _tidy(self, replica: _Replica) -> None:
        if not self._is_private:
            return
        others = [other.start for other in self._replicas.values()]
        for path in (replica.start.checkpoint, replica.uploaded):
            self._forget(path)
        if all(other.trial != replica.start.trial for other in others):
            self._forget(layout.work_of(replica.start.trial))

    def _forget(self, path: str | None, force: bool = False) -> None:
        """Removes this host's copy. In the sweep's own folder that is left to the controller."""
        is_needed = any(other.start.checkpoint == path for other in self._replicas.values())
        if path and (self._is_private or force) and not is_needed:
            shutil.rmtree(self._folder / path, ignore_errors=True)

    def _move(
        self, replica: _Replica, work: Callable[[], None], then: Callable[[_Replica], None]
    ) -> None:
        def finish(failure: str) -> None:
            replica.is_moving, replica.failure = False, failure
            then(replica)

        def run() -> None:
            failure = ""
            try:
                work()
            except Exception as error:
                failure = f"its files could not be moved between machines: {error}"
            self._moved.put(partial(finish, failure))
            self._executor.wake()

        replica.is_moving = True
        threading.Thread(target=run, name="tunery-transfer", daemon=True).start()


def _is_outdated(checkpoint: Published, replica: _Replica) -> bool:
    """A trial that saves faster than the network carries must not fall ever further behind."""
    later = (news for news in replica.held if isinstance(news, Published))
    return any(news.best or not checkpoint.best for news in later)
