"""The commands that change a sweep: `add`, `stop` and `set` for a live one, and `clean`."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterable

from tunery.cli.output import print_json
from tunery.cli.space_values import entry_from
from tunery.display.text import exact_value, format_pairs, printable, write
from tunery.formats.yaml_reader import parse_value
from tunery.model.errors import InputError, under, unknown
from tunery.model.spec import Keep, Spec
from tunery.model.trials import ENDED
from tunery.model.units import counted, format_size
from tunery.model.values import Json, flatten
from tunery.results.opening import absolute_folder, open_sweep
from tunery.results.sweep import Sweep
from tunery.results.trial import trial_as_json
from tunery.runtime.remote_steering import RemoteSteering
from tunery.space.edits import entry_at, path_of

_SETTABLE = ("trials", "workers")
_POLL_SECONDS = 0.1


def add(arguments: Namespace) -> int:
    """Run `tunery add`: have a live sweep run the given config next."""
    given, source = _parse_assignments(arguments.values), open_sweep(arguments.folder)
    trial_id = RemoteSteering(source).add_trial(given, arguments.label)
    trial = Sweep(source).trials[trial_id - 1]
    if arguments.json:
        print_json(trial_as_json(trial))
    else:
        with source.reading() as sweep_state:
            values = flatten(trial.config, sweep_state.paths)
        write([f"Added trial {trial_id} [{format_pairs(values)}]"], sys.stdout)
    return 0


def stop(arguments: Namespace) -> int:
    """Run `tunery stop`: stop a live sweep or one of its trials, and wait until it has stopped."""
    source = open_sweep(arguments.folder)
    sweep, remote = Sweep(source), RemoteSteering(source)
    if arguments.id is None:
        remote.stop()
        write(["Waiting for the running trials to save."], sys.stderr)
        while sweep.reason is None or source.is_live:
            time.sleep(_POLL_SECONDS)
        write(["The sweep has stopped. Run it again to resume it."], sys.stdout)
        return 0
    remote.stop_trial(arguments.id)
    while (trial := sweep.trials[arguments.id - 1]).status not in ENDED and source.is_live:
        with source.reading() as sweep_state:
            # The user's own code runs this trial and may never report again, so don't wait.
            if sweep_state.spec.target.is_outside:
                break
        time.sleep(_POLL_SECONDS)
    reason = printable(trial.reason or "it will stop at its next report")
    write([f"Trial {trial.id}, {trial.status}: {reason}"], sys.stdout)
    return 0


def set(arguments: Namespace) -> int:
    """Run `tunery set`: change a live sweep's `trials`, `workers` or space."""
    texts, source = _split_assignments(arguments.values), open_sweep(arguments.folder)
    with source.reading() as sweep_state:
        before = sweep_state.spec
    counts, space = {}, {}
    for name, text in texts.items():
        with under(name):
            if (parameter := name.removeprefix("space.")) not in (name, ""):
                space[parameter] = entry_from(text, _entry_of(parameter, before))
            elif name in _SETTABLE:
                counts[name] = parse_value(text)
                if counts[name] is None:
                    raise InputError(f"needs a number, as in {name}=8.")
        if not (name in counts or parameter in space):
            known = (*_SETTABLE, *(f"space.{'.'.join(path)}" for path in before.paths))
            raise InputError(unknown("setting", name, known))
    RemoteSteering(source).update(**counts, space=space or None)
    with source.reading() as sweep_state:
        lines = [_describe_edit(name, before, sweep_state.spec) for name in space]
    write([f"The sweep now has {format_pairs(counts)}."] * bool(counts) + lines, sys.stdout)
    return 0


def _entry_of(name: str, spec: Spec) -> Json:
    return entry_at(spec.space, path_of(name, spec.space))


def _describe_edit(name: str, before: Spec, after: Spec) -> str:
    """Return a line on what a parameter is now, and what it was."""
    old, new = (_entry_of(name, spec) for spec in (before, after))
    if old is not None:
        return f"{printable(name)} is now {exact_value(new)}. It was {exact_value(old)}."
    return (
        f"{printable(name)} is a new parameter: {exact_value(new)}. It has an effect only if the "
        "training reads it."
    )


def _split_assignments(words: Iterable[str]) -> dict[str, str]:
    """Split `NAME=VALUE` words into a mapping."""
    texts: dict[str, str] = {}
    for name, sign, text in (word.partition("=") for word in words):
        if not (name and sign):
            raise InputError(f"{name + sign + text!r} is not NAME=VALUE, as in lr=0.01.")
        if name in texts:
            raise InputError("is given twice. Remove one.", (name,))
        texts[name] = text
    return texts


def _parse_assignments(words: Iterable[str]) -> dict[str, Json]:
    """Parse `NAME=VALUE` words into a mapping. Each value is parsed as YAML."""
    values: dict[str, Json] = {}
    for name, text in _split_assignments(words).items():
        with under(name):
            values[name] = parse_value(text)
    return values


def clean(arguments: Namespace) -> int:
    """Run `tunery clean`: remove the checkpoints that a sweep no longer needs."""
    from tunery.runtime import disk_space

    if arguments.keep < 0:
        raise InputError(f"must be 0 or more, not {arguments.keep}.", ("--keep",))
    folder, keep = absolute_folder(arguments.folder), Keep(best=arguments.keep)
    removed, size, left = disk_space.clean(folder, keep, arguments.unfinished, _print_notice)
    freed = f"Removed {counted(removed, 'checkpoint')} ({format_size(size)})"
    write([f"{freed if removed else 'Nothing to remove'}; {left} kept."], sys.stdout)
    return 0


def _print_notice(notice: str) -> None:
    write([printable(notice)], sys.stderr)
