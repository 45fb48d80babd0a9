"""Describes a sweep's parameters for the page's axes and forms."""

import json
from collections.abc import Iterator, Mapping, Sequence

from tunery.display.text import exact_value
from tunery.engine.sweep_state import SweepState
from tunery.model.values import Json
from tunery.space.edits import entry_at
from tunery.space.notation import parse_space
from tunery.space.parameters import Choice, Files, Float, Int, Normal, Repeat, split_group


def parameters_of(
    sweep_state: SweepState, spaces: Sequence[dict[str, Json]]
) -> list[dict[str, Json]]:
    """Describe each parameter. `spaces` are those that the sweep has had.

    Older trials keep the values that an edit has ruled out. So a parameter that was edited out has
    the kind `removed`, and a constant that has not always been the same has the kind `fixed`.
    """
    space = sweep_state.spec.space
    current, entries = dict(_members(parse_space(space), "", [])), entries_in(space, sweep_state)
    for earlier in (each for each in spaces if each != space):
        earlier_entries = entries_in(earlier, sweep_state)
        for name, was in _members(parse_space(earlier), "", []):
            now = current.setdefault(name, was | {"kind": "removed"})
            if now["kind"] == "constant" and earlier_entries.get(name) != entries.get(name):
                current[name] = was | now | {"kind": "fixed"}
    return [
        {"name": name, "entry": entry, **current.get(name, {"kind": "removed"})}
        for name, entry in entries.items()
    ]


def entries_in(space: dict[str, Json], sweep_state: SweepState) -> dict[str, str]:
    """Return each parameter's entry in `space` as JSON text, in which 1 and 1.0 stay apart."""
    texts, declared = {}, sweep_state.opened.spec.paths
    for path in sweep_state.paths:
        entry = entry_at(space, path)
        if path not in declared and isinstance(entry, dict):
            # A drawn parameter's condition is inferred. An edit that repeated it would be refused.
            entry = {key: value for key, value in entry.items() if key != "when"}
        texts[".".join(path)] = json.dumps(entry, ensure_ascii=False)
    return texts


def _members(
    group: Mapping[str, object], prefix: str, conditions: list[object]
) -> Iterator[tuple[str, dict[str, Json]]]:
    """Yield the dotted name and the description of each parameter in a group and its subgroups."""
    members, when = split_group(group)
    for name, entry in members.items():
        if isinstance(entry, dict):
            yield from _members(entry, f"{prefix}{name}.", [*conditions, when])
        else:
            every = filter(None, [*conditions, when, getattr(entry, "when", None)])
            yield prefix + name, {**_domain(entry), "when": " and ".join(map(_in_words, every))}


def _domain(entry: object) -> dict[str, Json]:
    """Describe the kind of a parameter, and the values that it can take."""
    match entry:
        case Float() | Int():
            ends = {"low": entry.low, "high": entry.high, "step": entry.step}
            return {"kind": "number", "log": entry.log, "whole": isinstance(entry, Int), **ends}
        case Normal():
            return {"kind": "number", "log": entry.log, "step": entry.step}
        case Choice():
            return {
                "kind": "choice",
                "choices": list(entry.values),
                **_ambiguous_floats(list(entry.values)),
            }
        case Files():
            return {"kind": "file"}
        case Repeat():
            return {"kind": "list"}
    return {"kind": "constant"}


def _ambiguous_floats(values: list[Json]) -> dict[str, Json]:
    """Spell out each choice such as 1.0, which JavaScript can't tell from the choice 1."""
    ints = {value for value in values if type(value) is int}
    texts = {
        str(at): exact_value(v) for at, v in enumerate(values) if type(v) is float and v in ints
    }
    return {"spelled": texts} if texts else {}


def _in_words(when: object) -> str:
    """Describe a `when` condition in words."""
    if not isinstance(when, Mapping):
        return str(when)
    return " and ".join(
        f"{name} is "
        f"{' or '.join(map(exact_value, wanted if isinstance(wanted, list) else [wanted]))}"
        for name, wanted in when.items()
    )
