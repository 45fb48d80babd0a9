"""`tunery launch`, which runs a script as jobs, and `tunery jobs`, which tracks those jobs.

This module only turns flags into arguments and prints results. `tunery.cloud` does the work.
"""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tunery.cli.arguments import flag_of
from tunery.cli.output import print_json
from tunery.cloud._configs import COMMON_MACHINE_CONFIGS, DockerConfig, MachineConfig, has_tpu
from tunery.cloud._launch import Launch
from tunery.cloud._settings import LaunchSettings
from tunery.cloud._target import LaunchTarget
from tunery.cloud._tracking import LaunchRecord, follow, load_records, phase_and_cause
from tunery.display.text import format_table, printable, short_path, write
from tunery.formats.yaml_reader import parse_value
from tunery.jobs.registry import TARGETS
from tunery.model.errors import InputError, Key, TuneryError, under, unknown
from tunery.model.resources import Demand, Request
from tunery.model.units import counted
from tunery.model.values import Json

_RESOURCE_FLAGS = ("cpus", "gpus", "tpus", "memory")
# The flag's name for each argument of `DockerConfig`.
_DOCKER_FLAGS = {
    "image": "image",
    "parent_image": "parent_image",
    "cache_from": "cache_from",
    "image_build_bucket": "build_bucket",
}
# The flag that an error message names in place of each Python argument. "" names none.
_FLAG_BY_KEY: dict[Key, str] = {
    **{("docker_config", key): flag_of(name) for key, name in _DOCKER_FLAGS.items()},
    **{("resources", name): flag_of(name) for name in _RESOURCE_FLAGS},
    **{(name,): flag_of(name) for name in ("num_jobs", "storage", "worker_count")},
    ("service_account",): "--service-account",
    ("docker_config",): "",
    ("entry_point",): "",
    ("requirements_txt",): "--requirements",
    ("chief_config",): "--machine",
    ("worker_config",): "--worker-machine",
    ("job_labels",): "--label",
}

_NO_LAUNCHES = "nothing has been launched from here. `tunery launch --help` shows how."


def launch(arguments: Namespace) -> int:
    """Run `tunery launch`: submit a script as jobs, or show what a dry run would submit."""
    with _errors_naming_flags():
        settings = LaunchSettings.parse(_launch_arguments(arguments))
        checked = Launch(settings)
        write([printable(f"warning: {warning}") for warning in checked.warnings], sys.stderr)
        if settings.is_dry:
            _print_preview(checked.preview(), arguments.json)
            return 0
        record = checked.submit()
    if arguments.json:
        print_json({"launch": record.id, **record.result()})
    else:
        write(record.summary(), sys.stdout)
    if settings.is_followed:
        follow(record, settings.target, sys.stderr if arguments.json else sys.stdout)
    return 0


def _launch_arguments(arguments: Namespace) -> dict[str, object]:
    """Turn the flags into the arguments of `run_cloudtuner`."""
    if (distribution := arguments.distribution) not in ("auto", "none"):
        raise InputError(unknown("mode", distribution, ("auto", "none")), ("--distribution",))
    with under("docker_config"):
        docker = DockerConfig(
            **{key: getattr(arguments, name) for key, name in _DOCKER_FLAGS.items()}
        )
    return {
        "entry_point": arguments.script,
        "entry_point_args": arguments.passed_on,
        "requirements_txt": arguments.requirements,
        "docker_config": docker,
        "distribution_strategy": "auto" if distribution == "auto" else None,
        **_machines(arguments),
        "job_labels": dict(_pairs("--label", arguments.label)),
        "service_account": arguments.service_account,
        "target": _parse_target(arguments.target, arguments.set),
        "num_jobs": arguments.num_jobs,
        "storage": arguments.storage,
        "stream_logs": arguments.follow,
        "dry_run": arguments.dry_run,
    }


def _machines(arguments: Namespace) -> dict[str, object]:
    """Turn the machine flags into `chief_config`, `worker_config` and `worker_count`."""
    amounts = {
        name: text for name in _RESOURCE_FLAGS if (text := getattr(arguments, name)) is not None
    }
    if amounts and arguments.machine:
        raise InputError(
            f"it sets {flag_of(next(iter(amounts)))} too. Give only one of them.", ("--machine",)
        )
    chief = (
        _parse_resources(amounts) if amounts else _preset("--machine", arguments.machine) or "auto"
    )
    worker = _preset("--worker-machine", arguments.worker_machine)
    has_workers = (count := arguments.worker_count) != "0"
    if isinstance(chief, MachineConfig) and has_tpu(chief):
        if worker or has_workers:
            raise InputError("a job on a TPU has no workers. Remove their flags.", ("--machine",))
        # The Python API describes a TPU job as a default chief with one TPU worker.
        return {"chief_config": "auto", "worker_config": chief, "worker_count": 1}
    if worker and not has_workers:
        raise InputError(
            "there are no workers. Say how many with --worker-count.", ("--worker-machine",)
        )
    return {"chief_config": chief, "worker_config": worker or chief, "worker_count": count}


def _parse_resources(amounts: dict[str, str]) -> Request:
    """Parse the values of `--cpus`, `--gpus`, `--tpus` and `--memory`."""
    values = {}
    for name, text in amounts.items():
        with under("resources", name):
            values[name] = parse_value(text)
            if isinstance(values[name], str) and not text[:1].isdigit():
                raise InputError(f"{text!r} is not an amount. Give a number.")
    return Demand(values, ()).least


def _preset(flag: str, name: str | None) -> MachineConfig | None:
    """Look up the machine preset `name`, which `flag` gave. Return None if `name` is None."""
    if name is None:
        return None
    if name.upper() not in COMMON_MACHINE_CONFIGS:
        cause = unknown("preset", name, COMMON_MACHINE_CONFIGS)
        raise InputError(f"{cause} A cloud's own type is given as --set machine=TYPE.", (flag,))
    return COMMON_MACHINE_CONFIGS[name.upper()]


def _parse_target(given: str, settings: Sequence[str]) -> Json:
    """Build the `target` argument from the value of `--target` and those of `--set`."""
    with under("--target"):
        target: Json = parse_value(given) if given.startswith("{") else {"name": given}
    name = str(target.get("name")).lower()
    types = TARGETS.types(name) if name in TARGETS.classes else {}
    for key, text in _pairs("--set", settings):
        key, _, member = key.partition(".")
        key = key.replace("-", "_")
        # A project or a label stays text even if it looks like a number.
        is_text = types.get(key) in (str, str | None) or (member and key in ("env", "labels"))
        with under("target", key):
            value = text if is_text else parse_value(text)
        earlier = target[key] if isinstance(target.get(key), dict) else {}
        target[key] = {**earlier, member: value} if member else value
    return target


def _pairs(flag: str, given: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Split each `KEY=VALUE` that was given to `flag`."""
    for pair in given:
        key, sign, value = pair.partition("=")
        if not (key and sign):
            raise InputError(f"{pair!r} must be KEY=VALUE.", (flag,))
        yield key, value


@contextmanager
def _errors_naming_flags() -> Iterator[None]:
    """Make an `InputError` from the block name the flag, and not the Python argument."""
    try:
        yield
    except InputError as error:
        key = error.key
        if key[:1] == ("target",):
            error.key = (f"--set {key[1]}", *key[2:]) if key[1:] else ("--target",)
        elif known := next((key[:depth] for depth in (2, 1) if key[:depth] in _FLAG_BY_KEY), None):
            error.key = (
                (_FLAG_BY_KEY[known], *key[len(known) :])
                if _FLAG_BY_KEY[known]
                else key[len(known) :]
            )
        raise


def _print_preview(preview: dict[str, Any], as_json: bool) -> None:
    """Print the files, the Dockerfile and the job requests of a dry run."""
    if as_json:
        print_json(preview)
        return
    sections = {"Files": "\n".join(preview["files"]), "Dockerfile": preview["dockerfile"]}
    for number, request in enumerate(preview["requests"]):
        sections[f"Job {number}"] = json.dumps(request, indent=2)
    for heading, text in sections.items():
        if text:
            lines = (f"  {printable(line)}".rstrip() for line in text.splitlines())
            write([f"{heading}:", *lines, ""], sys.stdout)
    write(["This was a dry run: nothing was built or submitted."], sys.stderr)


def jobs(arguments: Namespace) -> int:
    """Run `tunery jobs`: list the launches, or follow or cancel one."""
    if arguments.limit < 1:
        raise InputError(f"must be 1 or more, not {arguments.limit}.", ("--limit",))
    if arguments.cancel and not arguments.launch:
        raise InputError("name the launch to cancel. `tunery jobs` lists them.")
    records = (
        [_find_launch(arguments.launch, load_records())] if arguments.launch else load_records()
    )
    if arguments.follow:
        if not records:
            raise InputError(_NO_LAUNCHES)
        records = records[:1]
        follow(
            records[0],
            LaunchTarget(records[0].target),
            sys.stderr if arguments.json else sys.stdout,
        )
    elif arguments.cancel:
        _cancel(records[0])
    if arguments.json or not (arguments.follow or arguments.cancel):
        _print_launches(records, arguments.limit, arguments.json)
    return 0


def _find_launch(name: str, known: Sequence[LaunchRecord]) -> LaunchRecord:
    """Find the launch that `name` identifies: by its id, a job's id, or the end of its id."""
    found = [each for each in known if name in (each.id, *(job.id for job in each.jobs))]
    found = found or [each for each in known if each.id.endswith(name)]
    if not found:
        latest = [each.id for each in known[:10]]
        raise InputError(unknown("launch", name, latest) if known else _NO_LAUNCHES)
    if len(found) > 1:
        raise InputError(f"{name!r} may be {found[0].id} or {found[1].id}. Give the whole id.")
    return found[0]


def _cancel(record: LaunchRecord) -> None:
    """Cancel a launch's live jobs, and warn of any that the service no longer lists."""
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


def _print_launches(known: Sequence[LaunchRecord], limit: int, as_json: bool) -> None:
    """Refresh and print the first `limit` launches."""
    shown = known[:limit]
    for record in shown:
        # A launch with no recorded jobs is refreshed too. It may have been interrupted after it
        # submitted a job, but before it got the job's id.
        if not (record.jobs and all(job.has_ended for job in record.jobs)):
            try:
                record.refresh(LaunchTarget(record.target))
            except (TuneryError, OSError) as error:
                write([printable(f"warning: {record.id} may be out of date: {error}")], sys.stderr)
    if as_json:
        print_json([_as_json(record) for record in shown])
        return
    for record in shown:
        write(_launch_lines(record), sys.stdout)
    if len(known) > limit:
        write([f"... and {len(known) - limit} more, which --limit shows."], sys.stdout)
    if not known:
        write([_NO_LAUNCHES.capitalize()], sys.stderr)


def _launch_lines(record: LaunchRecord) -> list[str]:
    """Format a launch as a heading and a table of its jobs."""
    when = f"{datetime.fromtimestamp(record.time):%Y-%m-%d %H:%M}"
    what = f"{short_path(Path(record.entry_point))} on {record.target['name']}"
    rows = [[*map(printable, (job.id, *phase_and_cause(job, record)))] for job in record.jobs]
    sweep = [printable(f"  sweep_url: {record.sweep_url}")] if record.sweep_url else []
    return [printable(f"{record.id}  {when}  {what}"), *format_table(rows, "  "), *sweep, ""]


def _as_json(record: LaunchRecord) -> dict[str, Json]:
    """Return a launch as `tunery jobs --json` prints it."""
    statuses = ((job.id, *phase_and_cause(job, record)) for job in record.jobs)
    return {
        "launch": record.id,
        "time": datetime.fromtimestamp(record.time, UTC).isoformat(timespec="seconds"),
        "target": record.target["name"],
        "entry_point": record.entry_point,
        "docker_image": record.image,
        "sweep_url": record.sweep_url,
        "jobs": [{"id": id, "status": phase, "reason": cause} for id, phase, cause in statuses],
    }
