"""The version of the record's format, and the migrations from older versions.

docs/compatibility.md says when to add a migration.

Only a controller migrates the record itself. A reader migrates a temporary copy. The segments of a
mirror are migrated as they are read, so a mirror may hold several formats.
"""

import json
import sqlite3
from collections.abc import Callable
from typing import Any, NamedTuple

from tunery.model.errors import FolderError

FactJson = dict[str, Any]
"""A fact as JSON."""


class Migration(NamedTuple):
    """The changes that turn one format into the next."""

    rewrite: Callable[[FactJson], FactJson] = dict
    """Converts each row of `facts`, and each entry of a segment. Segments include reports."""
    statements: tuple[str, ...] = ()
    """SQL statements that change the tables, and the rows of `reports`."""


STEPS: list[Migration] = [
    Migration(),  # Format 2 adds kinds of fact, such as `loaded`. It changes none.
]
"""The migrations in order, starting from format 1. Never change one that has been released."""


def current_format() -> int:
    return len(STEPS) + 1


def steps_from(version: int, place: object) -> list[Migration]:
    """Return the migrations from format `version` to the current one.

    Raise `FolderError` if `version` is newer. `place` names the record in that error.
    """
    if version > current_format():
        raise FolderError(
            f"{place} was written by a newer Tunery (format {version}; this one reads "
            f"up to {current_format()}). Upgrade Tunery to open it."
        )
    if version < 1:
        raise ValueError(f"there is no format {version}")
    return STEPS[version - 1 :]


def steps_for(database: sqlite3.Connection, place: object) -> list[Migration]:
    """Return the migrations that `database` needs. `place` names the record in errors."""
    return steps_from(database.execute("PRAGMA user_version").fetchone()[0], place)


def migrate(database: sqlite3.Connection, steps: list[Migration]) -> None:
    """Apply `steps` in one transaction, so that a crash leaves the old format intact."""
    with database:
        database.execute("BEGIN IMMEDIATE")
        database.execute("DROP TABLE IF EXISTS snapshot")
        for step in steps:
            for statement in step.statements:
                database.execute(statement)
            if step.rewrite is dict:
                continue
            rows = database.execute("SELECT body, number FROM facts").fetchall()
            rewritten = ((_rewritten(body, step), number) for body, number in rows)
            database.executemany("UPDATE facts SET body = ? WHERE number = ?", rewritten)
        database.execute(f"PRAGMA user_version = {current_format()}")


def _rewritten(body: str, step: Migration) -> str:
    entry = step.rewrite(json.loads(body))
    # The "fact" key must come first, since queries recognize a fact by how its text begins.
    return json.dumps({"fact": entry["fact"]} | entry, separators=(",", ":"), ensure_ascii=False)
