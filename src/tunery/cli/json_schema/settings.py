"""The schema of a sweep file's top level."""

from dataclasses import fields
from typing import get_args

from tunery.cli.json_schema import algorithms, shapes, space
from tunery.cli.json_schema.shapes import DURATION, NUMBER, SIZE, SPACE, SWITCH, TEXT, Schema
from tunery.cli.sweep_flags import split_help
from tunery.command.command import CAPTURED, Command
from tunery.command.styles import STYLES
from tunery.formats.native import COMMAND_KEYS
from tunery.model.callbacks import LOGGERS
from tunery.model.options import OPTIONS, Options
from tunery.model.resources import Request
from tunery.model.spec import Budget, Stopping

_TYPES = {field.name: field.type for field in fields(Options)}
_WORD: Schema = {"type": ["string", "number"]}
_COUNT = shapes.whole(1)
_AMOUNT: Schema = {"type": "number", "exclusiveMinimum": 0}
_PRICED: Schema = {"minProperties": 1, "dependencies": {"cost": ["per_hour"], "per_hour": ["cost"]}}
_REPLICAS = {"replicas": shapes.either(_WORD, shapes.pair_of(_COUNT))}
_KEPT = shapes.either(shapes.whole(0), shapes.one_of(["all"]))
_SOURCE = shapes.closed({"regex": TEXT, "file": TEXT}) | {"minProperties": 1}
_RULES = {name: NUMBER if name == "target" else _COUNT for name in Stopping.__struct_fields__}
_LOGGERS = {name: dict.fromkeys(arguments, TEXT) for name, arguments in LOGGERS.items()}

SHAPES: dict[str, Schema] = {
    "command": shapes.either(TEXT, shapes.list_of(_WORD) | {"minItems": 1}),
    "env": shapes.mapping_of({"type": ["string", "number", "boolean"]}),
    "args": shapes.one_of(STYLES),
    "metrics": shapes.mapping_of(shapes.either(TEXT, _SOURCE)),
    "own_folders": shapes.one_or_more(TEXT),
    "capture": shapes.one_or_more(shapes.one_of(CAPTURED)),
    "stop": shapes.closed(_RULES),
    "initial": shapes.one_or_more({"type": "object"}),
    "callbacks": shapes.one_or_more(shapes.by_name(_LOGGERS)),
    "resources": shapes.closed(dict.fromkeys(Request.__struct_fields__, _WORD) | _REPLICAS),
    "keep": shapes.either(_KEPT, shapes.closed({"best": _KEPT, "size": SIZE})),
    **dict.fromkeys(
        ["minimize", "maximize", "constraints", "warm_start"], shapes.one_or_more(TEXT)
    ),
    **dict.fromkeys(["trials", "repeats", "min_steps", "workers"], _COUNT),
    "max_steps": shapes.either(_COUNT, TEXT),
    "budget": shapes.closed(dict.fromkeys(Budget.__struct_fields__, _AMOUNT)) | _PRICED,
    **dict.fromkeys(["seed", "trial_seed", "retries", "abort_after"], shapes.whole(0)),
    **dict.fromkeys(["timeout", "trial_timeout"], DURATION),
    **dict.fromkeys(["base_config", "step_metric", "checkpoints", "path"], TEXT),
    **dict.fromkeys(["storage", "listen"], TEXT),
    **dict.fromkeys(["shell", "reuse", "fresh", "retry_failed", "quiet"], SWITCH),
    **{name: shapes.one_of(get_args(_TYPES[name])) for name in ("score", "on_change")},
}


def sweep_file_schema() -> Schema:
    known = SHAPES | {"search": algorithms.search(), "scheduler": algorithms.scheduler()}
    known["executor"] = algorithms.executor()
    properties = {
        "space": shapes.described(SPACE, "The parameters, by name"),
        "function": shapes.described(TEXT, "What to call: file.py:name or package.module:name"),
    }
    about = shapes.documented_arguments(Command)
    for name in COMMAND_KEYS:
        properties[name] = shapes.described(known.get(name, {}), about.get(name))
    for name, option in OPTIONS.items():
        text = split_help(option["about"])[1].removesuffix("; repeatable")
        properties[name] = shapes.described(known.get(name, {}), text, getattr(Options, name))
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Tunery sweep file",
        # Nothing is required, since flags may give the rest.
        **shapes.closed(properties),
        "dependencies": {
            "function": {"not": shapes.either(*({"required": [key]} for key in COMMAND_KEYS))}
        },
        "definitions": space.definitions(),
    }
