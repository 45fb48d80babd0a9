"""Runs an Optuna sampler as a searcher, through the public interface in `own.py`.

The sampler's study is kept in memory, and is rebuilt from the record when a sweep resumes.
"""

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
"""The share that is cut off each end of a normal distribution."""


def _same(value: Json) -> Json:
    return value


class Range(NamedTuple):
    """A parameter as Optuna sees it, with the functions that convert its values each way."""

    distribution: CategoricalDistribution | FloatDistribution | IntDistribution
    to_optuna: Callable[[Json], Json] = _same
    from_optuna: Callable[[Json], Json] = _same


class OptunaSearcher:
    """A `Searcher` that asks an Optuna sampler for configs, and tells it the outcomes."""

    def __init__(self, sampler: optuna.samplers.BaseSampler, space: Space) -> None:
        self._sampler = sampler
        self._space = space
        self._ranges = {domain: range_of(domain) for domain in space.coordinates}

    def start(self, problem: Problem) -> None:
        storage = optuna.storages.InMemoryStorage()
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # Otherwise it logs the new study.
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
        """Add an outcome to the study.

        Optuna can't reopen a trial, so one that goes on after a pause is added as a new trial.
        """
        state = _state_of(outcome)
        scores = outcome.scores or ()
        values = list(scores) if state == TrialState.COMPLETE else None
        # Optuna has no intermediate values for several objectives.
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
            params={name: param.to_optuna(value) for name, param, value in parts},
            distributions={name: param.distribution for name, param, _ in parts},
            intermediate_values=reports,
        )
        self._study.add_trial(added)

    def _draw(self, trial: optuna.Trial, domain: Domain, name: str, outer: Values) -> Json:
        """Draw a domain's value. Only active parameters are drawn, as conditions work in Optuna."""
        if isinstance(domain, Repeated):
            indices = range(domain.length(outer))
            return [self._draw(trial, domain.item, f"{name}[{at}]", outer) for at in indices]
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
        """Yield each parameter's name, range and value, named and ordered as in `_draw`."""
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


def range_of(domain: Scalar) -> Range:
    """Return the Optuna distribution that stands for a parameter."""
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
    """Return the distribution for a range of whole numbers, or for one with a `step`."""
    low = exact(domain.low)
    step = (exact(domain.high) - low) / (domain.size - 1) if domain.size > 1 else exact(1)
    if domain.whole and (step == 1 or not domain.log):
        return Range(IntDistribution(int(low), int(domain.high), domain.log, int(step)))
    if not domain.log and exact(float(step)) == step:
        distribution = FloatDistribution(domain.low, domain.high, step=float(step))
        return Range(distribution, from_optuna=domain.accept)
    # Optuna has no steps on a log scale, nor any that aren't decimals, so these go by number.
    first = max(1, round(low / step)) if domain.log else 0
    kind = int if domain.whole else float
    return Range(
        IntDistribution(first, first + domain.size - 1, domain.log),
        lambda value: first + round((exact(value) - low) / step),
        lambda number: domain.accept(kind(low + (number - first) * step)),
    )


def _choices(domain: Categorical) -> Range:
    """Return the distribution for a choice. It holds indices if Optuna can't hold the values."""
    values = domain.values
    are_scalars = not any(isinstance(value, list | dict) for value in values)
    # To Optuna, True and 1 are the same choice.
    if domain.categories and are_scalars and len(set(values)) == len(values):
        return Range(CategoricalDistribution(values))
    indices = range(len(values))
    return Range(
        CategoricalDistribution(indices) if domain.categories else IntDistribution(0, indices[-1]),
        lambda value: domain.index_at(domain.share(value) or 0),
        lambda index: domain.accept(values[index]),
    )


class _Study(optuna.Study):
    """A study that remembers when its sampler has no more configs."""

    is_exhausted = False

    def stop(self) -> None:
        """Note that a grid sampler is at its end. Optuna's own method raises outside `optimize`."""
        self.is_exhausted = True


def _copy_of(sampler: optuna.samplers.BaseSampler) -> optuna.samplers.BaseSampler:
    """Copy a sampler for a new study, because a sampler caches data of the study that it serves."""
    # The genetic samplers hold a lock, which can't be copied, and is shared instead.
    locks = {id(part): part for part in vars(sampler).values() if hasattr(part, "acquire")}
    return copy.deepcopy(sampler, locks)


def _join(name: str, path: tuple[str, ...]) -> str:
    return ".".join((name, *path) if name else path)


def _suggest(trial: optuna.Trial, name: str, within: Range) -> Json:
    distribution = within.distribution
    if isinstance(distribution, CategoricalDistribution):
        return trial.suggest_categorical(name, distribution.choices)
    if isinstance(distribution, IntDistribution):
        return trial.suggest_int(
            name, distribution.low, distribution.high, step=distribution.step, log=distribution.log
        )
    return trial.suggest_float(
        name, distribution.low, distribution.high, step=distribution.step, log=distribution.log
    )


def _state_of(outcome: Outcome) -> TrialState:
    if outcome.status == "rejected":
        # TPE ignores failures, and would suggest the same again. It avoids what was pruned.
        return TrialState.PRUNED
    if outcome.status == "failed" or outcome.scores is None:
        return TrialState.FAIL
    return TrialState.COMPLETE if outcome.status == "completed" else TrialState.PRUNED
