"""First in, first out: every trial runs to its end."""

from dataclasses import dataclass
from random import Random

from tunery.model.decisions import Create, Decision, Run
from tunery.model.facts import Fact
from tunery.model.interfaces import View


@dataclass
class Fifo:
    def observe(self, fact: Fact) -> None:
        pass

    def decide(self, view: View, rng: Random) -> Decision | None:
        if not view.has_room:
            return None
        if trial := view.unstarted:
            return Run(trial.id)
        return Create() if view.can_create else None
