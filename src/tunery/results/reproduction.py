"""Building the shell command that runs one trial again by itself.

`tunery show` and the dashboard display this command.
"""

import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from tunery.analysis.history import schedule_of
from tunery.command.command import Command
from tunery.command.placeholders import CommandLine
from tunery.engine.sweep_state import SweepState
from tunery.model import layout
from tunery.model.errors import InputError
from tunery.model.spec import Recipe
from tunery.model.trials import TrialState
from tunery.model.values import Json, flatten
from tunery.worker.commands.argument_parsers import parser_of

_WORKER_PLACEHOLDERS = ("trial.config", "trial.port", "trial.env.")
"""The placeholders that only a sweep's worker can fill in."""


def reproduction(
    sweep_state: SweepState, trial: TrialState, folder: Path | None = None
) -> str | None:
    """Return the command that runs the trial again, or None if none can be written.

    There is none for a target that can't be called by name, such as a lambda. If the sweep's
    `folder` is given, the command first changes to the trials' working directory.
    """
    if (recipe := sweep_state.spec.target.recipe) is None:
        return None
    directory = Path.cwd()
    if folder and recipe.directory:
        directory = Path(os.path.normpath(folder / recipe.directory))
    try:
        direct = _direct_commands(recipe, sweep_state, trial, directory)
        steps = direct or [_sweep_of_one(recipe, sweep_state, trial)]
    except InputError:
        return None  # For example, the values no longer suit a command that has been edited.
    if directory.is_dir() and directory != Path.cwd():
        steps.insert(0, f"cd {shlex.quote(str(directory))}")
    return " && ".join(steps)


def _direct_commands(
    recipe: Recipe, sweep_state: SweepState, trial: TrialState, directory: Path
) -> list[str] | None:
    """Return the shell commands that run the user's program directly, with the values filled in.

    Return None if the program can only run inside a sweep.
    """
    spec = sweep_state.spec
    has_replicas = spec.resources.get("replicas", 1) != 1
    if not recipe.command or recipe.uses_tunery or has_replicas or _schedule(sweep_state, trial):
        return None
    paths = list(sweep_state.paths)
    groups = {".".join(path[:depth]): None for path in paths for depth in range(1, len(path))}
    command = Command(**recipe.command)
    line = CommandLine(command, {}, [".".join(path) for path in paths], list(groups), paths)
    if any(name.startswith(_WORKER_PLACEHOLDERS) for name in line.uses):
        return None

    rerun_folder, steps = _rerun_folder(trial), trial.max_steps
    details = {"id": trial.id, "seed": trial.seed, "max_steps": steps, "until": steps}
    folders = {"dir": rerun_folder, "save": f"{rerun_folder}/saved"}
    values = flatten(trial.config, paths)
    invocation = line.render(values, details | folders, {}, parser_of(line.words, directory))
    env = invocation.env
    # A script that gets every value as an argument has no use for the PARAM_ variables.
    if ("args" in line.uses or values.keys() <= line.uses) and "PARAM_" not in str(recipe.command):
        env = {name: value for name, value in env.items() if name in command.env}
    to_create = [path for field, path in folders.items() if f"trial.{field}" in line.uses]
    run = _in_environment(invocation.argv, env, recipe)
    return [shlex.join(["mkdir", "-p", *to_create]), run] if to_create else [run]


def _sweep_of_one(recipe: Recipe, sweep_state: SweepState, trial: TrialState) -> str:
    """Return a `tunery run` command for a sweep that has only this trial."""
    spec, schedule = sweep_state.spec, _schedule(sweep_state, trial)
    settings = [
        *(recipe.command or {"function": recipe.function}).items(),
        ("space", _constant_space(sweep_state, trial, with_inactive=recipe.command is not None)),
        *((objective.goal, objective.metric) for objective in spec.objectives),
        ("score", spec.score != "last" and spec.score),
        ("max_steps", str(trial.max_steps or "")),
        ("resources", spec.resources),
        ("scheduler", {"name": "replay", "schedule": schedule} if schedule else "fifo"),
        ("trial_seed", str(_first_ancestor(sweep_state, trial).seed)),
        ("path", _rerun_folder(trial)),
        ("fresh", True),
    ]
    flags = [word for name, value in settings if value for word in _flag(name, value)]
    return _in_environment(["tunery", "run", *flags], {}, recipe)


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
    for path in sweep_state.paths:
        if (name := ".".join(path)) in values:
            is_bare = isinstance(values[name], int | float | str) and path[-1] != "when"
            entry = values[name] if is_bare else {"value": values[name]}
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


def _rerun_folder(trial: TrialState) -> str:
    return f"{layout.RUNS}/trial-{trial.id}-again"
