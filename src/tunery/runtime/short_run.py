"""Runs the first few steps of one trial in a sweep of its own, for `tunery check`.

`ShortRun` is that sweep's scheduler. It also collects what the trial reports.
"""

from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from msgspec import structs

from tunery.analysis.resume_check import Reading
from tunery.formats.native import SweepFile
from tunery.model import facts
from tunery.model.hints import hinted_values, split_request
from tunery.model.interfaces import Create, Decision, Run, Stop, Suspend, View
from tunery.model.options import Options
from tunery.model.spec import Algorithm, Spec
from tunery.model.trials import TrialState, next_report
from tunery.model.values import Config, Step
from tunery.runtime.live_sweep import LiveSweep
from tunery.runtime.plan import Plan
from tunery.schedulers.registry import with_mutated
from tunery.targets.preparation import prepare_target
from tunery.worker.commands.reporter import STEP_NOTE

STEPS = 3
"""The evaluations of a trial that is not paused."""
STEPS_TO_SAVE = 10
"""The evaluations within which a script with `checkpoints` must save."""
_PAUSE_AT = 2
"""After one evaluation, starting over would look the same as evaluating the checkpoint again."""
_STEPS_AFTER_PAUSE = 2


class ShortRun:
    """A scheduler that runs one trial for a few evaluations, and pauses it once if it can resume.

    Args:
        objective: The name of the objective, or None if there is none.
        saves_by_itself: True for a command with `checkpoints`.
        stops_where_told: True for a command with `{trial.until}`.
        end: If given, the trial is not paused, and runs to this step.

    Attributes:
        before: The readings up to the pause, or all of them if there was none.
        after: The readings after the pause.
        resumed_from: The step of the checkpoint that the trial resumed from, or None.
        can_save: True if the trial has said that it can write a checkpoint.
        has_saved: True if it has written one.
        untrained: The line that was passed over because it came before any training.
        metrics: The names of all that the trial has reported, the latest first.
    """

    def __init__(
        self,
        objective: str | None,
        saves_by_itself: bool,
        stops_where_told: bool,
        end: Step | None = None,
    ) -> None:
        self.before: list[Reading] = []
        self.after: list[Reading] = []
        self.resumed_from: Step | None = None
        self.can_save = self.has_saved = False
        self.untrained = ""
        self.metrics: dict[str, None] = {}
        self._objective = objective
        self._saves_by_itself = saves_by_itself
        self._stops_where_told = stops_where_told
        self._end = end
        self._is_created = self._is_paused = False
        self._saved_step: Step | None = None
        self._noted = Reading(0, None)

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Created():
                self._is_created = True
            case facts.Halted(outcome="paused"):
                self._is_paused = True
            case facts.Launched() if self._is_paused and self.resumed_from is None:
                self.resumed_from = self._saved_step
            case facts.Reached():
                self.can_save |= fact.resumable
            case facts.Saved():
                self.has_saved, self._saved_step = True, fact.step
            case facts.Noted() if note := fact.values.get(STEP_NOTE):
                self._noted = Reading(0, None, note["line"], note["counters"])
                self.untrained = self.untrained or note["untrained"]
            case facts.Reported():
                self._add(fact)

    def _add(self, report: facts.Reported) -> None:
        # The first report may also hold all the settings that the script prints as it starts.
        self.metrics = dict.fromkeys([*report.metrics, *self.metrics])
        if self._objective is None or self._objective in report.metrics:
            readings = self.before if self.resumed_from is None else self.after
            value = report.metrics.get(self._objective or "")
            if readings and readings[-1].step == report.step:
                readings.pop()
            readings.append(replace(self._noted, step=report.step, value=value))

    def decide(self, view: View, rng: Random) -> Decision | None:
        if not self._is_created:
            return Create() if view.can_create else None
        trial = view.trial(1)
        if view.waiting:
            return self._decide_at_step(trial)
        if view.has_room and (view.unstarted or trial.status == "paused"):
            return self._run(trial)
        return None

    def _decide_at_step(self, trial: TrialState) -> Decision:
        if self._end is not None:
            is_done = trial.step >= self._end
        elif self._is_paused:
            new = [reading for reading in self.after if reading.step > (self.resumed_from or 0)]
            is_done = (
                self._stops_where_told or max(len(new), len(self.after) - 1) >= _STEPS_AFTER_PAUSE
            )
        elif (trial.resumable or self._saves_by_itself) and self._objective:
            if self._is_time_to_pause(trial):
                return Suspend(trial.id, "to check that it resumes")
            is_done = len(self.before) >= STEPS_TO_SAVE
        else:
            is_done = len(self.before) >= STEPS
        return Stop(trial.id, "the check has seen enough") if is_done else self._run(trial)

    def _is_time_to_pause(self, trial: TrialState) -> bool:
        if self._saves_by_itself and not self._stops_where_told:
            return trial.resumable and self.has_saved and len(self.before) >= _PAUSE_AT
        return self._stops_where_told or len(self.before) >= _steps_before_pause(trial)

    def _run(self, trial: TrialState) -> Run:
        """Let the trial go on to its next evaluation, or to where it is next needed."""
        if not self._stops_where_told:
            wants_save = self._saves_by_itself and bool(self.before) and not self._is_paused
            return Run(trial.id, next_report(trial.position), save=wants_save and self._end is None)
        # Each grant starts such a script again, so it gets as few as possible.
        steps = _STEPS_AFTER_PAUSE if trial.step else _steps_before_pause(trial)
        return Run(trial.id, self._end or trial.step + steps)


def _steps_before_pause(trial: TrialState) -> int:
    return 1 if trial.max_steps == _PAUSE_AT else _PAUSE_AT


class _AutomaticPlan(Plan):
    """A plan that pauses only what the default scheduler would.

    That leaves out a function which saves just to keep its model, and never loads it.
    """

    def spec(self, *arguments: Any, **keywords: Any) -> Spec:
        spec = super().spec(*arguments, **keywords)
        return structs.replace(spec, scheduler=structs.replace(spec.scheduler, automatic=True))


def start_short_run(
    file: SweepFile, config: Config, seed: int, steps: int | None, run: ShortRun, folder: Path
) -> LiveSweep:
    """Start a sweep of one trial on this machine. Of the file's options, it has only the trial's.

    `steps` is the trial's full length, which is left as it is because schedules depend on it.
    """
    given = file.options
    declared, hints = split_request(config)
    space = None if file.space is None else with_mutated(file.space, given)
    options = Options(
        minimize=given.minimize,
        maximize=given.maximize,
        objectives=given.objectives,
        # Under `best`, the checkpoint to resume from would not be the only one.
        score="last" if given.score == "best" else given.score,
        max_steps=steps,
        timeout=given.timeout,
        trial_timeout=given.trial_timeout,
        resources=given.resources if is_local(given) else None,
        constraints=given.constraints,
        initial=(declared | (hinted_values(hints) if space is None else {}),),
        seed=seed,  # Each run of a check then draws the same values.
        trial_seed=seed,
        trials=1,
        workers=1,
        scheduler=run,
        quiet=True,
    )
    is_automatic = isinstance(given.scheduler, Algorithm) and given.scheduler.name == "auto"
    plan = (_AutomaticPlan if is_automatic else Plan)(space, options, file.directory)
    prepared = prepare_target(file.runnable, plan.space, options, file.directory, notes_steps=True)
    return LiveSweep(plan, prepared, folder)


def is_local(options: Options) -> bool:
    """Return True if the options run trials on this machine."""
    return options.executor.name == "local"
