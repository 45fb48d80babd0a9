"""Compiles a space as written into blocks, leaves and conditions, and checks how they connect."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tunery.model.errors import InputError, Key, unknown
from tunery.model.expression import Expression
from tunery.model.user_values import Objects, plain, short_repr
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

_MAX_DRAWS = 100_000
# Sets the names inside a repeated group apart, so that nothing outside it can refer to them.
_ITEM = "[]."


class _Site(NamedTuple):
    """Where an entry is written. `scopes` are the prefixes to try on a name, innermost first."""

    name: str
    key: Key
    scopes: tuple[str, ...]

    def below(self, *key: str) -> "_Site":
        return self._replace(key=(*self.key, *key))


class _Declared(NamedTuple):
    """A leaf as written, with the conditions of its groups and its own, outermost first."""

    parameter: Parameter
    path: tuple[str, ...]
    site: _Site
    whens: tuple[tuple[When, _Site], ...]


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
        with _at(key):
            expression = Expression(text)
            if not expression.names:
                raise InputError(f"{text!r} names no parameter. Remove it, or the quotes in it.")
            return self._formula(expression, _Site("", key, ("",)), if_inactive=True)

    def _block(self, group: Group, key: Key, scopes: tuple[str, ...]) -> Block:
        names = list(self._declare(group, (), key, scopes, ()))
        return Block([self._leaf(name) for name in names])

    def _declare(
        self,
        members: Group,
        path: tuple[str, ...],
        key: Key,
        scopes: tuple[str, ...],
        whens: tuple[tuple[When, _Site], ...],
    ) -> Iterator[str]:
        for part, entry in members.items():
            site = _Site(scopes[0] + part, (*key, part), scopes)
            is_leaf = isinstance(entry, Parameter)
            if site.name in self._declared or (is_leaf and site.name in self.groups):
                raise InputError(f"two entries are called {site.name!r}. Rename one.", site.key)
            inner, when = ({}, entry.when) if is_leaf else split_group(entry)
            all_whens = whens if when is None else (*whens, (when, site.below("when")))
            if is_leaf:
                self._declared[site.name] = _Declared(entry, (*path, part), site, all_whens)
                yield site.name
            else:
                if not any(scope.endswith(_ITEM) for scope in scopes):
                    self.groups[site.name] = None
                inner_scopes = (f"{site.name}.", *scopes)
                yield from self._declare(inner, (*path, part), site.key, inner_scopes, all_whens)

    def _leaf(self, name: str) -> Leaf:
        if name in self._building:
            circle = " -> ".join([*self._building[self._building.index(name) :], name])
            raise InputError(f"{name} depends on itself: {circle}. Remove one of these links.")
        if name not in self._built:
            self._building.append(name)
            parameter, path, site, whens = self._declared[name]
            conditions = [each for when in whens for each in self._conditions(*when)]
            domain = inner = self._domain(parameter, site)
            while isinstance(inner, Repeated):
                conditions += [Present(inner.times)] if inner.times else []
                inner = inner.item
            self._built[name] = Leaf(name, path, site.key, domain, conditions)
            self._building.pop()
        return self._built[name]

    def _domain(self, entry: Entry, site: _Site) -> Domain:
        with _at(site.key):
            match entry:
                case Float(step=None) | Normal():
                    return shaped(entry)
                case Float() | Int():
                    return Lattice(entry)
                case Choice():
                    values = [self.objects.record(value) for value in entry.values]
                    return Categorical(values, entry.weights, entry.ordered)
                case Value():
                    return Constant(self.objects.record(entry.value))
                case Files():
                    return Categorical(self._files(str(entry.pattern), entry.match))
                case Repeat():
                    return self._repeated(entry, site)
                case dict():
                    return self._block(entry, site.key, (site.name + _ITEM, *site.scopes))
            raise InputError(
                f"{entry} is no kind of parameter. Use Float, Int, Choice or the like."
            )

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

    def _repeated(self, repeat: Repeat, site: _Site) -> Repeated:
        item = self._domain(repeat.parameter, site.below("repeat"))
        with _at((*site.key, "times")):
            if isinstance(repeat.times, str):
                times, lengths = self._resolve(repeat.times, site)
                repeated = Repeated(item, _longest(repeat.times, lengths), times)
            else:
                repeated = Repeated(item, repeat.times, None)
            if max(repeated.longest, repeated.dimensions) > _MAX_DRAWS:
                raise InputError(f"the list could take over {_MAX_DRAWS:,} draws. Shorten it.")
        return repeated

    def _conditions(self, when: When, site: _Site) -> list[Condition]:
        with _at(site.key):
            if isinstance(when, str):
                return [self._formula(Expression(when), site, if_inactive=False)]
            return [self._one_of(name, plain(wanted), site) for name, wanted in when.items()]

    def _formula(self, expression: Expression, site: _Site, *, if_inactive: bool) -> Formula:
        references = {name: self._resolve(name, site)[0] for name in expression.names}
        return Formula(expression, references, site.key, if_inactive=if_inactive)

    def _one_of(self, name: str, wanted: Json, site: _Site) -> OneOf:
        other, domain = self._resolve(name, site)
        options = wanted if isinstance(wanted, list) else [wanted]
        if not options:
            raise InputError(f"no value of {name} is listed, so this never holds. List some.")
        if not isinstance(domain, Scalar):
            raise InputError(f"{name} is a list. Use an expression, such as 'len({name}) > 1'.")
        try:
            return OneOf(other, [domain.accept(option) for option in options])
        except InputError as error:
            raise InputError(f"this can never hold for {name}: {error.message}") from None

    def _resolve(self, written: str, site: _Site) -> tuple[Reference, Domain]:
        """Finds a name among the siblings, then further out. A parameter's own name comes last."""
        in_full = [scope + written for scope in site.scopes if _ITEM not in written]
        for name in sorted(in_full, key=lambda name: name == site.name):
            if name in self._declared:
                return Reference(name, name), self._leaf(name).domain
            holder = name
            while holder := holder.rpartition(".")[0]:
                if values := self._joint_members(holder).get(name):
                    self._leaf(holder)  # Shows up a circle that runs through it.
                    return Reference(name, holder), Categorical(values)
        raise InputError(self._unknown(written, site))

    def _joint_members(self, leaf: str) -> dict[str, list[Json]]:
        """The names inside the mappings that a leaf chooses among, each with its values."""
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
                return [plain(value) for value in values]
            case _Declared(Value(value=value)):
                return [plain(value)]
        return []

    def _unknown(self, written: str, site: _Site) -> str:
        if any(written in self._listed_values(leaf) for leaf in self._declared):
            return f"unknown parameter {written!r}. If you mean the text, put it in quotes."
        names = [name for leaf in self._declared for name in (leaf, *self._joint_members(leaf))]
        visible = dict.fromkeys(
            name.removeprefix(scope)
            for scope in site.scopes
            for name in names
            if name.startswith(scope) and name != site.name and _ITEM not in name[len(scope) :]
        )
        return unknown("parameter", written, visible)


def _longest(name: str, lengths: Domain) -> int:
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
    """Like `under`, but leaves alone the errors of other leaves that were built on the way."""
    try:
        yield
    except InputError as error:
        error.key = error.key or key
        raise
