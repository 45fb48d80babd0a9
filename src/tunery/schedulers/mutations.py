"""Which parameters a population may change, and within what."""

from collections.abc import Callable, Iterator, Mapping
from random import Random
from typing import Any

from tunery.model.configs import flatten
from tunery.model.errors import InputError, unknown
from tunery.model.functions import accepts
from tunery.model.values import Config, Json
from tunery.space.blocks import Leaf
from tunery.space.domains import Constant, Point, Scalar
from tunery.space.region import Region
from tunery.space.space import Space

Mutation = Scalar | Callable[[], Json]

_TRIES = 50


def read_mutations(given: object, space: Space) -> dict[str, Mutation]:
    """From a list of names in the space, or a mapping of names to parameters or functions."""
    if isinstance(given, str):
        given = [given]
    if isinstance(given, list | tuple):
        return {str(name): domain_of(str(name), space) for name in given}
    if not isinstance(given, Mapping):
        raise InputError(f"must be a list of parameters' names, or a mapping, not {given!r}.")
    entries = dict(dotted(given))
    try:
        own = Space({name: entry for name, entry in entries.items() if not callable(entry)})
    except InputError as error:
        error.key = error.key[1:]
        raise
    space.objects.update(own.objects)
    mutations: dict[str, Mutation] = {name: domain_of(name, own) for name in own.names}
    for name, entry in entries.items():
        if callable(entry) and not accepts(entry):
            raise InputError("must be a function with no arguments, which draws a value.", (name,))
    mutations |= {name: entry for name, entry in entries.items() if callable(entry)}
    for name in mutations:
        if name not in space.names:
            cause = unknown("parameter", name, space.names)
            raise InputError(f"{cause} If it is new, add it to the space.")
    return mutations


def leaf_of(name: str, space: Space) -> Leaf:
    if name not in space.names:
        raise InputError(unknown("parameter", name, space.names))
    return space.block.leaves[space.names.index(name)]


def domain_of(name: str, space: Space) -> Scalar:
    domain = leaf_of(name, space).domain
    if not isinstance(domain, Scalar) or isinstance(domain, Constant):
        raise InputError(f"{name!r} is no range or choice, so it has nothing to change to.")
    return domain


def dotted(entries: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, entry in entries.items():
        if isinstance(entry, Mapping):
            yield from dotted(entry, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", entry


def vary(
    config: Config, space: Space, rng: Random, change: Callable[[dict[str, Json]], dict[str, Json]]
) -> Config:
    """The config with `change`'s dotted values, or as it was if none meet the constraints."""
    values = flatten(config, space.paths)
    for _ in range(_TRIES):
        point = [rng.random() for _ in range(space.dimensions)]
        changed = change(values)
        if space.allows(varied := space.reconcile(values | changed, point)):
            return varied

    # Chance never meets an equality, so move the changed parameters until the constraints hold.
    def config_at(point: Point) -> Config:
        drawn = flatten(space.decode(point), space.paths)
        moved = {name: drawn[name] for name in changed if name in drawn}
        return space.reconcile(values | moved, point)

    start = [rng.random() if share is None else share for share in space.encode(varied)]
    found = Region(space, config_at).repair(start, rng)
    return config_at(found) if found and space.allows(config_at(found)) else config
