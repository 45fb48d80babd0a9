"""Whether there is room for a trial, and what the next one in line starts with."""

import math
from collections.abc import Callable
from contextlib import suppress

from tunery.core.elastic.choice import allocator_for
from tunery.core.ledger import Ledger
from tunery.core.slots import Slots
from tunery.model.configs import flatten
from tunery.model.errors import InputError
from tunery.model.facts import Closed, Delayed, Ended, Launched, Warned
from tunery.model.lengths import Length
from tunery.model.resources import Demand, Request, Wish
from tunery.model.trials import TrialState
from tunery.model.values import Config

_MOST_SLOTS = 10_000


class Launcher:
    """`startable` tells about how many more trials the scheduler would start, given room."""

    def __init__(
        self,
        ledger: Ledger,
        slots: Slots,
        demand: Demand,
        code: Callable[[], str],
        startable: Callable[[], int],
    ) -> None:
        self.slots = slots
        self.demand = demand
        self.code = code
        self.allocator = allocator_for(demand, ledger, slots, startable)
        self._ledger = ledger
        self._startable = startable
        self._length: Length | None = None

    def has_room(self) -> bool:
        # Where hosts have yet to come, a trial waits in line. If none wants to, the sweep is over.
        if self.slots.can_grow and not self._ledger.running:
            return True
        least = self.demand.least
        return self.slots.fits(least) and (not self.allocator or self.allocator.has_room(least))

    def count_slots(self) -> int:
        """Estimate how many trials can run at once."""
        ledger, least = self._ledger, self.demand.least
        running, workers = len(ledger.running), ledger.spec.workers
        if ledger.spec.target.is_outside or self.slots.can_grow or self.demand.varies:
            return workers or running + self.slots.fits(least) or 1
        enough = (workers or _MOST_SLOTS) * least.replicas
        found = running + self.slots.places(least, enough) // least.replicas
        return max(1, min(found, workers or _MOST_SLOTS))

    def has_idle(self, count: int) -> bool:
        """Whether that many more trials could start now."""
        if len(self._ledger.running) + count > (self._ledger.spec.workers or math.inf):
            return False
        replicas = count * self.demand.least.replicas
        return self.slots.places(self.demand.least, replicas) >= replicas

    def wish(self) -> Wish:
        ledger, shape = self._ledger, self.demand.least
        if next_in_line := next(iter(ledger.queued.values()), None):
            with suppress(InputError):
                shape = self._request(next_in_line)
        count = len(ledger.running) + len(ledger.queued) + self._startable()
        count *= math.ceil((self.demand.most_replicas or shape.replicas) / shape.replicas)
        return Wish(min(count, ledger.spec.workers or count), shape)

    def next_in_line(self) -> TrialState:
        """In order of arrival, so that small trials can't starve a large one."""
        line = (self.allocator and self.allocator.pool.returning) or self._ledger.queued
        return next(iter(line.values()))

    def admit(self, trial: TrialState) -> Launched | Delayed | Ended | Closed:
        """`Ended` if it could never start, and `Closed` if the allocator's policy has raised."""
        try:
            request = self._request(trial)
            self.length_of(trial.config)
        except InputError as error:
            return Ended(trial.id, "failed", str(error))
        if shortfall := self.slots.shortfall(request):
            return Delayed(trial.id, shortfall)
        if allocator := self.allocator:
            if shortfall := allocator.shortfall(trial, request):
                return Delayed(trial.id, shortfall)
            request = allocator.sized(trial, request)
            if allocator.refusal:
                return allocator.refusal
        return Launched(trial.id, trial.attempts + 1, self.slots.take(request), self.code())

    def length_of(self, config: Config) -> int | None:
        """Return the config's own `max_steps`, where the spec has an expression for it."""
        if (text := self._ledger.spec.length) is None:
            return None
        if self._length is None:
            self._length = Length(text)
        return self._length.of(flatten(config, self._ledger.paths))

    def warning_of(self, delayed: Delayed) -> Warned | None:
        """Where Tunery asks for no machines, only the user can bring a larger one."""
        ledger = self._ledger
        if ledger.running or not ledger.hosts or ledger.spec.executor not in ("local", "lent"):
            return None
        return Warned(
            f"Trial {delayed.trial} is {delayed.reason}, though all workers are idle. Lend a "
            "machine that has room for it, or ask for less in `resources`."
        )

    def _request(self, trial: TrialState) -> Request:
        if not self.demand.varies:
            return self.demand.least
        request = self.demand.request(flatten(trial.config, self._ledger.paths))
        if excess := self.slots.excess(request):
            raise InputError(excess)
        return request
