"""A mapping in an Azure ML file."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from tunery.formats.keywords import Keywords
from tunery.model.errors import InputError, Key, under, unknown
from tunery.model.values import Json
from tunery.space.plain import brief, number, whole_number


class Section(Keywords):
    """A key whose value is null counts as absent."""

    def __init__(self, data: Json, key: Key = ()) -> None:
        if not isinstance(data, Mapping):
            raise InputError(f"must be a mapping, not {brief(data)}. Check the indentation.", key)
        super().__init__(data, key)

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def allow(self, *known: str) -> None:
        """Azure ML refuses an unknown key too, and a misspelt one would change the sweep."""
        for name, written in self._written.items():
            if name not in known:
                raise InputError(unknown("key", written, known), self.key_of(name))

    def require(self, name: str) -> Json:
        if name not in self:
            raise InputError(f"`{name}` is missing. Add it.", self.key)
        return self.get(name)

    def section(self, name: str) -> "Section":
        return Section(self.get(name) if name in self else {}, self.key_of(name))

    def named(self, name: str) -> Mapping[str, Json]:
        """A mapping whose keys are the user's own names."""
        found = self.get(name) if name in self else {}
        if not isinstance(found, Mapping):
            raise InputError("must be a mapping of names to values.", self.key_of(name))
        return found

    def text(self, name: str) -> str:
        if not isinstance(value := self.require(name), str) or not value.strip():
            raise InputError(f"must be text, not {brief(value)}.", self.key_of(name))
        return value

    def word(self, name: str, known: Iterable[str]) -> str:
        """One of `known`, which the SDK also writes as in `MedianStopping` or `log_uniform`."""
        written, words = self.text(name), {word.replace("_", ""): word for word in known}
        if word := words.get(written.lower().replace("_", "")):
            return word
        raise InputError(unknown(name, written, words.values()), self.key_of(name))

    def number(self, name: str, default: float | None = None) -> float:
        value = self.require(name) if name in self or default is None else default
        if isinstance(value, str):  # Azure ML reads a number in quotes as a number.
            with suppress(ValueError):
                value = int(value) if value.isdecimal() else float(value)
        with under(*self.key_of(name)):
            return number(value, "it")

    def whole(self, name: str, least: int) -> int:
        value = self.number(name)
        with under(*self.key_of(name)):
            if (whole := whole_number(value, "it")) < least:
                raise InputError(f"must be {least} or more, not {whole}.")
        return whole
