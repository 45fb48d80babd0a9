"""Copying folders, such as checkpoints, between the controller and its agents.

`FileTransferServer` runs in the controller's process, and `FileTransferClient` runs in an agent. A
folder is sent as batches of chunks, so that one of any size needs little memory.
"""

import itertools
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from tunery.executors.remote.provider import BundleSource
from tunery.model import layout
from tunery.storage.checkpoints import sync_tree
from tunery.storage.files import contents_of
from tunery.storage.location import Storage
from tunery.storage.service_calls import doubling_pauses, retry
from tunery.storage.syncing import sync
from tunery.transport.agent_messages import Chunk, Pull, Push, TransferReply, frame
from tunery.transport.connection import Connection

_BATCH_BYTES = 4_000_000
_CHUNK_OVERHEAD = 200
"""The bytes that a chunk adds to a batch's size, besides its data."""


def batches_of(folder: Path) -> Iterator[tuple[list[Chunk], bool]]:
    """Yield the contents of `folder` as batches of chunks, each with True if it is the last."""
    batch: list[Chunk] = []
    size = 0
    for chunk in _chunks_of(folder):
        if size >= _BATCH_BYTES:
            yield batch, False
            batch, size = [], 0
        batch.append(chunk)
        size += len(chunk.data) + _CHUNK_OVERHEAD
    yield batch, True


def _chunks_of(folder: Path) -> Iterator[Chunk]:
    contents = contents_of(folder)
    yield from (Chunk(f"{name}/") for name in contents.folders)
    for entry in contents.files:
        with (folder / entry.path).open("rb") as file:
            yield Chunk(entry.path, 0, file.read(_BATCH_BYTES), entry.is_executable)
            while data := file.read(_BATCH_BYTES):
                yield Chunk(entry.path, file.tell() - len(data), data, entry.is_executable)


class FolderReceiver:
    """Writes chunks to a draft folder, which is moved to `destination` once it is complete."""

    def __init__(self, destination: Path) -> None:
        self._place = destination
        destination.parent.mkdir(parents=True, exist_ok=True)
        self._draft = Path(tempfile.mkdtemp(prefix="draft-", dir=destination.parent))
        self._draft.chmod(destination.parent.stat().st_mode)

    def add(self, pieces: Iterable[Chunk]) -> None:
        for chunk in pieces:
            name = PurePosixPath(chunk.name)
            if name.is_absolute() or ".." in name.parts:
                raise OSError(f"{chunk.name!r} is outside its folder")
            path = self._draft / name
            if chunk.name.endswith("/"):
                path.mkdir(parents=True, exist_ok=True)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if chunk.offset else "wb") as file:
                file.write(chunk.data)
            if chunk.is_executable:
                path.chmod(path.stat().st_mode | 0o100)

    def keep(self) -> None:
        """Sync the draft and move it to the destination, replacing any folder there."""
        sync_tree(self._draft)
        shutil.rmtree(self._place, ignore_errors=True)
        self._draft.rename(self._place)
        for folder in self._place.parents[:4]:
            sync(folder)

    def keep_if_absent(self) -> None:
        """Move the draft to the destination, unless another transfer has got there first."""
        try:
            self._draft.rename(self._place)
        except OSError:
            self.abandon()
            if not self._place.is_dir():
                raise

    def abandon(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)


_THREADS = 4
_TRIAL_FOLDER = re.compile(rf"{layout.TRIALS}/\d+/(work|checkpoints/\w[\w.+-]*)")


class FileTransferServer:
    """Answers the agents' uploads and downloads, in a pool of threads.

    Args:
        folder: The sweep's folder. Agents can reach only its trials' checkpoints and work folders.
        bundles: The archives that agents may download, by name.
        fail: Called with an error that is the controller's own, such as a full disk.
    """

    def __init__(
        self, folder: Path, bundles: Mapping[str, BundleSource], fail: Callable[[Exception], None]
    ) -> None:
        self._folder = folder
        self._bundles = bundles
        self._fail = fail
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="tunery-transfers")
        # A host waits for each answer, so no two threads ever work on one transfer.
        self._incoming: dict[tuple[Connection, int], FolderReceiver] = {}
        self._outgoing: dict[tuple[Connection, int], Iterator[tuple[list[Chunk], bool]]] = {}

    def handle_request(self, connection: Connection, request: Push | Pull) -> None:
        with suppress(RuntimeError):  # The pool has been shut down.
            self._pool.submit(self._answer, connection, request)

    def forget(self, connection: Connection) -> None:
        """Abandon the unfinished transfers of a connection that has ended."""
        for key in [key for key in list(self._outgoing) if key[0] is connection]:
            self._outgoing.pop(key, None)
        for key in [key for key in list(self._incoming) if key[0] is connection]:
            if receiver := self._incoming.pop(key, None):
                self._pool.submit(receiver.abandon)

    def close(self) -> None:
        self._pool.shutdown()
        for receiver in self._incoming.values():
            receiver.abandon()

    def _answer(self, connection: Connection, request: Push | Pull) -> None:
        key = (connection, request.transfer)
        try:
            if isinstance(request, Push):
                answer = self._push(key, request)
            else:
                answer = self._pull(key, request)
        except Exception as error:
            answer = TransferReply(request.transfer, error=str(error))
            is_own_fault = isinstance(request, Push) or request.path in self._bundles
            # A transfer whose host was lost finds its draft gone.
            if is_own_fault and not isinstance(error, FileNotFoundError | _InvalidPath):
                self._fail(error)
        connection.send(frame(answer))

    def _push(self, key: tuple[Connection, int], push: Push) -> TransferReply:
        if (receiver := self._incoming.get(key)) is None:
            receiver = self._incoming[key] = FolderReceiver(self._place(push.path))
        receiver.add(push.pieces)
        if push.is_last and self._incoming.pop(key, None) is not None:
            receiver.keep()
        return TransferReply(push.transfer)

    def _pull(self, key: tuple[Connection, int], pull: Pull) -> TransferReply:
        if (batches := self._outgoing.pop(key, None)) is None:
            bundle = self._bundles.get(pull.path)
            if not (folder := Path(bundle()).parent if bundle else self._place(pull.path)).is_dir():
                return TransferReply(pull.transfer)
            batches = batches_of(folder)
        pieces, is_last = next(batches)
        if not is_last:
            self._outgoing[key] = batches
        return TransferReply(pull.transfer, pieces, is_last)

    def _place(self, path: str) -> Path:
        """Return the folder that `path` names. Raise if agents may not transfer it."""
        if not _TRIAL_FOLDER.fullmatch(path):
            raise _InvalidPath(f"{path!r} is not a trial's work folder or checkpoint")
        return self._folder / path


class _InvalidPath(ValueError):
    """An agent named a path that it may not transfer."""


T = TypeVar("T")

_RETRY_TIMEOUT = 300.0
"""Seconds for which a call to `storage` is retried, since giving up costs a trial its work."""
_LONGEST_PAUSE = 10.0


class FileTransferClient:
    """Uploads and downloads folders, through `storage` if it is set, or else the connection.

    Any thread may call its methods. They block, and raise `OSError` on failure. A `path` is
    relative to the sweep's folder, and a `folder` is on this machine.
    """

    def __init__(self, connection: Connection) -> None:
        self.storage: Storage | None = None
        self._connection = connection
        self._transfers = itertools.count(1)
        self._answers: dict[int, Future[TransferReply]] = {}
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def put(self, folder: Path, path: str) -> None:
        """Upload `folder` as `path`."""
        if storage := self.storage:
            self._with_retries(partial(storage.upload, folder, path))
            return
        transfer = next(self._transfers)
        for pieces, is_last in batches_of(folder):
            self._call(Push(transfer, path, pieces, is_last))

    def get(self, path: str, folder: Path) -> bool:
        """Download `path` to `folder`. Return False if there is no such path."""
        if self.storage and self._with_retries(partial(self.storage.download, path, folder)):
            return True
        # An earlier run may have had no `storage`.
        return self.pull(path, folder)

    def pull(self, path: str, folder: Path) -> bool:
        """Download `path` from the controller, not `storage`. Return False if it is missing."""
        request = Pull(next(self._transfers), path)
        if (answer := self._call(request)).pieces is None:
            return False
        receiver = FolderReceiver(folder)
        try:
            receiver.add(answer.pieces)
            while not answer.is_last:
                answer = self._call(request)
                receiver.add(answer.pieces or ())
        except OSError:
            receiver.abandon()
            raise
        receiver.keep_if_absent()
        return True

    def on_reply(self, answer: TransferReply) -> None:
        """Hand the controller's reply to the thread that waits for it."""
        with self._lock:
            if waiting := self._answers.pop(answer.transfer, None):
                waiting.set_result(answer)

    def close(self) -> None:
        """Make every current and later request to the controller fail."""
        self._closed.set()
        for transfer in list(self._answers):
            self.on_reply(TransferReply(transfer, error="the controller was lost"))

    def _call(self, request: Push | Pull) -> TransferReply:
        waiting = self._answers[request.transfer] = Future()
        if self._closed.is_set():
            self.close()
        self._connection.send(frame(request))
        if (answer := waiting.result()).error:
            raise OSError(answer.error)
        return answer

    def _with_retries(self, work: Callable[[], T]) -> T:
        pauses = doubling_pauses(_LONGEST_PAUSE, _RETRY_TIMEOUT)
        return retry(work, pauses, lambda error: isinstance(error, OSError), self._closed)
