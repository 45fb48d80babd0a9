"""What is in a mailbox, and one end of a line through it.

    doors/DOOR              its announcement
    doors/DOOR.COUNT        its heartbeat
    DOOR/up/LETTER          from all of its hosts, so that one listing finds them
    DOOR/down/LINE/LETTER   to one host

A letter holds frames. Its reader removes it. Each folder that is polled also holds a file named
`open`, since listing an empty one takes a bucket's client more requests.
"""

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from tunery.storage.location import Storage
from tunery.transport.connection import CLOSED, SILENT, BaseConnection, Receiver

LISTENERS = "doors"
OPEN = "open"
HEARTBEATS = 12
"""Heartbeats within the patience."""

_LISTENER_NAME = re.compile(r"[0-9]{8}-[0-9a-f]{16}")
_BATCH_NAME = re.compile(r"([0-9a-f]{16})\.([0-9]+)\.([0-9]+)\.(frames|empty|last)")
_END = b"."
"""A last byte that is a carriage return can be taken for part of an upload's MIME boundary."""
_BATCH_BYTES = 4_000_000
_ACK_AFTER_BYTES = 1 << 16


class Announcement(msgspec.Struct, frozen=True):
    tag: str | None
    patience: float
    direct: tuple[list[str], int, str] | None


def listeners_among(names: Iterable[str]) -> list[str]:
    """The newest is last."""
    return sorted(filter(_LISTENER_NAME.fullmatch, names))


class BatchName(NamedTuple):
    line: str
    number: int
    received: int
    """How many letters its writer had read."""
    kind: str

    def __str__(self) -> str:
        return ".".join(map(str, self))


def batches_among(names: Iterable[str]) -> list[BatchName]:
    matches = filter(None, map(_BATCH_NAME.fullmatch, names))
    return sorted(BatchName(each[1], int(each[2]), int(each[3]), each[4]) for each in matches)


class PollTimer:
    """Polls come quickly after traffic, and ever more slowly without. A bucket charges for each."""

    def __init__(self, storage: Storage, patience: float) -> None:
        self._quickest, slowest, self._growth = (
            (0.005, 0.25, 1.3) if storage.is_folder else (0.05, 2.0, 1.7)
        )
        self.slowest = min(slowest, patience / HEARTBEATS)
        self._pause = self._quickest
        self._stirred = threading.Event()

    def stir(self) -> None:
        self._stirred.set()

    def wait(self) -> None:
        time.sleep(self._quickest)  # Frames that come meanwhile share a letter.
        if self._stirred.wait(max(self._pause - self._quickest, 0)):
            self._stirred.clear()
            self._pause = self._quickest
        else:
            self._pause = min(self._pause * self._growth, self.slowest)


class MailboxConnection(BaseConnection):
    """`read` and `write` are for one thread at a time, and raise `OSError` if storage fails."""

    def __init__(
        self,
        receiver: Receiver,
        door: Storage,
        name: str,
        patience: float,
        stir: Callable[[], None],
        is_door: bool,
    ) -> None:
        super().__init__(receiver, is_known=not is_door)
        self.name = name
        up, down = door.below("up"), door.below(f"down/{name}")
        self.inbox, self._outbox = (up, down) if is_door else (down, up)
        self.heard_at = time.monotonic()
        self.received = 0
        self.has_written_last = self.is_over = False
        self._patience, self._stir, self._is_door = patience, stir, is_door
        self._lock = threading.RLock()
        self._unwritten: deque[bytes] = deque()
        self._is_last_posted = False
        self._draft: tuple[BatchName, bytes] | None = None
        self._unconfirmed: deque[int] = deque()
        self._drafted = self._backlog = self._owed_bytes = 0
        self._wrote_at = -float("inf")

    @property
    def backlog(self) -> int:
        return 0 if self.is_over else self._backlog

    def end(self, cause: str) -> None:
        self.is_over = True
        self.lose(cause)

    def end_if_silent(self) -> None:
        if time.monotonic() - self.heard_at > self._patience:
            self.end(SILENT)

    def read(self, letters: list[BatchName]) -> None:
        for letter in letters:
            # A listing may be stale, or miss one. A write that seemed to fail is made twice.
            if letter.number == self.received + 1 and not self.is_over:
                self._read(letter)
        if spent := [str(letter) for letter in letters if letter.number <= self.received]:
            self.inbox.remove_files(*spent)

    @property
    def has_to_write(self) -> bool:
        if self.has_written_last:
            return False
        if self._draft or self._unwritten or self._is_last_posted:
            return True
        # A door has one heartbeat for all its hosts.
        is_due = time.monotonic() - self._wrote_at > self._patience / HEARTBEATS
        has_reason = self._owed_bytes > 0 or not self._is_door
        return (is_due and has_reason) or self._owed_bytes >= _ACK_AFTER_BYTES

    def write(self) -> None:
        if not self.has_to_write:
            return
        # Until it is known to be written, a letter must stay the same.
        letter, body = self._draft = self._draft or self._compose()
        self._outbox.write(str(letter), body)
        self._draft, self._wrote_at = None, time.monotonic()
        self.has_written_last = letter.kind == "last"
        if self.has_to_write:
            self._stir()

    def say_last(self) -> None:
        """Tells the other end that the line is over, without what is still unwritten."""
        with self._lock:
            self._unwritten.clear()
            self._is_last_posted = True
        while not self.has_written_last:
            self.write()

    def _post(self, frame: bytes | None) -> None:
        with self._lock:
            if frame is None:
                self._is_last_posted = True
            elif not self._is_last_posted:
                self._unwritten.append(frame)
                self._backlog += len(frame)
        self._stir()

    def _compose(self) -> tuple[BatchName, bytes]:
        frames, size = [], 0
        with self._lock:
            while self._unwritten and size < _BATCH_BYTES:
                frames.append(self._unwritten.popleft())
                size += len(frames[-1])
            is_last = self._is_last_posted and not self._unwritten
        self._unconfirmed.append(size)
        self._drafted, self._owed_bytes = self._drafted + 1, 0
        kind = "last" if is_last else "frames" if frames else "empty"
        body = msgspec.msgpack.encode(frames) + _END
        return BatchName(self.name, self._drafted, self.received, kind), body

    def _read(self, letter: BatchName) -> None:
        frames: list[bytes] = []
        if letter.kind != "empty":
            body = memoryview(self.inbox.read(str(letter)))[: -len(_END)]
            try:
                frames = msgspec.msgpack.decode(body, type=list[bytes])
            except msgspec.DecodeError:
                self.end("one of its messages was damaged in storage")
                return
            self._stir()
        self.received, self.heard_at = letter.number, time.monotonic()
        # The first letter is a knock, which needs an answer.
        self._owed_bytes += sum(map(len, frames)) + (letter.number == 1)
        with self._lock:
            while self._unconfirmed and self._drafted - len(self._unconfirmed) < letter.received:
                self._backlog -= self._unconfirmed.popleft()
        for frame in frames:
            self.deliver(frame)
        if letter.kind == "last":
            self.end(CLOSED)
