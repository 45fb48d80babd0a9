"""Searchers by name, and which suit a sweep."""

from typing import Any

from tunery.api.algorithms import Catalogue
from tunery.api.scheduler_choice import POPULATIONS
from tunery.model.errors import InputError, under
from tunery.model.interfaces import Searcher
from tunery.model.options import Options
from tunery.model.spaces.space import Space
from tunery.model.spec import Algorithm

_SEARCHERS = Catalogue(
    "search",
    "searchers",
    {
        "auto": "auto.AutoSearch",
        "random": "sampling.RandomSearch",
        "sobol": "sampling.SobolSearch",
        "grid": "grid.GridSearch",
        "tpe": "tpe.TpeSearch",
        "gp": "gp.GpSearch",
        "genetic": "genetic.GeneticSearch",
        "bohb": "bohb.BohbSearch",
    },
)
_BLIND = ("random", "sobol", "grid")


class SearchChoice:
    """The `search` option, checked. It makes a new searcher for each controller."""

    def __init__(self, options: Options, space: Space, scheduler: Algorithm) -> None:
        self._space = space
        self._arguments: dict[str, Any] = {}
        with under("search"):
            self.recorded = self._resolve(options, scheduler)
            self.learns = self.recorded.name not in _BLIND
            if self.learns:
                _check_can_learn(self.recorded.name, options, scheduler)

    def build(self, seed: int) -> Searcher:
        built: Searcher = _SEARCHERS.load(self.recorded.name)(self._space, seed, **self._arguments)
        return built

    def build_preview(self, seed: int) -> Searcher:
        """One that gives the first configs with no results, and calls no outside code."""
        return self.build(seed)

    def _resolve(self, options: Options, scheduler: Algorithm) -> Algorithm:
        asked = options.search
        _SEARCHERS.check(asked)
        name = _meaning_of_auto(options, scheduler) if asked.name == "auto" else asked.name
        self._arguments = _SEARCHERS.convert(name, asked.arguments)
        built = _SEARCHERS.load(name)(self._space, 0, **self._arguments)
        return Algorithm(name, _SEARCHERS.arguments_of(name, built), asked.name == "auto")


def _meaning_of_auto(options: Options, scheduler: Algorithm) -> str:
    if not options.objectives or scheduler.name in POPULATIONS:
        return "sobol"
    return "bohb" if scheduler.name == "bohb" else "auto"


def _check_can_learn(name: str, options: Options, scheduler: Algorithm) -> None:
    if not options.objectives:
        raise InputError(f"{name} learns from a metric. Set `minimize` or `maximize`.")
    if scheduler.name in POPULATIONS:
        raise InputError(f"{scheduler.name} does its own search. Use sobol, random or grid.")
