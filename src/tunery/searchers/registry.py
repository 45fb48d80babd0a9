"""Lists the built-in searchers by name, and turns the `search` option into one.

To add a searcher, add its name and class to `SEARCHERS`. A module is imported only when its
searcher is used.
"""

import sys
from typing import Any

from tunery.model.errors import InputError, under
from tunery.model.interfaces import SearchAlgorithm
from tunery.model.options import Options
from tunery.model.registry import Registry, custom_algorithm
from tunery.model.spec import POPULATIONS, Algorithm
from tunery.model.user_values import accepts, short_repr
from tunery.searchers import own
from tunery.searchers.growing import GrowingSearch
from tunery.searchers.sampling import Sampler, SobolSearch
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
_NOT_LEARNING = ("random", "sobol", "grid")
"""The searchers that don't learn from results."""
_METHODS = {"start": ("problem",), "ask": (), "tell": ("outcome",)}
"""The methods of a user's own searcher, with their parameters."""


class SearchChoice:
    """The checked `search` option, which makes a new searcher for each controller.

    `recorded` is the name and the arguments that the sweep's record stores.
    """

    def __init__(self, options: Options, space: Space, scheduler: Algorithm) -> None:
        self._space = space
        self._arguments: dict[str, Any] = {}
        self._custom: own.Searcher | None = None
        with under("search"):
            if isinstance(options.search, Algorithm):
                self.recorded = self._resolve(options, scheduler)
            else:
                self._custom = _as_searcher(options.search, space)
                self.recorded = custom_algorithm(options.search)
            self.learns = self.recorded.name not in _NOT_LEARNING
            if self.learns:
                _check_can_learn(self.recorded.name, options, scheduler)

    def build(self, seed: int) -> SearchAlgorithm:
        """Make a new searcher. A user's own is wrapped, so that it has the same interface."""
        if self._custom is not None:
            return own.CustomSearch(self._space, seed, self._custom, self.recorded)
        built: SearchAlgorithm = SEARCHERS.load(self.recorded.name)(
            self._space, seed, **self._arguments
        )
        return built

    def build_for_sweep(self, seed: int) -> SearchAlgorithm:
        """Make a new searcher that also chooses the values for `tn.suggest`, if this kind can."""
        built = self.build(seed)
        return GrowingSearch(built) if isinstance(built, Sampler) else built

    def build_preview(self, seed: int) -> SearchAlgorithm:
        """Make a searcher that gives the first configs of a preview, and calls no user code."""
        return self.build(seed) if self._custom is None else SobolSearch(self._space, seed)

    def _resolve(self, options: Options, scheduler: Algorithm) -> Algorithm:
        """Check the arguments, and return the algorithm with `auto` and the defaults filled in."""
        requested = options.search
        SEARCHERS.check(requested)
        name = _meaning_of_auto(options, scheduler) if requested.name == "auto" else requested.name
        self._arguments = SEARCHERS.convert(name, requested.arguments)
        built = SEARCHERS.load(name)(self._space, 0, **self._arguments)
        return Algorithm(name, SEARCHERS.arguments_of(name, built), requested.name == "auto")


def _as_searcher(value: Any, space: Space) -> own.Searcher:
    """Return a user's object as a searcher, or raise `InputError`. An Optuna sampler is wrapped."""
    if isinstance(value, type):
        raise InputError(f"{value.__name__} is a class. Give an object of it: {value.__name__}().")
    # A user with a sampler has imported Optuna already. Others should not wait for that import.
    if (samplers := sys.modules.get("optuna.samplers")) and isinstance(value, samplers.BaseSampler):
        from tunery.searchers.optuna import OptunaSearcher

        return OptunaSearcher(value, space)
    if not any(hasattr(value, method) for method in _METHODS):
        raise InputError(
            f"{short_repr(value)} is not a searcher. "
            "Give a name such as 'tpe', an Optuna sampler, or an "
            "object with the methods start, ask and tell."
        )
    for method, arguments in _METHODS.items():
        if not accepts(getattr(value, method, None), *arguments):
            signature = f"def {method}({', '.join(('self', *arguments))}):"
            raise InputError(f"{type(value).__name__} lacks a method. Give it `{signature}`.")
    searcher: own.Searcher = value
    return searcher


def _meaning_of_auto(options: Options, scheduler: Algorithm) -> str:
    """Return the name of the searcher that suits the objectives and the scheduler.

    The option's value `auto` asks for this choice. The usual answer is `AutoSearch`, whose own name
    in `SEARCHERS` is `auto` too.
    """
    if not options.objectives or scheduler.name in POPULATIONS:
        return "sobol"
    return "bohb" if scheduler.name == "bohb" else "auto"


def _check_can_learn(name: str, options: Options, scheduler: Algorithm) -> None:
    """Raise `InputError` if the sweep has no use for a searcher that learns from results."""
    if not options.objectives:
        raise InputError(f"{name} learns from a metric. Set `minimize` or `maximize`.")
    if scheduler.name in POPULATIONS:
        raise InputError(f"{scheduler.name} does its own search. Use sobol, random or grid.")
