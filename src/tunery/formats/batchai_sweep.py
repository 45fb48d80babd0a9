"""Batch AI's `ParameterSweep`, which is public in `tunery.batchai`."""

import random
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from tunery.command.command import Command
from tunery.formats.batchai import native_space, read_specs
from tunery.formats.batchai_parameters import ParameterSpec
from tunery.formats.batchai_templates import JobMaker
from tunery.formats.batchai_tokens import Substitution, Tokens
from tunery.formats.translation import Translation, is_grid
from tunery.model.errors import InputError, under, unknown
from tunery.model.seeds import uniform_point
from tunery.model.values import Config
from tunery.space.grid import Grid
from tunery.space.parameters import Group
from tunery.space.plain import whole_number
from tunery.space.space import Space

Jobs = tuple[list[Any], list[dict[str, Any]]]


class ParameterSweep:
    """Parameters that jobs are made from. It also serves as the space of `tn.run`.

    `sweep.LR`, `sweep["LR"]` and `sweep.GROUP["key"]` are placeholders for a template.
    """

    def __init__(self, param_specs: Iterable[ParameterSpec]) -> None:
        specs = list(param_specs) if isinstance(param_specs, Iterable) else []
        with under("param_specs"):
            if not specs or not all(isinstance(spec, ParameterSpec) for spec in specs):
                raise InputError(
                    "must be a list of one or more parameters, such as "
                    "[DiscreteParameter('LR', [0.1, 0.01])]. For a parsed file, use from_json."
                )
            self._tokens = Tokens(specs)
        self.param_specs = specs

    @classmethod
    def from_json(cls, parsed: Mapping[str, Any]) -> Self:
        """The sweep of a parameter file, as `json.load` gives it."""
        notes = Translation()
        specs, _ = read_specs(parsed, notes)
        for warning in notes.warnings:
            warnings.warn(str(warning), stacklevel=2)
        return cls(specs)

    def __contains__(self, name: object) -> bool:
        return any(spec.parameter_name == name for spec in self.param_specs)

    def __getitem__(self, name: str) -> Substitution:
        names = [spec.parameter_name for spec in vars(self).get("param_specs", ())]
        if name not in names:
            raise KeyError(unknown("parameter", str(name), names))
        return Substitution(name)

    def __getattr__(self, name: str) -> Substitution:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def generate_jobs(self, template: Any) -> Jobs:
        """A filled copy of `template` for each point of the grid, and its values by token."""
        return self._jobs(template, Grid(Space(self._space(grid=True))))

    def generate_jobs_random_search(
        self, template: Any, num_jobs: int, seed: int | None = None
    ) -> Jobs:
        """As `generate_jobs`, for `num_jobs` independent draws."""
        if (count := whole_number(num_jobs, "num_jobs")) < 1:
            raise InputError(f"num_jobs must be 1 or more, not {count}.")
        seed = random.getrandbits(63) if seed is None else whole_number(seed, "the seed")
        space = Space(self._space(grid=False))
        points = (uniform_point(seed, "job", index, space.dimensions) for index in range(count))
        return self._jobs(template, map(space.decode, points))

    def _space(self, grid: bool) -> Group:
        with under("param_specs"):
            return native_space(self.param_specs, grid)

    def _jobs(self, template: object, configs: Iterable[Config]) -> Jobs:
        makers = [JobMaker(self._tokens, config) for config in configs]
        return [maker.job(template) for maker in makers], [maker.params for maker in makers]


def as_native(
    target: object, sweep: ParameterSweep, options: Mapping[str, Any]
) -> tuple[object, Group, dict[str, Any]]:
    """The arguments of `tn.run` that a call with a `ParameterSweep` stands for."""
    if isinstance(target, Command):
        target = replace(target, **sweep._tokens.native_settings(vars(target)))
    search = options.get("search") or "grid"
    return target, sweep._space(is_grid(search)), {**options, "search": search}
