"""The `replay` scheduler, which trains one new trial on a schedule of configs.

The schedule is usually that of the winner of a PBT sweep. At each step in the schedule, the trial
is paused and then resumed from its checkpoint with the next config.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import Any

from tunery.model import facts
from tunery.model.errors import InputError, SweepError, under
from tunery.model.interfaces import Create, Decision, Run, Suspend, View
from tunery.model.registry import argument
from tunery.model.trials import TrialState
from tunery.model.units import format_number
from tunery.model.user_values import plain
from tunery.schedulers.base import SchedulerContext
from tunery.schedulers.pbt import NEEDS_CHECKPOINTS


@dataclass(kw_only=True)
class Replay:
    """Runs one trial, and changes its config at the steps that the schedule gives."""

    context: SchedulerContext
    schedule: Any = argument(None, "A PBT sweep's folder, or a list of steps and configs")
    """`{"step", "config"}` entries: each config holds after that step."""

    def __post_init__(self) -> None:
        with under("schedule"):
            self.schedule = plain(self.schedule)
            if not _is_schedule(self.schedule):
                raise InputError(
                    "give a sweep's folder, or `sweep.schedule()`: a list of {step, config} whose "
                    "steps rise from 0."
                )
        if self.context.min_steps:
            raise InputError("replay judges no trial, and pauses at set steps. Remove `min_steps`.")
        if self.context.length:
            raise InputError("replay trains one trial. Give its `max_steps` as a number.")
        self._trial: int | None = None

    def observe(self, fact: facts.Fact) -> None:
        if isinstance(fact, facts.Created) and fact.origin == "scheduler":
            self._trial = fact.trial

    def decide(self, view: View, rng: Random) -> Decision | None:
        if trial := view.waiting:
            if not trial.resumable:
                raise SweepError(f"replay {NEEDS_CHECKPOINTS}")
            return Suspend(trial.id, f"its config changes after step {format_number(trial.step)}")
        if not view.has_room:
            return None
        if self._trial is None:
            return Create(self.schedule[0]["config"]) if view.can_create else None
        trial = view.trial(self._trial)
        if trial.status == "paused" or trial is view.unstarted:
            return self._go_on(trial)
        return Run(view.unstarted.id) if view.unstarted else None

    def _go_on(self, trial: TrialState) -> Run:
        """Run the trial with the config that is due, until the next change."""
        # Use the checkpoint's step. If that is behind, the trial goes back to an earlier config
        # too.
        step = trial.latest.step if trial.latest else 0
        config = [entry["config"] for entry in self.schedule if entry["step"] <= step][-1]
        later = (entry["step"] for entry in self.schedule if entry["step"] > step)
        return Run(trial.id, next(later, None), config=config)


def _is_schedule(entries: object) -> bool:
    """Tell whether this is a list of `{"step", "config"}` entries whose steps rise from 0."""
    if not isinstance(entries, list) or not entries:
        return False
    for entry in entries:
        if not isinstance(entry, Mapping) or not isinstance(entry.get("config"), Mapping):
            return False
        if not isinstance(entry.get("step"), int | float):
            return False
    steps = [entry["step"] for entry in entries]
    return steps[0] == 0 and all(before < after for before, after in pairwise(steps))
