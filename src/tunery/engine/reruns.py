"""Creates and schedules reruns: the fresh runs of a confirmation, and longer runs.

The sweep's scheduler never sees them. They run to their end, and pause only where their config has
to change, as that of a population's member did.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

from tunery.engine.confirming import missing_runs
from tunery.engine.lengthening import (
    best_to_go_on,
    ended_by_itself,
    left_unfinished,
    why_it_starts_over,
)
from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.errors import InputError
from tunery.model.interfaces import Decision, Run, Stop, Suspend
from tunery.model.lineage import ancestry_of, original_of
from tunery.model.trials import ENDED, TrialState
from tunery.model.units import format_number
from tunery.model.values import Config, Step


class Reruns:
    """Yields the facts that create reruns, and decides for those that exist.

    The caller must record each yielded fact before it asks for the next.

    Args:
        sweep_state: The state of the sweep.
        length_of: Returns a config's own `max_steps`, if that option is an expression.
    """

    def __init__(self, sweep_state: SweepState, length_of: Callable[[Config], int | None]) -> None:
        self.unfinished: dict[int, TrialState] = {}
        self._sweep_state = sweep_state
        self._length_of = length_of

    def observe(self, fact: facts.Fact, run: TrialState) -> None:
        """Take note of a fact about a rerun."""
        if run.status in ENDED:
            self.unfinished.pop(run.id, None)
        elif isinstance(fact, facts.Created | facts.Reopened):
            self.unfinished[run.id] = run

    def to_confirm(self) -> Iterator[facts.Created]:
        """Yield the fresh runs that the `confirm` option still calls for."""
        for finalist, seed in missing_runs(self._sweep_state):
            yield self._created(finalist, "confirm", seed, f"it confirms trial {finalist.id}")

    def to_lengthen(self, was_cut_short: bool) -> Iterator[facts.Created | facts.Warned]:
        """Yield the longer runs of the best trials.

        If the last run `was_cut_short`, the trials that it had under way get longer runs too.
        """
        sweep_state, spec = self._sweep_state, self._sweep_state.spec
        under_way = [
            t for t in left_unfinished(sweep_state) if was_cut_short and t.status == "pending"
        ]
        for trial in {t.id: t for t in (*best_to_go_on(sweep_state), *under_way)}.values():
            created = self._created(trial, "longer", trial.seed, f"it trains trial {trial.id} on")
            if ended_by_itself(trial):
                yield facts.Warned(
                    f"Trial {trial.id} is not trained longer, since it ended at step "
                    f"{format_number(trial.step)}, before its `max_steps` of {trial.max_steps}."
                )
            elif (created.max_steps or spec.max_steps or 0) > trial.step:
                if why_it_starts_over(trial, spec.target.code) is None:
                    created.parent = trial.id
                yield created

    def decide(self) -> Decision | None:
        """Return the next decision about a rerun, or None if none needs one."""
        sweep_state = self._sweep_state
        for run in self.unfinished.values():
            if run.id in sweep_state.waiting:
                if run.position >= self._end:
                    return Stop(run.id, f"reached max_t ({self._end:g})", completed=True)
                return Suspend(run.id, f"its config changes after step {format_number(run.step)}")
            if run.status == "paused" or run.id in sweep_state.unstarted:
                return self._go_on(run)
        return None

    def _created(
        self, source: TrialState, origin: facts.Origin, seed: int, reason: str
    ) -> facts.Created:
        id, config = len(self._sweep_state.trials) + 1, self._schedule_of(source)[-1][1]
        created = facts.Created(id, config, seed, origin, reason=reason, source=source.id)
        with suppress(InputError):  # The run fails with this error when it is to start.
            created.max_steps = self._length_of(config)
        return created

    def _go_on(self, run: TrialState) -> Run:
        """Run a rerun with the config that is due, until that changes or the training ends."""
        spec, schedule = self._sweep_state.spec, self._schedule_of(run)
        step = run.latest.step if run.latest else 0
        config = [config for start, config in schedule if start <= step][-1]
        changes = [start for start, _ in schedule if start > step]
        ends = [spec.scaled(start, run.max_steps) if spec.length else start for start in changes]
        until = min([*ends, self._end])
        return Run(
            run.id,
            None if until == math.inf else until,
            config=config if len(schedule) > 1 else None,
        )

    def _schedule_of(self, trial: TrialState) -> list[tuple[Step, Config]]:
        """Return the configs that the trial's original had, each with the step it began after."""
        trials, scheduler = self._sweep_state.trials, self._sweep_state.spec.scheduler
        if scheduler.name == "replay" and original_of(trial, trials).origin == "scheduler":
            return [(entry["step"], entry["config"]) for entry in scheduler.arguments["schedule"]]
        ancestry = ancestry_of(trial, trials)
        # On another clock than steps, a run can't be told at which step to pause.
        if self._sweep_state.spec.clock != "step":
            return [(0, ancestry[-1][1].config)]
        return [(start, ancestor.config) for start, ancestor in ancestry]

    @property
    def _end(self) -> Step:
        """Return the position at which the scheduler counts a training as complete, or infinity."""
        spec = self._sweep_state.spec
        arguments = spec.scheduler.arguments
        end: Step | None = arguments.get("max_t") if arguments.get("stop_last_trials") else None
        is_max_steps = spec.clock == "step" and end == spec.max_steps
        return math.inf if end is None or is_max_steps else end
