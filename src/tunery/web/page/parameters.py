"""A sweep's parameters, as the page needs them for its axes and its form."""

from collections.abc import Iterator, Mapping

from tunery.display.text import exact
from tunery.engine.sweep_state import SweepState
from tunery.model.values import Json
from tunery.space.notation import parse_space
from tunery.space.parameters import (
    Choice,
    Files,
    Float,
    Int,
    Normal,
    Repeat,
    split_group,
)


def parameters_of(sweep_state: SweepState) -> list[dict[str, Json]]:
    """Those that an edit has taken out of the space are `removed`: older trials have them."""
    current = dict(_members(parse_space(sweep_state.spec.space), "", []))
    names = (".".join(path) for path in sweep_state.paths)
    return [{"name": name, **current.get(name, {"kind": "removed"})} for name in names]


def _members(
    group: Mapping[str, object], prefix: str, conditions: list[object]
) -> Iterator[tuple[str, dict[str, Json]]]:
    members, when = split_group(group)
    for name, entry in members.items():
        if isinstance(entry, dict):
            yield from _members(entry, f"{prefix}{name}.", [*conditions, when])
        else:
            every = filter(None, [*conditions, when, getattr(entry, "when", None)])
            yield prefix + name, {**_domain(entry), "when": " and ".join(map(_in_words, every))}


def _domain(entry: object) -> dict[str, Json]:
    match entry:
        case Float() | Int():
            ends = {"low": entry.low, "high": entry.high, "step": entry.step}
            return {"kind": "number", "log": entry.log, "whole": isinstance(entry, Int), **ends}
        case Normal():
            return {"kind": "number", "log": entry.log, "step": entry.step}
        case Choice():
            return {"kind": "choice", "choices": list(entry.values), **_twins(list(entry.values))}
        case Files():
            return {"kind": "file"}
        case Repeat():
            return {"kind": "list"}
    return {"kind": "constant"}


def _twins(values: list[Json]) -> dict[str, Json]:
    """Spell out each choice such as 1.0, which JavaScript can't tell from the choice 1."""
    ints = {value for value in values if type(value) is int}
    texts = {str(at): exact(v) for at, v in enumerate(values) if type(v) is float and v in ints}
    return {"spelled": texts} if texts else {}


def _in_words(when: object) -> str:
    if not isinstance(when, Mapping):
        return str(when)
    return " and ".join(
        f"{name} is {' or '.join(map(exact, wanted if isinstance(wanted, list) else [wanted]))}"
        for name, wanted in when.items()
    )
