"""A folder as batches of pieces, so that one of any size crosses a line in little memory."""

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
from tunery.storage.retrying import doubling_pauses, retry
from tunery.storage.syncing import sync
from tunery.transport.agent_messages import Chunk, Pull, Push, TransferReply, frame
from tunery.transport.connection import Connection

_BATCH = 4_000_000
_PER_PIECE = 200


def batches_of(folder: Path) -> Iterator[tuple[list[Chunk], bool]]:
    """Each with whether it is the last."""
    batch: list[Chunk] = []
    size = 0
    for piece in _pieces(folder):
        if size >= _BATCH:
            yield batch, False
            batch, size = [], 0
        batch.append(piece)
        size += len(piece.data) + _PER_PIECE
    yield batch, True


def _pieces(folder: Path) -> Iterator[Chunk]:
    contents = contents_of(folder)
    yield from (Chunk(f"{name}/") for name in contents.folders)
    for entry in contents.files:
        with (folder / entry.path).open("rb") as file:
            yield Chunk(entry.path, 0, file.read(_BATCH), entry.is_executable)
            while data := file.read(_BATCH):
                yield Chunk(entry.path, file.tell() - len(data), data, entry.is_executable)


class FolderReceiver:
    """A folder that appears at `place` once it is whole."""

    def __init__(self, place: Path) -> None:
        self._place = place
        place.parent.mkdir(parents=True, exist_ok=True)
        self._draft = Path(tempfile.mkdtemp(prefix="draft-", dir=place.parent))
        self._draft.chmod(place.parent.stat().st_mode)

    def add(self, pieces: Iterable[Chunk]) -> None:
        for piece in pieces:
            name = PurePosixPath(piece.name)
            if name.is_absolute() or ".." in name.parts:
                raise OSError(f"{piece.name!r} is outside its folder")
            path = self._draft / name
            if piece.name.endswith("/"):
                path.mkdir(parents=True, exist_ok=True)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if piece.offset else "wb") as file:
                file.write(piece.data)
            if piece.is_executable:
                path.chmod(path.stat().st_mode | 0o100)

    def keep(self) -> None:
        """Puts it in place for good, instead of any that is there."""
        sync_tree(self._draft)
        shutil.rmtree(self._place, ignore_errors=True)
        self._draft.rename(self._place)
        for folder in self._place.parents[:4]:
            sync(folder)

    def offer(self) -> None:
        """Puts it in place, unless another has been quicker."""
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
    """`fail` hears of an error that is the controller's own, such as a full disk."""

    def __init__(
        self, folder: Path, bundles: Mapping[str, BundleSource], fail: Callable[[Exception], None]
    ) -> None:
        self._folder = folder
        self._bundles = bundles
        self._fail = fail
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="tunery-desk")
        # A host waits for each answer, so no two threads ever work on one transfer.
        self._incoming: dict[tuple[Connection, int], FolderReceiver] = {}
        self._outgoing: dict[tuple[Connection, int], Iterator[tuple[list[Chunk], bool]]] = {}

    def take(self, line: Connection, request: Push | Pull) -> None:
        with suppress(RuntimeError):  # It is closed.
            self._pool.submit(self._answer, line, request)

    def forget(self, line: Connection) -> None:
        for key in [key for key in list(self._outgoing) if key[0] is line]:
            self._outgoing.pop(key, None)
        for key in [key for key in list(self._incoming) if key[0] is line]:
            if assembly := self._incoming.pop(key, None):
                self._pool.submit(assembly.abandon)

    def close(self) -> None:
        self._pool.shutdown()
        for assembly in self._incoming.values():
            assembly.abandon()

    def _answer(self, line: Connection, request: Push | Pull) -> None:
        key = (line, request.transfer)
        try:
            if isinstance(request, Push):
                answer = self._push(key, request)
            else:
                answer = self._pull(key, request)
        except Exception as error:
            answer = TransferReply(request.transfer, error=str(error))
            is_own_fault = isinstance(request, Push) or request.path in self._bundles
            # A transfer whose host was lost finds its draft gone.
            if is_own_fault and not isinstance(error, FileNotFoundError | _NoSuchPlace):
                self._fail(error)
        line.send(frame(answer))

    def _push(self, key: tuple[Connection, int], push: Push) -> TransferReply:
        if (assembly := self._incoming.get(key)) is None:
            assembly = self._incoming[key] = FolderReceiver(self._place(push.path))
        assembly.add(push.pieces)
        if push.is_last and self._incoming.pop(key, None) is not None:
            assembly.keep()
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
        if not _TRIAL_FOLDER.fullmatch(path):
            raise _NoSuchPlace(f"{path!r} is no folder of a trial")
        return self._folder / path


class _NoSuchPlace(ValueError):
    pass


T = TypeVar("T")

_OUTAGE = 300.0
"""Seconds for which `storage` is tried again, since giving up costs a trial its work."""
_LONGEST_PAUSE = 10.0


class FileTransferClient:
    """Its calls block, in any thread, and raise `OSError`."""

    def __init__(self, line: Connection) -> None:
        self.storage: Storage | None = None
        self._line = line
        self._transfers = itertools.count(1)
        self._answers: dict[int, Future[TransferReply]] = {}
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def put(self, folder: Path, path: str) -> None:
        if storage := self.storage:
            self._with_retries(partial(storage.upload, folder, path))
            return
        transfer = next(self._transfers)
        for pieces, is_last in batches_of(folder):
            self._call(Push(transfer, path, pieces, is_last))

    def get(self, path: str, folder: Path) -> bool:
        """False if there is no such folder."""
        if self.storage and self._with_retries(partial(self.storage.download, path, folder)):
            return True
        # An earlier run may have had no `storage`.
        return self.pull(path, folder)

    def pull(self, path: str, folder: Path) -> bool:
        request = Pull(next(self._transfers), path)
        if (answer := self._call(request)).pieces is None:
            return False
        assembly = FolderReceiver(folder)
        try:
            assembly.add(answer.pieces)
            while not answer.is_last:
                answer = self._call(request)
                assembly.add(answer.pieces or ())
        except OSError:
            assembly.abandon()
            raise
        assembly.offer()
        return True

    def answered(self, answer: TransferReply) -> None:
        with self._lock:
            if waiting := self._answers.pop(answer.transfer, None):
                waiting.set_result(answer)

    def close(self) -> None:
        self._closed.set()
        for transfer in list(self._answers):
            self.answered(TransferReply(transfer, error="the controller was lost"))

    def _call(self, request: Push | Pull) -> TransferReply:
        waiting = self._answers[request.transfer] = Future()
        if self._closed.is_set():
            self.close()
        self._line.send(frame(request))
        if (answer := waiting.result()).error:
            raise OSError(answer.error)
        return answer

    def _with_retries(self, work: Callable[[], T]) -> T:
        pauses = doubling_pauses(_LONGEST_PAUSE, _OUTAGE)
        return retry(work, pauses, lambda error: isinstance(error, OSError), self._closed)
