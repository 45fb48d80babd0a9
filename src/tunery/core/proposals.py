"""Where the next config comes from: `initial` first, then the searcher. None comes twice."""

from collections.abc import Hashable
from typing import NamedTuple

from tunery.model.configs import config_key
from tunery.model.facts import Created, Fact, Opened, Origin
from tunery.model.interfaces import Searcher
from tunery.model.values import Config


class Proposal(NamedTuple):
    config: Config
    origin: Origin
    position: int | None = None


class Proposer:
    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher
        self._seen: set[Hashable] = set()
        self._initial: list[Config] = []
        self.used_up = False

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Created):
            self._seen.add(config_key(fact.config))
        elif isinstance(fact, Opened):
            self._initial = list(reversed(fact.spec.initial))
        self._searcher.observe(fact)

    def propose(self) -> Proposal | None:
        while self._initial:
            if self._is_new(config := self._initial.pop()):
                return Proposal(config, "initial")
        if suggestion := self._searcher.suggest(self._is_new):
            return Proposal(suggestion.config, "search", suggestion.position)
        self.used_up = True
        return None

    def _is_new(self, config: Config) -> bool:
        return config_key(config) not in self._seen
