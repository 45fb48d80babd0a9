"""Setting values in a TOML config, while keeping its comments and layout."""

from typing import Any

import tomlkit
from tomlkit.items import AoT

from tunery.formats.errors import LineError
from tunery.formats.templates import Changes, NewValue, apply_change, value_from_change
from tunery.formats.toml_reader import load_toml
from tunery.model.values import Json


class TomlTemplate:
    """A `Template` for TOML. Setting a key to None removes it, since TOML has no null."""

    def __init__(self, text: str) -> None:
        self._text = text if text.endswith("\n") else text + "\n"
        self.shape: Json = load_toml(text)[0]

    def render(self, changes: Changes) -> str:
        document = tomlkit.parse(self._text)
        _apply(document, changes)
        return tomlkit.dumps(document)


def _apply(container: Any, changes: Changes) -> None:
    """Apply `changes` to a tomlkit table or array, in place."""
    for name, change in changes.items():
        exists = isinstance(name, int) or name in container
        if exists and not isinstance(change, NewValue):
            member = container[name]
            if isinstance(member, AoT) and any(isinstance(c, NewValue) for c in change.values()):
                # A list written as [[name]] sections can hold nothing but sections.
                container[name] = _inline(apply_change(member.unwrap(), change))
            else:
                # Look the table up each time. If it is written in several pieces, a removal makes
                # tomlkit's view of it stale.
                for inner_name, inner in change.items():
                    _apply(container[name], {inner_name: inner})
        elif (value := value_from_change(change)) is not None or isinstance(name, int):
            container[name] = _inline(value)
        elif exists:
            del container[name]


def _inline(value: Json) -> Any:
    """Convert `value` to TOML's one-line form, which is valid anywhere."""
    if value is None:
        raise LineError("TOML has no null to put in a list. Use a YAML or JSON base config.")
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({name: _inline(item) for name, item in value.items() if item is not None})
        return table
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(_inline(item) for item in value)
        return array
    return value
