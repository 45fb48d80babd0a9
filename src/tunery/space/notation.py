"""Converts a space between its Python form and its notation in sweep files and the record."""

from collections.abc import Iterable, Mapping
from dataclasses import fields

from tunery.model.choices import parse_literal, recorded, recorded_choices
from tunery.model.errors import InputError, under, unknown
from tunery.model.user_values import MAX_DEPTH, plain, short_repr
from tunery.model.values import Json
from tunery.space.lookalikes import GROUP_FIX, refuse_lookalike
from tunery.space.parameters import (
    Choice,
    Entry,
    Files,
    Float,
    Group,
    Int,
    Normal,
    Parameter,
    Repeat,
    Value,
    as_entry,
    split_group,
)

# Each kind's class, and the options that may stand beside it.
KINDS: dict[str, tuple[type[Parameter] | None, tuple[str, ...]]] = {
    "float": (Float, ("log", "step", "count", "round", "beta", "when")),
    "int": (Int, ("log", "step", "count", "when")),
    "normal": (Normal, ("log", "step", "round", "when")),
    "choice": (Choice, ("weights", "ordered", "when")),
    "files": (Files, ("match", "when")),
    "repeat": (Repeat, ("times", "when")),
    "value": (Value, ("when",)),
    "group": (None, ("when",)),
}
LITERAL_KINDS = ("choice", "value")
"""The kinds that take `literal`, which says that their values are Python text."""
_PAIRS = {"float": "[low, high]", "int": "[low, high]", "normal": "[mean, sd]"}


def parse_space(data: Json) -> dict[str, object]:
    """Return the Python form of a space that is written as in a sweep file."""
    with under("space"):
        if not isinstance(data, Mapping):
            raise InputError(
                "must be a mapping of names to parameters, such as {lr: {float: [0, 1]}}, not "
                f"{'nothing' if data is None else short_repr(data)}."
            )
        return _members(data, depth=0, explicit=True)


def describe_space(group: Group) -> dict[str, Json]:
    """Return a space in the notation of a sweep file. Classes and functions become text."""
    described = {name: _describe(entry) for name, entry in group.items()}
    if isinstance(described.get("when"), str):  # Bare, it would be read as a condition.
        described["when"] = {"value": described["when"]}
    return described


def _members(data: Mapping[str, Json], depth: int, *, explicit: bool) -> Group:
    """Parse a group's members. In an `explicit` group, a parameter may be named `when`."""
    members, when = split_group(data)
    if explicit and _kinds(when):
        members, when = dict(data), None
    group: Group = {} if when is None else {"when": when}
    for name, member in members.items():
        with under(str(name)):
            group[name] = _entry(member, depth + 1)
    return group


def _entry(data: Json, depth: int) -> Entry:
    """Parse one entry of a space: a constant, a list of choices, a parameter or a group."""
    if depth > MAX_DEPTH:
        raise InputError(f"the space is nested more than {MAX_DEPTH} deep. Make it flatter.")
    if data is None:
        raise InputError(
            "has no value. Give it one, such as {float: [0, 1]}, and check the indentation. "
            "For a constant null write {value: null}."
        )
    if isinstance(data, list):
        _refuse_ranges_in(plain(data))
    if not isinstance(data, Mapping):
        return as_entry(data)
    match _kinds(data):
        case []:
            refuse_lookalike(data)
            return as_entry(_members(data, depth, explicit=False))
        case [kind]:
            return _of_kind(kind, data, depth)
        case kinds:
            raise InputError(
                f"is {' and '.join(map(repr, kinds))} at once. Keep one. {GROUP_FIX}", (kinds[1],)
            )


def _of_kind(kind: str, data: Mapping[str, Json], depth: int) -> Entry:
    """Parse a mapping that names one kind, such as `{float: [0, 1], log: true}`."""
    parameter, known = KINDS[kind]
    options = dict(data)
    content = options.pop(kind)
    is_literal = options.pop("literal", False) if kind in LITERAL_KINDS else False
    if not isinstance(is_literal, bool):
        raise InputError(f"must be true or false, not {short_repr(is_literal)}.", ("literal",))
    if is_literal:
        with under(kind):
            is_listed = kind == "choice" and isinstance(content, list)
            content = list(map(parse_literal, content)) if is_listed else parse_literal(content)
    for name in map(str, options):
        if name not in known:
            raise InputError(f"{unknown(f'{kind} option', name, known)} {GROUP_FIX}", (name,))
    if parameter is None:
        return _group(content, options.get("when"), depth)
    if kind == "repeat" and "times" not in options:
        raise InputError(f"`repeat` needs `times`: a number or a parameter's name. {GROUP_FIX}")
    with under(kind):
        if kind in _PAIRS and not (isinstance(content, list) and len(content) == 2):
            raise InputError(f"must be {_PAIRS[kind]}, not {short_repr(content)}. {GROUP_FIX}")
        if kind == "repeat":
            content = _entry(content, depth + 1)
    return parameter(*(content if kind in _PAIRS else [content]), **options)


def _group(content: Json, when: Json, depth: int) -> Entry:
    """Parse the content of `{group: ...}`, and the `when` that stands beside it, if any."""
    with under("group"):
        if not isinstance(content, Mapping):
            raise InputError(
                f"must be a mapping of parameters, not {short_repr(content)}. {GROUP_FIX}"
            )
        group = _members(content, depth, explicit=True)
    if when is None:
        return as_entry(group)
    if "when" in group:
        raise InputError("the group has a `when` inside it too. Keep one.", ("when",))
    if not isinstance(when, str | Mapping):
        raise InputError(
            f"must be a mapping such as {{optimizer: sgd}} or an expression, "
            f"not {short_repr(when)}.",
            ("when",),
        )
    return as_entry({**group, "when": when})


def _kinds(data: Json) -> list[str]:
    """Return the keys of a mapping that name a kind of parameter, such as `float`."""
    return [key for key in data if key in KINDS] if isinstance(data, Mapping) else []


def _refuse_ranges_in(values: Iterable[Json]) -> None:
    """Raise `InputError` if an item of a choice looks like a parameter."""
    for value in values:
        if isinstance(value, dict):
            if any(isinstance(value[kind], list) for kind in _kinds(value) if kind != "value"):
                raise InputError(
                    f"{short_repr(value)} is inside a choice, where nothing is tuned. Make it a "
                    "parameter of its own, with `when` if it belongs to one choice. If it is "
                    "meant as it stands, write {choice: [...]}."
                )
            _refuse_ranges_in(value.values())
        elif isinstance(value, list):
            _refuse_ranges_in(value)


def _describe(entry: Entry) -> Json:
    """Return one entry of a space in the notation of a sweep file."""
    if isinstance(entry, dict):
        # Always spelled out, so that no name in it can make it look like something else.
        members, when = split_group(entry)
        return {"group": describe_space(members)} | ({"when": recorded(when)} if when else {})
    if isinstance(entry, Float | Int) and entry.low == entry.high:
        entry = Value(entry.low, when=entry.when)
    (kind, content), *options = (described := spelled_out(entry)).items()
    return content if not options and _can_be_bare(kind, content) else described


def spelled_out(parameter: Parameter) -> dict[str, Json]:
    """Return a parameter in the notation of a sweep file, with its kind as the first key."""
    kind = next(kind for kind, (cls, _) in KINDS.items() if cls and isinstance(parameter, cls))
    names = KINDS[kind][1]
    arguments = [getattr(parameter, f.name) for f in fields(parameter) if f.name not in names]
    if isinstance(parameter, Repeat):
        content = _describe(parameter.parameter)
    elif isinstance(parameter, Choice):
        content = recorded_choices(parameter.values)
    else:
        content = recorded(arguments if kind in _PAIRS else arguments[0])
    options = {
        name: recorded(value)
        for name in names
        if (value := getattr(parameter, name)) is not None and value is not False
    }
    return {kind: content, **options}


def _can_be_bare(kind: str, content: Json) -> bool:
    """Return True if the short form, a plain list or scalar, would be read back the same."""
    if kind == "choice":
        return not any(isinstance(value, list | dict) for value in content)
    return kind == "value" and isinstance(content, int | float | str)
