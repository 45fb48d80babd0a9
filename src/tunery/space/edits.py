"""Applies the edits of a live space to the space as the user wrote it.

Spaces here are in the notation of a sweep file, as `Space.describe` gives it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tunery.model.errors import InputError
from tunery.model.spec import Edit
from tunery.model.values import Json, config_key, copied
from tunery.space.notation import LITERAL_KINDS, describe_space, parse_space
from tunery.space.parameters import as_group

Described = dict[str, Json]
Path = tuple[str, ...]


def with_changes(edits: Sequence[Edit], changes: Json, written: Described) -> tuple[Edit, ...]:
    """Return `edits` with the user's `changes` added. Raise `InputError` if those are malformed.

    `changes` has new entries by name, which may be dotted or nested. An entry without a condition
    keeps the one that it had.
    """
    if not (entries := describe_space(as_group(parse_space(changes)))):
        raise InputError("it is empty. Name a parameter to change or to add.", ("space",))
    if _has_literals(changes):
        raise InputError("a live edit takes no `literal`. Run the sweep again with it.", ("space",))
    current, found = edited(written, edits), {edit.path: edit for edit in edits}
    for path, entry in _located(entries, current, ()):
        entry = _with_condition_of(entry_at(current, path), entry)
        found = {at: edit for at, edit in found.items() if at == path or at[: len(path)] != path}
        found[path] = Edit(path, entry, entry_at(written, path))
    return tuple(found.values())


def edited(written: Described, edits: Iterable[Edit]) -> Described:
    """Return a copy of the space with the edits made."""
    space: Described = copied(written)
    for edit in edits:
        if (members := _members_at(space, edit.path[:-1])) is not None:
            members[edit.path[-1]] = copied(edit.entry)
    return space


def still_in_force(edits: Iterable[Edit], written: Described) -> tuple[Edit, ...]:
    """Return the edits of those entries that the user has not written differently since."""
    return tuple(
        edit
        for edit in edits
        if config_key(entry_at(written, edit.path)) == config_key(edit.written)
    )


def entry_at(space: Described, path: Path) -> Json:
    """Return the entry at a path, or None if there is none."""
    return (_members_at(space, path[:-1]) or {}).get(path[-1])


def path_of(name: str, members: Described) -> Path:
    """Return the keys that a dotted name stands for. They lead into the groups that exist."""
    for key, entry in members.items() if name not in members else ():
        if name.startswith(f"{key}.") and _is_group(entry):
            return key, *path_of(name.removeprefix(f"{key}."), entry["group"])
    return (name,)


def _located(entries: Described, space: Described, above: Path) -> Iterator[tuple[Path, Json]]:
    """Yield each changed entry with its path. The other members of an existing group stay."""
    for name, entry in entries.items():
        path = (*above, *path_of(name, _members_at(space, above) or {}))
        if _is_group(entry) and "when" not in entry and _is_group(entry_at(space, path)):
            yield from _located(entry["group"], space, path)
        else:
            yield path, entry


def _with_condition_of(old: Json, new: Json) -> Json:
    if not (isinstance(old, Mapping) and "when" in old):
        return new
    if not isinstance(new, Mapping):
        new = {"choice" if isinstance(new, list) else "value": new}
    return {**new, "when": new.get("when", old["when"])}


def _members_at(space: Described, path: Path) -> Described | None:
    """Return the members of the group at a path, or None if no group is there."""
    for key in path:
        if not _is_group(entry := space.get(key)):
            return None
        assert entry is not None
        space = entry["group"]
    return space


def _has_literals(entry: Json) -> bool:
    if not isinstance(entry, Mapping):
        return False
    if any(kind in entry for kind in LITERAL_KINDS) and entry.get("literal") is True:
        return True
    return any(map(_has_literals, entry.values()))


def _is_group(entry: Json) -> bool:
    return isinstance(entry, Mapping) and "group" in entry
