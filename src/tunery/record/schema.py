"""The record's SQLite tables, and the queries that write and read facts.

The record's writer and its readers both use this module. An entry is a row of either `facts` or
`reports`. Entries are numbered from 1.
"""

import json
import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from heapq import merge
from operator import itemgetter
from typing import Any

import msgspec

from tunery.model.facts import Created, Ended, Fact, Launched, Opened, Reported
from tunery.model.trials import ENDED

APPLICATION_ID = int.from_bytes(b"TUNE")
_BATCH_ROWS = 500

# Facts and reports share one numbering. Reports have their own table because there are many, and
# because a trial's history is read without the other facts.
TABLES = f"""
PRAGMA application_id = {APPLICATION_ID};
CREATE TABLE facts (
    number INTEGER PRIMARY KEY,
    commit_number INTEGER NOT NULL,
    body TEXT NOT NULL
);
CREATE TABLE reports (
    number INTEGER PRIMARY KEY,
    commit_number INTEGER NOT NULL,
    trial INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    step NUMERIC NOT NULL,
    time REAL NOT NULL,
    metrics TEXT NOT NULL
);
CREATE INDEX reports_by_trial ON reports (trial);
"""


_encode = msgspec.json.Encoder().encode
_FACT_DECODER: "msgspec.json.Decoder[Fact]" = msgspec.json.Decoder(Fact)
_METRICS_DECODER = msgspec.json.Decoder(dict[str, Any])


def to_json(value: object) -> str:
    """Encode `value` as JSON. `NaN` and `Infinity` are written as Python's `json` writes them."""
    text = _encode(value).decode()
    # msgspec is faster, but it writes NaN and Infinity as null.
    if "null" in text:
        return json.dumps(msgspec.to_builtins(value), separators=(",", ":"), ensure_ascii=False)
    return text


def from_json(text: str | bytes, decoder: "msgspec.json.Decoder[Any]") -> Any:
    """Decode JSON with `decoder`, or else with `json`, which reads `NaN` and `Infinity`."""
    try:
        return decoder.decode(text)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(text), decoder.type)


def insert(database: sqlite3.Connection, first: int, commit: int, facts: Sequence[Fact]) -> None:
    """Insert `facts` as part of commit number `commit`, and number them from `first`."""
    reports, others = [], []
    for number, fact in enumerate(facts, first):
        if type(fact) is Reported:
            metrics = to_json(fact.metrics)
            reports.append(
                (number, commit, fact.trial, fact.attempt, fact.step, fact.time, metrics)
            )
        else:
            others.append((number, commit, to_json(fact)))
    if reports:
        database.executemany("INSERT INTO reports VALUES (?, ?, ?, ?, ?, ?, ?)", reports)
    if others:
        database.executemany("INSERT INTO facts VALUES (?, ?, ?)", others)


def select_after(database: sqlite3.Connection, last: int) -> Iterator[Fact]:
    """Yield the facts after entry number `last`, in order. Raise if an entry is missing.

    They are read in batches, which are quicker to decode and to sort than single rows.
    """
    end = select_last(database)[0]
    for first in range(last + 1, end + 1, _BATCH_ROWS):
        span = (first, min(first + _BATCH_ROWS - 1, end))
        entries = _select_facts(database, span)
        rows = database.execute("SELECT * FROM reports WHERE number BETWEEN ? AND ?", span)
        entries |= {row[0]: _report_from_row(row) for row in rows}
        try:
            batch = [entries[number] for number in range(first, span[1] + 1)]
        except KeyError as missing:
            raise sqlite3.DatabaseError(f"entry {missing} is missing") from None
        yield from batch


def _select_facts(database: sqlite3.Connection, span: tuple[int, int]) -> dict[int, Fact]:
    """Return the rows of `facts` by number, from `span[0]` to `span[1]` inclusive.

    The rows are fetched as one text, since fetching a row takes longer than decoding it.
    """
    columns = "json_group_array(number), CAST(group_concat(body, char(10)) AS BLOB)"
    query = f"SELECT {columns} FROM facts WHERE number BETWEEN ? AND ?"
    numbers, lines = database.execute(query, span).fetchone()
    try:
        facts = _FACT_DECODER.decode_lines(lines or b"")
    except msgspec.DecodeError:
        facts = [from_json(line, _FACT_DECODER) for line in lines.split(b"\n")]
    return dict(zip(json.loads(numbers), facts, strict=True))


def skim_after(database: sqlite3.Connection, last: int) -> Iterator[tuple[int, Fact]]:
    """Return an iterator over the facts after entry number `last`, each with its number.

    If `last` is 0, this skips the reports of trials that have ended for good and are not parents.
    """
    end, after = select_last(database)[0], f" WHERE number > {last:d}" if last else ""
    counts = (f"SELECT count(*) FROM {table}{after}" for table in ("facts", "reports"))
    if last + sum(database.execute(query).fetchone()[0] for query in counts) < end:
        deque(select_after(database, last), maxlen=0)  # It raises, naming the missing entry.
    facts: list[tuple[int, Fact]] = []
    for first in range(last + 1, end + 1, _BATCH_ROWS):
        facts += sorted(_select_facts(database, (first, first + _BATCH_ROWS - 1)).items())
    if last:
        rows = database.execute("SELECT * FROM reports WHERE number > ?", (last,))
    else:
        # A report of a trial that was never created is damage, so it must not be skipped.
        query = "SELECT * FROM reports WHERE trial IN (SELECT value FROM json_each(?)) "
        query += "UNION ALL SELECT * FROM reports WHERE trial > ?"
        created = sum(type(fact) is Created for _, fact in facts)
        rows = database.execute(
            query, (json.dumps(_trials_needing_reports(fact for _, fact in facts)), created)
        )
    reports = sorted(((row[0], _report_from_row(row)) for row in rows), key=itemgetter(0))
    return merge(facts, reports, key=itemgetter(0)) if reports else iter(facts)


def _trials_needing_reports(facts: Iterable[Fact]) -> list[int]:
    """Return the ids of the trials that were launched and have not ended, or that are parents."""
    unended: set[int] = set()
    parents: set[int] = set()
    for fact in facts:
        if type(fact) is Launched:
            unended.add(fact.trial)
        elif type(fact) is Ended and fact.status in ENDED:
            unended.discard(fact.trial)
        elif type(fact) is Created and fact.parent:
            parents.add(fact.parent)
    return list(unended | parents)


def update_snapshot(database: sqlite3.Connection, parts: Mapping[int, bytes]) -> None:
    """Store the given parts of the snapshot, replacing any with the same numbers."""
    database.execute("CREATE TABLE IF NOT EXISTS snapshot (part INTEGER PRIMARY KEY, body BLOB)")
    database.executemany("REPLACE INTO snapshot VALUES (?, ?)", parts.items())


def select_snapshot(database: sqlite3.Connection) -> list[bytes]:
    with suppress(sqlite3.OperationalError):  # A small sweep has none.
        return [body for (body,) in database.execute("SELECT body FROM snapshot ORDER BY part")]
    return []


def select_reports(database: sqlite3.Connection, trial: int) -> list[Reported]:
    rows = database.execute("SELECT * FROM reports WHERE trial = ? ORDER BY number", (trial,))
    return [_report_from_row(row) for row in rows]


def select_first_opened(database: sqlite3.Connection) -> Opened | None:
    row = database.execute("SELECT body FROM facts WHERE number = 1").fetchone()
    first = from_json(row[0], _FACT_DECODER) if row else None
    return first if isinstance(first, Opened) else None


def select_last_opened(database: sqlite3.Connection) -> Opened | None:
    query = """SELECT body FROM facts WHERE body GLOB '{"fact":"opened"*' ORDER BY number DESC"""
    row = database.execute(f"{query} LIMIT 1").fetchone()
    return from_json(row[0], _FACT_DECODER) if row else None


def select_last(database: sqlite3.Connection) -> tuple[int, int]:
    """Return the numbers of the last entry and of its commit, or zeros if the record is empty."""
    query = "SELECT number, commit_number FROM {} ORDER BY number DESC LIMIT 1"
    rows = [database.execute(query.format(table)).fetchone() for table in ("facts", "reports")]
    last: tuple[int, int] = max(row or (0, 0) for row in rows)
    return last


def _report_from_row(row: tuple[Any, ...]) -> Reported:
    _, _, trial, attempt, step, time, metrics = row
    return Reported(trial, attempt, step, from_json(metrics, _METRICS_DECODER), time=time)
