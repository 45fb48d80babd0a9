"""Searchers by name or as objects, and which suit a sweep."""

import sys
from typing import Any

from tunery.model.errors import InputError, under
from tunery.model.interfaces import SearchAlgorithm
from tunery.model.options import Options
from tunery.model.registry import Registry, custom_algorithm
from tunery.model.spec import POPULATIONS, Algorithm
from tunery.model.user_values import accepts, short_repr
from tunery.searchers import own
from tunery.searchers.sampling import SobolSearch
from tunery.space.space import Space

SEARCHERS = Registry(
    "search",
    "searchers",
    {
        "auto": "auto.AutoSearch",
        "random": "sampling.RandomSearch",
        "sobol": "sampling.SobolSearch",
        "grid": "sampling.GridSearch",
        "tpe": "tpe.TpeSearch",
        "gp": "gp.GpSearch",
        "genetic": "genetic.GeneticSearch",
        "bohb": "bohb.BohbSearch",
    },
)
_BLIND = ("random", "sobol", "grid")
_METHODS = {"start": ("problem",), "ask": (), "tell": ("outcome",)}


class SearchChoice:
    """The `search` option, checked. It makes a new searcher for each controller."""

    def __init__(self, options: Options, space: Space, scheduler: Algorithm) -> None:
        self._space = space
        self._arguments: dict[str, Any] = {}
        self._own: own.Searcher | None = None
        with under("search"):
            if isinstance(options.search, Algorithm):
                self.recorded = self._resolve(options, scheduler)
            else:
                self._own = _as_searcher(options.search, space)
                self.recorded = custom_algorithm(options.search)
            self.learns = self.recorded.name not in _BLIND
            if self.learns:
                _check_can_learn(self.recorded.name, options, scheduler)

    def build(self, seed: int) -> SearchAlgorithm:
        if self._own is not None:
            return own.CustomSearch(self._space, seed, self._own, self.recorded)
        built: SearchAlgorithm = SEARCHERS.load(self.recorded.name)(
            self._space, seed, **self._arguments
        )
        return built

    def build_preview(self, seed: int) -> SearchAlgorithm:
        """One that gives the first configs with no results, and calls no outside code."""
        return self.build(seed) if self._own is None else SobolSearch(self._space, seed)

    def _resolve(self, options: Options, scheduler: Algorithm) -> Algorithm:
        asked = options.search
        SEARCHERS.check(asked)
        name = _meaning_of_auto(options, scheduler) if asked.name == "auto" else asked.name
        self._arguments = SEARCHERS.convert(name, asked.arguments)
        built = SEARCHERS.load(name)(self._space, 0, **self._arguments)
        return Algorithm(name, SEARCHERS.arguments_of(name, built), asked.name == "auto")


def _as_searcher(given: Any, space: Space) -> own.Searcher:
    if isinstance(given, type):
        raise InputError(f"{given.__name__} is a class. Give an object of it: {given.__name__}().")
    # Whoever has a sampler has imported Optuna, and no one else should wait for that.
    if (samplers := sys.modules.get("optuna.samplers")) and isinstance(given, samplers.BaseSampler):
        from tunery.searchers.optuna import OptunaSearcher

        return OptunaSearcher(given, space)
    if not any(hasattr(given, method) for method in _METHODS):
        raise InputError(
            f"{short_repr(given)} is no searcher. "
            "Give a name such as 'tpe', an Optuna sampler, or an "
            "object with the methods start, ask and tell."
        )
    for method, arguments in _METHODS.items():
        if not accepts(getattr(given, method, None), *arguments):
            signature = f"def {method}({', '.join(('self', *arguments))}):"
            raise InputError(f"{type(given).__name__} lacks a method. Give it `{signature}`.")
    searcher: own.Searcher = given
    return searcher


def _meaning_of_auto(options: Options, scheduler: Algorithm) -> str:
    if not options.objectives or scheduler.name in POPULATIONS:
        return "sobol"
    return "bohb" if scheduler.name == "bohb" else "auto"


def _check_can_learn(name: str, options: Options, scheduler: Algorithm) -> None:
    if not options.objectives:
        raise InputError(f"{name} learns from a metric. Set `minimize` or `maximize`.")
    if scheduler.name in POPULATIONS:
        raise InputError(f"{scheduler.name} does its own search. Use sobol, random or grid.")
