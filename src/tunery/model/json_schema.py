"""Building blocks for the JSON Schema of sweep files, which `options.py` and the CLI use.

They follow draft 7, which editors support best.
"""

from collections.abc import Iterable, Mapping
from typing import Any

Schema = dict[str, Any]
TEXT: Schema = {"type": "string", "minLength": 1}
SWITCH: Schema = {"type": "boolean"}
NUMBER: Schema = {"type": "number"}
POSITIVE: Schema = {"type": "number", "exclusiveMinimum": 0}


def whole(least: int) -> Schema:
    """Return the schema of an integer that is `least` or more."""
    return {"type": "integer", "minimum": least}


def one_of(words: Iterable[str]) -> Schema:
    return {"enum": list(words)}


def either(*shapes: Schema) -> Schema:
    return {"anyOf": list(shapes)}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def one_or_more(item: Schema) -> Schema:
    return either(item, list_of(item))


def pair_of(item: Schema) -> Schema:
    return list_of(item) | {"minItems": 2, "maxItems": 2}


def mapping_of(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


def closed(properties: Mapping[str, Schema], *required: str) -> Schema:
    """Return the schema of a mapping that has no other keys than these."""
    shape = {"type": "object", "properties": dict(properties), "additionalProperties": False}
    return shape | {"required": list(required)} if required else shape


def amount(unit: str) -> Schema:
    """Return the schema of a number, or of text such as `1h 30m`. `unit` is a regex."""
    return either(POSITIVE, {"type": "string", "pattern": rf"^(\d+(\.\d+)? ?({unit})? ?)+$"})


DURATION = amount("ms|s|min|m|h|d")


SIZE = amount("[kKmMgGtT]i?[bB]?|[bB]")


def described(shape: Schema, description: str | None, default: object = None) -> Schema:
    """Return a copy of the schema with a description and a default, for editors to show."""
    # Draft 7 ignores every key beside a `$ref`.
    shape = {"allOf": [shape]} if "$ref" in shape else dict(shape)
    if description:
        shape["description"] = description[0].upper() + description[1:].removesuffix(".") + "."
    if isinstance(default, str | int | float):
        shape["default"] = default
    return shape


def by_name(choices: Mapping[str, Mapping[str, Schema]]) -> Schema:
    """Return the schema of a name, or of a mapping with `name` and that name's arguments."""
    cases = [
        {
            "if": {"properties": {"name": {"const": name}}, "required": ["name"]},
            "then": closed({"name": {"const": name}, **arguments}),
        }
        for name, arguments in choices.items()
    ]
    name = one_of(choices)
    with_arguments = {"properties": {"name": name}, "required": ["name"], "allOf": cases}
    return either(name, {"type": "object", **with_arguments})
