"""Connections through a mailbox, which is a folder or a bucket that both ends reach.

    doors/DOOR              its announcement
    doors/DOOR.COUNT        its heartbeat
    DOOR/up/LETTER          from all of its hosts, so that one listing finds them
    DOOR/down/LINE/LETTER   to one host

A letter holds frames. Its reader removes it. Each folder that is polled also holds a file named
`open`, since listing an empty one takes a bucket's client more requests.
"""

import re
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from tunery.model.errors import InputError, SweepError
from tunery.storage.bucket import for_each
from tunery.storage.location import Storage
from tunery.transport.connection import (
    CLOSED,
    GIVEN_UP,
    SECONDS_TO_CLOSE,
    SILENT,
    BaseConnection,
    Connection,
    Receiver,
    Unreachable,
)
from tunery.transport.tcp import TcpConnector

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
_SECONDS_TO_CLEAR_UP = 15.0
_MISSED_BEATS = 4

_SECONDS_TO_ANSWER = 5.0
_SECONDS_TO_CONNECT = 1.0
_MAX_ADDRESSES = 4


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
        listener: Storage,
        name: str,
        patience: float,
        stir: Callable[[], None],
        is_listener: bool,
    ) -> None:
        super().__init__(receiver, is_known=not is_listener)
        self.name = name
        up, down = listener.below("up"), listener.below(f"down/{name}")
        self.inbox, self._outbox = (up, down) if is_listener else (down, up)
        self.heard_at = time.monotonic()
        self.received = 0
        self.has_written_last = self.is_over = False
        self._patience, self._stir, self._is_listener = patience, stir, is_listener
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
        has_reason = self._owed_bytes > 0 or not self._is_listener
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


def is_taken(storage: Storage, tag: str) -> bool:
    """Whether another sweep's controller has been at this mailbox just now."""
    with suppress(OSError, msgspec.DecodeError):
        for listener in listeners_among(names := storage.names(LISTENERS))[-1:]:
            other = msgspec.json.decode(storage.read(f"{LISTENERS}/{listener}"), type=Announcement)
            beats = (name.removeprefix(f"{listener}.") for name in names)
            age = time.time() - max(map(int, filter(str.isdigit, beats)), default=0) / 1000
            return other.tag != tag and age < _MISSED_BEATS * other.patience / HEARTBEATS
    return False


class MailboxListener:
    """`direct` is the addresses, port and token of a `TcpDoor` for hosts to try first."""

    def __init__(
        self,
        storage: Storage,
        receiver: Receiver,
        tag: str | None,
        direct: tuple[Sequence[str], int, str] | None = None,
        *,
        patience: float = 120.0,
        on_replaced: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_replaced = on_replaced
        self._storage, self._receiver, self._patience = storage, receiver, patience
        self._announcement = Announcement(tag, patience, direct and (list(direct[0]), *direct[1:]))
        self._pace = PollTimer(storage, patience)
        self._lines: dict[str, MailboxConnection] = {}
        self._forgotten: set[str] = set()
        self._beat_at = time.monotonic()
        self._deadline = float("inf")
        self._is_replaced = False
        self._has_ended = threading.Event()
        try:
            earlier = listeners_among(storage.names(LISTENERS))
            number = int(earlier[-1].partition("-")[0]) + 1 if earlier else 1
            self._name = f"{number:08}-{secrets.token_hex(8)}"
            self._own = storage.below(self._name)
            self._announce()
            self._remove_doors(lambda listener: listener != self._name)
        except OSError as error:
            raise SweepError(f"the workers' mailbox could not be opened: {error}.") from None
        for work in (self._run, self._watch):
            threading.Thread(target=work, name="tunery-mailbox", daemon=True).start()

    def close(self) -> None:
        seconds = SECONDS_TO_CLOSE + self._pace.slowest
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        for line in list(self._lines.values()):
            line.close()
        self._pace.stir()
        self._has_ended.wait(seconds + _SECONDS_TO_CLEAR_UP)

    @property
    def _is_closing(self) -> bool:
        return self._deadline < float("inf")

    def _announce(self) -> None:
        self._own.write(f"up/{OPEN}", b"")
        self._storage.write(f"{LISTENERS}/{self._name}", msgspec.json.encode(self._announcement))
        self._write_beat()

    def _write_beat(self) -> None:
        self._storage.write(f"{LISTENERS}/{self._name}.{time.time_ns() // 1_000_000}", b"")
        self._beat_at = time.monotonic()

    def _run(self) -> None:
        try:
            while not self._is_replaced and time.monotonic() < self._deadline:
                if self._is_closing and not self._lines:
                    break
                with suppress(OSError):  # A cut link, which may heal.
                    self._beat()
                with suppress(OSError):
                    self._poll()
                self._pace.wait()
            for line in self._lines.values():
                line.end("another controller has taken over")
            with suppress(OSError):
                self._remove_doors(lambda listener: listener == self._name)
                if not self._storage.names(LISTENERS):
                    self._storage.remove(LISTENERS)
        finally:
            self._has_ended.set()

    def _watch(self) -> None:
        """In a thread of its own, since storage can hang."""
        while not self._has_ended.wait(min(1.0, self._patience / HEARTBEATS)):
            for line in list(self._lines.values()):
                line.end_if_silent()

    def _beat(self) -> None:
        if time.monotonic() - self._beat_at < self._patience / HEARTBEATS:
            return
        names = self._storage.names(LISTENERS)
        if not (doors := listeners_among(names)):
            self._announce()  # Someone has emptied the mailbox.
        elif doors[-1] != self._name:
            self._is_replaced = True
            self._on_replaced()
            return
        self._write_beat()
        old = (name for name in names if name.startswith(f"{self._name}."))
        self._storage.remove_files(*(f"{LISTENERS}/{name}" for name in old))

    def _poll(self) -> None:
        post: defaultdict[str, list[BatchName]] = defaultdict(list)
        for letter in batches_among(self._own.names("up")):
            post[letter.line].append(letter)
        for name in post.keys() - self._lines.keys() - self._forgotten:
            self._lines[name] = MailboxConnection(
                self._receiver, self._own, name, self._patience, self._pace.stir, is_listener=True
            )
            self._pace.stir()

        def serve(line: MailboxConnection) -> None:
            if self._is_closing:
                line.close()
            with suppress(OSError):
                line.read(post.get(line.name, []))
            with suppress(OSError):
                if line.is_over:
                    self._forget(line)
                else:
                    line.write()

        late = [f"up/{letter}" for name in post.keys() & self._forgotten for letter in post[name]]
        lines = self._lines.values()
        busy = [line for line in lines if line.name in post or line.has_to_write or line.is_over]
        for_each(busy, serve, at_once=4 if self._storage.is_folder else 16)
        if late:
            self._own.remove_files(*late)

    def _forget(self, line: MailboxConnection) -> None:
        """A host that is still there finds its folder gone."""
        self._own.remove(f"down/{line.name}")
        self._forgotten.add(line.name)
        del self._lines[line.name]

    def _remove_doors(self, is_past: Callable[[str], bool]) -> None:
        """Announcements go first: a host that writes after that sees it, and clears up itself."""
        names = self._storage.names(LISTENERS)
        past = set(filter(is_past, listeners_among(name.partition(".")[0] for name in names)))
        self._storage.remove_files(
            *(f"{LISTENERS}/{name}" for name in names if name.partition(".")[0] in past)
        )
        self._storage.remove(*filter(is_past, listeners_among(self._storage.names())))


class MailboxConnector:
    """With a `tag`, it takes only a door that has the same."""

    def __init__(self, storage: Storage, tag: str | None = None) -> None:
        self._storage, self._tag = storage, tag
        self._knock: _ConnectionPoller | None = None
        """One that is unanswered. It is kept for the next try, as NFS may take a minute."""
        self._calls: list[_ConnectionPoller] = []
        self._direct: list[TcpConnector] = []

    def connect(self, receiver: Receiver) -> Connection:
        try:
            listener, announcement = self._find_listener()
            if (call := self._knock) and (call.listener != listener or call.line.is_over):
                self._knock = None
                call.leave()
            if not self._knock and (line := self._connect_directly(announcement, receiver)):
                return line
            call = self._knock = self._knock or _ConnectionPoller(
                self._storage, listener, announcement.patience
            )
            if not call.is_answered():
                raise Unreachable(f"no controller answers at {self._storage.shown}")
        except OSError as error:
            raise Unreachable(str(error)) from None
        self._knock = None
        self._calls = [*(each for each in self._calls if not each.has_ended.is_set()), call]
        call.start(receiver)
        return call.line

    def close(self) -> None:
        if knock := self._knock:
            self._knock = None
            knock.line.end(GIVEN_UP)
            knock.start(knock)
            self._calls.append(knock)
        for call in self._calls:
            call.line.close()
        for connector in self._direct:
            connector.close()
        deadline = time.monotonic() + 2 * SECONDS_TO_CLOSE
        for call in self._calls:
            call.has_ended.wait(max(deadline - time.monotonic(), 0))
            call.line.is_over = True

    def _find_listener(self) -> tuple[str, Announcement]:
        shown = self._storage.shown
        if not (doors := listeners_among(self._storage.names(LISTENERS))):
            raise Unreachable(f"no controller has opened the mailbox at {shown}")
        try:
            announced = self._storage.read(f"{LISTENERS}/{doors[-1]}")
            announcement = msgspec.json.decode(announced, type=Announcement)
        except msgspec.DecodeError:
            raise InputError(
                f"the mailbox at {shown} is not of this version of Tunery. Install the same "
                "version on both machines."
            ) from None
        if self._tag is not None and announcement.tag != self._tag:
            raise Unreachable(f"the mailbox at {shown} belongs to another sweep")
        return doors[-1], announcement

    def _connect_directly(
        self, announcement: Announcement, receiver: Receiver
    ) -> Connection | None:
        addresses, port, token = announcement.direct or ([], 0, "")
        for address in addresses[:_MAX_ADDRESSES]:
            connector = TcpConnector(address, port, token, timeout=_SECONDS_TO_CONNECT)
            # From here, the address may be another machine's.
            with suppress(Unreachable, InputError):
                line = connector.connect(receiver)
                self._direct.append(connector)
                return line
        return None


class _ConnectionPoller:
    """One line to one door, from the knock until it is cleared up. It is the line's receiver."""

    def __init__(self, storage: Storage, listener: str, patience: float) -> None:
        self.listener = listener
        self.has_ended = threading.Event()
        self._storage, self._patience = storage, patience
        self._pace = PollTimer(storage, patience)
        self._receiver: Receiver | None = None
        self._beats: list[str] = []
        self._looked_at = time.monotonic()
        name = secrets.token_hex(8)
        self.line = MailboxConnection(
            self, storage.below(listener), name, patience, self._pace.stir, is_listener=False
        )
        self.line.inbox.write(OPEN, b"")

    def on_frame(self, line: Connection, frame: bytes) -> None:
        if self._receiver:
            self._receiver.on_frame(line, frame)

    def on_lost(self, line: Connection, cause: str) -> None:
        if self._receiver:
            self._receiver.on_lost(line, cause)

    def is_answered(self) -> bool:
        deadline = time.monotonic() + min(_SECONDS_TO_ANSWER, self._patience)
        self.line.write()
        while not self.line.is_over and time.monotonic() < deadline:
            self._pace.wait()
            self._collect()
            if self.line.received:
                return not self.line.is_over
        self.line.end_if_silent()
        return False

    def start(self, receiver: Receiver) -> None:
        self._receiver = None if receiver is self else receiver
        for work in (self._run, self._watch):
            threading.Thread(target=work, name="tunery-mailbox", daemon=True).start()

    def leave(self) -> None:
        with suppress(OSError):
            self.line.say_last()
            self.line.inbox.remove("")
            if self.listener not in self._storage.names(LISTENERS):
                self._storage.remove(self.listener)

    def _run(self) -> None:
        line = self.line
        try:
            while not (line.is_over or line.has_written_last):
                self._pace.wait()
                with suppress(OSError):  # A cut link, which may heal.
                    line.write()
                with suppress(OSError):
                    self._collect()
            line.is_over = True
            self.leave()
        finally:
            self.has_ended.set()

    def _watch(self) -> None:
        """In a thread of its own, since storage can hang."""
        while not self.has_ended.wait(min(1.0, self._patience / HEARTBEATS)):
            self.line.end_if_silent()

    def _collect(self) -> None:
        names = self.line.inbox.names()
        if OPEN not in names:
            self._look_at_the_listener()
            self.line.end(GIVEN_UP)
            return
        self.line.read(batches_among(names))
        if time.monotonic() - self._looked_at > self._patience / HEARTBEATS:
            self._look_at_the_listener()

    def _look_at_the_listener(self) -> None:
        names = self._storage.names(LISTENERS)
        self._looked_at = time.monotonic()
        if (newest := listeners_among(names)[-1:]) != [self.listener]:
            self.line.end("another controller has taken over" if newest else "it has ended")
        beats = [name for name in names if name.startswith(f"{self.listener}.")]
        if beats and beats != self._beats:
            self._beats, self.line.heard_at = beats, self._looked_at
