"""Limits the edits of a live space that come through the REST API.

A dashboard's token is shared more widely than the sweep's folder. So its holder may tune, but may
not choose what runs. Any new text in a command could name a program, a script or a fixed flag.
"""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from tunery.model.errors import InputError
from tunery.model.spec import Spec
from tunery.model.values import Json
from tunery.space.edits import Path, edited, with_changes
from tunery.space.notation import parse_space
from tunery.space.parameters import (
    Choice,
    Float,
    Group,
    Int,
    Normal,
    Parameter,
    Value,
    as_group,
    split_group,
)

_WORD = re.compile(r"\w[\w-]*", re.ASCII)


def check_edit_by_token(spec: Spec, changes: Json) -> None:
    """Raise `InputError` if `changes` are malformed, or only the sweep's owner may make them."""
    undoing = [replace(edit, entry=edit.written) for edit in spec.edits if edit.written is not None]
    asked = with_changes((), changes, spec.space)
    spaces = (edited(spec.space, edits) for edits in ((), undoing, asked))
    current, written, wanted = (dict(_leaves(as_group(parse_space(each)))) for each in spaces)
    is_command = bool(spec.target.recipe and spec.target.recipe.command)
    for path in current | wanted:
        new, known = wanted.get(path), [each[path] for each in (current, written) if path in each]
        if new not in known and (action := _refused(path, new, known, is_command)):
            raise InputError(
                f"the REST API may not {action}. Ask the sweep's owner to make the change.",
                ("space", *path),
            )


def _leaves(group: Group, above: Path = ()) -> Iterator[tuple[Path, object]]:
    """Yield each parameter, and each group's condition, with its path."""
    for name, entry in group.items():
        if isinstance(entry, dict) and not (name == "when" and split_group(group)[1]):
            yield from _leaves(entry, (*above, name))
        else:
            yield (*above, name), entry


def _refused(path: Path, new: object, known: list[object], is_command: bool) -> str | None:
    """Return what a token may not do in putting `new` in place of `known`, or None."""
    if new is None:
        return "remove a parameter or a condition"
    if not isinstance(new, Parameter) or (known and new.when != getattr(known[0], "when", None)):
        return "change a condition"
    if not known and is_command:
        return "add a parameter to a command"
    if not known and not all(map(_WORD.fullmatch, ".".join(path).split("."))):
        return "add a parameter whose name is not a plain word"
    if known and all(isinstance(entry, Value) for entry in known):
        return "change a fixed value"
    if not isinstance(new, Float | Int | Normal | Choice | Value):
        return "change a list or a choice of files"
    earlier = [value for entry in known for value in _values_of(entry)]
    added = [value for value in _values_of(new) if value not in earlier and _has_text(value)]
    if added and is_command:
        return "give new text to a command"
    if not all(isinstance(value, str) and _WORD.fullmatch(value) for value in added):
        return "add a value that is neither a number nor a plain word"
    return None


def _values_of(entry: object) -> list[Json]:
    if isinstance(entry, Choice):
        return list(entry.values)
    return [entry.value] if isinstance(entry, Value) else []


def _has_text(value: Json) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_text, value))
    return isinstance(value, str | dict)
