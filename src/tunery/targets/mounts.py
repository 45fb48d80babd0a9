"""Readies a target for a sweep that names Azure Batch AI's mount roots."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunery.command.command import Command
from tunery.command.words import split_words
from tunery.model.errors import InputError
from tunery.model.mounts import ROOT, with_roots
from tunery.space.space import Space
from tunery.targets.prepared import PreparedTarget
from tunery.worker.mounted import MountedRunner


def mounted_command(command: Command) -> Command:
    """With the roots filled in wherever no shell would do that."""
    if not _names_roots((command.command, command.env, command.metrics)):
        return command
    words = command.command
    if not command.shell:
        words = with_roots(split_words(words) if isinstance(words, str) else words, os.environ)
    env, metrics = (with_roots(each, os.environ) for each in (command.env, command.metrics))
    return replace(command, command=words, env=env, metrics=metrics)


def mounted(prepared: PreparedTarget, space: Space) -> PreparedTarget:
    if not _names_roots(space.describe()):
        return prepared

    def runner(scratch: Path) -> MountedRunner:
        inner: Any = prepared.runner(scratch)
        return MountedRunner(inner)

    return replace(prepared, runner=runner)


def _names_roots(settings: object) -> bool:
    """Raises `InputError` if one of them has no value."""
    names = {root["name"] for root in ROOT.finditer(str(settings))}
    for name in sorted(names):
        if not os.environ.get(name):
            raise InputError(
                f"the sweep has paths under ${name}, which is not set. Set it to the folder that "
                f"your storage is mounted in, as in `export {name}=/mnt`."
            )
    return bool(names)
