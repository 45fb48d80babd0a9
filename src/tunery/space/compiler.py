"""Compiles a space as written into the blocks, leaves and conditions of `blocks.py`.

`Space` calls it. It resolves the names in conditions, and refuses unknown names and cycles.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tunery.model.choices import Objects, as_given, recorded, recorded_choices
from tunery.model.errors import InputError, Key, unknown
from tunery.model.expression import Expression
from tunery.model.user_values import native, short_repr
from tunery.model.values import Json
from tunery.space.blocks import (
    Block,
    Condition,
    Domain,
    Formula,
    Leaf,
    OneOf,
    Present,
    Reference,
    Repeated,
)
from tunery.space.domains import Categorical, Constant, Lattice, Scalar, shaped
from tunery.space.parameters import (
    Choice,
    Entry,
    Files,
    Float,
    Group,
    Int,
    Normal,
    Parameter,
    Repeat,
    Value,
    When,
    split_group,
)

ListFiles = Callable[[str], Sequence[str]]
"""Takes a glob, and returns the paths that it matches."""

_MAX_DRAWS = 100_000
# This marks the names inside a repeated group, so that nothing outside it can refer to them.
_ITEM = "[]."


class _Location(NamedTuple):
    """Where an entry is written. `scopes` are the prefixes to try on a name, innermost first."""

    name: str
    key: Key
    scopes: tuple[str, ...]

    def below(self, *key: str) -> "_Location":
        return self._replace(key=(*self.key, *key))


class _Declared(NamedTuple):
    """A leaf as written, with the conditions of its groups and its own, outermost first."""

    parameter: Parameter
    path: tuple[str, ...]
    location: _Location
    whens: tuple[tuple[When, _Location], ...]


class Compiler:
    """Compiles one space. A leaf is built when first needed, so it may name a later one."""

    def __init__(self, list_files: ListFiles) -> None:
        self.objects = Objects()
        self.groups: dict[str, None] = {}
        self._list_files = list_files
        self._declared: dict[str, _Declared] = {}
        self._built: dict[str, Leaf] = {}
        self._building: list[str] = []

    def space(self, group: Group) -> Block:
        return self._block(group, ("space",), ("",))

    def constraint(self, text: str, key: Key) -> Formula:
        """Compile a constraint. Call `space` first, so that its names can be resolved."""
        with _at(key):
            expression = Expression(text)
            if not expression.names:
                raise InputError(f"{text!r} names no parameter. Remove it, or the quotes in it.")
            return self._formula(expression, _Location("", key, ("",)), if_inactive=True)

    def _block(self, group: Group, key: Key, scopes: tuple[str, ...]) -> Block:
        names = list(self._declare(group, (), key, scopes, ()))
        return Block([self._leaf(name) for name in names])

    def _declare(
        self,
        members: Group,
        path: tuple[str, ...],
        key: Key,
        scopes: tuple[str, ...],
        whens: tuple[tuple[When, _Location], ...],
    ) -> Iterator[str]:
        """Register the parameters of a group and of its subgroups, and yield their names."""
        for part, entry in members.items():
            location = _Location(scopes[0] + part, (*key, part), scopes)
            is_leaf = isinstance(entry, Parameter)
            if location.name in self._declared or (is_leaf and location.name in self.groups):
                raise InputError(
                    f"two entries are called {location.name!r}. Rename one.", location.key
                )
            inner, when = ({}, entry.when) if is_leaf else split_group(entry)
            all_whens = whens if when is None else (*whens, (when, location.below("when")))
            if is_leaf:
                self._declared[location.name] = _Declared(entry, (*path, part), location, all_whens)
                yield location.name
            else:
                if not any(scope.endswith(_ITEM) for scope in scopes):
                    self.groups[location.name] = None
                inner_scopes = (f"{location.name}.", *scopes)
                yield from self._declare(
                    inner, (*path, part), location.key, inner_scopes, all_whens
                )

    def _leaf(self, name: str) -> Leaf:
        """Return the named leaf, and build it first if need be."""
        if name in self._building:
            cycle = " -> ".join([*self._building[self._building.index(name) :], name])
            raise InputError(f"{name} depends on itself: {cycle}. Remove one of these links.")
        if name not in self._built:
            self._building.append(name)
            parameter, path, location, whens = self._declared[name]
            conditions = [condition for when in whens for condition in self._conditions(*when)]
            domain = inner = self._domain(parameter, location)
            while isinstance(inner, Repeated):
                conditions += [Present(inner.times)] if inner.times else []
                inner = inner.item
            self._built[name] = Leaf(name, path, location.key, domain, conditions)
            self._building.pop()
        return self._built[name]

    def _domain(self, entry: Entry, location: _Location) -> Domain:
        with _at(location.key):
            name = location.name.replace(_ITEM, ".")
            match entry:
                case Float() | Int() if entry.low == entry.high:
                    return Constant(entry.low)
                case Float(step=None) | Normal():
                    return shaped(entry)
                case Float() | Int():
                    return Lattice(entry)
                case Choice():
                    values = self.objects.record(name, given := list(entry.values))
                    return Categorical(values, entry.weights, entry.ordered, given)
                case Value():
                    return Constant(*self.objects.record(name, [entry.value]))
                case Files():
                    return Categorical(self._files(str(entry.pattern), entry.match))
                case Repeat():
                    return self._repeated(entry, location)
                case dict():
                    return self._block(
                        entry, location.key, (location.name + _ITEM, *location.scopes)
                    )
            raise InputError(f"{entry} is not a parameter. Use Float, Int, Choice or the like.")

    def _files(self, pattern: str, match: str | None) -> list[str]:
        found = sorted(set(self._list_files(pattern)))
        if not found:
            raise InputError(f"no file matches {pattern!r}. Check the pattern and its folder.")
        if match is not None and not any(re.fullmatch(match, path) for path in found):
            raise InputError(
                f"{match!r} fits none of the files that {pattern!r} matches, such as "
                f"{found[0]!r}. It must fit the whole path, so try starting it with '.*'."
            )
        return [path for path in found if match is None or re.fullmatch(match, path)]

    def _repeated(self, repeat: Repeat, location: _Location) -> Repeated:
        item = self._domain(repeat.parameter, location.below("repeat"))
        with _at((*location.key, "times")):
            if isinstance(repeat.times, str):
                times, lengths = self._resolve(repeat.times, location)
                repeated = Repeated(item, _longest(repeat.times, lengths), times)
            else:
                repeated = Repeated(item, repeat.times, None)
            if max(repeated.longest, repeated.dimensions) > _MAX_DRAWS:
                raise InputError(f"the list could take over {_MAX_DRAWS:,} draws. Shorten it.")
        return repeated

    def _conditions(self, when: When, location: _Location) -> list[Condition]:
        with _at(location.key):
            if isinstance(when, str):
                return [self._formula(Expression(when), location, if_inactive=False)]
            return [self._one_of(name, wanted, location) for name, wanted in when.items()]

    def _formula(
        self, expression: Expression, location: _Location, *, if_inactive: bool
    ) -> Formula:
        references = {name: self._resolve(name, location)[0] for name in expression.names}
        return Formula(expression, references, location.key, if_inactive=if_inactive)

    def _one_of(self, name: str, wanted: Json, location: _Location) -> OneOf:
        other, domain = self._resolve(name, location)
        wanted = native(as_given(wanted))
        is_listing = isinstance(wanted, list | tuple)
        if is_listing and isinstance(domain, Categorical) and recorded(wanted) in domain.values:
            # This names one choice. The record has such a tuple as a list, so that does too, unless
            # its items are choices themselves.
            has_choices = wanted and all(item in domain.values for item in recorded(wanted))
            is_listing = isinstance(wanted, list) and bool(has_choices)
        options = wanted if is_listing else [wanted]
        if not options:
            raise InputError(f"no value of {name} is listed, so this never holds. List some.")
        if not isinstance(domain, Scalar):
            raise InputError(f"{name} is a list. Use an expression, such as 'len({name}) > 1'.")
        try:
            return OneOf(other, [domain.accept(option) for option in options])
        except InputError as error:
            raise InputError(f"this can never hold for {name}: {error.message}") from None

    def _resolve(self, written: str, location: _Location) -> tuple[Reference, Domain]:
        """Return the parameter that a name refers to, and its domain.

        Look among the siblings first, then further out. The parameter's own name comes last.
        """
        in_full = [scope + written for scope in location.scopes if _ITEM not in written]
        for name in sorted(in_full, key=lambda name: name == location.name):
            if name in self._declared:
                return Reference(name, name), self._leaf(name).domain
            holder = name
            while holder := holder.rpartition(".")[0]:
                if values := self._joint_members(holder).get(name):
                    self._leaf(holder)  # Building it detects any cycle that runs through it.
                    return Reference(name, holder), Categorical(values)
        raise InputError(self._unknown(written, location))

    def _joint_members(self, leaf: str) -> dict[str, list[Json]]:
        """Return the names inside the mappings that a leaf chooses among, each with its values."""
        members: dict[str, list[Json]] = {}
        pending = [(leaf, value) for value in self._listed_values(leaf)]
        for holder, value in pending:
            for key, member in value.items() if isinstance(value, dict) else ():
                members.setdefault(f"{holder}.{key}", []).append(member)
                pending.append((f"{holder}.{key}", member))
        return members

    def _listed_values(self, leaf: str) -> list[Json]:
        match self._declared.get(leaf):
            case _Declared(Choice(values=values)):
                return recorded_choices(values)
            case _Declared(Value(value=value)):
                return [recorded(value)]
        return []

    def _unknown(self, written: str, location: _Location) -> str:
        """Return the message for a name that can't be resolved."""
        if any(written in self._listed_values(leaf) for leaf in self._declared):
            return f"unknown parameter {written!r}. If you mean the text, put it in quotes."
        names = [name for leaf in self._declared for name in (leaf, *self._joint_members(leaf))]
        visible = dict.fromkeys(
            name.removeprefix(scope)
            for scope in location.scopes
            for name in names
            if name.startswith(scope) and name != location.name and _ITEM not in name[len(scope) :]
        )
        return unknown("parameter", written, visible)


def _longest(name: str, lengths: Domain) -> int:
    """Return the greatest value of a parameter that gives a list's length."""
    ends: Sequence[Json] = [None]
    if isinstance(lengths, Lattice):
        ends = [lengths.low, lengths.high]
    elif isinstance(lengths, Categorical):
        ends = lengths.values
    if not all(type(end) is int and end >= 0 for end in ends):
        raise InputError(
            f"{short_repr(name)} can be something other than a list's length. "
            "Make it an Int from 0 or "
            "more, or a choice of such numbers."
        )
    return int(max(ends))


@contextmanager
def _at(key: Key) -> Iterator[None]:
    """Give `key` to an `InputError` that has none.

    Unlike `under`, this leaves alone the errors of other leaves that were built on the way.
    """
    try:
        yield
    except InputError as error:
        error.key = error.key or key
        raise
