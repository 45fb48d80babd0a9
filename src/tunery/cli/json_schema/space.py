"""The schema of the parameter notation."""

from tunery.cli.json_schema import shapes
from tunery.cli.json_schema.shapes import ENTRY, NUMBER, POSITIVE, SPACE, SWITCH, TEXT, Schema
from tunery.space.lookalikes import FOREIGN_BOUNDS, FOREIGN_KINDS
from tunery.space.notation import KINDS

_CONDITION = shapes.either(TEXT, {"type": "object"})
CONTENTS: dict[str, tuple[Schema, str]] = {
    "float": (shapes.pair_of(NUMBER), "[low, high]: a real number, both ends included"),
    "int": (shapes.pair_of({"type": "integer"}), "[low, high]: a whole number, both ends included"),
    "normal": (shapes.pair_of(NUMBER), "[mean, sd]: a real number from a bell curve"),
    "choice": ({"type": "array", "minItems": 1}, "One of these values"),
    "files": (TEXT, "A glob: one of the files that it matches"),
    "repeat": (ENTRY, "A list of independent draws of this parameter"),
    "value": ({}, "A constant, which may be a list, a mapping or null"),
    "group": (SPACE, "A nested group of parameters, whatever their names"),
}
OPTION_SHAPES: dict[str, Schema] = {
    "log": SWITCH,
    "step": POSITIVE,
    "count": shapes.whole(2),
    "round": POSITIVE,
    "beta": shapes.pair_of(POSITIVE),
    "weights": shapes.list_of({"type": "number", "minimum": 0}),
    "ordered": SWITCH,
    "match": TEXT,
    "times": shapes.either(shapes.whole(0), TEXT),
    "when": _CONDITION,
}


def definitions() -> dict[str, Schema]:
    # `when` may be a condition or a parameter's name.
    members: Schema = shapes.mapping_of(ENTRY) | {"properties": {"when": {}}}
    names_a_kind = shapes.either(*({"required": [kind]} for kind in KINDS))
    of_a_kind = {"allOf": [{"if": {"required": [kind]}, "then": _kind(kind)} for kind in KINDS]}
    plain_group = members | {"minProperties": 1, "not": shapes.either(*_other_tuners())}
    parameter = {
        "description": "A range or other kind, a list of choices, a constant, or a group.",
        "type": ["object", "array", "string", "number", "boolean"],
        "minItems": 1,
        "uniqueItems": True,
        "properties": {kind: _content(kind) for kind in KINDS},
        "if": {"type": "object"},
        "then": {"if": names_a_kind, "then": of_a_kind, "else": plain_group},
    }
    return {"space": members, "parameter": parameter}


def _content(kind: str) -> Schema:
    return shapes.described(*CONTENTS.get(kind, ({}, None)))


def _kind(kind: str) -> Schema:
    parameter, options = KINDS[kind]
    about = {"when": "The condition under which it is in the config"}
    about |= shapes.documented_arguments(parameter) if parameter else {}
    properties = {n: shapes.described(OPTION_SHAPES.get(n, {}), about.get(n)) for n in options}
    required = ["times"] if "times" in options else []
    return shapes.closed({kind: {}} | properties, *required)


def _other_tuners() -> list[Schema]:
    """Their ways to write a parameter, which would otherwise pass for a group."""
    ranges = [shapes.closed(dict.fromkeys(ends, NUMBER), *ends) for ends in FOREIGN_BOUNDS]
    kinds = shapes.closed({name: {"type": "array"} for name in FOREIGN_KINDS})
    return [*ranges, kinds | {"maxProperties": 1}]
