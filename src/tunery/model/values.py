"""The types of configs, metrics and steps, and the basic operations on a config."""

import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

Json = Any
Config = dict[str, Json]
"""A trial's values, nested like the space. A class or function is the text `module:name`."""

Metrics = dict[str, Json]
Step = int | float


def flatten(config: Config, paths: Iterable[Sequence[str]]) -> dict[str, Json]:
    """Return the active parameters by dotted name. A mapping that is one choice stays whole."""
    flat = {}
    for path in paths:
        value: Json = config
        for part in path:
            if not isinstance(value, dict) or part not in value:
                break
            value = value[part]
        else:
            flat[".".join(path)] = value
    return flat


def config_key(config: Json) -> Hashable:
    """Return a key for a config or a value, whatever its key order. 1, 1.0 and True all differ."""
    if isinstance(config, dict):
        return frozenset([(name, config_key(value)) for name, value in config.items()])
    if isinstance(config, list):
        return tuple([config_key(item) for item in config])
    if isinstance(config, bool) or (isinstance(config, float) and config.is_integer()):
        return (bool if isinstance(config, bool) else float, config)
    scalar: Hashable = config
    return scalar


def numeric_key(config: Json) -> Hashable:
    """Return a key like `config_key`, but one under which 1.0 is 1."""
    if isinstance(config, dict):
        return frozenset([(name, numeric_key(value)) for name, value in config.items()])
    if isinstance(config, list):
        return tuple([numeric_key(item) for item in config])
    scalar: Hashable = (bool, config) if isinstance(config, bool) else config
    return scalar


def merge_repeats(
    values: Sequence[Json], odds: Sequence[float] | None = None
) -> tuple[list[Json], list[float]]:
    """Return the distinct values in their first form, and the summed odds of each."""
    firsts: dict[Hashable, Json] = {}
    weights: dict[Hashable, float] = {}
    for value, share in zip(values, odds or [1] * len(values), strict=True):
        firsts.setdefault(key := config_key(value), value)
        weights[key] = weights.get(key, 0) + share
    return list(firsts.values()), list(weights.values())


def object_key(name: str, value: Json) -> str:
    """Return the key under which `revive` looks for what one parameter's value stands for."""
    return f"{name}={json.dumps(value, sort_keys=True)}"


def revive(config: Config, objects: Mapping[str, object]) -> Config:
    """Return a deep copy of the config, with the user's own values in place of their JSON forms.

    `objects` has classes and functions by their names, and other values by their `object_key`.
    """
    if not objects:
        return {name: copied(value) for name, value in config.items()}
    return {name: _revive(value, objects, name) for name, value in config.items()}


def copied(value: Json) -> Json:
    """Return a deep copy of a JSON value. Any other object in it is shared."""
    if type(value) is dict:
        return {name: copied(item) for name, item in value.items()}
    if type(value) is list:
        return [copied(item) for item in value]
    return tuple(map(copied, value)) if type(value) is tuple else value


def _revive(value: Json, objects: Mapping[str, object], name: str) -> Json:
    if (key := object_key(name, value)) in objects:
        return copied(objects[key])
    if isinstance(value, dict):
        return {part: _revive(item, objects, f"{name}.{part}") for part, item in value.items()}
    if isinstance(value, list):
        return [_revive(item, objects, name) for item in value]
    return objects.get(value, value) if isinstance(value, str) else value
