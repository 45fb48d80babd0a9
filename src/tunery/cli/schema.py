"""Pieces of JSON Schema, in draft 7, which is the one that editors know best."""

import inspect
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, get_args

import msgspec

from tunery.cli.arguments import split_help
from tunery.cli.output import print_json
from tunery.command.arguments import STYLES
from tunery.command.command import CAPTURED, Command
from tunery.executors.registry import PROVIDERS, WITHOUT_PROVIDER
from tunery.formats.native import COMMAND_KEYS
from tunery.jobs.registry import JOB_SERVICES
from tunery.model.options import LOGGERS, OPTIONS, Options
from tunery.model.registry import Registry
from tunery.model.resources import Request
from tunery.model.spec import Budget, Stopping
from tunery.schedulers.registry import ON_THE_CLOCK, SCHEDULERS
from tunery.searchers.registry import SEARCHERS
from tunery.space.notation import FOREIGN_BOUNDS, FOREIGN_KINDS, KINDS

Schema = dict[str, Any]

TEXT: Schema = {"type": "string", "minLength": 1}
SWITCH: Schema = {"type": "boolean"}
NUMBER: Schema = {"type": "number"}
POSITIVE: Schema = {"type": "number", "exclusiveMinimum": 0}
ENTRY: Schema = {"$ref": "#/definitions/parameter"}
SPACE: Schema = {"$ref": "#/definitions/space"}

_ARGUMENT = re.compile(r"^    (\w+): (.+(?:\n        .+)*)", re.MULTILINE)

_TYPES = {field.name: field.type for field in fields(Options)}
_WORD: Schema = {"type": ["string", "number"]}

_AMOUNT: Schema = {"type": "number", "exclusiveMinimum": 0}
_PRICED: Schema = {"minProperties": 1, "dependencies": {"cost": ["per_hour"], "per_hour": ["cost"]}}

_LOGGERS = {name: dict.fromkeys(arguments, TEXT) for name, arguments in LOGGERS.items()}

_ABOUT = {
    "time_attr": "The clock for the other arguments: step, time or a metric's name",
    "max_t": "Where a trial counts as completed. By default, max_steps",
    "stop_last_trials": "If false, trials go on past max_t unjudged",
    "grace_period": "No trial is judged before this",
    "reduction_factor": "One trial in this many goes on from each rung",
    "brackets": "Each further bracket begins a rung later",
    "promote": "Pause trials in place of stopping them",
    "taper": "Let fewer trials go on from later rungs",
    "min_samples_required": "The fewest other trials to compare with",
    "min_time_slice": "The least progress between two pauses for want of others",
    "hard_stop": "If false, a poor trial is paused, and finishes when nothing else waits",
    "evaluation_interval": "Trials are judged at the multiples of this",
    "delay_evaluation": "No trial is judged before this",
    "slack_factor": "How far behind the best trial another may be, as a ratio",
    "slack_amount": "How far behind the best trial another may be, in the metric's units",
    "truncation_percentage": "The share of trials that count as the worst, and are stopped",
    "exclude_finished_jobs": "Compare only with trials that have not ended",
    "min_iter": "The first rung, in logs of the metric",
    "max_iter": "The rungs lie below this, in logs of the metric",
    "s": "How many rungs lie below max_iter",
    "eta": "The ratio between rungs. One trial in this many goes on",
    "strict": "Compare the value at the rung, not the best so far",
    "perturbation_interval": "How often a member is judged and saved",
    "burn_in_period": "No member is replaced before this",
    "quantile_fraction": "The share that counts as the best, and as the worst",
    "custom_explore_fn": "In Python: a function that changes a child's config last of all",
    "require_attrs": "Halt if reports lack the clock or the objective",
    "synch": "All members pause at each interval, and are compared at the same step",
    "hyperparam_mutations": "What may change during training: names, or a mapping to parameters",
    "resample_probability": "The chance that a value is drawn anew",
    "perturbation_factors": "A number that isn't drawn anew is multiplied by one of these",
    "hyperparam_bounds": "What may change during training, each with its [low, high]",
    "schedule": "A PBT sweep's folder, or a list of steps and configs",
    "n_startup_trials": "How many trials are drawn before a model is fitted",
    "n_ei_candidates": "How many candidates are weighed for each trial",
    "gamma": "The share of results that count as good",
    "population_size": "How many trials make up a generation",
    "keep_top_ratio": "The share of a generation that may be parents",
    "selection_bound": "The chance that a child takes one gene from a second parent",
    "crossover_bound": "The chance that a child is a crossover of two parents",
}


def whole(least: int) -> Schema:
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
    shape = {"type": "object", "properties": dict(properties), "additionalProperties": False}
    return shape | {"required": list(required)} if required else shape


def amount(unit: str) -> Schema:
    """A number, or text such as `1h 30m`."""
    return either(POSITIVE, {"type": "string", "pattern": rf"^(\d+(\.\d+)? ?({unit})? ?)+$"})


DURATION = amount("ms|s|min|m|h|d")
SIZE = amount("[kKmMgGtT]i?[bB]?|[bB]")


def described(shape: Schema, description: str | None, default: object = None) -> Schema:
    # Draft 7 passes over whatever stands beside a `$ref`.
    shape = {"allOf": [shape]} if "$ref" in shape else dict(shape)
    if description:
        shape["description"] = description[0].upper() + description[1:].removesuffix(".") + "."
    if isinstance(default, str | int | float):
        shape["default"] = default
    return shape


def by_name(choices: Mapping[str, Mapping[str, Schema]]) -> Schema:
    """A name, or a mapping of `name` and the arguments that go with it."""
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


def documented_arguments(kind: type) -> dict[str, str]:
    """What a docstring says under `Args:`."""
    found = _ARGUMENT.findall(inspect.getdoc(kind) or "")
    return {name: " ".join(text.split()) for name, text in found}


_COUNT = whole(1)
_REPLICAS = {"replicas": either(_WORD, pair_of(_COUNT))}
_KEPT = either(whole(0), one_of(["all"]))
_SOURCE = closed({"regex": TEXT, "file": TEXT}) | {"minProperties": 1}
_RULES = {name: NUMBER if name == "target" else _COUNT for name in Stopping.__struct_fields__}

SHAPES: dict[str, Schema] = {
    "command": either(TEXT, list_of(_WORD) | {"minItems": 1}),
    "env": mapping_of({"type": ["string", "number", "boolean"]}),
    "args": one_of(STYLES),
    "metrics": mapping_of(either(TEXT, _SOURCE)),
    "own_folders": one_or_more(TEXT),
    "capture": one_or_more(one_of(CAPTURED)),
    "stop": closed(_RULES),
    "initial": one_or_more({"type": "object"}),
    "callbacks": one_or_more(by_name(_LOGGERS)),
    "resources": closed(dict.fromkeys(Request.__struct_fields__, _WORD) | _REPLICAS),
    "keep": either(_KEPT, closed({"best": _KEPT, "size": SIZE})),
    **dict.fromkeys(["minimize", "maximize", "constraints", "warm_start"], one_or_more(TEXT)),
    **dict.fromkeys(["trials", "repeats", "min_steps", "workers"], _COUNT),
    "max_steps": either(_COUNT, TEXT),
    "budget": closed(dict.fromkeys(Budget.__struct_fields__, _AMOUNT)) | _PRICED,
    **dict.fromkeys(["seed", "trial_seed", "retries", "abort_after"], whole(0)),
    **dict.fromkeys(["timeout", "trial_timeout"], DURATION),
    **dict.fromkeys(["base_config", "step_metric", "checkpoints", "path"], TEXT),
    **dict.fromkeys(["storage", "listen"], TEXT),
    **dict.fromkeys(["shell", "reuse", "fresh", "retry_failed", "quiet"], SWITCH),
    **{name: one_of(get_args(_TYPES[name])) for name in ("score", "on_change")},
}


def sweep_file_schema() -> Schema:
    known = SHAPES | {"search": search(), "scheduler": scheduler()}
    known["executor"] = executor()
    properties = {
        "space": described(SPACE, "The parameters, by name"),
        "function": described(TEXT, "What to call: file.py:name or package.module:name"),
    }
    about = documented_arguments(Command)
    for name in COMMAND_KEYS:
        properties[name] = described(known.get(name, {}), about.get(name))
    for name, option in OPTIONS.items():
        text = split_help(option["about"])[1].removesuffix("; repeatable")
        properties[name] = described(known.get(name, {}), text, getattr(Options, name))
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
CONTENTS: dict[str, tuple[Schema, str]] = {
    "float": (pair_of(NUMBER), "[low, high]: a real number, both ends included"),
    "int": (pair_of({"type": "integer"}), "[low, high]: a whole number, both ends included"),
    "normal": (pair_of(NUMBER), "[mean, sd]: a real number from a bell curve"),
    "choice": ({"type": "array", "minItems": 1}, "One of these values"),
    "files": (TEXT, "A glob: one of the files that it matches"),
    "repeat": (ENTRY, "A list of independent draws of this parameter"),
    "value": ({}, "A constant, which may be a list, a mapping or null"),
    "group": (SPACE, "A nested group of parameters, whatever their names"),
}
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
    # `when` may be a condition or a parameter's name.
    members: Schema = mapping_of(ENTRY) | {"properties": {"when": {}}}
    names_a_kind = either(*({"required": [kind]} for kind in KINDS))
    of_a_kind = {"allOf": [{"if": {"required": [kind]}, "then": _kind(kind)} for kind in KINDS]}
    plain_group = members | {"minProperties": 1, "not": either(*_other_tuners())}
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
    return described(*CONTENTS.get(kind, ({}, None)))


def _kind(kind: str) -> Schema:
    parameter, options = KINDS[kind]
    about = {"when": "The condition under which it is in the config"}
    about |= documented_arguments(parameter) if parameter else {}
    properties = {n: described(OPTION_SHAPES.get(n, {}), about.get(n)) for n in options}
    required = ["times"] if "times" in options else []
    return closed({kind: {}} | properties, *required)


def _other_tuners() -> list[Schema]:
    """Their ways to write a parameter, which would otherwise pass for a group."""
    ranges = [closed(dict.fromkeys(ends, NUMBER), *ends) for ends in FOREIGN_BOUNDS]
    kinds = closed({name: {"type": "array"} for name in FOREIGN_KINDS})
    return [*ranges, kinds | {"maxProperties": 1}]


def search() -> Schema:
    return _choices(SEARCHERS)


def scheduler() -> Schema:
    return _choices(SCHEDULERS)


def executor() -> Schema:
    named = [(each, name) for each in (PROVIDERS, JOB_SERVICES) for name in each.classes]
    plain: dict[str, dict[str, Schema]] = {name: {} for name in WITHOUT_PROVIDER}
    return by_name(plain | {name: _arguments(each, name) for each, name in named})


def _choices(registry: Registry) -> Schema:
    return by_name({"auto": {}} | {n: _arguments(registry, n) for n in registry.classes})


def _arguments(registry: Registry, algorithm: str) -> dict[str, Schema]:
    defaults = {field.name: field.default for field in fields(registry.load(algorithm))}
    arguments = {}
    for name, kind in registry.types(algorithm).items():
        shape = msgspec.json.schema(kind)
        if name in ON_THE_CLOCK:
            shape = either(shape, DURATION)
        arguments[name] = described(shape, _ABOUT.get(name), defaults[name])
    return arguments


def schema(arguments: Namespace) -> int:
    print_json(sweep_file_schema())
    return 0
