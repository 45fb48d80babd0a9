"""Lets a built-in searcher work on a space that grows as trials call `tn.suggest`.

The searcher sees one space, with the declared parameters and the drawn ones. What it proposes for
the drawn ones becomes a trial's hints. Once the trial has a result, the searcher is told what it
really drew. A sweep in which nothing is drawn passes straight through.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from random import Random

from msgspec.structs import replace

from tunery.model import facts
from tunery.model.errors import InputError
from tunery.model.hints import PROPOSED, hinted_values, request_of
from tunery.model.interfaces import Suggestion
from tunery.model.seeds import derive_seed
from tunery.model.values import Config, Json, config_key, flatten
from tunery.searchers.draw_tree import Node
from tunery.searchers.sampling import Sampler
from tunery.space.discovery import Discovery
from tunery.space.draws import compiled
from tunery.space.space import Space

_SMALL_SPACE = 10_000
"""In a space with at most so many configs, a trial reserves all that its proposal may lead to."""

IsNew = Callable[[Config], bool]


@dataclass(slots=True)
class _Trial:
    config: Config
    """Its declared values. Those of an imported trial are by dotted name."""
    hinted: dict[str, Json]
    """The hints that it may yet use."""
    is_imported: bool
    drawn: dict[str, Json] = field(default_factory=dict)
    at: Node | None = None
    """Where its draws have led, once it has drawn."""
    held: Node | None = None
    has_failed: bool = False


class GrowingSearch:
    """Wraps a searcher, and keeps its space and its trials' configs in step with the draws."""

    def __init__(self, inner: Sampler) -> None:
        self._inner = inner
        self._declared = inner.space
        self._discovery = Discovery()
        self._version = -1
        self._entries: dict[str, Json] = {}
        self._is_small = False
        self._paths: tuple[tuple[str, ...], ...] = ()
        self._trials: dict[int, _Trial] = {}
        self._roots: dict[Hashable, tuple[Config, Node]] = {}
        """The tree of draws for each declared config. It is empty until the first draw."""
        self._ended: set[Hashable] = set()
        """The values of the ended trials that drew some, or were imported."""
        self._is_used_up = False
        for method in ("suggest_quickly", "suggest_check"):
            if hasattr(inner, method):
                setattr(self, method, partial(self._suggest, getattr(inner, method)))

    def observe(self, fact: facts.Fact) -> None:
        if type(fact) is facts.Reported:
            self._inner.observe(fact)
            return
        match fact:
            case facts.Drawn():
                self._draw(fact)
            case facts.Created():
                fact = self._create(fact)
            case facts.Opened():
                self._discovery.open(fact.spec)
                self._paths = fact.spec.paths
            case facts.Granted(config=dict(config)) if self._trials[fact.trial].is_imported:
                self._trials[fact.trial].config = flatten(config, self._paths)
                self._revise(fact.trial)
            case facts.Reached():
                self._settle(fact.trial)
            case facts.Ended() if fact.status != "pending":
                self._end(fact)
        self._inner.observe(fact)

    def suggest(self, is_new: IsNew) -> Suggestion | None:
        return self._suggest(self._inner.suggest, is_new)

    # Following the trials

    def _create(self, fact: facts.Created) -> facts.Created:
        """Take note of a new trial, and return the fact as the searcher is to see it."""
        is_imported = fact.origin == "imported"
        config = fact.config | flatten(fact.config, self._paths) if is_imported else fact.config
        trial = self._trials[fact.trial] = _Trial(config, hinted_values(fact.hints), is_imported)
        if self._is_small and not is_imported:
            self._hold(trial, self._root(trial).reached_with(trial.hinted))
        return replace(fact, config=self._seen(trial)) if trial.hinted or is_imported else fact

    def _draw(self, fact: facts.Drawn) -> None:
        if not self._roots:
            for earlier in self._trials.values():
                if not (earlier.has_failed or earlier.is_imported):
                    self._hold(earlier, self._root(earlier))
        trial, self._is_used_up = self._trials[fact.trial], False
        self._discovery.draw(fact.name, fact.domain, trial.config, trial.drawn)
        is_first = fact.name not in trial.drawn
        trial.drawn[fact.name] = fact.value
        if is_first and fact.name not in self._declared.names:
            trial.at = trial.at or self._root(trial)
            if not trial.at.is_endless or len(trial.drawn) == 1:
                trial.at = trial.at.after(fact.name, compiled(fact.domain), fact.value)
            self._hold(trial, trial.at)
        self._revise(fact.trial)

    def _settle(self, id: int) -> None:
        """Drop the hints that a trial has not used by now."""
        trial = self._trials[id]
        if self._roots and not trial.is_imported:
            self._hold(trial, trial.at or self._root(trial))
        if trial.hinted:
            trial.hinted = {}
            self._revise(id)

    def _end(self, ended: facts.Ended) -> None:
        trial, self._is_used_up = self._trials[ended.trial], False
        self._settle(ended.trial)
        if ended.has_result:
            self._discovery.finish(trial.config | trial.drawn)
        # What a failed trial would have drawn next is still open.
        trial.has_failed = ended.status == "failed" or not (ended.has_result or trial.drawn)
        if trial.has_failed:
            self._hold(trial, None)
        if trial.drawn or trial.is_imported:
            values = flatten(self._seen(trial), self._declared.paths) | trial.drawn
            if trial.is_imported:
                values |= flatten(trial.config, [(".".join(path),) for path in self._paths])
            self._ended.add(config_key(values))

    def _revise(self, id: int) -> None:
        self._inner.revise(id, self._seen(self._trials[id]))

    def _seen(self, trial: _Trial) -> Config:
        """Return a trial's config as the searcher is to see it."""
        values = trial.hinted | trial.config | trial.drawn
        return values | self._declared.block.nest(values) if trial.is_imported else values

    def _root(self, trial: _Trial) -> Node:
        config = self._declared.block.nest(trial.config) if trial.is_imported else trial.config
        return self._roots.setdefault(config_key(config), (config, Node()))[1]

    def _hold(self, trial: _Trial, node: Node | None) -> None:
        if trial.held:
            trial.held.holders -= 1
        if node:
            node.holders += 1
        trial.held = node

    # Suggesting

    def _suggest(
        self, method: Callable[[IsNew], Suggestion | None], is_new: IsNew
    ) -> Suggestion | None:
        """Return the request that one of the searcher's methods leads to, or else any new one."""
        self._grow()
        if not (self._entries or self._ended):
            return method(is_new)
        if self._is_used_up:
            return None
        rng = Random(derive_seed(self._inner.seed, "draws", len(self._trials)))
        requests: list[Config] = []

        def leads_to_new(config: Config) -> bool:
            declared = {name: config[name] for name in config if name not in self._entries}
            proposed = {name: config[name] for name in config if name in self._entries}
            root = self._roots.get(config_key(declared))
            values = root[1].made_new(proposed, rng) if root and self._entries else proposed
            if values is not None and self._is_new(declared, values, is_new):
                requests.append(_request(declared, values))
            return bool(requests)

        if suggestion := method(leads_to_new):
            return Suggestion(requests[0], suggestion.position)
        if not self._inner.space.finite:
            self._inner.change_space(self._inner.space)  # It must not give up for good.
        untried = self._untried(rng, is_new)
        self._is_used_up = untried is None
        return untried

    def _untried(self, rng: Random, is_new: IsNew) -> Suggestion | None:
        """Return a request that the inferred conditions hide from the searcher, if there is one."""
        for declared, root in self._roots.values() if self._entries else ():
            for values in root.untried(rng) if self._is_in_space(declared) else ():
                if self._is_new(declared, values, is_new):
                    return Suggestion(_request(declared, values))
        return None

    def _is_new(self, declared: Config, values: dict[str, Json], is_new: IsNew) -> bool:
        key = config_key(flatten(declared, self._declared.paths) | values)
        return key not in self._ended and is_new(_request(declared, values))

    def _is_in_space(self, config: Config) -> bool:
        with suppress(InputError):
            whole = self._declared.complete(config, [0.5] * self._declared.dimensions)
            return whole == config and self._declared.allows(config)
        return False

    def _grow(self) -> None:
        """Give the searcher the current space, if that has changed."""
        if self._version == self._discovery.version:
            return
        self._version = self._discovery.version
        if (entries := self._discovery.entries()) != self._entries:
            space = self._declared.extended(entries)
            self._inner.change_space(space)
            self._entries, self._is_used_up = entries, False
            self._is_small = bool(entries) and _count_configs(space) <= _SMALL_SPACE


def _request(declared: Config, proposed: dict[str, Json]) -> Config:
    return request_of(declared, {PROPOSED: proposed} if proposed else {})


def _count_configs(space: Space) -> float:
    """Return an upper bound on the number of configs."""
    if not space.finite:
        return math.inf
    sizes = (domain.axis(every_value=True).size or math.inf for domain in space.coordinates)
    return math.prod(min(size, _SMALL_SPACE + 1) for size in sizes)
