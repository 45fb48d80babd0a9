"""Chooses the config of each new trial for the engine.

A missing repeat of an earlier config comes first, then the `initial` ones, then the searcher's.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from tunery.model.facts import Created, Ended, Fact, Opened, Origin
from tunery.model.hints import VARIANT, request_of
from tunery.model.interfaces import SearchAlgorithm
from tunery.model.spec import Objective
from tunery.model.values import Config, config_key


class Proposal(NamedTuple):
    """The config for a new trial, with any hints. The fields go into its `Created` fact."""

    config: Config
    origin: Origin
    position: int | None = None


class NoProposal(Enum):
    """Why there is no config: the searcher is still busy, or it has no more."""

    NOT_YET = auto()
    USED_UP = auto()


class ProposalSource(Protocol):
    """A `Proposer`, or the controller's wrapper that runs one in a thread."""

    def observe(self, fact: Fact) -> None: ...

    def propose(self, is_check: bool = False) -> Proposal | NoProposal: ...

    def switched_to(self, proposer: "Proposer") -> "ProposalSource":
        """Return the source to use from now on, which takes its proposals from `proposer`."""


@dataclass(slots=True)
class _TriedConfig:
    config: Config
    asked: int = 0
    """How often the config was chosen or added. Each time calls for `repeats` runs."""
    runs: int = 0
    losses: tuple[float, ...] = ()


class Proposer:
    """Proposes configs. It gives none twice, except for `repeats`."""

    def __init__(self, searcher: SearchAlgorithm) -> None:
        self.fits: Callable[[Config], bool] = lambda _: True
        """Tells whether a config is still in the space."""
        self._searcher = searcher
        self._suggest_quickly = getattr(searcher, "suggest_quickly", searcher.suggest)
        self._suggest_check = getattr(searcher, "suggest_check", searcher.suggest)
        self.can_hurry = hasattr(searcher, "suggest_quickly")
        """True if the searcher has a quicker, less careful way to suggest a config."""
        self._tried: dict[Hashable, _TriedConfig] = {}
        self._by_trial: dict[int, _TriedConfig] = {}
        self._initial: list[Config] = []
        self._repeats = 1
        self._objective: Objective | None = None
        self._owed: deque[_TriedConfig] = deque()
        """The configs that have fewer runs than `repeats` calls for."""

    def observe(self, fact: Fact) -> None:
        if type(fact) is Created:
            self._count(fact)
        elif type(fact) is Ended and fact.outcome == "completed" and self._objective:
            self._by_trial[fact.trial].losses += (self._objective.loss(fact.score),)
        elif type(fact) is Opened:
            self._initial = list(reversed(fact.spec.initial))
            self._repeats, self._objective = fact.spec.repeats, fact.spec.objective
            # If `repeats` was raised, the budget may not reach all, so the best go first.
            self._owed = deque(sorted(filter(self._is_owed, self._tried.values()), key=_mean_loss))
        self._searcher.observe(fact)

    def _count(self, fact: Created) -> None:
        request = request_of(fact.config, fact.hints)
        if fact.origin == "imported" and not fact.config:
            request = request_of({}, {VARIANT: fact.key})  # Its values are still to come.
        tried = self._tried.setdefault(config_key(request), _TriedConfig(request))
        self._by_trial[fact.trial] = tried
        if fact.origin not in ("scheduler", "imported"):
            tried.runs += 1
            tried.asked += fact.origin != "repeat"
        if fact.origin != "repeat" and self._is_owed(tried):
            self._owed.append(tried)

    def propose(self, is_check: bool = False, in_a_hurry: bool = False) -> Proposal | NoProposal:
        """Return the next config, or `USED_UP` if there is none.

        `is_check` is that of the `Create` decision. With `in_a_hurry`, the searcher uses its
        quicker method, if it has one.
        """
        while self._owed:
            if self._is_owed(first := self._owed[0]) and self.fits(first.config):
                return Proposal(first.config, "repeat")
            self._owed.popleft()
        while self._initial:
            if self._is_new(config := self._initial.pop()) and self.fits(config):
                return Proposal(config, "initial")
        suggest = self._suggest_check if is_check else self._searcher.suggest
        if suggestion := (self._suggest_quickly if in_a_hurry else suggest)(self._is_new):
            return Proposal(suggestion.config, "search", suggestion.position)
        return NoProposal.USED_UP

    def switched_to(self, proposer: "Proposer") -> ProposalSource:
        return proposer

    def _is_owed(self, tried: _TriedConfig) -> bool:
        return tried.runs < tried.asked * self._repeats

    def _is_new(self, config: Config) -> bool:
        return config_key(config) not in self._tried


def _mean_loss(tried: _TriedConfig) -> float:
    return sum(tried.losses) / len(tried.losses) if tried.losses else math.inf
