"""Defines Ray Tune's search spaces, and draws configs from them as Ray does.

A space is a nested structure of dicts, lists and tuples. A `Domain` in it is a parameter, and
everything else is a constant. Draws use numpy's global generator unless they are given another, so
a program's `np.random.seed` has the same effect as under Ray.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from tunery.model.user_values import accepts
from tunery.tune._refusals import UsageError, not_supported

__all__ = [
    "Categorical",
    "Domain",
    "Float",
    "Function",
    "Integer",
    "choice",
    "grid_search",
    "lograndint",
    "loguniform",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "sample_from",
    "uniform",
]

KeyPath = tuple[Any, ...]
"""The keys and indices that lead to a value in a config."""


class Domain:
    """The values that one parameter can take."""

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        """Draw one value, or a list of `size` values."""
        rng = generator_of(random_state)
        values = [self._draw(config, rng) for _ in range(size)]
        return values[0] if size == 1 else values

    def _draw(self, config: Any, rng: Any) -> Any:
        raise NotImplementedError


@dataclass(eq=False)
class Float(Domain):
    """A range of real numbers, which are rounded to multiples of `q` if that is given."""

    lower: float
    upper: float
    log: bool = False
    q: float | None = None

    def __post_init__(self) -> None:
        _check_range(self.lower, self.upper, self.log)
        for bound in (self.lower, self.upper):
            if self.q and not math.isclose(bound / self.q, round(bound / self.q)):
                raise UsageError(f"the bound {bound} is not a multiple of q={self.q}. Change one.")

    def _draw(self, config: Any, rng: Any) -> float:
        return _rounded(_uniform(self.lower, self.upper, self.log, rng), self.q)


@dataclass(eq=False)
class Normal(Domain):
    """A normal distribution, whose draws are rounded to multiples of `q` if that is given."""

    mean: float
    sd: float
    q: float | None = None

    def __post_init__(self) -> None:
        if not self.sd > 0:
            raise UsageError(f"`sd` must be more than 0, not {self.sd}.")

    def _draw(self, config: Any, rng: Any) -> float:
        return _rounded(rng.normal(self.mean, self.sd), self.q)


@dataclass(eq=False)
class Integer(Domain):
    """The multiples of `q` in a range. If `q` is 1, the range leaves out `upper`."""

    lower: int
    upper: int
    log: bool = False
    q: int = 1

    def __post_init__(self) -> None:
        _check_range(self.lower, self.upper, self.log)
        if not self.multiples:
            raise UsageError(f"there is no number to draw from {self}. Widen the range.")

    @property
    def multiples(self) -> range:
        """The values, each divided by `q`."""
        return range(math.ceil(self.lower / self.q), int(self.upper // self.q) + (self.q != 1))

    def _draw(self, config: Any, rng: Any) -> int:
        start, stop = self.multiples.start, self.multiples.stop
        drawn = _uniform(start, stop, True, rng) if self.log else _integer(start, stop, rng)
        return int(max(start, int(drawn)) * self.q)


class Categorical(Domain):
    """A choice among values."""

    def __init__(self, categories: Iterable[Any]) -> None:
        self.categories = list(categories)
        if not self.categories:
            raise UsageError("a choice or a grid needs at least one value.")

    def _draw(self, config: Any, rng: Any) -> Any:
        return self.categories[_integer(0, len(self.categories), rng)]

    def __len__(self) -> int:
        return len(self.categories)

    def __getitem__(self, index: int) -> Any:
        return self.categories[index]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.categories!r})"


class Grid(Categorical):
    """Values that are all tried."""


@dataclass(eq=False)
class Function(Domain):
    """A value that a function computes, from the rest of the config or from nothing."""

    func: Callable[..., Any]

    def __post_init__(self) -> None:
        if not (accepts(self.func, {}) or accepts(self.func)):
            raise UsageError("`sample_from` needs a function of the config, or of nothing.")

    def _draw(self, config: Any, rng: Any) -> Any:
        return self.func(config) if accepts(self.func, config) else self.func()


def uniform(lower: float, upper: float) -> Float:
    """Draw a real number between the bounds."""
    return Float(lower, upper)


def quniform(lower: float, upper: float, q: float) -> Float:
    """Draw a real number between the bounds, and round it to a multiple of `q`."""
    return Float(lower, upper, q=q)


def loguniform(lower: float, upper: float, base: float = 10) -> Float:
    """Draw a real number on a log scale. Every `base` gives the same distribution."""
    return Float(lower, upper, log=True)


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> Float:
    """Draw a real number on a log scale, and round it to a multiple of `q`."""
    return Float(lower, upper, log=True, q=q)


def randn(mean: float = 0.0, sd: float = 1.0) -> Normal:
    """Draw from a normal distribution."""
    return Normal(mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Normal:
    """Draw from a normal distribution, and round to a multiple of `q`."""
    return Normal(mean, sd, q)


def randint(lower: int, upper: int) -> Integer:
    """Draw a whole number from `lower` up to, but not including, `upper`."""
    return Integer(lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Integer:
    """Draw a multiple of `q`. The range includes `upper`, unless `q` is 1."""
    return Integer(lower, upper, q=q)


def lograndint(lower: int, upper: int, base: float = 10) -> Integer:
    """Draw a whole number below `upper`, on a log scale."""
    return Integer(lower, upper, log=True)


def qlograndint(lower: int, upper: int, q: int, base: float = 10) -> Integer:
    """Draw a multiple of `q` on a log scale."""
    return Integer(lower, upper, log=True, q=q)


def choice(categories: Iterable[Any]) -> Categorical:
    """Draw one of the values."""
    return Categorical(categories)


def grid_search(values: Iterable[Any]) -> dict[str, Iterable[Any]]:
    """Try each of the values, in each of the `num_samples` samples."""
    return {"grid_search": values}


def sample_from(func: Callable[..., Any]) -> Function:
    """Compute a value. `func` may read the others as `config["name"]` or `spec.config.name`."""
    return Function(func)


def generator_of(random_state: Any) -> Any:
    """Return the generator for a seed or a generator. For None, return numpy's global one."""
    if random_state is None:
        return np.random
    return random_state if hasattr(random_state, "uniform") else np.random.default_rng(random_state)


def _check_range(lower: float, upper: float, log: bool) -> None:
    if not (math.isfinite(lower) and math.isfinite(upper)):
        raise UsageError(f"the bounds must be finite, not {lower} and {upper}.")
    if log and min(lower, upper) <= 0:
        raise UsageError(f"a log scale needs bounds above 0, not {lower} and {upper}.")


def _uniform(lower: float, upper: float, log: bool, rng: Any) -> float:
    if lower == upper:
        return float(lower)
    if log:
        return float(np.exp(_uniform(np.log(lower), np.log(upper), False, rng)))
    return float(lower + (upper - lower) * rng.random())  # The bounds may be in either order.


def _integer(start: int, stop: int, rng: Any) -> int:
    return int((rng.integers if isinstance(rng, np.random.Generator) else rng.randint)(start, stop))


def _rounded(value: float, q: float | None) -> float:
    return float(round(value / q) * q if q else value)


# Walking a space


def members(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return the keys or indices of a dict, list or tuple with their values. Others have none."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def domains_in(space: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Domain]]:
    """Yield each parameter of a space with its path, in the order written."""
    if isinstance(space, Domain):
        yield path, space
    for key, member in members(space):
        yield from domains_in(member, (*path, key))


def replaced(config: Any, path: KeyPath, value: Any) -> Any:
    """Return a config with `value` at `path`. Only the containers on that path are copied."""
    if not path:
        return value
    key, rest = path[0], path[1:]
    inner = replaced(config.get(key, {}) if isinstance(config, dict) else config[key], rest, value)
    if isinstance(config, tuple):
        items = (*config[:key], inner, *config[key + 1 :])
        return config._make(items) if hasattr(config, "_make") else items
    changed = copy.copy(config)
    changed[key] = inner
    return changed


def merged(base: Any, extra: Mapping[Any, Any]) -> Any:
    """Return `base` with the values of `extra`. Nested dicts are merged too."""
    for key, value in extra.items():
        are_dicts = isinstance(value, dict) and isinstance(base.get(key), dict)
        base = replaced(base, (key,), merged(base[key], value) if are_dicts else value)
    return base


def parsed(space: Any) -> Any:
    """Return a space in which each `grid_search` is a `Grid`. Constants stay the same objects."""
    if isinstance(space, dict) and space.keys() == {"grid_search"}:
        return Grid(map(parsed, space["grid_search"]))
    if isinstance(space, dict) and space.keys() == {"eval"} and isinstance(space["eval"], str):
        raise UsageError(not_supported('{"eval": ...} in a space', "Use `tune.sample_from`."))
    if isinstance(space, _Readable):
        space = dict(space)
    if isinstance(space, Categorical):
        return type(space)(map(parsed, space.categories))
    if type(space).__module__.startswith("ray.tune."):
        what = f"the real Ray's {type(space).__name__} in a space"
        raise UsageError(not_supported(what, "Make `import tunery.ray` the program's first line."))
    for key, member in members(space):
        if (new := parsed(member)) is not member:
            space = replaced(space, (key,), new)
    return space


# Drawing configs


def variants(space: Any, rng: Any, shares_draws: bool = False) -> Iterator[Any]:
    """Yield the configs of one sample: one for each cell of the grid.

    The other parameters are drawn for each cell, or with `shares_draws` once for all of them.
    """
    found = list(domains_in(space))
    if not found:
        yield space
        return
    grids = [(path, domain) for path, domain in found if isinstance(domain, Grid)]
    # The grid with the first name changes fastest.
    grids.sort(key=lambda pair: [(type(key).__name__, key) for key in pair[0]], reverse=True)
    if shares_draws and grids:
        space = _with_draws(space, rng, may_leave_some=True)
    for cell in product(*(grid.categories for _, grid in grids)):
        config = space
        for (path, _), value in zip(grids, cell, strict=True):
            config = replaced(config, path, value)
        # A value that was drawn may itself have parameters.
        yield from variants(_with_draws(config, rng), rng, shares_draws)


def _with_draws(space: Any, rng: Any, may_leave_some: bool = False) -> Any:
    """Draw all parameters but the grids. A function waits for the values that it reads."""
    while waiting := [pair for pair in domains_in(space) if not isinstance(pair[1], Grid)]:
        before = space
        for path, domain in waiting:
            try:
                value = domain.sample(_Readable(space, is_root=True), random_state=rng)
            except _NotDrawnYet:
                continue
            space = replaced(space, path, parsed(value) if isinstance(domain, Function) else value)
        if space is before:
            if may_leave_some or any(isinstance(domain, Grid) for _, domain in domains_in(space)):
                break
            names = " and ".join("/".join(map(str, path)) for path, _ in waiting)
            raise UsageError(f"the `sample_from` functions of {names} wait for each other.")
    return space


class _NotDrawnYet(BaseException):
    """A `sample_from` function has read a parameter that has no value yet."""


class _Readable(dict[Any, Any]):
    """A config as a `sample_from` function sees it. Its keys are attributes too."""

    def __init__(self, config: dict[Any, Any], is_root: bool = False) -> None:
        super().__init__(config)
        if is_root and "config" not in config:
            self.config = _Readable(config)

    def __getitem__(self, key: Any) -> Any:
        if key == "config" and "config" in vars(self):
            return self.config
        value = super().__getitem__(key)
        if isinstance(value, dict):
            return _Readable(value)
        if next(domains_in(value), None):
            raise _NotDrawnYet
        return value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self or key in vars(self) else default

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the config has no {name!r}")
        return self[name]
