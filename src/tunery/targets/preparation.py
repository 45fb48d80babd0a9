"""The entry point that prepares a function or a command, with any mount roots filled in."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunery.command.command import Command
from tunery.command.words import split_words
from tunery.model.errors import InputError
from tunery.model.mounts import ROOT, with_roots
from tunery.model.options import Options
from tunery.space.space import Space
from tunery.targets.prepared import PreparedTarget
from tunery.worker.process import MountedRunner


def prepare_target(
    target: object, space: Space, options: Options, directory: Path, notes_steps: bool = False
) -> PreparedTarget:
    """Check a function or a command, and make it ready to run as trials in `directory`.

    With `notes_steps`, a command notes the line that each step was read from.
    """
    _refuse_recursion()
    if isinstance(target, Command):
        from tunery.targets.commands import prepare_command

        prepared = prepare_command(_mounted_command(target), space, options, directory, notes_steps)
    else:
        from tunery.targets.functions import prepare_function

        prepared = prepare_function(target, space.objects, directory)
    return _mounted(prepared, space)


def _mounted_command(command: Command) -> Command:
    """Return the command with its mount roots filled in, wherever no shell would do that."""
    if not _names_roots((command.command, command.on_resume, command.env, command.metrics)):
        return command
    words = command.command
    if not command.shell:
        words = with_roots(split_words(words) if isinstance(words, str) else words, os.environ)
    env, metrics = (with_roots(setting, os.environ) for setting in (command.env, command.metrics))
    on_resume = with_roots(command.on_resume, os.environ)
    return replace(command, command=words, on_resume=on_resume, env=env, metrics=metrics)


def _mounted(prepared: PreparedTarget, space: Space) -> PreparedTarget:
    """Make workers fill in the mount roots in each config, if the space has any."""
    if not _names_roots(space.describe()):
        return prepared

    def runner(scratch: Path) -> MountedRunner:
        inner: Any = prepared.runner(scratch)
        return MountedRunner(inner)

    return replace(prepared, runner=runner)


def _names_roots(settings: object) -> bool:
    """Return True if the settings mention a mount root. Raise `InputError` if one is not set."""
    names = {root["name"] for root in ROOT.finditer(str(settings))}
    for name in sorted(names):
        if not os.environ.get(name):
            raise InputError(
                f"the sweep has paths under ${name}, which is not set. Set it to the folder that "
                f"your storage is mounted in, as in `export {name}=/mnt`."
            )
    return bool(names)


def _refuse_recursion() -> None:
    """Raise `InputError` if a worker is importing the module that starts this sweep."""
    if (loading := sys.modules.get("tunery.worker.loading")) and loading.is_loading:
        raise InputError(
            "it starts a sweep when it is imported, and each trial imports it. "
            'Move that call under `if __name__ == "__main__":`.'
        )
