"""Running the replicas of a distributed trial as one attempt, which is called a gang.

This runs in the controller's process. The replicas start together and end together.

Rank 0 is the leader. Its messages count as the attempt's, and it decides at which report the
attempt ends. The other ranks are followers. They get the leader's grants. They are not halted until
the leader is leaving, since it may need them in order to reach a report.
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
"""Seconds for a replica to exit. One that waits for a lost peer under NCCL never would."""
_SAVE_GRACE = 30.0
_FOLLOWER_TIMEOUT = 10.0
"""Seconds for the followers to finish, once rank 0 has returned."""
# How gloo, NCCL, torch's store, TensorFlow, JAX and plain sockets say that a peer has gone.
_LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|Broken ?pipe|DistNetworkError|ncclRemoteError"
    r"|remote process exited|Socket closed|coordination service",
    re.IGNORECASE,
)


class ReplicaExecutor(Protocol):
    """An executor that runs single replicas, and numbers each replica's messages separately.

    Its methods are those of the controller's `Executor`, except that `order` also takes a rank.
    """

    def now(self) -> float: ...

    def start(self, start: Start) -> None: ...

    def order(self, trial: int, order: ControlMessage, rank: int = 0) -> None: ...

    def poll(self, timeout: float | None) -> Sequence[Envelope | HostEvent]: ...

    def request_capacity(self, capacity_request: Callable[[], CapacityRequest]) -> None: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...


class GangExecutor:
    """Wraps a `ReplicaExecutor`, so that the controller sees each gang as one attempt."""

    def __init__(self, inner: ReplicaExecutor) -> None:
        self._inner = inner
        self._gangs: dict[int, _Gang] = {}
        """The running gangs, by trial id. A trial with one replica has none."""

    def now(self) -> float:
        return self._inner.now()

    def start(self, start: Start) -> None:
        if len(start.seats) > 1:
            self._gangs[start.trial] = _Gang(self._inner, start)
        self._inner.start(start)
        for rank in range(1, len(start.seats)):
            # Only rank 0 has the time limit. Otherwise the ranks would race to be the cause.
            self._inner.start(replace(start, rank=rank, time_limit=None))

    def order(self, trial: int, order: ControlMessage) -> None:
        if gang := self._gangs.get(trial):
            gang.handle_order(order)
        else:
            self._inner.order(trial, order)

    def poll(self, timeout: float | None) -> list[Envelope | HostEvent]:
        if (wait := self._enforce_deadlines()) < (math.inf if timeout is None else timeout):
            timeout = wait
        events: list[Envelope | HostEvent] = []
        for each in self._inner.poll(timeout):
            if not isinstance(each, Envelope):
                events.append(each)
            elif (gang := self._gangs.get(each.trial)) is None:
                if each.rank == 0:
                    events.append(each)
            elif envelope := gang.handle_envelope(each):
                events.append(envelope)
                if isinstance(envelope.news, Finished):
                    del self._gangs[each.trial]
        return events

    def request_capacity(self, capacity_request: Callable[[], CapacityRequest]) -> None:
        self._inner.request_capacity(capacity_request)

    def wake(self) -> None:
        self._inner.wake()

    def close(self) -> None:
        self._inner.close()

    def _enforce_deadlines(self) -> float:
        """Halt the followers that are overdue. Return the seconds until the next deadline."""
        now, soonest = self.now(), math.inf
        for gang in self._gangs.values():
            if gang.deadline <= now:
                gang.deadline = math.inf
                gang.halt_followers()
            soonest = min(soonest, gang.deadline - now)
        return soonest


class _Gang:
    """The state of one attempt that has several replicas."""

    def __init__(self, inner: ReplicaExecutor, start: Start) -> None:
        self.deadline = math.inf
        """When the followers are halted, if they are still running after rank 0 has returned."""
        self._inner = inner
        self._start = start
        self._size = len(start.seats)
        self._received = [0] * self._size
        """The number of messages received from each rank."""
        self._sent = 0
        self._peers: dict[int, Listening] = {}
        self._passed = start.step
        """The step of the last report that rank 0 has continued from."""
        self._halt: Halt | None = None
        """The last `Halt` that was sent to rank 0, or None if there was none."""
        self._is_halted_by_order = False
        self._followers_are_halted = False
        self._leader_chose_to_leave = False
        """True once rank 0 chose to leave. A follower's later failure is then not a cause."""
        self._ended: dict[int, Finished] = {}
        self._causes: dict[int, Finished] = {}
        """The failures that may have ended the attempt, by rank and in order of arrival."""

    def handle_order(self, order: ControlMessage) -> None:
        """Pass a message from the controller on to the replicas that need it."""
        if isinstance(order, Halt):
            self._is_halted_by_order = True
            self._halt_leader(order)
            return
        self._send(0, order)
        if isinstance(order, Continue) and self._halt is None and 0 not in self._ended:
            self._send_to_followers(Continue(order.until))

    def handle_envelope(self, envelope: Envelope) -> Envelope | None:
        """Handle a replica's message. Return the envelope for the controller, or None if none.

        Repeated messages, and those of another attempt, are dropped.
        """
        rank = envelope.rank
        if envelope.attempt != self._start.attempt or envelope.number != self._received[rank] + 1:
            return None
        self._received[rank] += 1
        if (message := self._handle_message(rank, envelope.news)) is None:
            return None
        self._sent += 1
        return Envelope(envelope.trial, envelope.attempt, self._sent, message)

    def halt_followers(self) -> None:
        """Tell the followers to exit without saving."""
        self._followers_are_halted = True
        self._send_to_followers(
            Halt(False, min(self._halt.grace, _GRACE) if self._halt else _GRACE)
        )

    def _handle_message(self, rank: int, message: WorkerMessage) -> WorkerMessage | None:
        """Update the gang. Return the message for the controller, or None if there is none."""
        match message:
            case Listening():
                self._peers[rank] = message
                if len(self._peers) == self._size and not (self._halt or self._ended):
                    peers = Peers([self._peers[each] for each in range(self._size)])
                    self._send(0, peers)
                    self._send_to_followers(peers)
            case Passed():
                self._passed = message.step
                self._hold_followers()
            case ReplicaLeaving() if rank == 0:
                self._leader_chose_to_leave = not self._causes
                self.halt_followers()
            case ReplicaLeaving():
                self._causes[rank] = Finished("killed", "killed by SIGTERM")
                if self._halt is None:
                    self._halt_leader(Halt(True, _SAVE_GRACE))
            case Finished():
                self._on_finished(rank, message)
                return self._outcome() if len(self._ended) == self._size else None
            case _ if rank == 0 or isinstance(message, TimedSpan):
                return message
        return None

    # Ending

    def _halt_leader(self, halt: Halt) -> None:
        self._halt = halt
        self._send(0, halt)
        if self._followers_are_halted or 0 in self._ended:
            self.halt_followers()
        else:
            self._hold_followers()

    def _hold_followers(self) -> None:
        """Keep the followers from passing rank 0 during a halt, so all leave at the same report."""
        if self._halt and not self._followers_are_halted:
            self._send_to_followers(Continue(next_report(self._passed)))

    def _on_finished(self, rank: int, finished: Finished) -> None:
        """Note that a replica has ended, and begin to end the others if that is needed."""
        self._ended[rank] = finished
        is_failure = finished.kind in ("failed", "killed", "lost")
        if is_failure and (rank == 0 or not self._leader_chose_to_leave):
            self._causes.setdefault(rank, finished)
        if (
            rank == 0
            and finished.kind == "returned"
            and not (self._halt or self._followers_are_halted)
        ):
            self._send_to_followers(Continue(None))
            self.deadline = self._inner.now() + _FOLLOWER_TIMEOUT
        elif rank == 0:
            self._leader_chose_to_leave |= (
                finished.kind in ("halted", "stopped") and not self._causes
            )
            self.halt_followers()
        # A checkpoint that was asked for may be half written, and has a deadline of its own.
        elif (
            is_failure and not self._leader_chose_to_leave and not (self._halt and self._halt.save)
        ):
            self._halt_leader(Halt(False, _GRACE))
            self.halt_followers()

    def _outcome(self) -> Finished:
        """Return the outcome of the whole attempt, once every replica has ended."""
        leader, causes = self._ended[0], self._causes
        if is_done := leader.kind in ("returned", "stopped"):
            # The work is done, so only an error in the user's code still counts.
            causes = {rank: cause for rank, cause in causes.items() if cause.kind == "failed"}
        if is_done or (leader.kind == "halted" and self._is_halted_by_order):
            # Rank 0's messages can arrive last, because they wait for its checkpoint's upload.
            causes = {
                rank: cause for rank, cause in causes.items() if not _is_lost_peer_error(cause)
            }
        if not causes:
            return leader
        rank = min(
            causes, key=lambda r: (causes[r].kind != "killed", _is_lost_peer_error(causes[r]))
        )
        cause = causes[rank]
        if _is_lost_peer_error(cause):
            for other, finished in self._ended.items():
                if finished.kind == "stopped":
                    return replace(finished, reason=f"rank {other}: {finished.reason}")
        return replace(cause, reason=f"rank {rank}: {cause.reason}")

    def _send(self, rank: int, order: ControlMessage) -> None:
        if rank not in self._ended:
            self._inner.order(self._start.trial, order, rank)

    def _send_to_followers(self, order: ControlMessage) -> None:
        for rank in range(1, self._size):
            self._send(rank, order)


def _is_lost_peer_error(finished: Finished) -> bool:
    """Return True if a replica failed because it lost its connection to another replica.

    Such an error can arrive before the message that the other replica has ended.
    """
    return finished.kind == "failed" and bool(_LOST_PEER.search(finished.reason + finished.error))
