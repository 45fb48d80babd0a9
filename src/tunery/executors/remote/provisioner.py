"""Decides which leases to ask for and to give back, and calls the provider from a thread."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from typing import NamedTuple, Protocol

from tunery.executors.remote.provider import ConnectionInfo, LeaseState, Provider
from tunery.model.errors import TuneryError
from tunery.model.facts import Awaited, HostEvent
from tunery.model.resources import CapacityRequest, Request

_EXTRA_REQUESTS = 8
"""With no `workers`, how many leases are asked for beyond twice those that have been granted."""

_START_TIMEOUT = 1800.0
"""Seconds for a running lease to have all its hosts here."""

_MAX_PAUSE_AFTER_FAILURES = 300.0

_MAX_PAUSE = 30.0
_TRIES_AT_CLOSE = 3

_MAX_FAILED_STARTS = 3


class LeaseListing(NamedTuple):
    leases: Mapping[str, LeaseState]
    requested: frozenset[str]
    """Those that had been asked for by then. One that is missing from `leases` has ended."""
    log_tail: Mapping[str, str]


class LeaseRequests(Protocol):
    def request(self, lease: str, shape: Request) -> None: ...

    def release(self, lease: str) -> None: ...


@dataclass
class Lease:
    name: str
    state: LeaseState = field(default=LeaseState("waiting"))
    hosts: set[str] = field(default_factory=set)
    has_served: bool = False
    is_retired: bool = False
    """It is about to end, or is too small. Another is asked for in its place."""
    incomplete_since: float = math.inf


class EndedLease(NamedTuple):
    lease: Lease
    log_tail: str


class Leases:
    """`settings` stands for the provider's. Leases that were taken under others are not adopted."""

    def __init__(
        self,
        orders: LeaseRequests,
        tag: str,
        settings: str,
        shape: Request,
        idle: float,
        is_capped: bool,
    ) -> None:
        self._orders = orders
        self._tag, self._settings = tag, settings
        self._shape = shape
        self._idle = idle
        self._is_capped = is_capped
        self._leases: dict[str, Lease] = {}
        self._over: set[str] = set()
        self._has_surveyed = False
        self._surplus_since = math.inf
        self._resume_at = 0.0
        self.barren = 0
        """How many in a row have ended without ever having a host."""

    @property
    def _prefix(self) -> str:
        kind = sha256(f"{self._settings} {self._shape}".encode()).hexdigest()[:4]
        return f"{self._tag}-{kind}-"

    @property
    def awaited(self) -> str:
        """Why leases that were asked for have not come."""
        absent = [lease for lease in self._leases.values() if not lease.hosts]
        if not (details := [lease.state.detail for lease in absent if lease.state.detail]):
            return ""
        return details[0] + (f", and {len(absent) - 1} more" if len(absent) > 1 else "")

    def admit(self, name: str) -> bool:
        """Whether a host of that lease is wanted."""
        if name not in self._leases and name not in self._over and name.startswith(self._prefix):
            self._leases[name] = Lease(name, LeaseState("running"))
        return name in self._leases

    def superseded(self, name: str) -> list[str]:
        """By a host that now calls: a lease of one has a second only if it was started again."""
        return list(self._leases[name].hosts) if self._shape.replicas == 1 else []

    def join(self, name: str, host: str) -> None:
        if lease := self._leases.get(name):
            lease.hosts.add(host)
            lease.has_served, self.barren, self._resume_at = True, 0, 0.0

    def leave(self, name: str, host: str) -> None:
        if lease := self._leases.get(name):
            lease.hosts.discard(host)

    def retire(self, name: str) -> None:
        if lease := self._leases.get(name):
            lease.is_retired = True

    def update(self, survey: LeaseListing, now: float) -> Iterator[EndedLease]:
        """Yields the leases that have ended by themselves."""
        self._has_surveyed = True
        for name, state in survey.leases.items():
            if state.phase != "ended" and not self.admit(name) and name not in self._over:
                self._end(name)
        for name, lease in list(self._leases.items()):
            is_known = name in survey.requested or lease.state.phase == "running"
            unseen = LeaseState("ended", "it has vanished") if is_known else lease.state
            lease.state = survey.leases.get(name, unseen)
            is_whole = lease.state.phase != "running" or len(lease.hosts) >= self._shape.replicas
            lease.incomplete_since = math.inf if is_whole else min(lease.incomplete_since, now)
            if now - lease.incomplete_since > _START_TIMEOUT and not lease.hosts:
                lease.state = LeaseState("ended", "it runs, but its worker never called")
            if lease.state.phase == "ended":
                self._end(name)
                if not lease.has_served:
                    self.barren += 1
                    self._resume_at = now + min(
                        2.0 ** (min(self.barren, 20) - 2), _MAX_PAUSE_AFTER_FAILURES
                    )
                yield EndedLease(lease, survey.log_tail.get(name, ""))

    def meet(
        self, capacity_request: CapacityRequest, seated: Mapping[str, int], now: float
    ) -> Iterator[Lease]:
        """Yields the leases that it gives back.

        `seated` has each busy host, with its replicas that can stay there.
        """
        self._grow_to(capacity_request.shape)
        for lease in list(self._leases.values()):
            is_stuck = now - lease.incomplete_since > _START_TIMEOUT and lease.hosts
            if (lease.is_retired or is_stuck) and not _is_busy(lease, seated):
                yield self._give_back(lease)
        current = [lease for lease in self._leases.values() if not lease.is_retired]
        free = [lease for lease in current if not _is_busy(lease, seated)]
        needed = max(
            capacity_request.count - math.ceil(sum(seated.values()) / self._shape.replicas), 0
        )
        if not self._is_capped:
            needed = min(needed, sum(bool(lease.hosts) for lease in current) + _EXTRA_REQUESTS)
        if self._has_surveyed and now >= self._resume_at:
            for _ in range(needed - len(free)):
                name = self._prefix + os.urandom(3).hex()
                self._leases[name] = Lease(name)
                self._orders.request(name, self._shape)
        self._surplus_since = min(self._surplus_since, now) if len(free) > needed else math.inf
        if now - self._surplus_since >= self._idle:
            # Those with hosts are kept, and of the others those that have queued for longest.
            free.sort(key=lambda lease: not lease.hosts)
            yield from map(self._give_back, free[needed:])

    def _grow_to(self, shape: Request) -> None:
        if (larger := self._shape.covering(shape)) != self._shape:
            self._shape = larger
            for lease in self._leases.values():
                lease.is_retired = True

    def _give_back(self, lease: Lease) -> Lease:
        self._end(lease.name)
        return lease

    def _end(self, name: str) -> None:
        self._leases.pop(name, None)
        self._over.add(name)
        self._orders.release(name)


def _is_busy(lease: Lease, seated: Container[str]) -> bool:
    return any(host in seated for host in lease.hosts)


class ProviderOutage(NamedTuple):
    """A passing fault. The call will be made again."""

    cause: str


class ProviderThread:
    """`post` is called from the broker's thread."""

    def __init__(
        self,
        provider: Provider,
        tag: str,
        connection_info: ConnectionInfo,
        post: Callable[[LeaseListing | ProviderOutage | Exception], None],
    ) -> None:
        self._provider = provider
        self._post = post
        self._wanted: deque[tuple[str, Request]] = deque()
        self._unwanted: deque[str] = deque()
        self._requested: set[str] = set()
        self._released: set[str] = set()
        self._is_open = self._is_closing = False
        self._bell = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(tag, connection_info), name="tunery-broker", daemon=True
        )
        self._thread.start()

    def request(self, lease: str, shape: Request) -> None:
        self._wanted.append((lease, shape))
        self._bell.set()

    def release(self, lease: str) -> None:
        self._unwanted.append(lease)
        self._bell.set()

    def close(self) -> str | None:
        """Releases all that is left. Returns why that failed, if it did."""
        self._is_closing = True
        self._bell.set()
        self._thread.join()
        cause = None
        for attempt in range(_TRIES_AT_CLOSE if self._is_open else 0):
            try:
                states = self._provider.list_leases()
                left = [lease for lease, state in states.items() if state.phase != "ended"]
                if left := [*{*left, *(self._requested - states.keys())}]:
                    self._provider.release(left)
                return None
            except (OSError, TuneryError) as error:
                cause = str(error)
                time.sleep(attempt)
        return cause

    def _run(self, tag: str, connection_info: ConnectionInfo) -> None:
        due, pause = 0.0, 0.5
        while not self._is_closing:
            self._bell.clear()
            try:
                if not self._is_open:
                    self._provider.open(tag, connection_info)
                    self._is_open = True
                self._carry_out()
                if time.monotonic() >= due and not self._is_closing:
                    self._survey()
                    due = time.monotonic() + self._provider.interval
                pause = 0.5
            except OSError as error:
                self._post(ProviderOutage(str(error)))
                pause = min(2 * pause, _MAX_PAUSE)
                self._rest(pause)
                continue
            except Exception as error:
                self._post(error)
                return
            if not self._is_closing:
                self._bell.wait(due - time.monotonic())

    def _rest(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._is_closing and (left := deadline - time.monotonic()) > 0:
            self._bell.wait(left)
            self._bell.clear()

    def _carry_out(self) -> None:
        while (self._unwanted or self._wanted) and not self._is_closing:
            if self._unwanted:
                self._release([self._unwanted[index] for index in range(len(self._unwanted))])
                continue
            lease, shape = self._wanted[0]
            if lease not in self._released:
                self._requested.add(lease)
                self._provider.request(lease, shape)
            self._wanted.popleft()

    def _release(self, leases: list[str]) -> None:
        unasked = {lease for lease, _ in list(self._wanted)} - self._requested
        if asked := [lease for lease in leases if lease not in unasked]:
            self._provider.release(asked)
        self._released.update(leases)
        self._requested.difference_update(leases)
        for _ in leases:
            self._unwanted.popleft()

    def _survey(self) -> None:
        states = self._provider.list_leases()
        states = {name: state for name, state in states.items() if name not in self._released}
        log_tail = {}
        for lease in self._requested:
            if lease not in states or states[lease].phase == "ended":
                with suppress(OSError):
                    log_tail[lease] = self._provider.log_tail(lease)
        self._post(LeaseListing(states, frozenset(self._requested), log_tail))


class AgentPool(Protocol):
    """The fleet, as its supplier sees it."""

    @property
    def has_hosts(self) -> bool: ...

    def now(self) -> float: ...

    def call_soon(self, call: Callable[[], None]) -> None: ...

    def fail(self, error: Exception) -> None: ...

    def post_event(self, event: HostEvent) -> None: ...

    def report_problem(self, text: str, details: str, is_fatal: bool) -> None: ...

    def drop(self, host: str, cause: str) -> None: ...


class Provisioner:
    def __init__(
        self,
        fleet: AgentPool,
        provider: Provider,
        tag: str,
        connection_info: ConnectionInfo,
        shape: Request,
        is_capped: bool,
    ) -> None:
        self._fleet = fleet
        self._awaited = ""
        self._broker = ProviderThread(provider, tag, connection_info, self._post)
        self.leases = Leases(self._broker, tag, repr(provider), shape, provider.idle, is_capped)
        self.close = self._broker.close

    def meet(
        self, capacity_request: CapacityRequest, seated: Mapping[str, int], now: float
    ) -> None:
        for lease in self.leases.meet(capacity_request, seated, now):
            for host in list(lease.hosts):
                self._fleet.drop(host, "it was no longer needed")

    def _post(self, event: LeaseListing | ProviderOutage | Exception) -> None:
        if isinstance(event, Exception):
            self._fleet.fail(event)
        elif isinstance(event, ProviderOutage):
            self._fleet.call_soon(partial(self._on_trouble, event.cause))
        else:
            self._fleet.call_soon(partial(self._on_survey, event))

    def _on_trouble(self, cause: str) -> None:
        self._await(cause)
        self._fleet.report_problem(f"{cause.rstrip('.')}. Trying again.", "", is_fatal=False)

    def _on_survey(self, survey: LeaseListing) -> None:
        for ending in self.leases.update(survey, self._fleet.now()):
            self._on_ending(ending)
        self._await(self.leases.awaited)

    def _on_ending(self, ending: EndedLease) -> None:
        lease, fleet = ending.lease, self._fleet
        cause = lease.state.detail.rstrip(".") or "it has ended"
        for host in list(lease.hosts):
            fleet.drop(host, cause)
        if lease.has_served:
            return
        if self.leases.barren >= _MAX_FAILED_STARTS and not fleet.has_hosts:
            text = f"workers can't be started: {_MAX_FAILED_STARTS} in a row ended first. {cause}."
            fleet.report_problem(text, ending.log_tail, is_fatal=True)
        elif self.leases.barren == 1:
            said = "".join(f" It said: {line}" for line in ending.log_tail.splitlines()[-1:])
            text = f"a worker ended before it had joined. {cause}.{said}"
            fleet.report_problem(text, "", is_fatal=False)

    def _await(self, reason: str) -> None:
        if reason != self._awaited:
            self._awaited = reason
            self._fleet.post_event(Awaited(reason))
