"""The interface for setting values in a config file's text, and its implementation for JSON."""

import json
from dataclasses import dataclass
from typing import Protocol

from tunery.formats.json_reader import load_json
from tunery.model.values import Json


@dataclass(frozen=True)
class NewValue:
    """A value that replaces whatever the config has at its key."""

    value: Json


Changes = dict[str | int, "Changes | NewValue"]
"""The changes to the members of a mapping or a list, nested as the config is."""


class Template(Protocol):
    """A config's text, which can be rendered many times with different changes."""

    @property
    def shape(self) -> Json:
        """The config's mappings, lists and nulls. Other scalars need not have their true value."""

    def render(self, changes: Changes) -> str:
        """Return the config's text with `changes` applied."""


def value_from_change(change: Changes | NewValue) -> Json:
    """Return the value that a change creates where the config has nothing yet."""
    if isinstance(change, NewValue):
        return change.value
    return {name: value_from_change(inner) for name, inner in change.items()}


def apply_change(old: Json, change: Changes | NewValue) -> Json:
    """Return plain data with a change applied. `old` is not modified."""
    if isinstance(change, NewValue) or old is None:
        return value_from_change(change)
    if isinstance(old, list):
        return [
            apply_change(item, change[at]) if at in change else item for at, item in enumerate(old)
        ]
    return old | {name: apply_change(old.get(name), inner) for name, inner in change.items()}


class JsonTemplate:
    """A `Template` for JSON. It writes the data anew, so comments and layout are lost."""

    def __init__(self, text: str) -> None:
        self.shape: Json = load_json(text)[0]

    def render(self, changes: Changes) -> str:
        return json.dumps(apply_change(self.shape, changes), indent=2) + "\n"
