"""The `fifo` scheduler (first in, first out), which stops no trial early."""

from dataclasses import dataclass
from random import Random

from tunery.model.facts import Fact
from tunery.model.interfaces import Decision, View
from tunery.schedulers.base import SchedulerContext, start_next


@dataclass(kw_only=True)
class Fifo:
    """Starts a trial whenever a slot is free, and lets it run to its end."""

    context: SchedulerContext

    def observe(self, fact: Fact) -> None:
        pass

    def decide(self, view: View, rng: Random) -> Decision | None:
        return start_next(view) if view.has_room else None
