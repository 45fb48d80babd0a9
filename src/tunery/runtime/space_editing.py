"""Checks a change to a live sweep's space, before anything is recorded."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tunery.model.choices import is_same, recorded_choices
from tunery.model.errors import InputError, under
from tunery.model.mounts import ROOT
from tunery.model.seeds import uniform_point
from tunery.model.spec import Recipe, Spec
from tunery.model.user_values import short_repr
from tunery.model.values import Json, flatten, revive
from tunery.space.edits import with_changes
from tunery.space.notation import describe_space
from tunery.space.parameters import Choice, Entry, Repeat, Value, as_group

if TYPE_CHECKING:
    from tunery.runtime.plan import Plan

_CONFIGS_TRIED = 50
"""How many random configs of the new space are filled into a command, to check its formats."""


def described(changes: Mapping[str, object], known: Mapping[str, object]) -> dict[str, Json]:
    """Convert changes from Python to the notation of a sweep file.

    `known` has the tuples and objects that the workers were given. No others can be used.
    """

    def check(entry: Entry, name: str) -> None:
        if isinstance(entry, dict):
            for part, member in entry.items():
                check(member, f"{name}.{part}" if name else part)
        elif isinstance(entry, Repeat):
            check(entry.parameter, name)
        elif isinstance(entry, Choice | Value):
            values = list(entry.values) if isinstance(entry, Choice) else [entry.value]
            for value, form in zip(values, recorded_choices(values), strict=True):
                if not is_same(revive({name: form}, known)[name], value):
                    shown = form if isinstance(form, str) else short_repr(value)
                    raise InputError(
                        f"the workers don't have {shown}. Stop the sweep, and run it again with "
                        "that choice."
                    )

    with under("space"):
        if not isinstance(changes, Mapping):
            raise InputError(
                f"must be a mapping of names to parameters, not {short_repr(changes)}."
            )
        check(group := as_group(changes), "")
        return describe_space(group)


def edited_plan(plan: "Plan", spec: Spec, changes: Json) -> "Plan":
    """Return the plan with `changes` made to its space. Raise `InputError` if they can't be."""
    if plan.is_population:
        raise InputError(
            "a population's members hold their configs while they train. Let it finish, or run "
            "another sweep with the new space.",
            ("space",),
        )
    written = plan.written.space.describe()
    edited = plan.edited(with_changes(spec.edits, changes, written))
    if lost := [name for name in plan.space.names if name not in edited.space.names]:
        raise InputError(
            "a parameter can't be removed from a live space. Give it one fixed value instead.",
            ("space", lost[0]),
        )
    if ROOT.search(str(changes)) and not ROOT.search(str(written)):
        raise InputError("a mount root can't be added live. Run the sweep again.", ("space",))
    if (recipe := spec.target.recipe) and recipe.command:
        _check_command(recipe, edited, [n for n in edited.space.names if n not in plan.space.names])
    return edited


def _check_command(recipe: Recipe, plan: "Plan", added: list[str]) -> None:
    """Raise unless the command can take every config, and is given each `added` parameter."""
    from tunery.command.command import Command
    from tunery.targets.commands import check_command, read_base_config

    command, space = Command(**(recipe.command or {})), plan.space
    line = check_command(command, space, plan.options)
    read_base_config(command, space, plan.directory)
    for draw in range(_CONFIGS_TRIED):
        config = space.decode(uniform_point(0, "edit", draw, space.dimensions))
        if space.allows(config):
            line.render(flatten(config, space.paths), {"dir": ".", "load": None}, os.environ)

    # A script that imports Tunery and has no placeholder for a parameter must call `tn.config`.
    reads_config = recipe.uses_tunery and line.uses.isdisjoint(space.names)
    if command.capture or reads_config or line.uses & {"args", "trial.config"}:
        return
    for name in added:
        if not any(name.startswith(f"{group}.") for group in line.uses & set(space.groups)):
            raise InputError(
                "the command has no placeholder that would pass it to the script. Stop the sweep, "
                f"add {{{name}}} to the command and the parameter to the space, and run it again "
                "with `on_change` set to `continue`.",
                ("space", name),
            )
