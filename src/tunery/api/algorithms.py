"""Searchers and schedulers by name, and what `auto` stands for."""

import copy
import dataclasses
import typing
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

import msgspec

from tunery.model.errors import InputError, under, unknown
from tunery.model.interfaces import Scheduler, Searcher
from tunery.model.options import Options
from tunery.model.spaces.parameters import Float
from tunery.model.spaces.plain import plain
from tunery.model.spaces.space import Space
from tunery.model.spec import Algorithm
from tunery.model.units import parse_duration
from tunery.schedulers.base import Comparing, Context

# Each is loaded when it is asked for, since some need numpy or scipy.
_SEARCHERS = {
    "random": "sampling.RandomSearch",
    "sobol": "sampling.SobolSearch",
    "grid": "grid.GridSearch",
    "bohb": "bohb.BohbSearch",
}
_SCHEDULERS = {
    "fifo": "fifo.Fifo",
    "asha": "asha.Asha",
    "hyperband": "hyperband.HyperBand",
    "bohb": "hyperband.Bohb",
    "median": "median.MedianRule",
    "pbt": "pbt.Pbt",
    "pb2": "pb2.Pb2",
    "replay": "replay.Replay",
}
_ON_THE_CLOCK = {
    "grace_period",
    "max_t",
    "min_time_slice",
    "perturbation_interval",
    "burn_in_period",
}
_DEFAULT_TRIALS = 100
POPULATIONS = {"pbt": 8, "pb2": 8, "replay": 1}


class SchedulerChoice:
    """The `scheduler` option, checked. It makes a new scheduler for each controller."""

    def __init__(self, options: Options, space: Space) -> None:
        self._context = Context(space, next(iter(options.objectives), None), options.max_steps)
        self._own: Scheduler | None = None
        self._arguments: dict[str, Any] = {}
        with under("scheduler"):
            if isinstance(options.scheduler, Algorithm):
                self.recorded = self._resolve(options.scheduler, options)
            else:
                self._own, kind = options.scheduler, type(options.scheduler)
                self.recorded = Algorithm(f"{kind.__module__}:{kind.__qualname__}")
            built = self.build(self.recorded)
        self.clock = str(getattr(built, "time_attr", "step"))
        self.caution = built.caution if isinstance(built, Comparing) else None

    def build(self, algorithm: Algorithm) -> Scheduler:
        """`algorithm` is `recorded`, or what `auto` meant when the sweep began."""
        if self._own is not None:
            try:
                return copy.deepcopy(self._own)
            except Exception as error:
                raise InputError(
                    f"each run takes a copy of it, which failed: {error}. Let it hold plain data."
                ) from None
        arguments = self._arguments if algorithm is self.recorded else algorithm.arguments
        built: Scheduler = _scheduler_class(algorithm.name)(context=self._context, **arguments)
        return built

    def _resolve(self, asked: Algorithm, options: Options) -> Algorithm:
        """With all of its arguments, so that a sweep keeps them if a default changes."""
        _check(asked, "scheduler", _SCHEDULERS, arguments=_arguments_of(asked.name))
        name = asked.name
        if name == "auto":
            stops_early = options.max_steps and options.objectives and options.search.name != "grid"
            name = "asha" if stops_early else "fifo"
        types = _arguments_of(name)
        given = _with_durations_read(asked.arguments)
        self._arguments = {key: _convert(key, value, types[key]) for key, value in given.items()}
        built = _scheduler_class(name)(context=self._context, **self._arguments)
        arguments = {key: plain(getattr(built, key), _stand_in) for key in types}
        return Algorithm(name, arguments, automatic=asked.name == "auto")


def resolve_search(options: Options, scheduler: Algorithm) -> Algorithm:
    with under("search"):
        _check(options.search, "search", _SEARCHERS, arguments=())
        if options.search.name == "bohb" and not options.objectives:
            raise InputError("bohb learns from a metric. Set `minimize` or `maximize`.")
        if options.search.name == "bohb" and scheduler.name in POPULATIONS:
            raise InputError(f"{scheduler.name} does its own search. Use sobol, random or grid.")
    if options.search.name != "auto":
        return options.search
    return Algorithm("bohb" if scheduler.name == "bohb" else "sobol", automatic=True)


def default_trials(options: Options, search: Algorithm, scheduler: Algorithm) -> int | None:
    if search.name == "grid" and scheduler.name != "replay":
        return None
    return POPULATIONS.get(scheduler.name, None if options.timeout else _DEFAULT_TRIALS)


def build_searcher(search: Algorithm, space: Space, seed: int) -> Searcher:
    make: Callable[[Space, int], Searcher] = _load("searchers", _SEARCHERS[search.name])
    return make(space, seed)


def with_mutated(space: Mapping[str, object], options: Options) -> Mapping[str, object]:
    """The space, with the parameters that only a population's arguments name."""
    if not isinstance(options.scheduler, Algorithm) or not isinstance(space, Mapping):
        return space
    arguments = options.scheduler.arguments
    if isinstance(bounds := arguments.get("hyperparam_bounds"), Mapping):
        with under("scheduler", "hyperparam_bounds"):
            return _merged(space, bounds, _as_range)
    mutations = arguments.get("hyperparam_mutations")
    return (
        _merged(space, mutations, lambda entry: entry) if isinstance(mutations, Mapping) else space
    )


def _merged(
    space: Mapping[str, object], extra: Mapping[str, object], convert: Callable[[object], object]
) -> dict[str, object]:
    merged = dict(space)
    for name, entry in extra.items():
        own = space.get(name, {})
        if isinstance(entry, Mapping) and isinstance(own, Mapping):
            merged[name] = _merged(own, entry, convert)
        elif name not in space and "." not in str(name) and not callable(entry):
            with under(name):
                merged[name] = convert(entry)
    return merged


def _as_range(bounds: object) -> Float:
    if not isinstance(bounds, list | tuple) or len(bounds) != 2:
        raise InputError(f"must be [low, high], not {bounds!r}.")
    return Float(*bounds)


def check_executor(options: Options) -> None:
    with under("executor"):
        if options.executor.name != "local":
            raise InputError(unknown("executor", options.executor.name, ["local"]))
        _check(options.executor, "executor", ["local"], arguments=())


def _load(package: str, place: str) -> Any:
    module, name = place.split(".")
    return getattr(import_module(f"tunery.{package}.{module}"), name)


def _scheduler_class(name: str) -> Any:
    return _load("schedulers", _SCHEDULERS[name])


def _arguments_of(name: str) -> dict[str, Any]:
    if name not in _SCHEDULERS:
        return {}
    kind = _scheduler_class(name)
    types = typing.get_type_hints(kind, include_extras=True)
    return {f.name: types[f.name] for f in dataclasses.fields(kind) if f.name != "context"}


def _check(algorithm: Algorithm, kind: str, names: Iterable[str], arguments: Iterable[str]) -> None:
    if algorithm.name not in ("auto", *names):
        raise InputError(unknown(kind, algorithm.name, ("auto", *names)))
    for key in algorithm.arguments:
        if key not in arguments:
            raise InputError(unknown(f"{algorithm.name} argument", key, arguments), (key,))


def _with_durations_read(arguments: dict[str, Any]) -> dict[str, Any]:
    """On the `time` clock, an argument may be written as `10m`."""
    read = dict(arguments)
    if str(arguments.get("time_attr")).startswith("time"):
        for key in _ON_THE_CLOCK.intersection(arguments):
            if isinstance(arguments[key], str):
                with under(key):
                    read[key] = parse_duration(arguments[key])
    return read


def _convert(key: str, value: object, kind: Any) -> object:
    if isinstance(value, float) and value.is_integer() and key in ("max_t", "reduction_factor"):
        value = int(value)
    try:
        return value if kind is Any else msgspec.convert(plain(value, _stand_in), kind)
    except (msgspec.ValidationError, InputError) as error:
        expected = str(error).partition(", got")[0].replace("`", "").removesuffix(".")
        raise InputError(f"{value!r} won't do. {expected}.", (key,)) from None


def _stand_in(value: object) -> str:
    """The record keeps only a function's name, or how a parameter was written."""
    return str(getattr(value, "__qualname__", type(value).__name__) if callable(value) else value)
