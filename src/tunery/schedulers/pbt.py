"""PBT's exploration: each value is redrawn, or nudged from the donor's."""

from dataclasses import dataclass
from random import Random
from typing import Annotated, Any

from msgspec import Meta

from tunery.model.errors import InputError, under
from tunery.model.trials import TrialState
from tunery.model.values import Config, Json
from tunery.schedulers.mutations import Mutation, read_mutations, vary
from tunery.schedulers.population import Population
from tunery.space.domains import Options, Scalar
from tunery.space.plain import plain

Factor = Annotated[float, Meta(gt=0, lt=1e9)]


@dataclass(kw_only=True)
class Pbt(Population):
    name = "pbt"

    hyperparam_mutations: Any = None
    resample_probability: Annotated[float, Meta(ge=0, le=1)] = 0.25
    perturbation_factors: Annotated[tuple[Factor, ...], Meta(min_length=1)] = (1.2, 0.8)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hyperparam_mutations and not self.custom_explore_fn:
            raise InputError(
                "pbt must be told which parameters a trained model can change. Add "
                "`hyperparam_mutations`, as in {name: pbt, hyperparam_mutations: [lr]}."
            )
        with under("hyperparam_mutations"):
            self._mutations = read_mutations(self.hyperparam_mutations or (), self.context.space)
            self._keep_length(self._mutations)

    def _explore(self, donor: TrialState, rng: Random) -> Config:
        def change(values: dict[str, Json]) -> dict[str, Json]:
            mutations = ((name, each) for name, each in self._mutations.items() if name in values)
            return {name: self._mutate(values[name], each, rng) for name, each in mutations}

        return vary(donor.config, self.context.space, rng, change)

    def _mutate(self, value: Json, mutation: Mutation, rng: Random) -> Json:
        is_redrawn = rng.random() < self.resample_probability
        if isinstance(mutation, Options):
            if is_redrawn or mutation.share(value) is None:
                return mutation.quantile(rng.random())
            return mutation.scaled(value, rng.choice((0.5, 2)))  # To a neighbour in the list.
        if is_redrawn or type(value) not in (int, float):
            return plain(mutation()) if callable(mutation) else mutation.quantile(rng.random())
        factor = rng.choice(self.perturbation_factors)
        if isinstance(mutation, Scalar):
            return mutation.scaled(value, factor)
        return _scaled(value, factor)


def _scaled(value: float, factor: float) -> float:
    """For a function, which has no bounds. A whole number moves by at least one."""
    if isinstance(value, float):
        return float(f"{value * factor:.12g}")
    change = value * (factor - 1)
    return value + (round(change) or (change > 0) - (change < 0))
