"""The `Space` class, which maps points of the unit cube to configs and back.

Searchers choose points, and the space turns them into configs. It also completes a partial config,
such as one in `initial`, and repairs one that a scheduler has changed.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import NamedTuple

from tunery.model.choices import literal_of
from tunery.model.errors import InputError, Key, under, unknown
from tunery.model.expression import Inactive, Values, look_up
from tunery.model.user_values import native, short_repr
from tunery.model.values import Config, Json, config_key, copied, flatten
from tunery.space.blocks import Block, Domain, Leaf, OneOf, Repeated
from tunery.space.compiler import Compiler, ListFiles
from tunery.space.domains import Categorical, Point, Scalar
from tunery.space.notation import describe_space, parse_space
from tunery.space.parameters import Group, as_group, split_group

_MOST_TRIES = 2_000
# From the middle outwards, so that a parameter picked to meet a condition is seldom extreme.
_SHARES = (*(odd / 2**n for n in range(1, 6) for odd in range(1, 2**n, 2)), 0.0, 1 - 2**-53)

_MISSING = object()  # None is a value like any other.


def _no_files(pattern: str) -> Sequence[str]:
    raise InputError(f"the files of {pattern!r} can't be listed here. Give them as a choice.")


class Space:
    """A checked and compiled search space. `list_files` returns the paths that a glob matches.

    Attributes:
        paths: The keys that lead to each parameter in a config, in the order written.
        names: The same paths, as dotted names.
        groups: The dotted names of the groups.
        dimensions: The number of coordinates of a point.
        coordinates: The domain of each coordinate.
        categories: For each coordinate, the number of choices if they have no order, or else 0.
        finite: True if every parameter has finitely many values.
        objects: The values that JSON can't hold, by the keys that `revive` looks for.
        block: The compiled parameters.
        constraints: The compiled constraints.
    """

    def __init__(
        self,
        mapping: Mapping[str, object],
        constraints: Sequence[str] = (),
        list_files: ListFiles = _no_files,
    ) -> None:
        with under("space"):
            self._written = _top_level(mapping)
        self._constraints = constraints
        self._files: dict[str, Sequence[str]] = {}
        compiler = Compiler(lambda glob: self._files.setdefault(glob, list_files(glob)))
        self.block = compiler.space(self._written)
        self.constraints = tuple(
            compiler.constraint(text, ("constraints", index))
            for index, text in enumerate(_listed(constraints))
        )
        self.paths = tuple(leaf.path for leaf in self.block.leaves)
        self.names = tuple(leaf.name for leaf in self.block.leaves)
        self.groups = tuple(compiler.groups)
        self.dimensions = self.block.dimensions
        self.coordinates = tuple(coordinates(self.block))
        self.categories = tuple(domain.categories for domain in self.coordinates)
        self.finite = self.block.finite
        self.objects = compiler.objects.by_key

    @property
    def literals(self) -> dict[str, str]:
        """Return the choices that a reader can rebuild without the user's code, as Python text."""
        texts = {key: literal_of(value) for key, value in self.objects.items() if "=" in key}
        return {key: text for key, text in texts.items() if text}

    def extended(self, entries: Mapping[str, Json]) -> "Space":
        """Return this space with more parameters, which are in the notation of a sweep file."""
        return Space(
            self._written | parse_space(entries), self._constraints, self._files.__getitem__
        )

    def decode(self, point: Point) -> Config:
        """Return the config at a point with coordinates in [0, 1). It may break a constraint."""
        return self.block.decode(point, 0, {})

    def encode(self, config: Config) -> list[float | None]:
        """Return a config's point. A coordinate is None if inactive, unused or out of range."""
        return encode(self.block, config, {})

    def allows(self, config: Config) -> bool:
        """Return True if every constraint holds. One that names an inactive parameter does."""
        return not self.constraints or all(
            constraint.holds(config) for constraint in self.constraints
        )

    def complete(self, partial: Mapping[str, object], point: Point) -> Config:
        """Return a config with the values in `partial`, and with the rest drawn from `point`.

        `partial` may be nested or have dotted names. If one of its values is active only under a
        condition, the missing parameters are picked so as to meet that. Constraints aren't checked.

        Raise `InputError`, with a key within `partial`, for a value that the space doesn't have.
        """
        config: Config = complete(self.block, partial, point, 0, {})
        return config

    def reconcile(self, values: Mapping[str, Json], point: Point) -> Config:
        """Return a config that keeps the active ones of the dotted `values`, unchecked.

        Whatever else is active is drawn from `point`, and a list is cut or filled to its length.
        Names that the space lacks are dropped. Constraints aren't checked.
        """
        return reconcile_block(self.block, values, point, 0, {})

    def describe(self) -> dict[str, Json]:
        """Return the space in the notation of a sweep file."""
        return describe_space(self._written)


def _top_level(mapping: object) -> Group:
    if not isinstance(mapping, Mapping):
        raise InputError(f"must be a mapping of names to parameters, not {short_repr(mapping)}.")
    if split_group(mapping)[1] is not None:
        raise InputError(
            "a whole space can't have a condition. Move `when` into the parameter that it is for, "
            "or use `constraints`. For a constant of that name write Value(...), or {value: ...}.",
            ("when",),
        )
    return as_group(mapping)


def _listed(constraints: object) -> Sequence[str]:
    if isinstance(constraints, str):
        return [constraints]
    if not isinstance(constraints, Sequence):
        raise InputError(
            f"must be a list of expressions, such as ['a < b'], not {short_repr(constraints)}.",
            ("constraints",),
        )
    return constraints


def complete(domain: Domain, given: object, point: Point, offset: int, values: Values) -> Json:
    """Return `given` as a value of `domain`, with whatever it leaves out drawn from `point`."""
    if isinstance(domain, Scalar):
        return domain.accept(given)
    if isinstance(domain, Block):
        return _Completion(domain, given, point, offset, values).config()
    items, length = native(given), domain.length(values)
    if not isinstance(items, list | tuple) or len(items) != length:
        reason = f", since {domain.times.name} is {length}" if domain.times else ""
        raise InputError(f"must be a list of length {length}{reason}, not {short_repr(items)}.")
    completed = []
    for index, item in enumerate(items):
        with under(index):
            start = offset + index * domain.item.dimensions
            completed.append(complete(domain.item, item, point, start, values))
    return completed


class _Given(NamedTuple):
    """A value that the user gave, and its key in the user's input."""

    value: object
    key: Key


class _Conflict(NamedTuple):
    """A given value that conflicts with those before it, and its index in the block's order."""

    order: int
    error: InputError


class _Completion:
    """Completes one block. Where a given value needs it, a parameter is picked instead of drawn."""

    def __init__(
        self, block: Block, given: object, point: Point, offset: int, outer: Values
    ) -> None:
        if not isinstance(given, Mapping):
            raise InputError(f"must be a mapping of names to values, not {short_repr(given)}.")
        self._block, self._point, self._at, self._outer = block, point, offset, outer
        self._leaves = {".".join(leaf.path): leaf for leaf in block.leaves}
        self._given: dict[str, _Given] = {}
        self._read(given, ())

    def config(self) -> Config:
        picks: dict[str, Json] = {}
        outcome = self._fill(picks)
        while isinstance(outcome, _Conflict):
            picks, outcome = self._resolve_conflict(outcome, picks)
        return outcome

    def _read(self, given: Mapping[object, object], above: tuple[str, ...]) -> None:
        """Check the given values, which may be nested or dotted, and store them by leaf."""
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
                raise InputError(
                    f"a group takes a mapping of values, not {short_repr(value)}.", key
                )

    def _fill(self, picks: Values) -> Config | _Conflict:
        """Build the config from given values, `picks` and draws. Return any conflict instead."""
        values = dict(self._outer)
        for index, leaf in enumerate(self._block.order):
            offset = self._at + self._block.offsets[leaf.name]
            if given := self._given.get(leaf.name):
                try:
                    with under(*given.key):
                        self._require_active(leaf, values)
                        values[leaf.name] = complete(
                            leaf.domain, given.value, self._point, offset, values
                        )
                except InputError as error:
                    return _Conflict(index, error)
            elif leaf.is_active(values):
                drawn = leaf.domain.decode(self._point, offset, values)
                values[leaf.name] = picks.get(leaf.name, drawn)
        return self._block.nest(values)

    def _require_active(self, leaf: Leaf, values: Values) -> None:
        for condition in leaf.conditions:
            if not condition.holds(values):
                raise InputError(
                    f"is active only when {condition}. Leave it out, or give "
                    f"{' and '.join(sorted(condition.needs))} so as to make it active."
                )

    def _resolve_conflict(
        self, conflict: _Conflict, picks: Values
    ) -> tuple[dict[str, Json], Config | _Conflict]:
        """Pick values for the parameters that a conflict depends on, until it is resolved.

        Return the new picks, and the config or the next conflict.
        """
        lineage = self._block.lineage([self._block.order[conflict.order].name])
        candidates = {
            leaf.name: self._candidates(leaf.name, leaf.domain, lineage)
            for leaf in lineage
            if leaf.name not in self._given and isinstance(leaf.domain, Scalar)
        }
        errors = []
        for values in islice(product(*candidates.values()), _MOST_TRIES):
            tried = {**picks, **dict(zip(candidates, values, strict=True))}
            outcome = self._fill(tried)
            if not isinstance(outcome, _Conflict) or outcome.order > conflict.order:
                return tried, outcome
            if outcome.order == conflict.order:
                errors.append(outcome.error)
        # The first try was the likeliest to fit, so its error says best what is wrong.
        raise errors[0] if errors else conflict.error

    def _candidates(self, name: str, domain: Scalar, lineage: list[Leaf]) -> list[Json]:
        """Return the values worth trying: those that are asked for, or else a spread of all."""
        found = []
        for value in self._asked_for(name, lineage):
            with suppress(InputError):
                found.append(domain.accept(value))
        if not found and isinstance(domain, Categorical):
            found = [domain.accept(value) for value in domain.values[:_MOST_TRIES]]
        found = found or [domain.quantile(share) for share in _SHARES]
        return list({config_key(value): value for value in found}.values())

    def _asked_for(self, name: str, lineage: list[Leaf]) -> Iterator[Json]:
        """Yield the values of `name` that the conditions or list lengths in `lineage` call for."""
        for leaf in lineage:
            for condition in leaf.conditions:
                if isinstance(condition, OneOf) and condition.other.name == name:
                    yield from condition.options
            domain, given = leaf.domain, self._given.get(leaf.name)
            if given and isinstance(domain, Repeated) and domain.times == (name, name):
                items = native(given.value)
                yield len(items) if isinstance(items, list | tuple) else None


def coordinates(domain: Domain) -> list[Scalar]:
    """Return the scalar domain of each coordinate, in order."""
    if isinstance(domain, Block):
        return [scalar for leaf in domain.leaves for scalar in coordinates(leaf.domain)]
    if isinstance(domain, Repeated):
        return coordinates(domain.item) * domain.longest
    return [domain] * domain.dimensions


def encode(domain: Domain, value: Json, outer: Values) -> list[float | None]:
    """Return the coordinates of `value`, with None for those that it says nothing about."""
    if isinstance(domain, Block):
        return _encode_block(domain, value if isinstance(value, dict) else {}, outer)
    if isinstance(domain, Repeated):
        items = value[: domain.longest] if isinstance(value, list) else []
        used = [share for item in items for share in encode(domain.item, item, outer)]
        return used + [None] * (domain.dimensions - len(used))
    return [domain.share(value)] * domain.dimensions


def _encode_block(block: Block, config: Config, outer: Values) -> list[float | None]:
    given = flatten(config, (leaf.path for leaf in block.leaves))
    known = dict(outer)
    point: list[float | None] = [None] * block.dimensions
    for leaf in block.order:
        if (name := ".".join(leaf.path)) in given and _is_active(leaf, known):
            known[leaf.name] = given[name]
            offset = block.offsets[leaf.name]
            point[offset : offset + leaf.domain.dimensions] = encode(
                leaf.domain, given[name], known
            )
    return point


def _is_active(leaf: Leaf, known: Values) -> bool:
    try:
        return leaf.is_active(known)
    except InputError:  # An edited condition may fail on a value from before the edit.
        return False


def reconcile_block(
    block: Block, given: Values, point: Point, offset: int, outer: Values
) -> Config:
    """Return the block's config. Active leaves are as given, unchecked, or else drawn."""
    known = dict(outer)
    for leaf in block.order:
        if leaf.is_active(known):
            try:
                value = look_up(given, ".".join(leaf.path))
            except Inactive:
                value = _MISSING
            start = offset + block.offsets[leaf.name]
            known[leaf.name] = _reconcile(leaf.domain, value, point, start, known)
    return block.nest(known)


def _reconcile(domain: Domain, given: Json, point: Point, offset: int, known: Values) -> Json:
    if isinstance(domain, Block):
        return reconcile_block(
            domain, given if isinstance(given, dict) else {}, point, offset, known
        )
    if isinstance(domain, Repeated):
        return _reconcile_list(
            domain, given if isinstance(given, list) else [], point, offset, known
        )
    return domain.decode(point, offset, known) if given is _MISSING else copied(given)


def _reconcile_list(
    domain: Repeated, given: list[Json], point: Point, offset: int, known: Values
) -> list[Json]:
    length, width = domain.length(known), domain.item.dimensions
    # An unchecked length can exceed the list's coordinates. The items past them get medians.
    padded = [
        *point[offset : offset + domain.dimensions],
        *[0.5] * width * (length - domain.longest),
    ]
    items = given + [_MISSING] * (length - len(given))
    return [
        _reconcile(domain.item, items[index], padded, index * width, known)
        for index in range(length)
    ]
