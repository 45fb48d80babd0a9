"""`tunery jobs`."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from tunery.cli.output import print_json
from tunery.cloud._target import LaunchTarget
from tunery.cloud._tracking import LaunchRecord, follow, load_records, phase_and_cause
from tunery.display.text import printable, short_path, table, write
from tunery.model.errors import InputError, TuneryError, unknown
from tunery.model.units import counted
from tunery.model.values import Json

_NONE = "nothing has been launched from here. `tunery launch --help` shows how."


def jobs(arguments: Namespace) -> int:
    if arguments.limit < 1:
        raise InputError(f"must be 1 or more, not {arguments.limit}.", ("--limit",))
    if arguments.cancel and not arguments.launch:
        raise InputError("name the launch to cancel. `tunery jobs` lists them.")
    known = [_find(arguments.launch, load_records())] if arguments.launch else load_records()
    if arguments.follow:
        if not known:
            raise InputError(_NONE)
        known = known[:1]
        follow(
            known[0], LaunchTarget(known[0].target), sys.stderr if arguments.json else sys.stdout
        )
    elif arguments.cancel:
        _cancel(known[0])
    if arguments.json or not (arguments.follow or arguments.cancel):
        _list(known, arguments.limit, arguments.json)
    return 0


def _find(name: str, known: Sequence[LaunchRecord]) -> LaunchRecord:
    found = [each for each in known if name in (each.id, *(job.id for job in each.jobs))]
    found = found or [each for each in known if each.id.endswith(name)]
    if not found:
        latest = [each.id for each in known[:10]]
        raise InputError(unknown("launch", name, latest) if known else _NONE)
    if len(found) > 1:
        raise InputError(f"{name!r} may be {found[0].id} or {found[1].id}. Give the whole id.")
    return found[0]


def _cancel(record: LaunchRecord) -> None:
    target = LaunchTarget(record.target)
    with target.reaching():
        record.refresh(target)
        if live := record.live_jobs():
            target.service.cancel(live)
    told = f"Cancelled {counted(len(live), 'job')} of {record.id}."
    lines = [told if live else f"No job of {record.id} was found running."]
    if record.forgotten:
        lines.append(
            f"{target.service.title} no longer lists {', '.join(sorted(record.forgotten))}. If "
            "you have changed project, cluster or namespace since, change back and cancel again."
        )
    write(lines, sys.stderr)


def _list(known: Sequence[LaunchRecord], limit: int, as_json: bool) -> None:
    shown = known[:limit]
    for record in shown:
        # One that was cut short before its first job's id came may still have that job.
        if not (record.jobs and all(job.has_ended for job in record.jobs)):
            try:
                record.refresh(LaunchTarget(record.target))
            except (TuneryError, OSError) as error:
                write([printable(f"warning: {record.id} is as last seen: {error}")], sys.stderr)
    if as_json:
        print_json([_as_json(record) for record in shown])
        return
    for record in shown:
        write(_lines(record), sys.stdout)
    if len(known) > limit:
        write([f"... and {len(known) - limit} more, which --limit shows."], sys.stdout)
    if not known:
        write([_NONE.capitalize()], sys.stderr)


def _lines(record: LaunchRecord) -> list[str]:
    when = f"{datetime.fromtimestamp(record.time):%Y-%m-%d %H:%M}"
    what = f"{short_path(Path(record.entry_point))} on {record.target['name']}"
    rows = [[*map(printable, (job.id, *phase_and_cause(job, record)))] for job in record.jobs]
    sweep = [printable(f"  sweep_url: {record.sweep_url}")] if record.sweep_url else []
    return [printable(f"{record.id}  {when}  {what}"), *table(rows, "  "), *sweep, ""]


def _as_json(record: LaunchRecord) -> dict[str, Json]:
    standings = ((job.id, *phase_and_cause(job, record)) for job in record.jobs)
    return {
        "launch": record.id,
        "time": datetime.fromtimestamp(record.time, UTC).isoformat(timespec="seconds"),
        "target": record.target["name"],
        "entry_point": record.entry_point,
        "docker_image": record.image,
        "sweep_url": record.sweep_url,
        "jobs": [{"id": id, "status": phase, "reason": cause} for id, phase, cause in standings],
    }
