"""Builds the space that a sweep's trials have drawn from, and infers its conditions.

If the value of an earlier choice or small integer exactly explains which trials drew a parameter,
that becomes the parameter's `when`. A wrong condition costs one random draw, which corrects it.

The sweep state keeps one `Discovery` for readers, and the searcher keeps its own.
"""

from collections.abc import Mapping

from msgspec import Struct

from tunery.model.spec import Spec
from tunery.model.values import Config, Json, flatten
from tunery.space.draws import as_entry, conflict, levels_of, merged
from tunery.space.edits import entry_at

_MOST_NAMES = 200
"""Further parameters are recorded, but stay out of the space, and so are drawn at random."""
_FIRST_DECIDERS, _LATEST_DECIDERS = 4, 12
"""How many of the earlier parameters are considered as the cause of a new one."""
_MOST_MISSES = 20
"""A parameter that was drawn only once leaves the space after so many trials have lacked it."""


class _Drawn(Struct, array_like=True):
    """What is known of one drawn parameter. A *decider* is one that may explain its presence."""

    domain: Json
    present: dict[str, set[str]]
    """For each decider, the `repr` of each value with which this parameter was drawn."""
    absent: dict[str, set[str]]
    """The same, for the trials that got a result without drawing it."""
    when: dict[str, list[Json]] = {}
    is_current: bool = True
    """False if it has not been drawn since the code or the declared parameters changed."""
    varies: bool = False
    """True if trials have asked for it with different bounds."""
    draws: int = 0
    misses: int = 0
    """How many trials have lacked it although its condition held."""


class Discovery(Struct):
    """The drawn parameters, in order of first appearance."""

    names: dict[str, _Drawn] = {}
    version: int = 0
    """Goes up whenever `entries` may have changed."""
    is_explored: bool = False
    """True once a trial of the current code has drawn a value or given a result."""
    _code: tuple[str, str] = ("", "")
    _paths: tuple[tuple[str, ...], ...] = ()
    _levels: dict[str, list[Json]] = {}
    """The values of each parameter that could be a decider."""
    _declared: set[str] = set()
    """The names of the declared parameters and of their groups."""
    _seen: dict[str, set[str]] = {}
    """For each decider, its values in the trials that have a result."""

    def open(self, spec: Spec) -> None:
        """Begin a run with this spec, whose space holds the declared parameters."""
        code = (spec.target.name, spec.target.code)
        if (code, spec.paths) != (self._code, self._paths):
            self._code, self._paths, self.is_explored = code, spec.paths, False
            for drawn in self.names.values():
                drawn.is_current, drawn.misses = False, 0
        self._declared = {
            ".".join(path[: end + 1]) for path in spec.paths for end in range(len(path))
        }
        self.names = {name: each for name, each in self.names.items() if not self.declares(name)}
        entries = {".".join(path): entry_at(spec.space, path) for path in spec.paths}
        entries |= {name: drawn.domain for name, drawn in self.names.items()}
        self._levels = {
            name: found
            for name, entry in entries.items()
            if "[]." not in name and (found := levels_of(entry))
        }
        self._infer_all()

    def declares(self, name: str) -> bool:
        return name in self._declared

    def conflict(self, name: str, domain: Json) -> str | None:
        """Return why a draw doesn't fit the earlier ones of the same code, or None if it does."""
        drawn = self.names.get(name)
        return conflict(name, drawn.domain, domain) if drawn and drawn.is_current else None

    def draw(self, name: str, domain: Json, config: Config, earlier: Mapping[str, Json]) -> None:
        """Take note of a draw, by a trial with this declared `config` and these `earlier` draws."""
        self.is_explored = True
        if self.declares(name) or (name not in self.names and len(self.names) >= _MOST_NAMES):
            return
        values = self._deciding({**flatten(config, self._paths), **earlier})
        values.pop(name, None)
        if (drawn := self.names.get(name)) is None:
            deciders = [*values][:_FIRST_DECIDERS] + [*values][-_LATEST_DECIDERS:]
            absent = {decider: set(self._seen.get(decider, ())) for decider in deciders}
            drawn = self.names[name] = _Drawn(None, {each: set() for each in deciders}, absent)
        elif drawn.is_current and not conflict(name, drawn.domain, domain):
            drawn.varies |= domain != drawn.domain
            domain = merged(drawn.domain, domain)
        drawn.is_current, drawn.draws = True, drawn.draws + 1
        for decider in list(drawn.present):
            if decider not in values or values[decider] in drawn.absent[decider]:
                del drawn.present[decider], drawn.absent[decider]
            else:
                drawn.present[decider].add(values[decider])
        if domain != drawn.domain:
            self._set_domain(name, drawn, domain)
        self._infer(drawn)

    def finish(self, config: Config) -> None:
        """Take note of a trial that has a result, and so has drawn all that it needs."""
        self.is_explored = True
        if not self.names:
            return
        values = self._deciding({**config, **flatten(config, self._paths)})
        for decider, value in values.items():
            self._seen.setdefault(decider, set()).add(value)
        for name, drawn in list(self.names.items()):
            if name not in config:
                self._miss(name, drawn, values)

    def entries(self) -> dict[str, Json]:
        """Return the drawn parameters with their conditions, in the notation of a sweep file."""
        return {
            name: as_entry(drawn.domain) | ({"when": drawn.when} if drawn.when else {})
            for name, drawn in self.names.items()
        }

    def _deciding(self, values: Mapping[str, Json]) -> dict[str, str]:
        return {name: repr(value) for name, value in values.items() if name in self._levels}

    def _set_domain(self, name: str, drawn: _Drawn, domain: Json) -> None:
        is_new, drawn.domain = drawn.domain is None, domain
        earlier, levels = self._levels.pop(name, []), levels_of(domain)
        if levels and "[]." not in name:  # A condition can't name such a parameter.
            self._levels[name] = levels
        self.version += 1
        if levels != earlier and not is_new:
            self._infer_all()

    def _miss(self, name: str, drawn: _Drawn, values: Mapping[str, str]) -> None:
        """Take note that a trial with these values of the deciders did not draw a parameter."""
        if all(values.get(other, "") in map(repr, wanted) for other, wanted in drawn.when.items()):
            drawn.misses += 1
            if not drawn.is_current or (drawn.draws == 1 and drawn.misses >= _MOST_MISSES):
                del self.names[name]
                self.version += 1
                if self._levels.pop(name, None):
                    self._infer_all()
                return
        for decider in drawn.present.keys() & values.keys():
            if values[decider] in drawn.present[decider]:
                del drawn.present[decider], drawn.absent[decider]
            else:
                drawn.absent[decider].add(values[decider])
        self._infer(drawn)

    def _infer_all(self) -> None:
        self.version += 1
        for drawn in self.names.values():
            for decider in drawn.present.keys() - self._levels.keys():
                del drawn.present[decider], drawn.absent[decider]
            self._infer(drawn)

    def _infer(self, drawn: _Drawn) -> None:
        """Set the condition. Of several that fit, the one with fewest values is least by chance."""
        when = {}
        if deciders := [decider for decider, values in drawn.absent.items() if values]:
            best = min(deciders, key=lambda name: len(drawn.absent[name] | drawn.present[name]))
            if active := _active(self._levels[best], drawn.present[best], drawn.absent[best]):
                when = {best: active}
        if when != drawn.when:
            drawn.when = when
            self.version += 1


def _active(levels: list[Json], present: set[str], absent: set[str]) -> list[Json]:
    """Return the values of a decider under which a parameter is expected.

    A count, such as that of layers, is expected to bring it at every value above one that did.
    """
    active = [level for level in levels if repr(level) in present]
    if active and all(type(level) is int for level in levels):
        above = [level for level in levels if level >= min(active)]
        if absent.isdisjoint(map(repr, above)):
            return above
    return active
