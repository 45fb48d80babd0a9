"""Searchers and schedulers by name, and what `auto` stands for."""

import dataclasses
import typing
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from tunery.model.errors import InputError, under, unknown
from tunery.model.interfaces import Scheduler, Searcher
from tunery.model.options import Options
from tunery.model.spaces.space import Space
from tunery.model.spec import Algorithm
from tunery.schedulers.asha import Asha
from tunery.schedulers.fifo import Fifo
from tunery.searchers.grid import GridSearch
from tunery.searchers.sampling import RandomSearch, SobolSearch

_SEARCHERS: dict[str, Callable[[Space, int], Searcher]] = {
    "random": RandomSearch,
    "sobol": SobolSearch,
    "grid": GridSearch,
}
_SCHEDULERS: dict[str, Any] = {"fifo": Fifo, "asha": Asha}


def resolve_search(options: Options) -> Algorithm:
    with under("search"):
        _check(options.search, "search", _SEARCHERS, arguments=())
    return Algorithm("sobol", automatic=True) if options.search.name == "auto" else options.search


def resolve_scheduler(options: Options) -> Algorithm:
    """With all of its arguments, so that a sweep keeps them if a default changes."""
    name, given = options.scheduler.name, options.scheduler.arguments
    types = typing.get_type_hints(_SCHEDULERS.get(name, Fifo), include_extras=True)
    with under("scheduler"):
        _check(options.scheduler, "scheduler", _SCHEDULERS, arguments=types)
        checked = {key: _convert(key, value, types[key]) for key, value in given.items()}
    if is_automatic := name == "auto":
        stops_early = options.max_steps and options.objectives and options.search.name != "grid"
        name = "asha" if stops_early else "fifo"
    return Algorithm(name, dataclasses.asdict(_SCHEDULERS[name](**checked)), is_automatic)


def build_searcher(search: Algorithm, space: Space, seed: int) -> Searcher:
    return _SEARCHERS[search.name](space, seed)


def build_scheduler(scheduler: Algorithm) -> Scheduler:
    built: Scheduler = _SCHEDULERS[scheduler.name](**scheduler.arguments)
    return built


def check_executor(options: Options) -> None:
    if options.executor.name != "local":
        raise InputError(unknown("executor", options.executor.name, ["local"]), ("executor",))
    with under("executor"):
        _check(options.executor, "executor", ["local"], arguments=())


def _check(algorithm: Algorithm, kind: str, names: Iterable[str], arguments: Iterable[str]) -> None:
    if algorithm.name not in ("auto", *names):
        raise InputError(unknown(kind, algorithm.name, ("auto", *names)))
    for key in algorithm.arguments:
        if key not in arguments:
            raise InputError(unknown(f"{algorithm.name} argument", key, arguments), (key,))


def _convert(key: str, value: object, kind: Any) -> object:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        expected = str(error).partition(", got")[0].replace("`", "")
        raise InputError(f"{value!r} won't do. {expected}.", (key,)) from None
