"""A record that is kept nowhere, for a simulation without a folder."""

from collections import defaultdict
from collections.abc import Sequence

from tunery.model.facts import Fact, Reported


class MemoryRecord:
    def __init__(self) -> None:
        self._reports: defaultdict[int, list[Reported]] = defaultdict(list)

    def commit(self, facts: Sequence[Fact]) -> None:
        for fact in facts:
            if isinstance(fact, Reported):
                self._reports[fact.trial].append(fact)

    def tend(self) -> None:
        pass

    def reports(self, trial: int) -> list[Reported]:
        return self._reports[trial]
