"""The `pb2` scheduler: population based bandits.

It replaces poor members with children of good ones, as in `pbt.py`. But a child's values are not a
random change of its parent's. A Gaussian process models how much the score gains in an interval,
given the time, the score and the values. The child gets the values with the most optimistic
forecast. `numerics/bandit.py` has the model.

The paper is "Provably Efficient Online Hyperparameter Optimization with Population-Based Bandits"
(Parker-Holder et al., 2020).
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from threadpoolctl import threadpool_limits

from tunery.model import facts
from tunery.model.errors import InputError, under
from tunery.model.registry import argument
from tunery.model.trials import TrialState
from tunery.model.values import Config, Json, Step, flatten
from tunery.numerics.bandit import MOST_ROWS, BanditRow, choose
from tunery.schedulers.pbt import PopulationScheduler, domain_of, dotted, leaf_of, vary
from tunery.space.domains import Interval, Lattice, Scalar
from tunery.space.parameters import Float, Int
from tunery.space.space import Space


@dataclass(kw_only=True)
class Pb2(PopulationScheduler):
    """A population whose children get their values from a model of the gains so far."""

    name = "pb2"

    hyperparam_bounds: Any = argument(
        None, "What may change during training, each with its [low, high]"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hyperparam_bounds:
            raise InputError(
                "pb2 must be told which numbers a trained model can change. Add "
                "`hyperparam_bounds`, as in {name: pb2, hyperparam_bounds: {lr: [0.0001, 0.1]}}."
            )
        with under("hyperparam_bounds"):
            self._ranges = _read_bounds(self.hyperparam_bounds, self.context.space)
            self._refuse_length_change(self._ranges)
        self._rows: deque[BanditRow] = deque(maxlen=MOST_ROWS)
        self._points: dict[int, list[float]] = {}
        """Each member's values, in the unit cube."""
        self._last: dict[int, tuple[Step, float]] = {}
        """Where each member's interval began, and its score there, with higher being better."""
        self._untried: set[int] = set()
        """The children that have yet to finish an interval."""

    def observe(self, fact: facts.Fact) -> None:
        super().observe(fact)
        if isinstance(fact, facts.Created):
            self._points[fact.trial] = self._encode(fact.config)
            if fact.parent is not None:
                self._untried.add(fact.trial)
                self._last[fact.trial] = (fact.memo["position"], -fact.memo["loss"])
        elif isinstance(fact, facts.Reached):
            self._untried.discard(fact.trial)
            before = self._last.pop(fact.trial, None)
            if fact.score is None:
                return
            score = -self._objective.loss(fact.score)
            self._last[fact.trial] = (fact.position, score)
            if before and fact.position > before[0]:
                gain = (score - before[1]) / (fact.position - before[0])
                self._rows.append(BanditRow(*before, self._points[fact.trial], gain))
        elif isinstance(fact, facts.Ended) and fact.trial not in self._positions:
            self._untried.discard(fact.trial)

    def _explore(self, donor: TrialState, rng: Random) -> Config:
        if not self._rows or donor.id not in self._last:
            return vary(donor.config, self.context.space, rng, self._clipped)
        pending = [self._points[trial] for trial in sorted(self._untried)]
        # The trials use the cores. BLAS threads that compete with them are ten times slower.
        with threadpool_limits(1):
            picks = iter([choose(self._rows, *self._last[donor.id], pending, rng.getrandbits(31))])

        def change(values: dict[str, Json]) -> dict[str, Json]:
            # The model ignores constraints. If its point breaks one, later tries are random.
            point = next(picks, None) or [rng.random() for _ in self._ranges]
            pairs = zip(self._ranges.items(), point, strict=True)
            return {name: domain.quantile(share) for (name, domain), share in pairs}

        return vary(donor.config, self.context.space, rng, change)

    def _clipped(self, values: dict[str, Json]) -> dict[str, Json]:
        """Return the values that have bounds, each moved within its bounds."""
        numbers = {name for name, value in values.items() if isinstance(value, int | float)}
        return {
            n: domain.scaled(values[n], 1) for n, domain in self._ranges.items() if n in numbers
        }

    def _encode(self, config: Config) -> list[float]:
        """Return the config's bounded values as a point of the unit cube."""
        values = self._clipped(flatten(config, self.context.space.paths))
        shares = (domain.share(values.get(name)) for name, domain in self._ranges.items())
        return [0.5 if share is None else share for share in shares]


def _read_bounds(value: object, space: Space) -> dict[str, Scalar]:
    """Parse `hyperparam_bounds` into a range for each dotted name.

    A name alone takes its range from the space. A name with bounds takes only its scale from there.
    """
    if isinstance(value, list | tuple):
        return {str(name): _range_of(str(name), space) for name in value}
    if not isinstance(value, Mapping):
        raise InputError(f"must be a list of names, or a mapping to [low, high], not {value!r}.")
    ranges: dict[str, Scalar] = {}
    for name, bounds in dotted(value):
        with under(name):
            if not isinstance(bounds, list | tuple) or len(bounds) != 2:
                raise InputError(f"must be [low, high], not {bounds!r}.")
            domain = leaf_of(name, space).domain
            log = isinstance(domain, Interval | Lattice) and domain.log
            is_whole = isinstance(domain, Lattice) and domain.whole
            ranges[name] = (
                Lattice(Int(*bounds, log=log)) if is_whole else Interval(Float(*bounds, log=log))
            )
    return ranges


def _range_of(name: str, space: Space) -> Interval | Lattice:
    if not isinstance(domain := domain_of(name, space), Interval | Lattice):
        raise InputError(f"pb2 changes only ranges, and {name!r} is not a range. Use pbt.")
    return domain
