"""Runs an Optuna sampler, in a study that is kept in memory and rebuilt on resuming."""

import copy
from collections.abc import Iterator

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from tunery.model.configs import flatten
from tunery.model.values import Config, Json
from tunery.searchers.optuna_ranges import Range, range_of
from tunery.searchers.own import Outcome, Problem
from tunery.space.blocks import Block, Domain, Repeated
from tunery.space.domains import Scalar
from tunery.space.expression import Values
from tunery.space.space import Space


class _Study(optuna.Study):
    is_exhausted = False

    def stop(self) -> None:
        """Samplers that walk a grid call it at their end. Optuna's raises outside `optimize`."""
        self.is_exhausted = True


class OptunaSearcher:
    def __init__(self, sampler: optuna.samplers.BaseSampler, space: Space) -> None:
        self._sampler = sampler
        self._space = space
        self._ranges = {domain: range_of(domain) for domain in space.coordinates}

    def start(self, problem: Problem) -> None:
        storage = optuna.storages.InMemoryStorage()
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # Or it announces the study.
        try:
            directions = list(problem.objectives.values())
            name = optuna.create_study(storage=storage, directions=directions).study_name
        finally:
            optuna.logging.set_verbosity(verbosity)
        self._study = _Study(name, storage, _copy_of(self._sampler))
        self._asks = 0
        self._running: dict[int | None, optuna.Trial] = {}

    def ask(self) -> Config | None:
        if self._study.is_exhausted:
            return None
        trial = self._running[self._asks] = self._study.ask()
        self._asks += 1
        config: Config = self._draw(trial, self._space.block, "", {})
        return config

    def tell(self, outcome: Outcome) -> None:
        """Optuna can't reopen a trial, so one that goes on after a pause is added anew."""
        state = _state_of(outcome)
        scores = outcome.scores or ()
        values = list(scores) if state == TrialState.COMPLETE else None
        # It has no intermediate values for several objectives.
        has_value = state == TrialState.PRUNED and len(scores) == 1
        reports = {int(outcome.step): scores[0]} if has_value else {}
        if trial := self._running.pop(outcome.asked, None):
            for step, score in reports.items():
                trial.report(score, step)
            self._study.tell(trial, values, state)
            return
        parts = list(self._parts(self._space.block, "", outcome.config))
        added = optuna.trial.create_trial(
            state=state,
            values=list(scores) if has_value else values,
            params={name: each.to_optuna(value) for name, each, value in parts},
            distributions={name: each.distribution for name, each, _ in parts},
            intermediate_values=reports,
        )
        self._study.add_trial(added)

    def _draw(self, trial: optuna.Trial, domain: Domain, name: str, outer: Values) -> Json:
        """Only what is active is suggested, which is how Optuna expresses conditions."""
        if isinstance(domain, Repeated):
            places = range(domain.length(outer))
            return [self._draw(trial, domain.item, f"{name}[{at}]", outer) for at in places]
        if isinstance(domain, Block):
            known = dict(outer)
            for leaf in domain.order:
                if leaf.is_active(known):
                    known[leaf.name] = self._draw(trial, leaf.domain, _join(name, leaf.path), known)
            return domain.nest(known)
        if not domain.dimensions:
            return domain.quantile(0)
        return self._ranges[domain].from_optuna(_suggest(trial, name, self._ranges[domain]))

    def _parts(self, domain: Domain, name: str, value: Json) -> Iterator[tuple[str, Range, Json]]:
        """The parameters of a config, named and ordered as `_draw` has them."""
        if isinstance(domain, Scalar):
            if domain.dimensions:
                yield name, self._ranges[domain], value
        elif isinstance(domain, Repeated):
            for at, item in enumerate(value):
                yield from self._parts(domain.item, f"{name}[{at}]", item)
        else:
            for leaf in domain.order:
                for part in flatten(value, [leaf.path]).values():
                    yield from self._parts(leaf.domain, _join(name, leaf.path), part)


def _copy_of(sampler: optuna.samplers.BaseSampler) -> optuna.samplers.BaseSampler:
    """A sampler keeps caches of the study that it has served, so each study gets its own."""
    # The genetic samplers hold a lock, which can't be copied, and is shared instead.
    locks = {id(part): part for part in vars(sampler).values() if hasattr(part, "acquire")}
    return copy.deepcopy(sampler, locks)


def _join(name: str, path: tuple[str, ...]) -> str:
    return ".".join((name, *path) if name else path)


def _suggest(trial: optuna.Trial, name: str, within: Range) -> Json:
    shape = within.distribution
    if isinstance(shape, CategoricalDistribution):
        return trial.suggest_categorical(name, shape.choices)
    if isinstance(shape, IntDistribution):
        return trial.suggest_int(name, shape.low, shape.high, step=shape.step, log=shape.log)
    return trial.suggest_float(name, shape.low, shape.high, step=shape.step, log=shape.log)


def _state_of(outcome: Outcome) -> TrialState:
    if outcome.status == "rejected":
        # TPE passes over failures and would give the same again. It avoids what was pruned.
        return TrialState.PRUNED
    if outcome.status == "failed" or outcome.scores is None:
        return TrialState.FAIL
    return TrialState.COMPLETE if outcome.status == "completed" else TrialState.PRUNED
