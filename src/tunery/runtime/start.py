"""Starting a sweep in this process, for `tn.start`, `tn.run` and `tunery run`.

`LiveControl` lets the user's `Sweep` wait for that sweep and steer it.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from msgspec import structs

from tunery.command.command import Command
from tunery.model import layout
from tunery.results.opening import absolute_folder
from tunery.runtime.live_sweep import LiveSweep
from tunery.runtime.plan import Plan
from tunery.runtime.space_editing import described
from tunery.targets.preparation import prepare_target


def start_sweep(target: object, plan: Plan) -> LiveSweep:
    """Prepare the target, and start the planned sweep in a thread of its own."""
    prepared = prepare_target(target, plan.space, plan.options, plan.directory)
    if isinstance(target, Command) and (recipe := prepared.recipe):
        prepared = replace(prepared, recipe=structs.replace(recipe, variables=tuple(target.env)))
    return LiveSweep(
        plan, prepared, absolute_folder(plan.options.path or dated_path(prepared.name))
    )


def dated_path(target: str) -> str:
    """Make up a folder for a sweep that has no `path`, from its target's name and the time."""
    name = re.sub(r"\W+", "", re.split("[:.]", target.removesuffix(".py"))[-1]) or "sweep"
    return f"{layout.RUNS}/{name}-{datetime.now():%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"


class LiveControl:
    """The `SweepControl` of a sweep that this process runs."""

    def __init__(self, live: LiveSweep) -> None:
        self.live = live

    def wait(self) -> None:
        # The display is loaded only now, so that the first trials need not wait for it.
        from tunery.runtime.waiting import wait_in_python

        wait_in_python(self.live)

    async def wait_async(self) -> None:
        from tunery.runtime.waiting import wait_in_loop

        await wait_in_loop(self.live)

    def stop(self) -> None:
        self.live.stop()

    def add_trial(self, config: Mapping[str, Any]) -> int:
        return self.live.steering.add_trial(config)

    def stop_trial(self, id: int) -> None:
        self.live.steering.stop_trial(id)

    def update(
        self, trials: int | None, workers: int | None, space: Mapping[str, Any] | None
    ) -> None:
        changes = None if space is None else described(space, self.live.objects)
        self.live.steering.update(trials, workers, changes)
