"""Decides what the end of an attempt means for its trial and for the sweep.

The engine uses these functions to build `Ended` and `Closed` facts, with the reasons that users
see.
"""

import math
import re
import traceback
from copy import copy
from itertools import islice
from typing import Literal, NamedTuple

from tunery.engine.sweep_state import SweepState
from tunery.model.errors import TuneryError, nearest
from tunery.model.facts import Closed, Ended, Warned
from tunery.model.spec import Spec
from tunery.model.trials import TrialState, as_score
from tunery.model.units import counted, format_number
from tunery.model.values import Metrics, flatten

_WORD = re.compile(r"[^\W_]+")

# A machine that runs out of memory kills just as a person or a batch system does. Only repetition
# without progress tells them apart.
_MOST_KILLS = 3


class AttemptExit(NamedTuple):
    """How an attempt ended, as its worker or its executor saw it."""

    kind: Literal["returned", "stopped", "halted", "failed", "killed", "lost"]
    """`stopped` is by `tn.stop`, `halted` is on the engine's order, and `killed` is by a signal.

    `lost` means that the checkpoint which the attempt was to resume from is missing or damaged.
    """
    reason: str = ""
    """The cause. If the attempt returned, this is advice on how to report a missing objective."""
    error: str = ""
    """The traceback, or the end of a command's output."""
    result: Metrics | None = None
    """The metrics that the function returned."""
    by_itself: bool = False
    """True if the program ended before an order to halt could reach it."""
    is_fatal: bool = False
    """True if every trial is likely to fail in the same way."""


def ending_for_exit(trial: TrialState, exit: AttemptExit, spec: Spec) -> Ended:
    """Return the `Ended` fact for an attempt's exit, given any order to halt that it had."""
    halt = None if exit.by_itself or exit.is_fatal else trial.halt
    has_saved = trial.latest is not None and trial.latest.step >= trial.step
    if trial.is_resizing and exit.kind != "halted" and not has_saved:
        halt = None  # Otherwise a trial that fails whenever it saves would be resized for ever.
    # An error after an order to halt means that the requested checkpoint could not be written.
    could_not_save = exit.kind == "failed" and halt and halt.save and halt.outcome != "interrupted"
    has_ended_itself = exit.kind in ("returned", "stopped")
    if halt and not could_not_save and (halt.is_final or not has_ended_itself):
        if (
            halt.outcome == "completed"
            and trial.others
            and (missing := _why_objective_is_missing(trial.metrics, spec))
        ):
            return Ended(trial.id, "failed", f"{halt.reason}, but {missing}")
        return ending_for_halt(trial)
    if exit.kind == "returned":
        return _completion(trial, exit, spec)
    if exit.kind == "stopped":
        return Ended(trial.id, "stopped", exit.reason)
    if exit.kind == "failed":
        return _failure(trial, exit.reason, exit.error, spec)
    if exit.kind == "lost":
        return Ended(trial.id, "interrupted", _interruption_reason(trial, exit.reason))
    if trial.kills + 1 >= _MOST_KILLS:
        reason = f"{exit.reason}, {_MOST_KILLS} times in a row with no checkpoint between"
        if "out of memory" not in reason:
            reason += ". It may have run out of memory"
        return Ended(trial.id, "failed", reason, exit.error, killed=True)
    return Ended(trial.id, "interrupted", _interruption_reason(trial, exit.reason), killed=True)


def ending_for_halt(trial: TrialState) -> Ended:
    """Return the `Ended` fact for an attempt that obeyed a halt, or died with its controller."""
    halt = trial.halt
    if halt and halt.outcome != "interrupted":
        return Ended(trial.id, halt.outcome, halt.reason)
    cause = halt.reason if halt else "the controller was killed"
    return Ended(trial.id, "interrupted", _interruption_reason(trial, cause))


def final_score(ended: Ended, trial: TrialState, spec: Spec) -> Ended:
    """Fill in the fact's scores, step and metrics from the trial, and return it.

    An objective that the function returned overrides the reported one.
    """
    ended.score, ended.others = trial.score, trial.others
    ended.step, ended.metrics = trial.step, dict(trial.metrics)
    if trial.trend and trial.trend.count:
        ended.trend = copy(trial.trend)
    if (result := ended.result) and spec.objectives:
        ended.score, *others = (
            as_score(result.get(objective.metric, reported))
            for objective, reported in zip(spec.objectives, trial.scores, strict=True)
        )
        ended.others = tuple(others)
    return ended


def abort_if_all_failed(sweep_state: SweepState) -> Closed | None:
    """Return a fact that aborts the sweep if its first trials have all failed, or else None.

    These are the first by id. The first to end would say little, since failures are quick.
    """
    count = sweep_state.spec.abort_after * sweep_state.spec.repeats
    own = (trial for trial in sweep_state.trials if trial.origin != "imported")
    first = list(islice(own, count))
    if not 0 < count <= len(first) or any(trial.status != "failed" for trial in first):
        return None
    if any(trial.status == "completed" for trial in own):
        return None
    return Closed(f"the first {counted(count, 'trial')} failed", "aborted")


def why_finished(sweep_state: SweepState, is_used_up: bool) -> str:
    """Return why a sweep has nothing left to run. `is_used_up` means that no config is left."""
    count = sweep_state.originals
    if sweep_state.children:
        return (
            f"the population of {count} has finished, "
            f"after {counted(sweep_state.children, 'exploit')}"
        )
    is_used_up = is_used_up and count != sweep_state.spec.trials
    if is_used_up and sweep_state.spec.omits_space and not sweep_state.spec.paths:
        return "there is nothing to tune, since it has no `space` and no trial called tn.suggest"
    if is_used_up and sweep_state.spec.search.is_own and sweep_state.spec.expected != count:
        return f"the searcher had no more configs after {counted(count, 'trial')}"
    if is_used_up and sweep_state.spec.constraints and sweep_state.spec.expected != count:
        return f"no more configs that meet the constraints were found, after {count}"
    if is_used_up:
        per_config = (
            f", {sweep_state.spec.repeats} for each config" if sweep_state.spec.repeats > 1 else ""
        )
        return f"the space is used up after {counted(count, 'trial')}{per_config}"
    if count < (sweep_state.spec.trials or math.inf):
        return f"the scheduler asked for no more than {counted(count, 'trial')}"
    return f"the budget of {counted(count, 'trial')} is used"


def _interruption_reason(trial: TrialState, cause: str) -> str:
    if trial.latest:
        return f"{cause}; it can go on from step {format_number(trial.latest.step)}"
    return f"{cause}; it has no checkpoint, and would start over"


def _completion(trial: TrialState, exit: AttemptExit, spec: Spec) -> Ended:
    """Return the ending of an attempt that returned. It fails if an objective is missing."""
    metrics = trial.metrics | exit.result if exit.result else trial.metrics
    if missing := _why_objective_is_missing(metrics, spec, exit.reason):
        return _failure(trial, missing, exit.error, spec)
    reason = f"reached max_steps ({trial.max_steps})" if trial.is_at_end else "ran to its end"
    for objective, score in zip(spec.objectives, trial.scores, strict=False):
        if score is None and objective.metric not in (exit.result or ()):
            reason += f", but has no score: {objective.metric} was NaN or infinite"
            break
    return Ended(trial.id, "completed", reason, result=exit.result)


def _failure(trial: TrialState, reason: str, error: str, spec: Spec) -> Ended:
    return Ended(trial.id, "failed", reason, error, retry=trial.failures < spec.retries)


def _why_objective_is_missing(seen: Metrics, spec: Spec, advice: str = "") -> str | None:
    """Return a message about the first objective that is not in `seen`, or None if all are."""
    wanted = [objective.metric for objective in spec.objectives]
    if (metric := next((name for name in wanted if name not in seen), None)) is None:
        return None
    if not seen:
        fix = advice or "A function must return or report it, and a command must print it"
        return f"never gave {metric!r} or any other metric. {fix}"
    near = _near_names(metric, [name for name in seen if name not in wanted])
    names = ", ".join(sorted(seen, key=lambda name: name not in near)[:20])
    fix = "Report it too" if len(wanted) > 1 else "Make one of those the objective, or report it"
    guess = " or ".join(map(repr, near))
    fix = f"Did you mean {guess}? {advice}".rstrip() if near else advice or fix
    return f"never gave {metric!r}, only: {names}. {fix}"


def _near_names(metric: str, names: list[str]) -> list[str]:
    """Return the names that have all of a metric's words, or else the one that is most like it."""
    words = set(_WORD.findall(metric.lower()))
    longer = [name for name in names if words and words <= set(_WORD.findall(name.lower()))]
    return longer[:5] or list(filter(None, [nearest(metric, names)]))


def closed_by_error(error: Exception, culprit: str) -> Closed:
    """Return the fact that closes a sweep after an error in `culprit`, such as "the searcher"."""
    if isinstance(error, TuneryError):
        return Closed(str(error).removesuffix("."), "refused")
    reason = f"{culprit} raised {type(error).__name__}: {error}. Fix it and run again to go on"
    return Closed(reason, "refused", "".join(traceback.format_exception(error)))


class StepCaps:
    """Warns once if the `n` in `tn.steps(n)` keeps every trial from reaching `max_steps`."""

    def __init__(self, sweep_state: SweepState) -> None:
        self._sweep_state = sweep_state
        self._caps: dict[int, int] = {}
        self._has_warned = False

    def note(self, trial: TrialState, steps: int) -> Warned | None:
        """Remember a trial's `n`. Return the warning early if the first three have the same one."""
        self._caps[trial.id] = steps
        if len(self._caps) != 3 or len(set(self._caps.values())) > 1:
            return None
        is_tuned = steps in flatten(trial.config, self._sweep_state.paths).values()
        has_ended_one = any(self._sweep_state.trial(id).status == "completed" for id in self._caps)
        return self.warning() if has_ended_one and not is_tuned else None

    def warning(self) -> Warned | None:
        """Return the warning, or None if it doesn't apply or was given before."""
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
