"""Building the shell command that runs one trial again by itself.

`tunery show` and the dashboard display this command.
"""

import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from tunery.analysis.history import schedule_of
from tunery.command.command import Command
from tunery.command.placeholders import CommandLine
from tunery.display.text import printable
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.code import FILE
from tunery.model.errors import InputError
from tunery.model.resources import Demand
from tunery.model.spec import Recipe, Spec, Target
from tunery.model.trials import TrialState
from tunery.model.values import Json, flatten, merge_repeats, object_key
from tunery.space.literals import with_literals
from tunery.worker.commands.argument_parsers import parser_of
from tunery.worker.commands.program import ENDED_AT, READ_FROM_FILE

_WORKER_PLACEHOLDERS = ("trial.config", "trial.port", "trial.env.")
"""The placeholders that only a sweep's worker can fill in."""
_TRIAL_ID = re.compile(r"(?<![{$])\{trial\.id(?::(\w+))?\}")
_REMARK = re.compile(rf"\[tunery: ({ENDED_AT}|{READ_FROM_FILE})".encode())
_LOG_TAIL = 1 << 16


def reproduction(
    sweep_state: SweepState,
    trial: TrialState,
    folder: Path | None = None,
    spec: Spec | None = None,
    name: str | None = None,
    patched: str | None = None,
) -> str | None:
    """Return the command that runs the trial again, or None if none can be written.

    There is none for a target that can't be called by name, such as a lambda.

    Args:
        sweep_state: The sweep's state.
        trial: The trial to run again.
        folder: The sweep's folder, by which the project is found if it has moved.
        spec: The settings of the run whose target to use. By default it is the latest run.
        name: The name of the folder for the new run's files.
        patched: A file in the folder `$here`, to use in place of the `base_config`.
    """
    target = (spec or sweep_state.spec).target
    if (recipe := target.recipe) is None:
        return None
    directory = directory_of(target, folder)
    recipe = placed_in(directory, recipe, target.directory)
    prefix = f"{folder.name}-" if folder and recipe.directory else ""
    output = directory / layout.RUNS / (name or f"{prefix}trial-{trial.id}-again")
    steps, config = [shlex.join(["cd", str(directory)])], None
    if patched and recipe.command:
        config = f"{output}{Path(patched).suffix}"
        recipe = structs.replace(recipe, command=recipe.command | {"base_config": config})
        steps.append(shlex.join(["mkdir", "-p", str(output.parent)]))
        steps.append(f'cp "$here"/{shlex.join([patched, config])}')
    try:
        direct = None
        if not (folder and _needs_sweep(folder / layout.log_of(trial.id))):
            direct = _direct_commands(recipe, sweep_state, trial, directory, output, config)
        steps += direct or [_sweep_of_one(recipe, sweep_state, trial, output)]
    except InputError:
        return None  # For example, the values no longer suit a command that has been edited.
    return " && ".join(steps)


def directory_of(target: Target, folder: Path | None) -> Path:
    """Return where trials run. The sweep may have moved with its project, or without it."""
    recipe = target.recipe or Recipe()
    files = [part.removeprefix(f"{FILE}:") for part in target.parts if part.startswith(f"{FILE}:")]
    files += re.findall(r"(.*\.py):", recipe.function or "")
    recorded = [Path(target.directory)] if target.directory else []
    if folder and recipe.directory:
        candidates = [Path(os.path.normpath(folder / recipe.directory)), *recorded]
    else:
        candidates = [*recorded, Path.cwd()]  # A launch's folder may be on another machine.
    return max(
        candidates,
        key=lambda path: (os.path.isdir(path), sum(os.path.exists(path / file) for file in files)),
    )


def placed_in(directory: Path, recipe: Recipe, original: str | None) -> Recipe:
    """Return the recipe with its paths as they are now that the project is in `directory`."""
    command = recipe.command
    if original and not os.path.exists(original):
        moved = re.compile(rf"(?<![\w.-]){re.escape(original)}(?![\w.-])")
        command = _substituted(command, moved, lambda _: str(directory))
    search_paths = {
        name: [str(directory / path) for path in paths if (directory / path).exists()]
        for name, paths in recipe.search_paths.items()
    }
    python = directory / (recipe.python or sys.executable)
    return structs.replace(
        recipe,
        command=command,
        python=str(python) if python.exists() else sys.executable,
        search_paths=search_paths,
    )


def _substituted(
    value: Json, pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str]
) -> Json:
    """Replace a pattern in every text within a command's settings."""
    if isinstance(value, dict):
        return {name: _substituted(item, pattern, replacement) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_substituted(item, pattern, replacement) for item in value]
    return pattern.sub(replacement, value) if isinstance(value, str) else value


def _needs_sweep(log: Path) -> bool:
    """Return True if the script had to be ended at `max_steps`, or did not print its objective."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL))
        return bool(_REMARK.search(file.read()))
    return False


def _direct_commands(
    recipe: Recipe,
    sweep_state: SweepState,
    trial: TrialState,
    directory: Path,
    output: Path,
    config: str | None,
) -> list[str] | None:
    """Return the shell commands that run the user's program directly, with the values filled in.

    Return None if the program can only run inside a sweep, or would not show its objective.
    `config` is a file for `{trial.config}`.
    """
    spec = sweep_state.spec
    has_replicas = spec.resources.get("replicas", 1) != 1
    if not recipe.command or recipe.uses_tunery or has_replicas or _schedule(sweep_state, trial):
        return None
    paths = list(sweep_state.paths)
    groups = {".".join(path[:depth]): None for path in paths for depth in range(1, len(path))}
    command = Command(**recipe.command)
    line = CommandLine(command, {}, [".".join(path) for path in paths], list(groups), paths)
    if command.own_folders or any("file" in source for source in command.metrics.values()):
        return None
    unfilled = line.uses - {"trial.config"} if config else line.uses
    if any(name.startswith(_WORKER_PLACEHOLDERS) for name in unfilled):
        return None

    steps = trial.max_steps
    details = {"id": trial.id, "seed": trial.seed, "max_steps": steps, "until": steps}
    inputs: dict[str, object] = {**details, "config": config}
    folders = {"dir": str(output), "save": str(output / "saved")}
    values = flatten(trial.config, paths)
    invocation = line.render(values, inputs | folders, {}, parser_of(line.words, directory))
    env = invocation.env
    # A script that gets every value as an argument has no use for the PARAM_ variables.
    if ({"args", "trial.config"} & line.uses or values.keys() <= line.uses) and "PARAM_" not in str(
        recipe.command
    ):
        env = {name: value for name, value in env.items() if name in command.env}
    # Another number of threads adds floats in another order, and so changes the score.
    cpus = Demand(spec.resources, tuple(".".join(path) for path in paths)).request(values).cpus
    env = {"OMP_NUM_THREADS": str(math.ceil(cpus)), **env}
    to_create = [path for field, path in folders.items() if f"trial.{field}" in line.uses]
    run = _in_environment(invocation.argv, env, recipe)
    if printable(run, multiline=True) != run:
        return None  # A control character can be shown only with the escapes of a `--space`.
    # A script may resume from what an earlier run left there, or refuse to overwrite it.
    # That may be a trained model, so it is moved aside and not removed.
    folder, earlier = shlex.quote(str(output)), shlex.quote(f"{output}.earlier")
    set_aside = f"(test ! -e {folder} || mv -T --backup=numbered {folder} {earlier})"
    return [set_aside, shlex.join(["mkdir", "-p", *to_create]), run] if to_create else [run]


def _sweep_of_one(recipe: Recipe, sweep_state: SweepState, trial: TrialState, output: Path) -> str:
    """Return a `tunery run` command for a sweep that has only this trial."""
    spec, schedule = sweep_state.spec, _schedule(sweep_state, trial)
    # The new trial's id is 1, and the script may use its id as a seed.
    command = _substituted(recipe.command, _TRIAL_ID, lambda found: f"{trial.id:{found[1] or ''}}")
    space = _constant_space(sweep_state, trial, with_inactive=recipe.command is not None)
    settings = [
        *(command or {"function": recipe.function}).items(),
        ("space", space if command else with_literals(space, sweep_state.literals)),
        *((objective.goal, objective.metric) for objective in spec.objectives),
        ("score", spec.score != "last" and spec.score),
        ("max_steps", str(trial.max_steps or "")),
        ("resources", spec.resources),
        ("scheduler", {"name": "replay", "schedule": schedule} if schedule else "fifo"),
        ("trial_seed", str(_first_ancestor(sweep_state, trial).seed)),
        ("workers", "1"),
        ("path", str(output)),
        ("fresh", True),
    ]
    given = [(name, value) for name, value in settings if value or name == "on_resume"]
    flags = [word for name, value in given for word in _flag(name, value)]
    return _in_environment([str(recipe.python), "-Pm", "tunery", "run", *flags], {}, recipe)


def _flag(name: str, value: Json) -> Iterator[str]:
    """Yield the command-line words that set one option."""
    flag = f"--{name.replace('_', '-')}"
    if name == "command" and not isinstance(value, str):
        value = shlex.join(value)
    if value is True:
        yield flag
    elif (text := value if isinstance(value, str) else _as_yaml(value)).startswith("-"):
        yield f"{flag}={text}"
    else:
        yield from (flag, text)


def _as_yaml(value: Json) -> str:
    """Return the value as YAML on one line.

    JSON would do, except that it escapes some characters as surrogate pairs, which YAML misreads.
    """
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def _constant_space(
    sweep_state: SweepState, trial: TrialState, with_inactive: bool
) -> dict[str, Json]:
    """Return a space in which each parameter is fixed at the trial's value.

    `with_inactive` adds the inactive parameters, since a command may have placeholders for them.
    """
    space: dict[str, Json] = {}
    values = flatten(trial.config, sweep_state.paths)
    schedule = _schedule(sweep_state, trial) or ()
    earlier = [flatten(entry["config"], sweep_state.paths) for entry in schedule]
    for path in sweep_state.paths:
        if (name := ".".join(path)) in values:
            is_bare = isinstance(values[name], int | float | str) and path[-1] != "when"
            entry = values[name] if is_bare else {"value": values[name]}
            used, _ = merge_repeats([each[name] for each in earlier if name in each])
            # A schedule is JSON, so only the space can say which of its values are tuples.
            if used[1:] and any(object_key(name, each) in sweep_state.literals for each in used):
                entry = {"choice": used}
        elif with_inactive:
            entry = {"value": 0, "when": _false_condition(values, path)}
        else:
            continue
        group = space
        for part in path[:-1]:
            group = group.setdefault(part, {"group": {}}).setdefault("group", {})
        group[path[-1]] = entry
    return space


def _false_condition(values: dict[str, Json], path: tuple[str, ...]) -> str:
    """Return a `when` condition that is always false. It has to name another parameter."""
    for name in values:
        if name != path[-1] and all(map(str.isidentifier, name.split("."))):
            return f"{name} != {name}"
    raise InputError("no condition can be written.")


def _in_environment(words: list[str], env: dict[str, str], recipe: Recipe) -> str:
    """Return the shell command that runs `words` with the variables in `env`.

    Secret variables are not recorded. If the user has not set one, the shell stops and names it.
    """
    checks = [f'{name}="${{{name}:?}}"' for name in recipe.withheld if _is_shell_name(name)]
    for name, paths in recipe.search_paths.items():
        if paths and name not in (*env, *recipe.withheld):
            rest = ':"$PATH"' if name == "PATH" else ""
            checks.append(f"{name}={shlex.quote(os.pathsep.join(paths))}{rest}")
    if all(map(_is_shell_name, env)) and "=" not in words[0]:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    else:
        assignments = ["env", *(shlex.quote(f"{name}={value}") for name, value in env.items())]
    return " ".join([*checks, *assignments, shlex.join(words)])


def _is_shell_name(name: str) -> bool:
    return name.isidentifier() and name.isascii()


def _schedule(sweep_state: SweepState, trial: TrialState) -> list[dict[str, Json]] | None:
    """Return the configs that the trial was trained with, or None if there was only one."""
    schedule = schedule_of(trial, sweep_state.trials, with_seeds=True)
    if sweep_state.spec.scheduler.name == "replay" and trial.origin == "scheduler":
        schedule = sweep_state.spec.scheduler.arguments["schedule"]
    return schedule if len(schedule) > 1 else None


def _first_ancestor(sweep_state: SweepState, trial: TrialState) -> TrialState:
    """Return the ancestor that initialized the trial's weights. Its seed reproduces them."""
    while trial.parent and None not in trial.starts:
        trial = sweep_state.trial(trial.parent)
    return trial
