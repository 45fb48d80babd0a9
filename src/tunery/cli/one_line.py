"""The sweep of a command with `tune:` values: its checks, its folder and its sweep file.

Each run writes the equivalent sweep file into the sweep's folder. The same line finds its folder
again by that file.
"""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, count, pairwise
from pathlib import Path

from tunery.cli.arguments import ONE_RUN_OPTIONS
from tunery.display.text import printable, short_path, write
from tunery.formats.document import read_document
from tunery.formats.export import merged_settings, without_secrets
from tunery.formats.one_line import OneLine, translate_line
from tunery.formats.yaml_writer import write_sweep
from tunery.model import layout
from tunery.model.errors import InputError
from tunery.model.options import GOALS
from tunery.model.secrets import secrets_in
from tunery.model.values import Json
from tunery.scaffold.objective import Objective
from tunery.worker.commands.argument_parsers import parser_of
from tunery.worker.observer._tunery_observer import SOURCES

_HEADER = "# `tunery run` writes this file again whenever you run the line that it came from.\n"
_IDENTITY = ("command", "env", "metrics", *GOALS, "score", "scheduler", "directory")
"""Lines that differ in one of these settings are different sweeps.

So are two lines of which only one has `max_steps: auto`, since that can't be raised.
"""


def read_line(words: list[str], flags: Mapping[str, Json], needs_parameters: bool) -> OneLine:
    """Translate the words after `--`, and check them against Tunery's own flags."""
    if flags.get("shell"):
        raise InputError(
            "a command after `--` runs without a shell. Put a command that needs one in a sweep "
            "file, with `shell: true`.",
            ("--shell",),
        )
    line = translate_line(words, parser_of(words, Path(flags.get("directory", ""))))
    if needs_parameters and not (line.space or flags.get("space")):
        raise InputError(
            "the command has nothing to tune. Write tune: and a range in place of a value, as in "
            "--lr tune:1e-5..1e-1."
        )
    if not flags.keys() & GOALS:
        if goal := next((w for w in words if re.fullmatch("--m(in|ax)imize(=.*)?", w)), None):
            raise InputError(f"{goal} would go to the script. Put it before the `--`.")
        warning = "with no --minimize or --maximize, trials just run, and none is the best."
        write([f"warning: {warning}"] * needs_parameters, sys.stderr)
    goals = [Objective(goal, str(flags[goal])) for goal in GOALS if goal in flags]
    if "score" not in flags and any(goal.is_noisy for goal in goals):
        note = "the score is the last episode's return, which is noisy. Consider --score mean."
        write([f"note: {note}"], sys.stderr)
    return line


def folder_for(data: Mapping[str, Json], flags: Mapping[str, Json]) -> str:
    """Return the folder of an earlier run of this line, or else a new one named for its script."""
    name, runs = _script_name(data["command"]), Path(layout.RUNS)
    same: list[tuple[bool, str]] = []
    for file in sorted(runs.glob(f"{name}*/{layout.SWEEP_FILE}")):
        with suppress(InputError):
            settings, _ = _settings_for(data, flags, file.parent)
            earlier = read_document(file).data
            then, now = earlier.get("max_steps"), settings.get("max_steps")
            is_same = all(earlier.get(key) == settings.get(key) for key in _IDENTITY)
            if is_same and (then == "auto") == (now == "auto"):
                same.append((then != now, str(file.parent)))
    if same:
        return min(same)[1]
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(str(runs / name) for name in names if not os.path.lexists(runs / name))


def write_sweep_file(data: Mapping[str, Json], flags: Mapping[str, Json], folder: Path) -> None:
    """Write the sweep file that is equivalent to the line, unless the user has one there."""
    file = folder / layout.SWEEP_FILE
    settings, notes = _settings_for(data, flags, folder)
    comments = "".join(f"# {printable(note)}\n" for note in notes)
    try:
        if file.exists() and not file.read_bytes().startswith(_HEADER.encode()):
            return
        draft = file.with_name(f".{file.name}")
        draft.write_text(_HEADER + comments + write_sweep(settings), encoding="utf-8")
        draft.replace(file)
    except OSError as error:  # The sweep has begun, and can go on without the file.
        write([printable(f"warning: {short_path(file)} was not written: {error}")], sys.stderr)


def _settings_for(
    data: Mapping[str, Json], flags: Mapping[str, Json], folder: Path
) -> tuple[dict[str, Json], list[str]]:
    """Return the contents of the sweep file in `folder`, and notes on the secrets that it lacks."""
    folder, directory = folder.resolve(), Path(flags.get("directory", "")).resolve()
    lasting = {key: value for key, value in flags.items() if key not in ONE_RUN_OPTIONS}
    settings = merged_settings(data, lasting, folder)
    # A relative path still holds after the whole project is moved.
    is_inside = folder.is_relative_to(directory)
    settings["directory"] = os.path.relpath(directory, folder) if is_inside else str(directory)
    settings["path"] = "."
    added = flags.get("on_resume") or ()
    words = [*data["command"], *(added.split() if isinstance(added, str) else map(str, added))]
    return without_secrets(settings, secrets_in({}, words))


def _script_name(words: list[str]) -> str:
    """Return the name of the script or module that a command runs, or else of its program."""
    plain = [word for word in words if "=" not in word and word != "env"] or ["sweep"]
    scripts = (word for word in plain if word.endswith(SOURCES))
    modules = (word.rpartition(".")[2] for flag, word in pairwise(plain) if flag == "-m")
    return re.sub(r"[^\w-]+", "", Path(next(chain(scripts, modules, plain))).stem) or "sweep"
