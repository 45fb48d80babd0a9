"""Keeps a fleet supplied with hosts from a provider."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from tunery.executors.fleet.broker import Broker, Survey, Trouble
from tunery.executors.fleet.leases import Ending, Leases
from tunery.executors.fleet.provider import Berth, Provider
from tunery.model.facts import Awaited, Tidings
from tunery.model.resources import CapacityRequest, Request

_MOST_BARREN = 3


class Customer(Protocol):
    """The fleet, as its supplier sees it."""

    @property
    def has_hosts(self) -> bool: ...

    def now(self) -> float: ...

    def soon(self, call: Callable[[], None]) -> None: ...

    def fail(self, error: Exception) -> None: ...

    def tell(self, tidings: Tidings) -> None: ...

    def complain(self, text: str, details: str, is_fatal: bool) -> None: ...

    def drop(self, host: str, cause: str) -> None: ...


class Supplier:
    def __init__(
        self,
        fleet: Customer,
        provider: Provider,
        tag: str,
        berth: Berth,
        shape: Request,
        is_capped: bool,
    ) -> None:
        self._fleet = fleet
        self._awaited = ""
        self._broker = Broker(provider, tag, berth, self._post)
        self.leases = Leases(self._broker, tag, repr(provider), shape, provider.idle, is_capped)
        self.close = self._broker.close

    def meet(self, wish: CapacityRequest, seated: Mapping[str, int], now: float) -> None:
        for lease in self.leases.meet(wish, seated, now):
            for host in list(lease.hosts):
                self._fleet.drop(host, "it was no longer needed")

    def _post(self, event: Survey | Trouble | Exception) -> None:
        if isinstance(event, Exception):
            self._fleet.fail(event)
        elif isinstance(event, Trouble):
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

    def _on_ending(self, ending: Ending) -> None:
        lease, fleet = ending.lease, self._fleet
        cause = lease.state.detail.rstrip(".") or "it has ended"
        for host in list(lease.hosts):
            fleet.drop(host, cause)
        if lease.has_served:
            return
        if self.leases.barren >= _MOST_BARREN and not fleet.has_hosts:
            text = f"workers can't be started: {_MOST_BARREN} in a row ended first. {cause}."
            fleet.complain(text, ending.last_words, is_fatal=True)
        elif self.leases.barren == 1:
            said = "".join(f" It said: {line}" for line in ending.last_words.splitlines()[-1:])
            text = f"a worker ended before it had joined. {cause}.{said}"
            fleet.complain(text, "", is_fatal=False)

    def _await(self, reason: str) -> None:
        if reason != self._awaited:
            self._awaited = reason
            self._fleet.tell(Awaited(reason))
