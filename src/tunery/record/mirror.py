"""A sweep's mirror in `storage`: the record as immutable files, who may add to it, and the logs.

A segment is a run of commits by one controller. Its name has that controller's epoch, so two that
both believe they are in charge never write the same name. The later one's first segment begins
right after the last commit that it accepted, which rules out whatever the earlier one adds.

Buckets have no locks. A new controller claims first and reads the record after, and the old one
writes first and looks at the claims after. So whatever the old one acts on, the new one has read.
"""

import json
import random
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import msgspec

from tunery.model import layout
from tunery.model.errors import FolderError
from tunery.model.facts import Ended, Fact, Launched, Opened, Reported
from tunery.record import migrations, schema
from tunery.record.writer import RecordWriter
from tunery.storage.bucket import for_each
from tunery.storage.location import Storage
from tunery.storage.retrying import doubling_pauses, retry

_BEAT = 5.0
_SILENCE = 45.0
"""Seconds without a beat after which the holder is taken for dead."""

_CLAIM_NAME = re.compile(r"\d{6,}-\w+")

_NAME = re.compile(r"(\d+)-(\d+)-(\d+)\.json")

_MERGED = 100
"""So many segments become one, since each costs a reader a request."""

_OUTAGE = 300.0
_LONGEST_PAUSE = 10.0

_AT_ONCE = 16
_HELD_IN_MEMORY = 256
_TRIES = 3

_INTERVAL = 10.0
_BYTES_A_SECOND = 100_000
"""A running trial's log is sent whole, so a long one is sent less often."""


class _Heartbeat(msgspec.Struct):
    owner: str
    time: float
    """0 once it is given up."""

    @property
    def is_recent(self) -> bool:
        return time.time() - self.time < _SILENCE


class Claim:
    """It takes over at once from the same `owner`, which has been started again."""

    def __init__(self, home: Storage, owner: str) -> None:
        self._claims = home.below(layout.CLAIMS)
        self._owner = owner
        self._released = threading.Event()
        self._outwait_others(home)
        while not self._try():
            time.sleep(random.random())
        self._heart = threading.Thread(target=self._keep_beating, name="tunery-claim", daemon=True)
        self._heart.start()

    def is_held(self) -> bool:
        return all(name == self._name or _epoch(name) < self.epoch for name in _names(self._claims))

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with suppress(OSError):
            self._write(0)

    def _outwait_others(self, home: Storage) -> None:
        first = latest = _latest(self._claims)
        deadline = time.monotonic() + _SILENCE
        while latest and latest.owner != self._owner and latest.is_recent:
            if latest != first:
                raise FolderError(
                    f"{home.shown} is in use: launch {latest.owner} is running this sweep. Wait "
                    "for it, cancel it with `tunery jobs`, or give the sweep another `path`."
                )
            if time.monotonic() > deadline:
                return  # Its clock was ahead.
            time.sleep(_BEAT / 10)
            latest = _latest(self._claims)

    def _try(self) -> bool:
        """False if another claimed at the same moment."""
        self.epoch = max(map(_epoch, _names(self._claims)), default=0) + 1
        self._name = f"{self.epoch:06}-{secrets.token_hex(4)}"
        self._write(time.time())
        return self.is_held()

    def _keep_beating(self) -> None:
        while not self._released.wait(_BEAT):
            with suppress(OSError):
                self._write(time.time())

    def _write(self, beat: float) -> None:
        self._claims.write(self._name, msgspec.json.encode(_Heartbeat(self._owner, beat)))


def is_claimed(home: Storage) -> bool:
    latest = _latest(home.below(layout.CLAIMS))
    return latest is not None and latest.is_recent


def _latest(claims: Storage) -> _Heartbeat | None:
    for name in _names(claims)[-1:]:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(claims.read(name), type=_Heartbeat)
    return None


def _names(claims: Storage) -> list[str]:
    return sorted(filter(_CLAIM_NAME.fullmatch, claims.names()), key=_epoch)


def _epoch(name: str) -> int:
    return int(name.partition("-")[0])


class Segment(NamedTuple):
    epoch: int
    first: int
    last: int

    @property
    def name(self) -> str:
        return f"{self.epoch:06}-{self.first:012}-{self.last:012}.json"


class _Head(msgspec.Struct):
    format: int


class _Body(_Head):
    commits: list[list[Fact]]


_HEAD = msgspec.json.Decoder(_Head)


_BODY = msgspec.json.Decoder(_Body)


def pack(epoch: int, first: int, commits: Sequence[Sequence[Fact]]) -> tuple[Segment, bytes]:
    body = _Body(migrations.current_format(), [list(facts) for facts in commits])
    return Segment(epoch, first, first + len(commits) - 1), schema.to_json(body).encode()


def unpack(data: bytes, place: str = "a segment") -> list[list[Fact]]:
    # The format first, since the facts of another may not decode.
    if steps := migrations.steps_from(schema.from_json(data, _HEAD).format, place):
        commits = json.loads(data)["commits"]
        for step in steps:
            commits = [list(map(step.rewrite, commit)) for commit in commits]
        return msgspec.convert(commits, list[list[Fact]])
    body: _Body = schema.from_json(data, _BODY)
    return body.commits


def accepted(names: Iterable[str]) -> list[Segment]:
    """The segments that make up the record, in order, up to the first gap."""
    found = [Segment(*map(int, match.groups())) for match in map(_NAME.fullmatch, names) if match]
    chain: list[Segment] = []
    # The longest first, since short ones stay for a while beside the one they were merged into.
    for segment in sorted(found, key=lambda each: (each.epoch, each.first, -each.last)):
        if chain and segment.epoch > chain[-1].epoch:
            while chain and chain[-1].last >= segment.first:
                chain.pop()
        if segment.first == (chain[-1].last + 1 if chain else 1):
            chain.append(segment)
    return chain


class Superseded(OSError):
    """Another controller has claimed the mirror."""


class MirrorWriter:
    """Plain reports may wait `delay` seconds for a segment, so that they share one."""

    def __init__(self, record: RecordWriter, home: Storage, claim: Claim, delay: float) -> None:
        self._record = record
        self._home = home
        self._segments = home.below(layout.SEGMENTS)
        self._claim = claim
        self._delay = delay
        self._due: float | None = None
        self._unsent: list[list[Fact]] = []
        self._unmerged: dict[Segment, list[list[Fact]]] = {}
        self._redundant: list[str] = []
        if not record.last_commit:
            self._set_aside()

    def commit(self, facts: Sequence[Fact]) -> None:
        self._record.commit(facts)
        self._unsent.append(list(facts))
        if not self._delay or any(type(fact) is not Reported for fact in facts):
            self._send()
        elif self._due is None:
            self._due = time.monotonic() + self._delay

    def maintain(self) -> float | None:
        if self._due is not None and time.monotonic() >= self._due:
            self._send()
        waits = [self._record.maintain(), self._due and self._due - time.monotonic()]
        return min((wait for wait in waits if wait is not None), default=None)

    def _send(self) -> None:
        first = self._record.last_commit - len(self._unsent) + 1
        segment, body = pack(self._claim.epoch, first, self._unsent)

        def deliver() -> None:
            self._segments.write(segment.name, body)
            if not self._claim.is_held():
                raise Superseded("another controller has taken the sweep over")

        _with_retries(deliver)
        self._unmerged[segment], self._unsent, self._due = self._unsent, [], None
        if len(self._unmerged) >= _MERGED:
            with suppress(OSError):
                self._merge()

    def _merge(self) -> None:
        commits = [commit for commits in self._unmerged.values() for commit in commits]
        segment, body = pack(self._claim.epoch, min(self._unmerged).first, commits)
        self._segments.write(segment.name, body)
        # A round later, or a listing in progress could miss both them and what replaces them.
        redundant, self._redundant = self._redundant, [each.name for each in self._unmerged]
        self._unmerged = {}
        self._segments.remove_files(*redundant)

    def _set_aside(self) -> None:
        """The new record's first segment will rule out the old ones."""
        if not (chain := accepted(names := self._segments.names())):
            return
        taken = self._home.names(layout.EARLIER)
        number = next(number for number in map(str, count(1)) if number not in taken)
        earlier = self._home.below(f"{layout.EARLIER}/{number}/{layout.SEGMENTS}")
        for_each(chain, lambda each: earlier.write(each.name, self._segments.read(each.name)), 16)
        self._redundant = names


def _with_retries(work: Callable[[], None]) -> None:
    def is_transient(error: Exception) -> bool:
        return isinstance(error, OSError) and not isinstance(error, Superseded)

    retry(work, doubling_pauses(_LONGEST_PAUSE, _OUTAGE), is_transient)


class MirrorReader:
    """Its errors are `OSError`s, unless the mirror is damaged."""

    def __init__(self, home: Storage, folder: Path) -> None:
        self._segments = home.below(layout.SEGMENTS)
        self._folder = folder
        self._epoch = self._last = 0
        self.rewinds = 0
        """How often a controller has ruled out some of what was copied, or started anew."""

    def pull(self) -> bool:
        """Returns whether there is a record."""
        for tries_left in reversed(range(_TRIES)):
            try:
                self._pull(accepted(self._segments.names()))
                break
            except FileNotFoundError:  # It has just been merged into a larger one.
                if not tries_left:
                    raise
        return bool(self._last)

    def _pull(self, chain: list[Segment]) -> None:
        if self._last and not self._is_on(chain):
            for file in self._folder.glob(f"{layout.RECORD}*"):
                file.unlink()
            self._last = 0
            self.rewinds += 1
        if not (new := [segment for segment in chain if segment.last > self._last]):
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with closing(RecordWriter(self._folder)) as record:
            record.commit_all(self._commits(new))
        self._epoch, self._last = new[-1].epoch, new[-1].last

    def _is_on(self, chain: list[Segment]) -> bool:
        return not any(each.epoch > self._epoch and each.first <= self._last for each in chain)

    def _commits(self, segments: list[Segment]) -> Iterator[list[Fact]]:
        bodies: dict[Segment, bytes] = {}

        def fetch(segment: Segment) -> None:
            bodies[segment] = self._segments.read(segment.name)

        for start in range(0, len(segments), _HELD_IN_MEMORY):
            for_each(batch := segments[start : start + _HELD_IN_MEMORY], fetch, _AT_ONCE)
            for segment in batch:
                commits = self._unpacked(segment, bodies.pop(segment))
                yield from commits[max(self._last + 1 - segment.first, 0) :]

    def _unpacked(self, segment: Segment, body: bytes) -> list[list[Fact]]:
        place = self._segments.below(segment.name).shown
        try:
            if len(commits := unpack(body, place)) != segment.last - segment.first + 1:
                raise ValueError("it holds other commits than its name says")
        except (msgspec.DecodeError, ValueError) as error:
            raise FolderError(
                f"{place} is damaged: {error}. Nothing was changed. Restore it from a copy, or "
                "give the sweep another `path`."
            ) from None
        return commits


def fetch_log(depot: Storage, folder: Path, path: str) -> None:
    with suppress(FileNotFoundError):
        text = depot.read(path)
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text)


class LogSender:
    """It works in the background. A log that can't be sent holds nothing up."""

    def __init__(self, home: Storage, folder: Path) -> None:
        self._home = self._depot = home
        self._folder = folder
        self._open: dict[int, list[str]] = {}
        self._ended: list[str] = []
        self._sent: dict[str, tuple[int, float]] = {}
        self._stirred = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="tunery-logs", daemon=True)
        self._thread.start()

    def observe(self, facts: Sequence[Fact]) -> None:
        """Before they are acted on."""
        for fact in facts:
            match fact:
                case Opened():
                    self._depot = self._home.below(layout.storage_prefix_of(fact.sweep))
                case Launched():
                    ranks = range(fact.allocation.replicas)
                    logs = self._open[fact.trial] = [layout.log_of(fact.trial, r) for r in ranks]
                    for path in logs if fact.attempt > 1 else ():
                        self._go_on_with(path)
                case Ended():
                    self._ended += self._open.pop(fact.trial, ())
                    self._stirred.set()

    def close(self) -> None:
        self._is_closing = True
        self._stirred.set()
        self._thread.join()

    def _go_on_with(self, path: str) -> None:
        """It may have been begun under another controller."""
        if not (self._folder / path).exists():
            with suppress(OSError):
                fetch_log(self._depot, self._folder, path)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._stirred.wait(_INTERVAL)
            self._stirred.clear()
            is_last = self._is_closing
            ended = {self._ended.pop() for _ in range(len(self._ended))}
            running = (path for paths in list(self._open.values()) for path in paths)
            for_each(ended.union(filter(self._is_due, running)), self._send, at_once=8)
            for path in ended:
                self._sent.pop(path, None)

    def _is_due(self, path: str) -> bool:
        size, when = self._sent.get(path, (0, 0.0))
        return time.monotonic() - when > max(_INTERVAL, size / _BYTES_A_SECOND)

    def _send(self, path: str) -> None:
        with suppress(OSError):
            if (self._folder / path).stat().st_size != self._sent.get(path, (0, 0.0))[0]:
                self._depot.write(path, text := (self._folder / path).read_bytes())
                self._sent[path] = (len(text), time.monotonic())
