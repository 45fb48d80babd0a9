"""Applies the `stop` option for the engine. It ends trials or the sweep, under any scheduler."""

from tunery.engine.sweep_state import SweepState
from tunery.model import facts
from tunery.model.interfaces import Stop, StopFunction
from tunery.model.ranking import have_all_run, is_proven, losses, pool_repeats
from tunery.model.spec import Objective, Spec, Stopping
from tunery.model.trials import ENDED, TrialState
from tunery.model.units import counted, format_number
from tunery.model.values import copied
from tunery.numerics.front import Front


class StopRules:
    """Checks the target, the two kinds of plateau, and the user's `stop` function."""

    def __init__(self, spec: Spec, function: StopFunction | None) -> None:
        self._rules = rules = spec.stop
        self._spec = spec
        self._function = function
        self._objective = spec.objective or Objective("", "minimize")
        # A mean over only some folds can't meet the target, and nor can one run of several.
        self._trusts_partial_scores = spec.score in ("last", "best") and spec.repeats == 1
        self._has_no_rules = rules == Stopping()
        self.watches_reports = bool(function or rules.trial_plateau or rules.target is not None)
        """True if a rule has to see every report."""

        self._front = Front()
        self._counted: set[int] = set()
        self._since_gain = 0
        self._has_completed = False
        self._winner: TrialState | None = None

    def observe(self, fact: facts.Fact, sweep_state: SweepState) -> None:
        if self._has_no_rules:
            return
        if isinstance(fact, facts.Released) or (
            isinstance(fact, facts.Ended) and fact.status in ENDED
        ):
            # A released trial may never get an ending.
            runs = sweep_state.runs_of(sweep_state.trial(fact.trial))
            if not runs[0].source and have_all_run(runs, self._spec):
                self._count(runs[0].id, pool_repeats(runs, self._spec))

    def _count(self, first_run: int, judged: TrialState) -> None:
        """Count a config whose runs are all over toward the plateau and the target."""
        spec = self._spec
        is_sound = judged.status in ("completed", "stopped") and None not in judged.scores
        is_whole = spec.repeats == 1 or is_proven(judged, spec)
        if is_sound and is_whole and self._front.add(losses(judged, spec)):
            self._since_gain = 0
        elif first_run not in self._counted and self._has_completed:
            # Until a trial has been trained in full, there is no level to call a plateau.
            self._since_gain += 1
        self._counted.add(first_run)
        if judged.status == "completed" and is_whole:
            self._has_completed = True
            if self._meets_target(judged.score):
                self._winner = self._winner or judged

    def for_trial(self, trial: TrialState) -> Stop | None:
        """Return a `Stop` if a rule ends the trial, or None.

        Call it when the objective is reported.
        """
        metric, step = self._objective.metric, format_number(trial.step)
        # A rerun that ended as soon as it met the target would end on its luckiest value.
        if self._trusts_partial_scores and not trial.source and self._meets_target(trial.score):
            reason = f"{metric} {format_number(trial.score)} at step {step} met the target"
            return Stop(trial.id, reason, completed=True)
        # A rule says that training is done, and the score then says how good the result is.
        is_done = trial.score is not None
        if (patience := self._rules.trial_plateau) and trial.trend:
            peak = max(trial.trend.best_step, trial.inherited)
            is_early = trial.step < (self._spec.min_steps or 0) and is_done
            if trial.step - peak >= patience and not is_early:
                reason = f"{metric} had not improved since step {format_number(peak)}"
                return Stop(trial.id, reason, completed=is_done)
        if self._function and self._function(trial.id, copied(trial.metrics)):
            is_done = is_done or not self._spec.objectives
            return Stop(trial.id, f"the `stop` function said so at step {step}", completed=is_done)
        return None

    def for_sweep(self) -> str | None:
        """Return why the sweep should end now, or None if it should go on."""
        if winner := self._winner:
            whose = "the mean of the config of " if winner.pooled else ""
            return f"{whose}trial {winner.id} met the target of {self._rules.target:g}"
        if (patience := self._rules.plateau) and self._since_gain >= patience:
            what = "the Pareto front" if len(self._spec.objectives) > 1 else self._objective.metric
            unit = "config" if self._spec.repeats > 1 else "trial"
            return f"{what} has not improved in {counted(patience, unit)}"
        return None

    def _meets_target(self, score: float | None) -> bool:
        target = self._rules.target
        return target is not None and self._objective.loss(score) <= self._objective.loss(target)
