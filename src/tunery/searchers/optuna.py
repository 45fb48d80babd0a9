"""Runs an Optuna sampler, in a study that is kept in memory and rebuilt on resuming."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from tunery.model.expression import Values
from tunery.model.values import Config, Json, flatten
from tunery.searchers.own import Outcome, Problem
from tunery.space.blocks import Block, Domain, Repeated
from tunery.space.domains import Categorical, Interval, Lattice, Scalar, exact
from tunery.space.space import Space

_TAIL = 1e-9


def _same(value: Json) -> Json:
    return value


class Range(NamedTuple):
    distribution: CategoricalDistribution | FloatDistribution | IntDistribution
    to_optuna: Callable[[Json], Json] = _same
    from_optuna: Callable[[Json], Json] = _same


def range_of(domain: Scalar) -> Range:
    if isinstance(domain, Interval):
        return Range(FloatDistribution(domain.low, domain.high, log=domain.log))
    if isinstance(domain, Lattice):
        return _steps(domain)
    if isinstance(domain, Categorical):
        return _choices(domain)
    # A normal distribution has no ends, so it goes by its quantiles.
    return Range(
        FloatDistribution(_TAIL, 1 - _TAIL),
        lambda value: min(max(domain.share(value) or 0, _TAIL), 1 - _TAIL),
        domain.quantile,
    )


def _steps(domain: Lattice) -> Range:
    low = exact(domain.low)
    step = (exact(domain.high) - low) / (domain.size - 1) if domain.size > 1 else exact(1)
    if domain.whole and (step == 1 or not domain.log):
        return Range(IntDistribution(int(low), int(domain.high), domain.log, int(step)))
    if not domain.log and exact(float(step)) == step:
        shape = FloatDistribution(domain.low, domain.high, step=float(step))
        return Range(shape, from_optuna=domain.accept)
    # Optuna has no steps on a log scale, nor any that aren't decimals, so these go by number.
    first = max(1, round(low / step)) if domain.log else 0
    kind = int if domain.whole else float
    return Range(
        IntDistribution(first, first + domain.size - 1, domain.log),
        lambda value: first + round((exact(value) - low) / step),
        lambda number: domain.accept(kind(low + (number - first) * step)),
    )


def _choices(domain: Categorical) -> Range:
    values = domain.values
    are_scalars = not any(isinstance(value, list | dict) for value in values)
    # To Optuna, True and 1 are the same choice.
    if domain.categories and are_scalars and len(set(values)) == len(values):
        return Range(CategoricalDistribution(values))
    places = range(len(values))
    return Range(
        CategoricalDistribution(places) if domain.categories else IntDistribution(0, places[-1]),
        lambda value: domain.index_at(domain.share(value) or 0),
        lambda place: domain.accept(values[place]),
    )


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
