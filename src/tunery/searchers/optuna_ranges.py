"""Each kind of parameter as one of Optuna's distributions, with its own values where it can be."""

from collections.abc import Callable
from typing import NamedTuple

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from tunery.model.values import Json
from tunery.space.decimals import exact
from tunery.space.domains import Interval, Lattice, Options, Scalar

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
    if isinstance(domain, Options):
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


def _choices(domain: Options) -> Range:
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
