"""A mapping in a W&B file."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from tunery.formats.keywords import Keywords
from tunery.formats.near_misses import refuse_near_miss
from tunery.formats.translation import Translation
from tunery.formats.yaml_reader import parse_value
from tunery.model.errors import InputError, Key, nearest, under, unknown
from tunery.model.values import Json
from tunery.space.plain import brief, number


class Section(Keywords):
    def __init__(self, data: Json, key: Key, example: str) -> None:
        if not isinstance(data, Mapping):
            found = "nothing" if data is None else brief(data)
            raise InputError(f"must be a mapping, such as {example}, not {found}.", key)
        super().__init__(data, key)

    def __contains__(self, name: str) -> bool:
        return name in self._written

    def keyword(self, name: str, known: Collection[str], default: str | None = None) -> str:
        given = default if self.get(name) is None else self.get(name)
        if given is None:
            raise InputError(f"there is no `{name}`. Add one of: {', '.join(known)}.", self.key)
        if (word := str(given).strip().lower()) not in known:
            raise InputError(unknown(name, str(given), known), self.key_of(name))
        return word

    def number(self, name: str, default: float | None = None) -> float:
        """An int stays one. W&B's own tools write some numbers, such as 1e-4, as text."""
        given = default if self.get(name) is None else self.get(name)
        if given is None:
            raise InputError(f"there is no `{name}`. Add it.{self._slip_for(name)}", self.key)
        with under(*self.key_of(name)):
            return number(_unquoted(given), "it")

    def others(self, known: Iterable[str]) -> list[str]:
        return [written for name, written in self._written.items() if name not in known]

    def warn_of_others(
        self, known: Collection[str], translation: Translation, idle: Collection[str] = ()
    ) -> None:
        """Refuses a near miss of a known key, unless that is `idle` and would change nothing."""
        absent = [name for name in known if name not in self and name not in idle]
        for name in self.others(known):
            refuse_near_miss(name, absent, self.key)
            hint = f" Did you mean {match!r}?" if (match := nearest(name, known)) else ""
            translation.warn(
                f"this key means nothing here, and is ignored.{hint}", (*self.key, name)
            )

    def _slip_for(self, name: str) -> str:
        slips = [written for written in self._written.values() if written.lower().startswith(name)]
        return f" Is {slips[0]!r} meant to be it?" if slips and name not in self else ""


def _unquoted(given: Json) -> Json:
    if isinstance(given, str):
        with suppress(InputError):
            if type(read := parse_value(given)) in (int, float):
                return read
    return given
