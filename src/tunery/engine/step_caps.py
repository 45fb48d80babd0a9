"""Warns when the `n` of `tn.steps(n)`, and not `max_steps`, is what ends every trial."""

from tunery.engine.sweep_state import SweepState
from tunery.model.configs import flatten
from tunery.model.facts import Warned
from tunery.model.trials import TrialState


class StepCaps:
    def __init__(self, sweep_state: SweepState) -> None:
        self._sweep_state = sweep_state
        self._caps: dict[int, int] = {}
        self._has_warned = False

    def note(self, trial: TrialState, steps: int) -> Warned | None:
        """Notes a trial's `n`. The warning comes early if the first three have the same one."""
        self._caps[trial.id] = steps
        if len(self._caps) != 3 or len(set(self._caps.values())) > 1:
            return None
        is_tuned = steps in flatten(trial.config, self._sweep_state.paths).values()
        has_ended_one = any(self._sweep_state.trial(id).status == "completed" for id in self._caps)
        return self.warning() if has_ended_one and not is_tuned else None

    def warning(self) -> Warned | None:
        if self._has_warned or not self._caps:
            return None
        most, max_steps = max(self._caps.values()), self._sweep_state.spec.max_steps
        if any(trial.step > most for trial in self._sweep_state.trials):
            return None
        self._has_warned = True
        return Warned(
            f"tn.steps(n) ends every trial by step {most}, before `max_steps` ({max_steps}). To "
            f"train for {max_steps} steps, call tn.steps() with no count, or raise the count. "
            f"Otherwise set `max_steps` to {most}."
        )
