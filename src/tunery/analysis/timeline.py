"""The timeline of what ran where and when, and its export as a Chrome trace.

The dashboard draws a `Timeline`, and `tunery timeline` prints the trace.
"""

from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from tunery.model import facts
from tunery.model.resources import LOCAL
from tunery.model.values import Json

if TYPE_CHECKING:
    from tunery.engine.sweep_state import SweepState


BESIDE = ""
"""The host name of the lane for spans that belong to no trial."""

Event = dict[str, Json]
"""One event in the Chrome trace format."""


class Lane(NamedTuple):
    """A row of the timeline, where one replica runs at a time. Gaps between attempts are idle."""

    host: str
    slot: int

    @property
    def label(self) -> str:
        return "beside the sweep" if self.host == BESIDE else f"{self.host} {self.slot + 1}"


class Bar(NamedTuple):
    """A period in a lane. Its times are seconds on the sweep's clock."""

    lane: int
    kind: str
    """`attempt`, `span`, or a checkpoint's `save`, `upload` or `download`."""
    trial: int | None
    name: str
    start: float
    end: float | None
    """None while the attempt still runs."""
    outcome: str
    """How an attempt ended, which may be `resized`. Another bar is `failed` if it raised."""
    attributes: dict[str, Json]
    thread: str = ""
    """The name of a span's thread, unless that is the main one."""


class Timeline:
    """The lanes and bars of a sweep, built from its facts one at a time."""

    def __init__(self) -> None:
        self.lanes: list[Lane] = []
        self.bars: list[Bar] = []
        self.changes: list[int] = []
        """The index of each bar that was added or closed, in that order."""
        self._attempts: dict[int, list[int]] = {}
        """The open bars of each running trial, by rank."""
        self._resizes: dict[int, int] = {}
        self._hosts: defaultdict[str, _Host] = defaultdict(_Host)
        self._busy = _Integral()
        self._idle = _Integral()

    def observe(self, fact: facts.Fact, sweep_state: "SweepState") -> None:
        match fact:
            case facts.Reported():
                pass
            case facts.Launched():
                self._launch(fact)
            case facts.Ended():
                self._end(fact)
            case facts.Timed():
                self._add_span(fact)
            case facts.Halted() if fact.replicas:
                self._resizes[fact.trial] = fact.replicas
            case facts.Left():
                self._retire(self._hosts[fact.host], fact.time)
            case facts.Opened() | facts.Closed():
                for host in self._hosts.values():
                    self._retire(host, fact.time)

    def idle_share(self, now: float) -> float:
        """Return the share of the lanes' time that was idle.

        A lane counts from its first attempt until its host or the controller left.
        """
        idle, busy = self._idle.until(now), self._busy.until(now)
        return idle / (idle + busy) if idle else 0.0

    def _launch(self, fact: facts.Launched) -> None:
        hosts = [seat.host for seat in fact.allocation.seats] or [LOCAL]
        bars = self._attempts[fact.trial] = []
        for rank, host in enumerate(hosts):
            attributes: dict[str, Json] = {"attempt": fact.attempt}
            if len(hosts) > 1:
                attributes |= {"rank": rank, "replicas": len(hosts)}
            lane, name = self._take(host, fact.time), f"trial {fact.trial}"
            bars.append(len(self.bars))
            self._add(Bar(lane, "attempt", fact.trial, name, fact.time, None, "", attributes))

    def _end(self, fact: facts.Ended) -> None:
        outcome: str = fact.outcome
        ending: dict[str, Json] = {"step": fact.step, "score": fact.score, "reason": fact.reason}
        if (size := self._resizes.pop(fact.trial, 0)) and outcome in ("paused", "interrupted"):
            outcome, ending["resized to"] = "resized", size
        for index in self._attempts.pop(fact.trial, ()):
            bar = self.bars[index]
            attributes = bar.attributes | ending
            self.bars[index] = bar._replace(end=fact.time, outcome=outcome, attributes=attributes)
            self.changes.append(index)
            self._give_back(bar.lane, fact.time)

    def _add_span(self, fact: facts.Timed) -> None:
        if fact.trial is not None:
            lane = self.bars[self._attempts[fact.trial][fact.rank]].lane
        else:
            lane = (self._hosts[BESIDE].lanes or [self._new_lane(BESIDE)])[0]
        outcome, attributes = "", fact.attributes
        if fact.error:
            outcome, attributes = "failed", attributes | {"error": fact.error}
        what = (lane, fact.kind, fact.trial, fact.name)
        self._add(Bar(*what, fact.start, fact.end, outcome, attributes, fact.thread))

    def _add(self, bar: Bar) -> None:
        self.changes.append(len(self.bars))
        self.bars.append(bar)

    # Lanes

    def _new_lane(self, name: str) -> int:
        lanes = self._hosts[name].lanes
        self.lanes.append(Lane(name, len(lanes)))
        lanes.append(len(self.lanes) - 1)
        return lanes[-1]

    def _take(self, name: str, now: float) -> int:
        """Mark a free lane of the host as busy, and return its index.

        Add a lane if none is free.
        """
        host = self._hosts[name]
        host.has_left = False
        self._busy.change(+1, now)
        if host.idle:
            self._idle.change(-1, now)
            return heappop(host.idle)
        return heappop(host.retired) if host.retired else self._new_lane(name)

    def _give_back(self, lane: int, now: float) -> None:
        host = self._hosts[self.lanes[lane].host]
        self._busy.change(-1, now)
        self._idle.change(+1, now)
        heappush(host.idle, lane)
        if host.has_left:
            self._retire(host, now)

    def _retire(self, host: "_Host", now: float) -> None:
        """Stop counting the host's free lanes as idle."""
        host.has_left = True
        self._idle.change(-len(host.idle), now)
        while host.idle:
            heappush(host.retired, host.idle.pop())


class _Host:
    """The indices of one host's lanes. `idle` and `retired` are heaps."""

    def __init__(self) -> None:
        self.lanes: list[int] = []
        self.idle: list[int] = []
        self.retired: list[int] = []
        """Lanes that are free and don't count as idle, since nothing could run there."""
        self.has_left = False


class _Integral:
    """A number of lanes, summed over time."""

    def __init__(self) -> None:
        self._count, self._since, self._total = 0, 0.0, 0.0

    def change(self, by: int, now: float) -> None:
        self._total, self._since = self.until(now), now
        self._count += by

    def until(self, now: float) -> float:
        return self._total + self._count * max(0.0, now - self._since)


def chrome_trace(timeline: Timeline, now: float, open_outcome: str) -> dict[str, Json]:
    """Return the timeline in the Chrome trace format, with hosts as processes and lanes as threads.

    Attempts that are still open end at `now`, with `open_outcome`.
    """
    bars: defaultdict[Lane, list[Bar]] = defaultdict(list)
    for bar in timeline.bars:
        closed = bar if bar.end is not None else bar._replace(end=now, outcome=open_outcome)
        bars[timeline.lanes[bar.lane]].append(closed)

    # Viewers expect no thread to have the number of another process, or of another's thread.
    numbers, processes, events = count(1), {}, []
    for lane in sorted(bars):
        if lane.host not in processes:
            process = processes[lane.host] = next(numbers)
            name = lane.label if lane.host == BESIDE else lane.host
            events += _naming("process", {"pid": process, "tid": process}, name)
        for name, track in _tracks(lane, bars[lane]):
            ids = {"pid": processes[lane.host], "tid": next(numbers)}
            events += _naming("thread", ids, name)
            events += [ids | _event(bar) for bar in track]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _naming(what: str, ids: Event, name: str) -> list[Event]:
    """Return the metadata events that name a process or a thread, and set its order."""
    return [
        {"ph": "M", **ids, "name": f"{what}_name", "args": {"name": name}},
        {"ph": "M", **ids, "name": f"{what}_sort_index", "args": {"sort_index": ids["tid"]}},
    ]


def _tracks(lane: Lane, bars: list[Bar]) -> Iterator[tuple[str, list[Bar]]]:
    """Split a lane's bars into tracks, and yield the name and the bars of each.

    The events of one track must nest, so a span that partly overlaps another needs a new track.
    """
    threads: defaultdict[str, list[_Track]] = defaultdict(list)
    for bar in sorted(
        bars, key=lambda bar: (_ticks(bar)[0], bar.kind != "attempt", -_ticks(bar)[1])
    ):
        tracks = threads[bar.thread]
        if not any(track.try_add(bar) for track in tracks):
            tracks.append(_Track(bar))
    for thread in sorted(threads):
        for number, track in enumerate(threads[thread], 1):
            name = f"{lane.label}: {thread}" if thread else lane.label
            yield name if number == 1 else f"{name} ({number})", track.bars


class _Track:
    """Bars that nest properly, in order of their start."""

    def __init__(self, first: Bar) -> None:
        self.bars = [first]
        self._ends = [_ticks(first)[1]]
        """The ends of the latest bar and of the bars that enclose it."""

    def try_add(self, bar: Bar) -> bool:
        """Add the bar if it nests with the others, and return whether it did."""
        start, end = _ticks(bar)
        while self._ends and self._ends[-1] <= start:
            self._ends.pop()
        if fits := not self._ends or end <= self._ends[-1]:
            self.bars.append(bar)
            self._ends.append(end)
        return fits


def _event(bar: Bar) -> Event:
    start, end = _ticks(bar)
    name = bar.name if bar.outcome in ("", "completed") else f"{bar.name} ({bar.outcome})"
    known = {"trial": bar.trial, "outcome": bar.outcome}
    args = {key: value for key, value in known.items() if value} | bar.attributes
    return {"ph": "X", "name": name, "cat": bar.kind, "ts": start, "dur": end - start, "args": args}


def _ticks(bar: Bar) -> tuple[int, int]:
    """Return the start and end in whole microseconds, so that rounding can't break the nesting."""
    return round(bar.start * 1e6), round((bar.end or bar.start) * 1e6)
