"""List what the manual shows, and the format of the record. Run it to write surface.txt anew."""

import argparse
import json
import re
import typing
from pathlib import Path

import msgspec.inspect
import python_surface
from surface_manual import shows_line

from tunery.cli import arguments
from tunery.cli.schema import sweep_file_schema
from tunery.cloud._calls import _OLDER_KEYWORDS
from tunery.command.placeholders import _BUILT_IN
from tunery.jobs.containers import _BUILD_SETTINGS as BUILD_SETTINGS
from tunery.jobs.registry import JOB_SERVICES, TARGETS
from tunery.model import layout
from tunery.model.facts import Fact
from tunery.model.resources import _KEYS as RESOURCES
from tunery.record import schema
from tunery.web.server import _routes

PINNED = Path(__file__).with_name("surface.txt")
# With these Tunery's processes talk to each other. Any other is public.
OWN_VARIABLES = {"CAPTURE", "CLONE", "ESCAPED_VARIABLES", "FAMILY", "REMOTE", "STORAGE", "TRIAL"}


def pinned():
    return set(PINNED.read_text().splitlines())


def present():
    others = filter(shows_line, [*_file(), *_command_line(), *_variables(), *_rest()])
    return {*python_surface.lines(pinned()), *others, *_record()}


def _file():
    whole = sweep_file_schema()
    for key, shape in whole["properties"].items():
        yield from _setting(f"file {key}", shape)
    for case in whole["definitions"]["parameter"]["then"]["then"]["allOf"]:
        [kind] = case["if"]["required"]
        yield from (f"file space.{kind}.{key}" for key in case["then"]["properties"])
    yield from (f"file command {{{name}}}" for name in (*_BUILT_IN, "trial.env.NAME"))
    # What the schema for editors leaves out.
    yield from (f"file resources.{key}" for key in RESOURCES)
    yield from (f"file executor.*.build.{key}" for key in BUILD_SETTINGS)
    yield from (f"launch keyword {name}" for name in _OLDER_KEYWORDS)
    for name in TARGETS.classes.keys() - JOB_SERVICES.classes.keys():
        yield from (f"launch target.{name}.{key}" for key in TARGETS.types(name))


def _setting(path, shape):
    yield path + (f" = {json.dumps(shape['default'])}" if "default" in shape else "")
    yield from _within(path, shape)


def _within(path, shape):
    yield from (f"{path}: {word}" for word in shape.get("enum", ()))
    properties = dict(shape.get("properties", {}))
    if "if" in shape:
        name = shape["if"]["properties"]["name"]["const"]
        path, properties = f"{path}.{name}", dict(shape["then"]["properties"])
    for key, inner in properties.items():
        if key != "name":
            yield from _setting(f"{path}.{key}", inner)
    others = [shape.get("items"), shape.get("additionalProperties")]
    for inner in (*shape.get("anyOf", ()), *shape.get("allOf", ()), *others):
        if isinstance(inner, dict):
            yield from _within(path, inner)


def _command_line():
    parser, commands = arguments._build()
    yield from (f"cli {flag}" for flag in parser._option_string_actions)
    for name, command in commands.items():
        actions = [each for each in command._actions if each.help != argparse.SUPPRESS]
        forms = {"?": "[{}]", "*": "[{}...]", "+": "{}..."}
        words = (
            forms.get(a.nargs, "{}").format(a.metavar) for a in actions if not a.option_strings
        )
        yield " ".join(["cli", name, *words])
        flags = {line for action in actions if action.dest != "help" for line in _flag(action)}
        if name in ("plan", "convert"):
            shared = {
                line for a in commands["run"]._actions if a.dest != "help" for line in _flag(a)
            }
            flags = flags - shared | {"[the flags of run]"} if flags >= shared else flags
        yield from (f"cli {name} {flag}" for flag in flags)


def _flag(action):
    for flag in action.option_strings:
        line = flag + (" VALUE" if action.nargs != 0 else "") + " (required)" * action.required
        yield line + (
            f" = {action.default}" if str(action.default) not in ("None", "False", "[]") else ""
        )
        yield from (f"{flag} {choice}" for choice in action.choices or ())


def _variables():
    for file in python_surface.SOURCE.rglob("*.py"):
        names = set(re.findall(r'"TUNERY_(\w+)"', file.read_text())) - OWN_VARIABLES
        yield from (f"env TUNERY_{name}" for name in names)


def _rest():
    api = _routes(None).openapi()
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            route = f"rest {method.upper()} {path}"
            status, answer = min(operation["responses"].items())
            yield f"{route} -> {status} {_shape_name(answer)}"
            if body := operation.get("requestBody"):
                yield f"{route} <- {_shape_name(body)}"
            for each in operation.get("parameters", ()):
                if each["in"] == "query":
                    yield from _setting(f"{route} ?{each['name']}", each["schema"])
    for name, shape in api["components"]["schemas"].items():
        for field, inner in shape["properties"].items():
            yield from _setting(f"rest {name}.{field}", inner)


def _shape_name(message):
    return re.search(r"schemas/(\w+)", json.dumps(message["content"]))[1]


def _record():
    yield from (f"record path {value}" for name, value in vars(layout).items() if name.isupper())
    for table, columns in re.findall(r"CREATE TABLE (\w+) \((.*?)\);", schema.TABLES, re.DOTALL):
        yield f"record table {table}({' '.join(columns.split())})"
    for fact in typing.get_args(Fact):
        yield from _fields(msgspec.inspect.type_info(fact))


def _fields(kind):
    """Defaults too: a value that equals its field's is not written."""
    name = kind.tag or kind.cls.__name__
    for place, field in enumerate(kind.fields):
        path = f"record {name}{f'[{place}]' if kind.array_like else ''}.{field.encode_name}"
        default = field.default
        if not field.required and default is msgspec.NODEFAULT:
            default = field.default_factory()
        is_bare = field.required or isinstance(default, msgspec.Struct)
        yield path + ("" if is_bare else f" = {msgspec.json.encode(default).decode()}")
        yield from _inside(path, field.type)


def _inside(path, kind):
    if isinstance(kind, msgspec.inspect.StructType):
        yield from _fields(kind)
    yield from (f"{path}: {word}" for word in getattr(kind, "values", ()))
    for inner in (*getattr(kind, "types", ()), getattr(kind, "item_type", None)):
        yield from _inside(path, inner) if inner else ()


if __name__ == "__main__":
    before, now = pinned(), present()
    for line in sorted(before ^ now):
        print("+" if line in now else "-", line)
    PINNED.write_text("".join(f"{line}\n" for line in sorted(now)))
