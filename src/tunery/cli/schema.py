"""`tunery schema`, which prints the JSON Schema of a sweep file for editors.

The schema is built from the options and the registries, so it follows changes to them.
"""

import inspect
import re
from argparse import Namespace
from dataclasses import fields

import msgspec

from tunery.cli.output import print_json
from tunery.command.arguments import STYLES
from tunery.command.command import CAPTURED, Command
from tunery.executors.registry import PROVIDERS, WITHOUT_PROVIDER
from tunery.formats.native import COMMAND_KEYS
from tunery.jobs.registry import JOB_SERVICES
from tunery.model.json_schema import (
    DURATION,
    NUMBER,
    POSITIVE,
    SWITCH,
    TEXT,
    Schema,
    by_name,
    closed,
    described,
    either,
    list_of,
    mapping_of,
    one_of,
    one_or_more,
    pair_of,
    whole,
)
from tunery.model.options import OPTIONS
from tunery.model.registry import Registry
from tunery.schedulers.registry import ON_THE_CLOCK, SCHEDULERS
from tunery.searchers.registry import SEARCHERS
from tunery.space.lookalikes import FOREIGN_BOUNDS, FOREIGN_KINDS
from tunery.space.notation import KINDS, LITERAL_KINDS

_PARAMETER: Schema = {"$ref": "#/definitions/parameter"}
SPACE: Schema = {"$ref": "#/definitions/space"}

_DOCUMENTED_ARGUMENT = re.compile(r"^    (\w+): (.+(?:\n        .+)*)", re.MULTILINE)

_WORD: Schema = {"type": ["string", "number"]}


def documented_arguments(kind: type) -> dict[str, str]:
    """Return the description of each argument under `Args:` in a class's docstring."""
    found = _DOCUMENTED_ARGUMENT.findall(inspect.getdoc(kind) or "")
    return {name: " ".join(text.split()) for name, text in found}


_METRIC_SOURCE = closed({"regex": TEXT, "file": TEXT}) | {"minProperties": 1}

_COMMAND_SHAPES: dict[str, Schema] = {
    "command": either(TEXT, list_of(_WORD) | {"minItems": 1}),
    "env": mapping_of({"type": ["string", "number", "boolean"]}),
    "args": one_of(STYLES),
    "metrics": mapping_of(either(TEXT, _METRIC_SOURCE)),
    "on_resume": either(TEXT, list_of(_WORD)),
    "own_folders": one_or_more(TEXT),
    "capture": one_or_more(one_of(CAPTURED)),
    "shell": SWITCH,
    **dict.fromkeys(["base_config", "step_metric", "checkpoints"], TEXT),
}


def sweep_file_schema() -> Schema:
    """Build the JSON Schema of a native sweep file."""
    from_registries = {"search": search(), "scheduler": scheduler(), "executor": executor()}
    properties = {
        "space": described(SPACE, "The parameters, by name"),
        "function": described(TEXT, "What to call: file.py:name or package.module:name"),
        "directory": described(TEXT, "The folder in which trials run. By default, this file's"),
    }
    about = documented_arguments(Command)
    for name in COMMAND_KEYS:
        properties[name] = described(_COMMAND_SHAPES.get(name, {}), about.get(name))
    for name, option in OPTIONS.items():
        shape = from_registries.get(name, option.type.schema)
        properties[name] = described(shape, option.help, option.default)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Tunery sweep file",
        # Nothing is required, since flags may give the rest.
        **closed(properties),
        "dependencies": {
            "function": {"not": either(*({"required": [key]} for key in COMMAND_KEYS))}
        },
        "definitions": definitions(),
    }


_CONDITION = either(TEXT, {"type": "object"})
# For each kind of parameter, the schema and the description of the value under its key.
CONTENTS: dict[str, tuple[Schema, str]] = {
    "float": (pair_of(NUMBER), "[low, high]: a real number, both ends included"),
    "int": (pair_of({"type": "integer"}), "[low, high]: a whole number, both ends included"),
    "normal": (pair_of(NUMBER), "[mean, sd]: a real number from a bell curve"),
    "choice": ({"type": "array", "minItems": 1}, "One of these values"),
    "files": (TEXT, "A glob: one of the files that it matches"),
    "repeat": (_PARAMETER, "A list of independent draws of this parameter"),
    "value": ({}, "A constant, which may be a list, a mapping or null"),
    "group": (SPACE, "A nested group of parameters, whatever their names"),
}
# The schemas of the keys that may stand beside a kind, such as `log` beside `float`.
OPTION_SHAPES: dict[str, Schema] = {
    "log": SWITCH,
    "step": POSITIVE,
    "count": whole(2),
    "round": POSITIVE,
    "beta": pair_of(POSITIVE),
    "weights": list_of({"type": "number", "minimum": 0}),
    "ordered": SWITCH,
    "match": TEXT,
    "times": either(whole(0), TEXT),
    "when": _CONDITION,
}


def definitions() -> dict[str, Schema]:
    """Build the schemas of a space and of a parameter, which refer to each other."""
    # `when` may be a condition or a parameter's name.
    members: Schema = mapping_of(_PARAMETER) | {"properties": {"when": {}}}
    names_a_kind = either(*({"required": [kind]} for kind in KINDS))
    of_a_kind = {
        "allOf": [{"if": {"required": [kind]}, "then": _kind_schema(kind)} for kind in KINDS]
    }
    plain_group = members | {"minProperties": 1, "not": either(*_foreign_notations())}
    parameter = {
        "description": "A range or other kind, a list of choices, a constant, or a group.",
        "type": ["object", "array", "string", "number", "boolean"],
        "minItems": 1,
        "uniqueItems": True,
        "properties": {kind: _kind_value_schema(kind) for kind in KINDS},
        "if": {"type": "object"},
        "then": {"if": names_a_kind, "then": of_a_kind, "else": plain_group},
    }
    return {"space": members, "parameter": parameter}


def _kind_value_schema(kind: str) -> Schema:
    """Return the schema of the value under a kind's key, such as `[low, high]` for `float`."""
    return described(*CONTENTS.get(kind, ({}, None)))


def _kind_schema(kind: str) -> Schema:
    """Return the schema of a whole parameter of one kind, with the options that it takes."""
    parameter, options = KINDS[kind]
    about = {"when": "The condition under which it is in the config"}
    about |= documented_arguments(parameter) if parameter else {}
    properties = {n: described(OPTION_SHAPES.get(n, {}), about.get(n)) for n in options}
    if kind in LITERAL_KINDS:
        meaning = 'Whether each value is Python text, such as "(64, 32)"'
        properties["literal"] = described({"type": "boolean"}, meaning)
    required = ["times"] if "times" in options else []
    return closed({kind: {}} | properties, *required)


def _foreign_notations() -> list[Schema]:
    """Return schemas for other tuners' ways to write a parameter, which must not pass as groups."""
    ranges = [closed(dict.fromkeys(ends, NUMBER), *ends) for ends in FOREIGN_BOUNDS]
    kinds = closed({name: {"type": "array"} for name in FOREIGN_KINDS})
    return [*ranges, kinds | {"maxProperties": 1}]


def search() -> Schema:
    """Return the schema of the `search` option."""
    return _algorithm_schema(SEARCHERS)


def scheduler() -> Schema:
    """Return the schema of the `scheduler` option."""
    return _algorithm_schema(SCHEDULERS)


def executor() -> Schema:
    """Return the schema of the `executor` option."""
    named = [(each, name) for each in (PROVIDERS, JOB_SERVICES) for name in each.classes]
    plain: dict[str, dict[str, Schema]] = {name: {} for name in WITHOUT_PROVIDER}
    return by_name(plain | {name: _argument_schemas(each, name) for each, name in named})


def _algorithm_schema(registry: Registry) -> Schema:
    """Return a schema that accepts "auto" or any algorithm in `registry`, with its arguments."""
    return by_name({"auto": {}} | {n: _argument_schemas(registry, n) for n in registry.classes})


def _argument_schemas(registry: Registry, algorithm: str) -> dict[str, Schema]:
    """Return the schema of each argument of a registered class."""
    declared = {field.name: field for field in fields(registry.load(algorithm))}
    arguments = {}
    for name, kind in registry.types(algorithm).items():
        shape = msgspec.json.schema(kind)
        if name in ON_THE_CLOCK:
            shape = either(shape, DURATION)
        arguments[name] = described(
            shape, declared[name].metadata.get("help"), declared[name].default
        )
    return arguments


def schema(arguments: Namespace) -> int:
    """Run `tunery schema`: print the JSON Schema of a sweep file."""
    print_json(sweep_file_schema())
    return 0
