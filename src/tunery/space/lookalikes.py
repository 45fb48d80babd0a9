"""Recognizes a mapping in a space that looks like a miswritten parameter.

Such a mapping has a typo, or is in another tuner's notation. Without this check, `notation.py`
would read it as a group of parameters. The error suggests the right form.
"""

from collections.abc import Callable, Mapping

from tunery.model.errors import InputError
from tunery.model.values import Json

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


def refuse_lookalike(data: Mapping[str, Json]) -> None:
    """Raise `InputError` if a mapping that would be a group looks like a miswritten parameter."""
    names = [key for key in data if key not in _OPTIONS and key not in _FOREIGN_OPTIONS]
    # A name with others beside it is not a typo. In {in: [32, 64], out: [8, 16]}, `in` isn't `int`.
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
    if word in ("init", "values"):  # These are real words, and not typos.
        return False
    return (
        sorted(word) == sorted(kind)
        or word in _with_a_letter_dropped(kind)
        or kind in _with_a_letter_dropped(word)
        or (len(word) == len(kind) > 3 and sum(map(str.__ne__, word, kind)) == 1)
    )


def _with_a_letter_dropped(word: str) -> list[str]:
    return [word[:place] + word[place + 1 :] for place in range(len(word))]


def _is_pair(value: Json) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(_is_number, value))


def _is_number(value: Json) -> bool:
    try:
        float(value)  # A quoted number counts, since quotes don't make the mapping a group.
    except (TypeError, ValueError, OverflowError):
        return False
    return not isinstance(value, bool)


# A key is a typo of a kind only if its value suits that kind. So `file: data.csv` is not one.
_CONTENTS: dict[str, Callable[[Json], bool]] = {
    "float": _is_pair,
    "int": _is_pair,
    "normal": _is_pair,
    "choice": lambda value: isinstance(value, list),
    "files": lambda value: isinstance(value, str) and "*" in value,
    "value": lambda value: True,
}
