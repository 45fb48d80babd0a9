"""Where the next config comes from: a repeat that is owed, then `initial`, then the searcher."""

from collections.abc import Hashable
from enum import Enum, auto
from typing import NamedTuple, Protocol

from tunery.model.configs import config_key
from tunery.model.facts import Created, Fact, Opened, Origin
from tunery.model.interfaces import Searcher
from tunery.model.values import Config


class Proposal(NamedTuple):
    config: Config
    origin: Origin
    position: int | None = None


class Lack(Enum):
    NOT_YET = auto()
    USED_UP = auto()


class Proposals(Protocol):
    def observe(self, fact: Fact) -> None: ...

    def propose(self) -> Proposal | Lack: ...


class Proposer:
    """It gives no config twice, except for `repeats`."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher
        self._seen: set[Hashable] = set()
        self._initial: list[Config] = []
        self._repeats = 1
        self._owed: list[Config] = []

    def observe(self, fact: Fact) -> None:
        match fact:
            case Opened():
                self._initial = list(reversed(fact.spec.initial))
                self._repeats = fact.spec.repeats
            case Created(origin="repeat"):
                self._owed.remove(fact.config)
            case Created():
                self._seen.add(config_key(fact.config))
                if fact.origin != "scheduler":
                    self._owed += [fact.config] * (self._repeats - 1)
        self._searcher.observe(fact)

    def propose(self) -> Proposal | Lack:
        if self._owed:
            return Proposal(self._owed[0], "repeat")
        while self._initial:
            if self._is_new(config := self._initial.pop()):
                return Proposal(config, "initial")
        if suggestion := self._searcher.suggest(self._is_new):
            return Proposal(suggestion.config, "search", suggestion.position)
        return Lack.USED_UP

    def _is_new(self, config: Config) -> bool:
        return config_key(config) not in self._seen
