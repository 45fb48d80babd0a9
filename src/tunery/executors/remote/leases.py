"""Which leases to ask for and which to give back. It does no I/O, and is told the time."""

import math
import os
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple, Protocol

from tunery.executors.remote.provider import LeaseState
from tunery.model.resources import CapacityRequest, Request

_EXTRA_REQUESTS = 8
"""With no `workers`, how many leases are asked for beyond twice those that have been granted."""
_START_TIMEOUT = 1800.0
"""Seconds for a running lease to have all its hosts here."""
_MAX_PAUSE = 300.0


class Survey(NamedTuple):
    leases: Mapping[str, LeaseState]
    requested: frozenset[str]
    """Those that had been asked for by then. One that is missing from `leases` has ended."""
    last_words: Mapping[str, str]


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
    last_words: str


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

    def update(self, survey: Survey, now: float) -> Iterator[EndedLease]:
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
                    self._resume_at = now + min(2.0 ** (min(self.barren, 20) - 2), _MAX_PAUSE)
                yield EndedLease(lease, survey.last_words.get(name, ""))

    def meet(self, wish: CapacityRequest, seated: Mapping[str, int], now: float) -> Iterator[Lease]:
        """Yields the leases that it gives back.

        `seated` has each busy host, with its replicas that can stay there.
        """
        self._grow_to(wish.shape)
        for lease in list(self._leases.values()):
            is_stuck = now - lease.incomplete_since > _START_TIMEOUT and lease.hosts
            if (lease.is_retired or is_stuck) and not _is_busy(lease, seated):
                yield self._give_back(lease)
        current = [lease for lease in self._leases.values() if not lease.is_retired]
        free = [lease for lease in current if not _is_busy(lease, seated)]
        needed = max(wish.count - math.ceil(sum(seated.values()) / self._shape.replicas), 0)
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
