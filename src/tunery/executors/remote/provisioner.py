"""Calls a provider from a thread of its own, since a cluster or a cloud may be slow to answer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from tunery.executors.remote.leases import EndedLease, Leases, Survey
from tunery.executors.remote.provider import ConnectionInfo, Provider
from tunery.model.errors import TuneryError
from tunery.model.facts import Awaited, Tidings
from tunery.model.resources import CapacityRequest, Request

_MAX_PAUSE = 30.0
_TRIES_AT_CLOSE = 3


class ProviderOutage(NamedTuple):
    """A passing fault. The call will be made again."""

    cause: str


class ProviderThread:
    """`post` is called from the broker's thread."""

    def __init__(
        self,
        provider: Provider,
        tag: str,
        berth: ConnectionInfo,
        post: Callable[[Survey | ProviderOutage | Exception], None],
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
            target=self._run, args=(tag, berth), name="tunery-broker", daemon=True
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
                states = self._provider.survey()
                left = [lease for lease, state in states.items() if state.phase != "ended"]
                if left := [*{*left, *(self._requested - states.keys())}]:
                    self._provider.release(left)
                return None
            except (OSError, TuneryError) as error:
                cause = str(error)
                time.sleep(attempt)
        return cause

    def _run(self, tag: str, berth: ConnectionInfo) -> None:
        due, pause = 0.0, 0.5
        while not self._is_closing:
            self._bell.clear()
            try:
                if not self._is_open:
                    self._provider.open(tag, berth)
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
        states = self._provider.survey()
        states = {name: state for name, state in states.items() if name not in self._released}
        last_words = {}
        for lease in self._requested:
            if lease not in states or states[lease].phase == "ended":
                with suppress(OSError):
                    last_words[lease] = self._provider.last_words(lease)
        self._post(Survey(states, frozenset(self._requested), last_words))


_MAX_FAILED_STARTS = 3


class AgentPool(Protocol):
    """The fleet, as its supplier sees it."""

    @property
    def has_hosts(self) -> bool: ...

    def now(self) -> float: ...

    def soon(self, call: Callable[[], None]) -> None: ...

    def fail(self, error: Exception) -> None: ...

    def tell(self, tidings: Tidings) -> None: ...

    def complain(self, text: str, details: str, is_fatal: bool) -> None: ...

    def drop(self, host: str, cause: str) -> None: ...


class Provisioner:
    def __init__(
        self,
        fleet: AgentPool,
        provider: Provider,
        tag: str,
        berth: ConnectionInfo,
        shape: Request,
        is_capped: bool,
    ) -> None:
        self._fleet = fleet
        self._awaited = ""
        self._broker = ProviderThread(provider, tag, berth, self._post)
        self.leases = Leases(self._broker, tag, repr(provider), shape, provider.idle, is_capped)
        self.close = self._broker.close

    def meet(self, wish: CapacityRequest, seated: Mapping[str, int], now: float) -> None:
        for lease in self.leases.meet(wish, seated, now):
            for host in list(lease.hosts):
                self._fleet.drop(host, "it was no longer needed")

    def _post(self, event: Survey | ProviderOutage | Exception) -> None:
        if isinstance(event, Exception):
            self._fleet.fail(event)
        elif isinstance(event, ProviderOutage):
            self._fleet.soon(partial(self._on_trouble, event.cause))
        else:
            self._fleet.soon(partial(self._on_survey, event))

    def _on_trouble(self, cause: str) -> None:
        self._await(cause)
        self._fleet.complain(f"{cause.rstrip('.')}. Trying again.", "", is_fatal=False)

    def _on_survey(self, survey: Survey) -> None:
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
            fleet.complain(text, ending.last_words, is_fatal=True)
        elif self.leases.barren == 1:
            said = "".join(f" It said: {line}" for line in ending.last_words.splitlines()[-1:])
            text = f"a worker ended before it had joined. {cause}.{said}"
            fleet.complain(text, "", is_fatal=False)

    def _await(self, reason: str) -> None:
        if reason != self._awaited:
            self._awaited = reason
            self._fleet.tell(Awaited(reason))
