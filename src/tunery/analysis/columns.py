"""Recorded configs as columns of numbers, from the space's notation alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tunery.model.configs import config_key
from tunery.model.values import Config, Json
from tunery.space.domains import Bell, Interval, Lattice, Options
from tunery.space.notation import parse_space
from tunery.space.parameters import Choice, Files, Float, Int, Normal, Repeat, split_group
from tunery.space.shaped import Rounded, Skewed, shaped

_MOST_ITEMS = 16
_ABSENT = object()


class Column(NamedTuple):
    parameter: str
    shares: list[float]
    """Where each value is among the parameter's draws, from 0 to 1. NaN where there is none.

    One that an edit has left outside the space is below 0 or above 1.
    """
    is_ordered: bool


def columns_of(space: Mapping[str, Json], configs: Sequence[Config]) -> Iterator[Column]:
    """A constant has no column, and a list has one for each of its places."""
    for name, entry in parse_space(space).items():
        yield from _columns(entry, name, _members(configs, name))


def _columns(entry: object, name: str, values: list[Json], named: bool = True) -> Iterator[Column]:
    """Inside a list, the members of a group have no names of their own."""
    match entry:
        case dict():
            for key, member in split_group(entry)[0].items():
                inner = f"{name}.{key}" if named else name
                yield from _columns(member, inner, _members(values, key), named)
        case Repeat():
            lists = [value if isinstance(value, list) else [] for value in values]
            for place in range(min(max(map(len, lists)), _MOST_ITEMS)):
                items = [each[place] if place < len(each) else _ABSENT for each in lists]
                yield from _columns(entry.parameter, name, items, named=False)
        case Float(step=None) | Normal():
            yield Column(name, _numbers(shaped(entry), values), True)
        case Float() | Int():
            yield Column(name, _numbers(Lattice(entry), values), True)
        case Choice() if len(choices := list(entry.values)) > 1:
            options = Options(choices, entry.weights, entry.ordered)
            yield Column(name, _choices(options, values), entry.ordered)
        case Files():
            # The glob may match other files by now, or none.
            used = sorted({value for value in values if isinstance(value, str)})
            yield Column(name, _choices(Options(used), values), False)


def _members(groups: Sequence[Json], key: str) -> list[Json]:
    return [group.get(key, _ABSENT) if isinstance(group, dict) else _ABSENT for group in groups]


def _numbers(
    domain: Interval | Lattice | Bell | Skewed | Rounded, values: list[Json]
) -> list[float]:
    numbers = sorted({value for value in values if type(value) in (int, float)})
    middle, shares, last = domain.quantile(0.5), {}, 0.0
    low, high = (0.0, math.inf) if isinstance(domain, Bell) else (domain.low, domain.high)
    for rank, number in enumerate(numbers):
        if (share := domain.share(number)) is not None:
            last = share
        elif low < number < high:
            share = last  # It is between two of today's steps.
        else:
            share = rank / len(numbers) + (1.001 if number > middle else -1)
        shares[number] = share
    return [shares[value] if type(value) in (int, float) else math.nan for value in values]


def _choices(options: Options, values: list[Json]) -> list[float]:
    shares = {config_key(value): options.share_at(at) for at, value in enumerate(options.values)}
    shares[_ABSENT] = math.nan
    return [shares.setdefault(config_key(value), 1 + len(shares) / 1000) for value in values]
