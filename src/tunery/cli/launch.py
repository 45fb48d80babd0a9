"""`tunery launch`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tunery.cli.output import print_json
from tunery.cli.sweep_flags import flag_of
from tunery.cloud._configs import COMMON_MACHINE_CONFIGS, DockerConfig, MachineConfig, has_tpu
from tunery.cloud._launch import Launch
from tunery.cloud._settings import LaunchSettings
from tunery.cloud._tracking import follow
from tunery.display.text import printable, write
from tunery.formats.yaml_reader import parse_value
from tunery.jobs.registry import TARGETS
from tunery.model.errors import InputError, Key, under, unknown
from tunery.model.resources import Demand, Request
from tunery.model.values import Json

_AMOUNTS = ("cpus", "gpus", "tpus", "memory")
_DOCKER = {
    "image": "image",
    "parent_image": "parent_image",
    "cache_from": "cache_from",
    "image_build_bucket": "build_bucket",
}
_FLAGS: dict[Key, str] = {
    **{("docker_config", key): flag_of(name) for key, name in _DOCKER.items()},
    **{("resources", name): flag_of(name) for name in _AMOUNTS},
    **{(name,): flag_of(name) for name in ("num_jobs", "storage", "worker_count")},
    ("service_account",): "--service-account",
    ("docker_config",): "",
    ("entry_point",): "",
    ("requirements_txt",): "--requirements",
    ("chief_config",): "--machine",
    ("worker_config",): "--worker-machine",
    ("job_labels",): "--label",
}


def launch(arguments: Namespace) -> int:
    with _naming_flags():
        settings = LaunchSettings.parse(_given(arguments))
        checked = Launch(settings)
        write([printable(f"warning: {caution}") for caution in checked.warnings], sys.stderr)
        if settings.is_dry:
            _show(checked.preview(), arguments.json)
            return 0
        record = checked.submit()
    if arguments.json:
        print_json({"launch": record.id, **record.result()})
    else:
        write(record.summary(), sys.stdout)
    if settings.is_followed:
        follow(record, settings.target, sys.stderr if arguments.json else sys.stdout)
    return 0


def _given(arguments: Namespace) -> dict[str, object]:
    """As the arguments of `run_cloudtuner`."""
    if (distribution := arguments.distribution) not in ("auto", "none"):
        raise InputError(unknown("mode", distribution, ("auto", "none")), ("--distribution",))
    with under("docker_config"):
        docker = DockerConfig(**{key: getattr(arguments, name) for key, name in _DOCKER.items()})
    return {
        "entry_point": arguments.script,
        "entry_point_args": arguments.passed_on,
        "requirements_txt": arguments.requirements,
        "docker_config": docker,
        "distribution_strategy": "auto" if distribution == "auto" else None,
        **_machines(arguments),
        "job_labels": dict(_pairs("--label", arguments.label)),
        "service_account": arguments.service_account,
        "target": _target(arguments.target, arguments.set),
        "num_jobs": arguments.num_jobs,
        "storage": arguments.storage,
        "stream_logs": arguments.follow,
        "dry_run": arguments.dry_run,
    }


def _machines(arguments: Namespace) -> dict[str, object]:
    amounts = {name: text for name in _AMOUNTS if (text := getattr(arguments, name)) is not None}
    if amounts and arguments.machine:
        raise InputError(f"it sets {flag_of(next(iter(amounts)))} too. Give one.", ("--machine",))
    first = _request(amounts) if amounts else _preset("--machine", arguments.machine) or "auto"
    others = _preset("--worker-machine", arguments.worker_machine)
    has_workers = (count := arguments.worker_count) != "0"
    if isinstance(first, MachineConfig) and has_tpu(first):
        if others or has_workers:
            raise InputError("a job on a TPU has no workers. Remove their flags.", ("--machine",))
        return {"chief_config": "auto", "worker_config": first, "worker_count": 1}
    if others and not has_workers:
        raise InputError("say how many, with --worker-count.", ("--worker-machine",))
    return {"chief_config": first, "worker_config": others or first, "worker_count": count}


def _request(amounts: dict[str, str]) -> Request:
    values = {}
    for name, text in amounts.items():
        with under("resources", name):
            values[name] = parse_value(text)
            if isinstance(values[name], str) and not text[:1].isdigit():
                raise InputError(f"{text!r} is no amount. Give a number.")
    return Demand(values, ()).least


def _preset(flag: str, name: str | None) -> MachineConfig | None:
    if name is None:
        return None
    if name.upper() not in COMMON_MACHINE_CONFIGS:
        cause = unknown("preset", name, COMMON_MACHINE_CONFIGS)
        raise InputError(f"{cause} A cloud's own type is given as --set machine=TYPE.", (flag,))
    return COMMON_MACHINE_CONFIGS[name.upper()]


def _target(given: str, settings: Sequence[str]) -> Json:
    with under("--target"):
        target: Json = parse_value(given) if given.startswith("{") else {"name": given}
    name = str(target.get("name")).lower()
    types = TARGETS.types(name) if name in TARGETS.places else {}
    for key, text in _pairs("--set", settings):
        key, _, member = key.partition(".")
        key = key.replace("-", "_")
        # A project or a label that looks like a number is text all the same.
        is_text = types.get(key) in (str, str | None) or (member and key in ("env", "labels"))
        with under("target", key):
            value = text if is_text else parse_value(text)
        earlier = target[key] if isinstance(target.get(key), dict) else {}
        target[key] = {**earlier, member: value} if member else value
    return target


def _pairs(flag: str, given: Sequence[str]) -> Iterator[tuple[str, str]]:
    for pair in given:
        key, sign, value = pair.partition("=")
        if not (key and sign):
            raise InputError(f"{pair!r} must be KEY=VALUE.", (flag,))
        yield key, value


@contextmanager
def _naming_flags() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        key = error.key
        if key[:1] == ("target",):
            error.key = (f"--set {key[1]}", *key[2:]) if key[1:] else ("--target",)
        elif known := next((key[:depth] for depth in (2, 1) if key[:depth] in _FLAGS), None):
            error.key = (_FLAGS[known], *key[len(known) :]) if _FLAGS[known] else key[len(known) :]
        raise


def _show(preview: dict[str, Any], as_json: bool) -> None:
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
