"""The line of each key and item, for the formats whose parsers don't tell."""

from dataclasses import dataclass

from tunery.formats import limits
from tunery.formats.errors import duplicate_key
from tunery.model.errors import Key

Lines = dict[Key, int]


@dataclass
class _Bracket:
    key: Key
    is_list: bool
    length: int = 0


class Outline:
    """Is told of a text's tokens in order. Refuses duplicate keys and whatever passes a limit."""

    def __init__(self) -> None:
        self.lines: Lines = {}
        self._table: Key = ()
        self._named: Key = ()
        self._brackets: list[_Bracket] = []

    @property
    def in_brackets(self) -> bool:
        return bool(self._brackets)

    def table(self, key: Key, line: int) -> None:
        """The names that follow outside brackets belong to `key`."""
        self._table = key
        self._note(key, line)

    def name(self, parts: Key, line: int) -> None:
        self._named = (self._brackets[-1].key if self._brackets else self._table) + parts
        if self._named in self.lines:
            raise duplicate_key(".".join(map(str, parts)), line, self.lines[self._named])
        self._note(self._named, line)

    def value(self, token: str, line: int) -> None:
        """Takes a scalar, or a bracket that opens or closes a list or a mapping."""
        if token in ("]", "}"):
            del self._brackets[-1:]
            return
        key = self._named
        if self._brackets and (bracket := self._brackets[-1]).is_list:
            key = (*bracket.key, bracket.length)
            bracket.length += 1
            self._note(key, line)
        if token in ("[", "{"):
            if len(key) >= limits.MAX_DEPTH:
                raise limits.too_deep(line)
            self._brackets.append(_Bracket(key, is_list=token == "["))

    def _note(self, key: Key, line: int) -> None:
        if len(key) > limits.MAX_DEPTH:
            raise limits.too_deep(line)
        while key and key not in self.lines:
            self.lines[key] = line
            key = key[:-1]
        if len(self.lines) > limits.MAX_NODES:
            raise limits.too_many_nodes(line)


def blank(text: str) -> str:
    """White space that takes up the same lines and columns as `text`."""
    return "\n".join(" " * len(line) for line in text.split("\n"))
