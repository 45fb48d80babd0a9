"""The format's version, and the steps from older ones. docs/compatibility.md says when to add one.

Only a controller changes a record. Readers migrate a copy, and segments are migrated as they are
read, so a mirror may hold several formats.
"""

import json
import sqlite3
from collections.abc import Callable
from typing import Any, NamedTuple

from tunery.model.errors import FolderError

FactJson = dict[str, Any]
"""A fact as JSON."""


class Migration(NamedTuple):
    rewrite: Callable[[FactJson], FactJson] = dict
    """For each row of `facts`, and each entry of a segment, where reports are entries too."""
    statements: tuple[str, ...] = ()
    """SQL, for the tables and for the rows of `reports`."""


STEPS: list[Migration] = [
    Migration(),  # Format 2 adds kinds of fact, such as `loaded`. It changes none.
]
"""The first leads from format 1 to 2. One that has been released is never changed."""


def current_format() -> int:
    return len(STEPS) + 1


def steps_from(version: int, place: object) -> list[Migration]:
    if version > current_format():
        raise FolderError(
            f"{place} was written by a newer Tunery (format {version}; this one reads "
            f"up to {current_format()}). Upgrade Tunery to open it."
        )
    if version < 1:
        raise ValueError(f"there is no format {version}")
    return STEPS[version - 1 :]


def steps_for(database: sqlite3.Connection, place: object) -> list[Migration]:
    return steps_from(database.execute("PRAGMA user_version").fetchone()[0], place)


def migrate(database: sqlite3.Connection, steps: list[Migration]) -> None:
    """In one transaction, so that a crash leaves the old format whole."""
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
    # Queries know a fact by how its text begins.
    return json.dumps({"fact": entry["fact"]} | entry, separators=(",", ":"), ensure_ascii=False)
