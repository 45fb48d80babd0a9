"""Describes, compares and merges the domains of the parameters that trials draw with `tn.suggest`.

A domain here is one parameter in the notation of a sweep file, with its kind spelled out, such as
`{"float": [0, 1]}` or `{"choice": ["a", "b"]}`.
"""

import json
from contextlib import suppress
from functools import lru_cache

from tunery.model.errors import InputError
from tunery.model.user_values import short_repr
from tunery.model.values import Json, config_key, merge_repeats
from tunery.space.domains import Scalar
from tunery.space.notation import parse_space, spelled_out
from tunery.space.parameters import Parameter
from tunery.space.space import Space

_MOST_LEVELS = 32
"""A parameter with more values than this is never taken to decide whether another is drawn."""


def domain_of(parameter: Parameter) -> Json:
    """Return the domain of a `Float`, an `Int`, a `Normal` or a `Choice`."""
    return spelled_out(parameter)


def compiled(domain: Json) -> Scalar:
    """Return a domain in the form that can be drawn from. Raise `InputError` if it is invalid."""
    return _compiled(json.dumps(domain))


@lru_cache(maxsize=1024)
def _compiled(text: str) -> Scalar:
    scalar = Space(parse_space({"value": json.loads(text)})).block.leaves[0].domain
    assert isinstance(scalar, Scalar)
    return scalar


def usable_domain(domain: Json, value: Json) -> Json:
    """Return another tool's domain, or the nearest one that Tunery can draw from."""
    if "choice" in domain:
        domain = {**domain, "choice": merge_repeats(domain["choice"])[0]}
    for candidate in (domain, {key: domain[key] for key in domain if key != "step"}):
        with suppress(InputError):
            compiled(candidate)
            return candidate
    return {"choice": [value]}


def conflict(name: str, old: Json, new: Json) -> str | None:
    """Return why two domains can't be those of one parameter, or None if they can."""
    if old == new:
        return None
    if (kind := _kind(old)) != _kind(new):
        what = "kind"
    elif old.get("log", False) != new.get("log", False):
        what = "scale"
    elif kind == "choice" and set(map(config_key, old[kind])) != set(map(config_key, new[kind])):
        what = "list of choices"
    else:
        return None
    return (
        f"tn.suggest was given another {what} for {name!r}: {short_repr(new)} after "
        f"{short_repr(old)}. Only a range's bounds may vary. Give each variant a name of its own"
    )


def merged(old: Json, new: Json) -> Json:
    """Return a domain that covers two which are not in conflict."""
    if old == new or (kind := _kind(old)) not in ("float", "int"):
        return old
    low, high = min(old[kind][0], new[kind][0]), max(old[kind][1], new[kind][1])
    union = {**old, kind: [low, high]}
    if union.get("step", 0) > high - low > 0:
        del union["step"]
    return union


def as_entry(domain: Json) -> Json:
    """Return a domain as an entry of a space. A range with equal ends becomes a constant."""
    ends = domain.get("float") or domain.get("int")
    return {"value": ends[0]} if ends and ends[0] == ends[1] else domain


def levels_of(entry: Json) -> list[Json]:
    """Return the values of a choice or of a small range of integers. Other entries have none."""
    if isinstance(entry, dict) and "int" in entry:
        low, high = entry["int"]
        steps = range(low, high + 1, entry.get("step", 1))
        return [] if steps[_MOST_LEVELS:] else list(steps)
    values = entry.get("choice") if isinstance(entry, dict) else entry
    return values if isinstance(values, list) and len(values) <= _MOST_LEVELS else []


def _kind(domain: Json) -> str:
    return next(kind for kind in ("float", "int", "normal", "choice") if kind in domain)
