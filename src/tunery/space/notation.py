"""Converts a space between its Python form and its notation in sweep files and the record.

It also recognizes typos and the notations of other tuners, in order to suggest the right form.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields

from tunery.model.errors import InputError, under, unknown
from tunery.model.user_values import MAX_DEPTH, plain, short_repr
from tunery.model.values import Json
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
_PAIRS = {"float": "[low, high]", "int": "[low, high]", "normal": "[mean, sd]"}

GROUP_FIX = "For a group of parameters with these names, write {group: {...}}."
_FLOAT = "{float: [low, high]}"
_LOG_FLOAT = "{float: [low, high], log: true}"
_INT = "{int: [low, high]}"
_CHOICE = "[a, b, c]"

# How other tuners write a parameter, and how it is written here.
FOREIGN_KINDS = {
    **dict.fromkeys(["values", "choices", "options", "categorical", "grid_search"], _CHOICE),
    **dict.fromkeys(["uniform", "quniform", "range", "bounds", "real"], _FLOAT),
    **dict.fromkeys(["loguniform", "log_uniform", "logfloat", "log_float"], _LOG_FLOAT),
    **dict.fromkeys(["integer", "randint", "int_uniform"], _INT),
    "gaussian": "{normal: [mean, sd]}",
}
FOREIGN_BOUNDS = [("min", "max"), ("low", "high"), ("lower", "upper"), ("min_value", "max_value")]
_OPTIONS = {"log", "step", "count", "weights", "ordered", "when"}
_FOREIGN_OPTIONS = {"type", "distribution", "scale", "sampling", "q", "probabilities", "default"}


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
    """Parse a group. With `explicit` it is surely a group, so `when` may name a parameter."""
    members, when = split_group(data)
    if explicit and _kinds(when):
        members, when = dict(data), None
    group: Group = {} if when is None else {"when": when}
    for name, member in members.items():
        with under(str(name)):
            group[name] = _entry(member, depth + 1)
    return group


def _entry(data: Json, depth: int) -> Entry:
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
    if isinstance(entry, dict):
        # Always spelled out, so that no name in it can make it look like something else.
        members, when = split_group(entry)
        return {"group": describe_space(members)} | ({"when": plain(when)} if when else {})
    kind = next(kind for kind, (cls, _) in KINDS.items() if cls and isinstance(entry, cls))
    names = KINDS[kind][1]
    arguments = [getattr(entry, field.name) for field in fields(entry) if field.name not in names]
    if isinstance(entry, Repeat):
        content = _describe(entry.parameter)
    else:
        content = plain(arguments if kind in _PAIRS else arguments[0])
    options = {
        name: plain(value)
        for name in names
        if (value := getattr(entry, name)) is not None and value is not False
    }
    return content if not options and _can_be_bare(kind, content) else {kind: content, **options}


def _can_be_bare(kind: str, content: Json) -> bool:
    """Return True if the short form, a plain list or scalar, would be read back the same."""
    if kind == "choice":
        return not any(isinstance(value, list | dict) for value in content)
    return kind == "value" and isinstance(content, int | float | str)


def refuse_lookalike(data: Mapping[str, Json]) -> None:
    """Raise `InputError` if a mapping that would be a group looks like a miswritten parameter."""
    names = [key for key in data if key not in _OPTIONS and key not in _FOREIGN_OPTIONS]
    # Beside other members, as in {in: [32, 64], out: [8, 16]}, a name is no misspelt kind.
    members = [
        key for key in names if not any(_is_typo_of(str(key), option) for option in _OPTIONS)
    ]
    for key in members if len(members) == 1 else ():
        for kind, fits in _CONTENTS.items():
            if _is_typo_of(str(key).lower(), kind) and fits(data[key]):
                raise InputError(
                    f"unknown kind of parameter {key!r}. Did you mean {kind!r}? {GROUP_FIX}",
                    (key,),
                )
    if len(names) == 1 and names[0] in FOREIGN_KINDS and isinstance(data[names[0]], list):
        raise InputError(
            f"unknown kind of parameter {names[0]!r}. Write {FOREIGN_KINDS[names[0]]}. {GROUP_FIX}",
            (names[0],),
        )
    for low, high in FOREIGN_BOUNDS:
        if set(names) == {low, high} and _is_pair([data[low], data[high]]):
            ends = f"[{data[low]}, {data[high]}]"
            raise InputError(
                f"a range is written {{float: {ends}}} or {{int: {ends}}}, not with {low!r} and "
                f"{high!r}. {GROUP_FIX}"
            )
    if len(names) == 2 and "times" in names and any(_is_typo_of(str(n), "repeat") for n in names):
        raise InputError(f"a list of draws is written {{repeat: ..., times: ...}}. {GROUP_FIX}")
    if "distribution" in data and set(names) == {"mu", "sigma"}:
        raise InputError(f"a normal distribution is written {{normal: [mean, sd]}}. {GROUP_FIX}")


def _is_typo_of(word: str, kind: str) -> bool:
    """Return True if `word` is `kind` with its letters mixed up, or one added, lost or changed."""
    if word in ("init", "values"):  # Words in their own right.
        return False
    return (
        sorted(word) == sorted(kind)
        or word in _less_one_letter(kind)
        or kind in _less_one_letter(word)
        or (len(word) == len(kind) > 3 and sum(map(str.__ne__, word, kind)) == 1)
    )


def _less_one_letter(word: str) -> list[str]:
    return [word[:place] + word[place + 1 :] for place in range(len(word))]


def _is_pair(value: Json) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(_is_number, value))


def _is_number(value: Json) -> bool:
    try:
        float(value)  # Quoted numbers too: that is a second mistake, not a sign of a group.
    except (TypeError, ValueError, OverflowError):
        return False
    return not isinstance(value, bool)


# What each kind holds. Without that, `file: data.csv` or `repeats: 3` is just a member.
_CONTENTS: dict[str, Callable[[Json], bool]] = {
    "float": _is_pair,
    "int": _is_pair,
    "normal": _is_pair,
    "choice": lambda value: isinstance(value, list),
    "files": lambda value: isinstance(value, str) and "*" in value,
    "value": lambda value: True,
}
