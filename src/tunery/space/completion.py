"""Checks the values that a user gives for some parameters, and draws the rest."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import NamedTuple

from tunery.model.configs import config_key
from tunery.model.errors import InputError, Key, under, unknown
from tunery.model.values import Config, Json
from tunery.space.blocks import Block, Domain, Leaf, Repeated
from tunery.space.conditions import OneOf
from tunery.space.domains import Options, Point, Scalar
from tunery.space.expression import Values
from tunery.space.plain import brief, native

_MOST_TRIES = 2_000
# From the middle outwards, so that a parameter picked to meet a condition is seldom extreme.
_SHARES = (*(odd / 2**n for n in range(1, 6) for odd in range(1, 2**n, 2)), 0.0, 1 - 2**-53)


def complete(domain: Domain, given: object, point: Point, at: int, values: Values) -> Json:
    """`given` as a value of `domain`, with whatever it leaves out drawn from `point`."""
    if isinstance(domain, Scalar):
        return domain.accept(given)
    if isinstance(domain, Block):
        return _Completion(domain, given, point, at, values).config()
    items, length = native(given), domain.length(values)
    if not isinstance(items, list | tuple) or len(items) != length:
        reason = f", since {domain.times.name} is {length}" if domain.times else ""
        raise InputError(f"must be a list of length {length}{reason}, not {brief(items)}.")
    completed = []
    for place, item in enumerate(items):
        with under(place):
            start = at + place * domain.item.dimensions
            completed.append(complete(domain.item, item, point, start, values))
    return completed


class _Given(NamedTuple):
    value: object
    key: Key


class _Misfit(NamedTuple):
    """A given value that doesn't go with those before it, and its place in the block's order."""

    place: int
    error: InputError


class _Completion:
    """Completes one block. Where a given value needs it, a parameter is picked instead of drawn."""

    def __init__(self, block: Block, given: object, point: Point, at: int, outer: Values) -> None:
        if not isinstance(given, Mapping):
            raise InputError(f"must be a mapping of names to values, not {brief(given)}.")
        self._block, self._point, self._at, self._outer = block, point, at, outer
        self._leaves = {".".join(leaf.path): leaf for leaf in block.leaves}
        self._given: dict[str, _Given] = {}
        self._read(given, ())

    def config(self) -> Config:
        picks: dict[str, Json] = {}
        outcome = self._fill(picks)
        while isinstance(outcome, _Misfit):
            picks, outcome = self._get_past(outcome, picks)
        return outcome

    def _read(self, given: Mapping[object, object], above: tuple[str, ...]) -> None:
        for part, value in given.items():
            key = (*above, str(part))
            name = ".".join(key)
            if leaf := self._leaves.get(name):
                if leaf.name in self._given:
                    raise InputError(f"{name} is given twice. Remove one.", key)
                with under(*key):
                    checked = (
                        leaf.domain.accept(value) if isinstance(leaf.domain, Scalar) else value
                    )
                self._given[leaf.name] = _Given(checked, key)
            elif not any(known.startswith(f"{name}.") for known in self._leaves):
                raise InputError(unknown("parameter", name, self._leaves), key)
            elif isinstance(value, Mapping):
                self._read(value, key)
            else:
                raise InputError(f"a group takes a mapping of values, not {brief(value)}.", key)

    def _fill(self, picks: Values) -> Config | _Misfit:
        values = dict(self._outer)
        for place, leaf in enumerate(self._block.order):
            at = self._at + self._block.offsets[leaf.name]
            if given := self._given.get(leaf.name):
                try:
                    with under(*given.key):
                        self._require_active(leaf, values)
                        values[leaf.name] = complete(
                            leaf.domain, given.value, self._point, at, values
                        )
                except InputError as error:
                    return _Misfit(place, error)
            elif leaf.is_active(values):
                drawn = leaf.domain.decode(self._point, at, values)
                values[leaf.name] = picks.get(leaf.name, drawn)
        return self._block.nest(values)

    def _require_active(self, leaf: Leaf, values: Values) -> None:
        for condition in leaf.conditions:
            if not condition.holds(values):
                raise InputError(
                    f"is active only when {condition}. Leave it out, or give "
                    f"{' and '.join(sorted(condition.needs))} so as to make it active."
                )

    def _get_past(self, misfit: _Misfit, picks: Values) -> tuple[dict[str, Json], Config | _Misfit]:
        """Picks values for the parameters that a misfit depends on, until it fits."""
        lineage = self._block.lineage([self._block.order[misfit.place].name])
        candidates = {
            leaf.name: self._candidates(leaf.name, leaf.domain, lineage)
            for leaf in lineage
            if leaf.name not in self._given and isinstance(leaf.domain, Scalar)
        }
        errors = []
        for values in islice(product(*candidates.values()), _MOST_TRIES):
            tried = {**picks, **dict(zip(candidates, values, strict=True))}
            outcome = self._fill(tried)
            if not isinstance(outcome, _Misfit) or outcome.place > misfit.place:
                return tried, outcome
            if outcome.place == misfit.place:
                errors.append(outcome.error)
        # The first try was the likeliest to fit, so its error says best what is wrong.
        raise errors[0] if errors else misfit.error

    def _candidates(self, name: str, domain: Scalar, lineage: list[Leaf]) -> list[Json]:
        """Values worth trying: those that are asked for, or else a spread of all."""
        found = []
        for value in self._asked_for(name, lineage):
            with suppress(InputError):
                found.append(domain.accept(value))
        if not found and isinstance(domain, Options):
            found = [domain.accept(value) for value in domain.values[:_MOST_TRIES]]
        found = found or [domain.quantile(share) for share in _SHARES]
        return list({config_key(value): value for value in found}.values())

    def _asked_for(self, name: str, lineage: list[Leaf]) -> Iterator[Json]:
        for leaf in lineage:
            for condition in leaf.conditions:
                if isinstance(condition, OneOf) and condition.other.name == name:
                    yield from condition.options
            domain, given = leaf.domain, self._given.get(leaf.name)
            if given and isinstance(domain, Repeated) and domain.times == (name, name):
                items = native(given.value)
                yield len(items) if isinstance(items, list | tuple) else None
