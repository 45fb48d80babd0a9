"""Compares a sweep's recorded code with the code as it is now, when the sweep resumes."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from tunery.formats.digests import digest, name_of
from tunery.model.code import FILE, FILE_KINDS, IMPORTS, MODULE, SCRIPT, hash_after_edit
from tunery.model.spec import Target

_REMOVED = "removed"


def compare(old: Target, recorded: Mapping[str, str], new: Target) -> tuple[Target, list[str]]:
    """Return the target to go on with, and the names of the parts that have changed.

    `recorded` is the parts of `old`, with the files that its trials have loaded since.
    """
    if not (old.parts and new.parts):
        # Format 1 has one hash for all of the code.
        return new, ["the code or the command"] if old.code != new.code else []
    parts: dict[str, str] = {}
    edits: dict[str, tuple[str, str]] = {}
    for part, before in recorded.items():
        kind, _, name = part.partition(":")
        if kind in FILE_KINDS:
            part, now = _file_now(kind, name, before, old, new)
        elif kind == IMPORTS:
            has_run = f"{SCRIPT}:{name}" in recorded or f"{MODULE}:{name}" in recorded
            now = None if has_run else new.parts.get(part)
        else:
            now = new.parts.get(part)
        if now is not None and now != _REMOVED:
            parts[part] = now
        # A part may have several hashes, of which one has to match.
        if now is not None and set(before.split()).isdisjoint(now.split()):
            edits[part] = before, now
    code = old.code
    for before, now in edits.values():
        code = hash_after_edit(code, before, now)
    return replace(new, code=code, parts=parts | new.parts), list(
        dict.fromkeys(_display_names(edits))
    )


def _file_now(
    kind: str, name: str, before: str, old: Target, new: Target
) -> tuple[str, str | None]:
    """Return a file's current part name and hash. A hash of None means that it doesn't count."""
    assert new.directory is not None
    for path in _candidate_paths(name, old, new):
        with suppress(OSError):
            text, moved = Path(path).read_bytes(), name_of(path, new.directory)
            # The script that calls tn.run is judged by what its function refers to.
            is_caller = path == new.script and f"{FILE}:{moved}" not in new.parts
            return f"{kind}:{moved}", None if is_caller else digest(kind, name, text)
    # It may have been on another machine or temporary, a cache, or moved along with its mention.
    is_excused = name.startswith("../") or name.endswith(".json") or before in new.parts.values()
    return f"{kind}:{name}", None if is_excused else _REMOVED


def _candidate_paths(name: str, old: Target, new: Target) -> Iterator[str]:
    """Yield where a file may be: moved with the script or the working directory, or unmoved."""
    assert old.directory is not None
    path = os.path.normpath(os.path.join(old.directory, name))
    script_folders = [os.path.dirname(target.script or "") for target in (old, new)]
    moves = ((old.directory, new.directory), script_folders)
    routes = [(os.path.relpath(path, start), end) for start, end in moves if start and end]
    for route, end in sorted(routes, key=lambda route: (route[0].count("../"), len(route[0]))):
        yield os.path.normpath(os.path.join(end, route))
    yield path


def _display_names(parts: Mapping[str, object]) -> Iterator[str]:
    """Yield the name of each part as the user sees it in a message."""
    for part in parts:
        kind, _, name = part.partition(":")
        if kind == IMPORTS:
            if f"{FILE}:{name}" not in parts:
                yield f"{name} or what it imports"
        elif kind in FILE_KINDS:
            yield name
        else:
            yield f"the {kind} `{name}`" if name else f"the {kind}"
