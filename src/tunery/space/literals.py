"""Writes a recorded space so that its tuples come back as tuples.

The record has a tuple as a list, and keeps its Python text beside the space. A sweep file gives the
same text as `{choice: ["(64,)", "(128, 64)"], literal: true}`.
"""

from collections.abc import Mapping

from tunery.model.choices import from_literals, is_literal, is_same
from tunery.model.values import Json, revive


def with_literals(space: Mapping[str, Json], literals: Mapping[str, str]) -> dict[str, Json]:
    """Return a described space with Python text for each parameter whose values JSON changes."""
    objects = {key: value for key, value in from_literals(literals).items() if is_literal(value)}
    return {name: _written(entry, name, objects) for name, entry in space.items()}


def _written(entry: Json, name: str, objects: Mapping[str, object]) -> Json:
    full = entry
    if not isinstance(entry, Mapping):
        full = {"choice" if isinstance(entry, list) else "value": entry}
    if "group" in full:
        members = full["group"].items()
        return full | {"group": {k: _written(v, f"{name}.{k}", objects) for k, v in members}}
    if "repeat" in full:
        return full | {"repeat": _written(full["repeat"], name, objects)}
    if "choice" not in full and "value" not in full:
        return entry
    forms = full["choice"] if "choice" in full else [full["value"]]
    values = [revive({name: form}, objects)[name] for form in forms]
    if is_same(values, list(forms)):
        return entry
    texts = list(map(repr, values))
    content = {"choice": texts} if "choice" in full else {"value": texts[0]}
    return {**full, **content, "literal": True}
