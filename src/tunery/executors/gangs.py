"""Makes one attempt of several replicas, which start together and end together.

Rank 0 leads: its news is the attempt's, and it decides at which report the attempt ends. The
others get its grants, but no halt until it is leaving, since it may need them to reach a report.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec.structs import replace

from tunery.model.facts import HostEvent
from tunery.model.resources import CapacityRequest
from tunery.model.trials import next_report
from tunery.transport.messages import (
    Continue,
    ControlMessage,
    Envelope,
    Finished,
    Halt,
    Listening,
    Passed,
    Peers,
    ReplicaLeaving,
    Start,
    TimedSpan,
    WorkerMessage,
)

_GRACE = 5.0
"""Seconds to leave. One that waits for a lost peer under NCCL never would."""
_SAVE_GRACE = 30.0
_LINGER = 10.0
"""Seconds for the others to finish, once rank 0 has returned."""
# How gloo, NCCL, torch's store, TensorFlow, JAX and plain sockets tell that another has gone.
_LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|Broken ?pipe|DistNetworkError|ncclRemoteError"
    r"|remote process exited|Socket closed|coordination service",
    re.IGNORECASE,
)


class ReplicaExecutor(Protocol):
    """An executor of single replicas. It numbers the news of each by itself."""

    def now(self) -> float: ...

    def start(self, start: Start) -> None: ...

    def order(self, trial: int, order: ControlMessage, rank: int = 0) -> None: ...

    def poll(self, timeout: float | None) -> Sequence[Envelope | HostEvent]: ...

    def request_capacity(self, capacity_request: Callable[[], CapacityRequest]) -> None: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...


class GangExecutor:
    def __init__(self, inner: ReplicaExecutor) -> None:
        self._inner = inner
        self._gangs: dict[int, _Gang] = {}
        """By trial. A lone replica needs none."""

    def now(self) -> float:
        return self._inner.now()

    def start(self, start: Start) -> None:
        if len(start.seats) > 1:
            self._gangs[start.trial] = _Gang(self._inner, start)
        self._inner.start(start)
        for rank in range(1, len(start.seats)):
            # One limit for all, or they would race to be the cause.
            self._inner.start(replace(start, rank=rank, time_limit=None))

    def order(self, trial: int, order: ControlMessage) -> None:
        if gang := self._gangs.get(trial):
            gang.obey(order)
        else:
            self._inner.order(trial, order)

    def poll(self, timeout: float | None) -> list[Envelope | HostEvent]:
        if (wait := self._enforce_deadlines()) < (math.inf if timeout is None else timeout):
            timeout = wait
        heard: list[Envelope | HostEvent] = []
        for each in self._inner.poll(timeout):
            if not isinstance(each, Envelope):
                heard.append(each)
            elif (gang := self._gangs.get(each.trial)) is None:
                if each.rank == 0:
                    heard.append(each)
            elif envelope := gang.hear(each):
                heard.append(envelope)
                if isinstance(envelope.news, Finished):
                    del self._gangs[each.trial]
        return heard

    def request_capacity(self, capacity_request: Callable[[], CapacityRequest]) -> None:
        self._inner.request_capacity(capacity_request)

    def wake(self) -> None:
        self._inner.wake()

    def close(self) -> None:
        self._inner.close()

    def _enforce_deadlines(self) -> float:
        """Ends those that have lingered, and returns the seconds until the next deadline."""
        now, soonest = self.now(), math.inf
        for gang in self._gangs.values():
            if gang.deadline <= now:
                gang.deadline = math.inf
                gang.dismiss_followers()
            soonest = min(soonest, gang.deadline - now)
        return soonest


class _Gang:
    def __init__(self, inner: ReplicaExecutor, start: Start) -> None:
        self.deadline = math.inf
        self._inner = inner
        self._start = start
        self._size = len(start.seats)
        self._heard = [0] * self._size
        self._sent = 0
        self._peers: dict[int, Listening] = {}
        self._passed = start.step
        """The last report that rank 0 has gone on from."""
        self._halt: Halt | None = None
        """What rank 0 was last told."""
        self._is_halted_by_order = False
        self._is_dismissed = False
        self._is_settled = False
        """Rank 0 chose to leave, so whatever befalls the others from now on is no cause."""
        self._ended: dict[int, Finished] = {}
        self._causes: dict[int, Finished] = {}
        """By rank, in the order in which they came."""

    def obey(self, order: ControlMessage) -> None:
        if isinstance(order, Halt):
            self._is_halted_by_order = True
            self._halt_leader(order)
            return
        self._tell(0, order)
        if isinstance(order, Continue) and self._halt is None and 0 not in self._ended:
            self._tell_followers(Continue(order.until))

    def hear(self, envelope: Envelope) -> Envelope | None:
        rank = envelope.rank
        if envelope.attempt != self._start.attempt or envelope.number != self._heard[rank] + 1:
            return None
        self._heard[rank] += 1
        if (news := self._take(rank, envelope.news)) is None:
            return None
        self._sent += 1
        return Envelope(envelope.trial, envelope.attempt, self._sent, news)

    def dismiss_followers(self) -> None:
        self._is_dismissed = True
        self._tell_followers(Halt(False, min(self._halt.grace, _GRACE) if self._halt else _GRACE))

    def _take(self, rank: int, news: WorkerMessage) -> WorkerMessage | None:
        """Returns what the controller is to hear of it."""
        match news:
            case Listening():
                self._peers[rank] = news
                if len(self._peers) == self._size and not (self._halt or self._ended):
                    peers = Peers([self._peers[each] for each in range(self._size)])
                    self._tell(0, peers)
                    self._tell_followers(peers)
            case Passed():
                self._passed = news.step
                self._hold_followers()
            case ReplicaLeaving() if rank == 0:
                self._is_settled = not self._causes
                self.dismiss_followers()
            case ReplicaLeaving():
                self._causes[rank] = Finished("killed", "killed by SIGTERM")
                if self._halt is None:
                    self._halt_leader(Halt(True, _SAVE_GRACE))
            case Finished():
                self._on_finished(rank, news)
                return self._verdict() if len(self._ended) == self._size else None
            case _ if rank == 0 or isinstance(news, TimedSpan):
                return news
        return None

    # Ending

    def _halt_leader(self, halt: Halt) -> None:
        self._halt = halt
        self._tell(0, halt)
        if self._is_dismissed or 0 in self._ended:
            self.dismiss_followers()
        else:
            self._hold_followers()

    def _hold_followers(self) -> None:
        """During a halt they pass no report before rank 0 does, and so leave at the same one."""
        if self._halt and not self._is_dismissed:
            self._tell_followers(Continue(next_report(self._passed)))

    def _on_finished(self, rank: int, finished: Finished) -> None:
        self._ended[rank] = finished
        is_mishap = finished.kind in ("failed", "killed", "lost")
        if is_mishap and (rank == 0 or not self._is_settled):
            self._causes.setdefault(rank, finished)
        if rank == 0 and finished.kind == "returned" and not (self._halt or self._is_dismissed):
            self._tell_followers(Continue(None))
            self.deadline = self._inner.now() + _LINGER
        elif rank == 0:
            self._is_settled |= finished.kind in ("halted", "stopped") and not self._causes
            self.dismiss_followers()
        # A checkpoint that was asked for may be half written, and has a deadline of its own.
        elif is_mishap and not self._is_settled and not (self._halt and self._halt.save):
            self._halt_leader(Halt(False, _GRACE))
            self.dismiss_followers()

    def _verdict(self) -> Finished:
        leader, causes = self._ended[0], self._causes
        if is_done := leader.kind in ("returned", "stopped"):
            # The work is done, and only a fault in the code casts doubt on it.
            causes = {rank: cause for rank, cause in causes.items() if cause.kind == "failed"}
        if is_done or (leader.kind == "halted" and self._is_halted_by_order):
            # Rank 0's news can be the last to come, held up behind its checkpoint.
            causes = {rank: cause for rank, cause in causes.items() if not _is_knock_on(cause)}
        if not causes:
            return leader
        rank = min(causes, key=lambda r: (causes[r].kind != "killed", _is_knock_on(causes[r])))
        cause = causes[rank]
        if _is_knock_on(cause):
            for other, finished in self._ended.items():
                if finished.kind == "stopped":
                    return replace(finished, reason=f"rank {other}: {finished.reason}")
        return replace(cause, reason=f"rank {rank}: {cause.reason}")

    def _tell(self, rank: int, order: ControlMessage) -> None:
        if rank not in self._ended:
            self._inner.order(self._start.trial, order, rank)

    def _tell_followers(self, order: ControlMessage) -> None:
        for rank in range(1, self._size):
            self._tell(rank, order)


def _is_knock_on(finished: Finished) -> bool:
    """An error that another's end has caused can arrive before the news of that end."""
    return finished.kind == "failed" and bool(_LOST_PEER.search(finished.reason + finished.error))
