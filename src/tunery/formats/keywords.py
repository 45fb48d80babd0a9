"""A mapping in another tool's file, whose keywords may be in any letter case."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from tunery.model.errors import InputError, Key
from tunery.model.values import Json


class Keywords(ABC):
    """Names are asked for in lower case. Errors are keyed as the file spells them."""

    def __init__(self, data: Mapping[str, Json], key: Key) -> None:
        self.key = key
        self._data = data
        self._written: dict[str, str] = {}
        for name in data:
            if (first := self._written.setdefault(name.lower(), name)) != name:
                raise InputError(f"it is given as {first!r} too. Keep one.", (*key, name))

    def get(self, name: str) -> Json:
        return self._data.get(self._written.get(name, name))

    def key_of(self, name: str) -> Key:
        return (*self.key, self._written.get(name, name))

    @abstractmethod
    def number(self, name: str, default: float | None = None) -> float:
        """Each tool has its own way with a number in quotes."""

    def positive(self, name: str, default: float | None = None) -> float:
        if (value := self.number(name, default)) <= 0:
            raise InputError(f"must be above 0, not {value}.", self.key_of(name))
        return value
