"""The base classes and helpers of the built-in schedulers.

A scheduler is a dataclass. Its fields that are made with `argument` are the arguments that users
can give it. A trial's position is its progress on the scheduler's clock, which is usually steps. A
rung is a position at which trials are compared. A loss is a score turned so that lower is better.
"""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, NamedTuple

from msgspec import Meta

from tunery.model.errors import InputError
from tunery.model.interfaces import Create, Decision, Run, Stop, View, Warn
from tunery.model.registry import argument
from tunery.model.spec import Objective
from tunery.model.trials import TrialState
from tunery.model.units import format_duration, format_number
from tunery.model.values import Step
from tunery.space.space import Space

Positive = Annotated[int, Meta(gt=0)] | Annotated[float, Meta(gt=0, lt=1e18)]
NonNegative = Annotated[int, Meta(ge=0)] | Annotated[float, Meta(ge=0, lt=1e18)]

_UNKNOWN_AT_RUNG = (
    "so early stopping can't weigh it there. If it can be known by then, give it with"
)
"""Part of a warning. A resumed sweep looks for these words, so that it doesn't warn again."""
_RAY_CLOCKS = {"training_iteration": "step", "time_total_s": "time"}
"""Ray Tune's values of `time_attr`, which are accepted too."""


class SchedulerContext(NamedTuple):
    """The settings of the sweep that a built-in scheduler is made with."""

    space: Space
    objective: Objective | None
    max_steps: int | None
    others: tuple[Objective, ...] = ()
    """The objectives after the first."""
    min_steps: int | None = None
    """The engine lets no trial be judged before this step, unless the trial reports NaN."""
    length: str | None = None
    """The expression that gives each trial its own length. `max_steps` is then the greatest."""
    learns_length: bool = False
    """True under `max_steps: auto`."""


@dataclass(kw_only=True)
class ComparingScheduler:
    """A scheduler that compares trials by the objective, at points on a clock.

    The clock is what `time_attr` names: steps, seconds or a metric. A subclass sets `name`, and
    writes `observe` and `decide`. It may use the members here that start with an underscore, such
    as `_objective` to compare scores and `_result` to word a reason.
    """

    name: ClassVar[str]
    """The scheduler's name in `SCHEDULERS`, for messages."""
    weighs_all_objectives: ClassVar[bool] = False
    """False if it uses only the first of several objectives. The user is then warned."""

    context: SchedulerContext = field(repr=False)
    time_attr: Annotated[str, Meta(min_length=1)] = argument(
        "step", "The clock for the other arguments: step, time or a metric's name"
    )

    def __post_init__(self) -> None:
        if self.context.objective is None:
            raise InputError(
                f"{self.name} compares trials by a metric. Set `minimize` or `maximize`."
            )
        self._objective = self.context.objective
        self.warning: str | None = None
        """A warning about the arguments, which is shown when the sweep starts."""
        self._may_warn = bool(self.context.others)
        self.time_attr = _RAY_CLOCKS.get(self.time_attr, self.time_attr)

    def _check_start(self, argument: str, first: Step) -> None:
        """Set `warning` if the first comparison, at `first`, comes too late for any trial.

        It is not an error, because the user may be trying things out with a short run.
        """
        max_steps = self.context.max_steps
        if self.time_attr == "step" and max_steps and first >= max_steps and first > 1:
            self.warning = (
                f"{self.name} will judge no trial: its `{argument}` is {first} steps, and "
                f"`max_steps` is {max_steps}. Lower it, or set `time_attr` to `time` for seconds."
            )

    def _require_max_steps(self) -> int:
        if self.context.max_steps is None:
            raise InputError(
                f"{self.name} needs the length of a full training. Set `max_steps` to a number."
            )
        return self.context.max_steps

    def _note_warning(self, text: str) -> None:
        """Remember that `_warn_of_unknown` has warned, if this recorded warning is its own."""
        self._may_warn &= _UNKNOWN_AT_RUNG not in text

    def _warn_of_unknown(self, trial: TrialState) -> Warn | None:
        """Warn, once in a sweep, if a later objective is missing where a trial is judged."""
        for objective in self.context.others if self._may_warn else ():
            if objective.metric not in trial.metrics:
                unknown = f"{objective.metric} is not known at {self._where(trial)}"
                return Warn(f"{unknown}, {_UNKNOWN_AT_RUNG} {self._objective.metric} or before.")
        return None

    def _at(self, position: Step) -> str:
        """Format a position on the scheduler's clock, such as "step 3"."""
        if self.time_attr == "time":
            return format_duration(position)
        return f"{self.time_attr} {format_number(position)}"

    def _where(self, trial: TrialState) -> str:
        """Return how far the trial is, such as "step 3", or "step 3 of 9" where lengths differ."""
        if self.context.length and self.time_attr == "step":
            return f"step {format_number(trial.step)} of {trial.max_steps}"
        return self._at(trial.position)

    def _result(self, trial: TrialState) -> str:
        """Format the trial's score and position, such as "loss 0.91 at step 3"."""
        if trial.score is None:
            return f"{self._objective.metric} was NaN or infinite at {self._where(trial)}"
        return f"{self._objective.metric} {format_number(trial.score)} at {self._where(trial)}"


@dataclass(kw_only=True)
class HalvingScheduler(ComparingScheduler):
    """A successive halving scheduler, whose trials pass through rungs on the way to `max_t`."""

    max_t: Positive | None = argument(
        None, "Where a trial counts as completed. By default, max_steps"
    )
    stop_last_trials: bool = argument(True, "If false, trials go on past max_t unjudged")

    def __post_init__(self) -> None:
        super().__post_init__()
        max_steps = self.context.max_steps if self.time_attr == "step" else None
        if self.time_attr == "step" and self.max_t is None:
            self.max_t = self._require_max_steps()
        if max_steps and self.max_t and self.max_t > max_steps:
            raise InputError(f"no trial gets past `max_steps`, which is {max_steps}.", ("max_t",))
        min_steps = self.context.min_steps
        ends_on_steps = self.time_attr == "step" and self.stop_last_trials
        if ends_on_steps and self.max_t and self.max_t < (min_steps or 0):
            raise InputError(
                f"it would end trials before `min_steps`, which is {min_steps}. Raise it, or "
                "lower `min_steps`.",
                ("max_t",),
            )
        # At `max_steps` a trial ends by itself.
        self._end = self.max_t if self.stop_last_trials and self.max_t != max_steps else None

    def _complete_at_end(self, trial: TrialState) -> Stop | None:
        """Return the decision that completes the trial if it has reached `max_t`, or else None."""
        if self._end is None or trial.position < self._end:
            return None
        where = self._where(trial) if self.context.length else self._at(self._end)
        return Stop(trial.id, f"reached max_t ({where})", completed=True)


def start_next(view: View, until: Step | None = None) -> Decision | None:
    """Return the decision that runs the next unstarted trial to `until`, or that creates one.

    Return None if no further trial should start now.
    """
    # Too many trials at once would share a small budget, and none would complete.
    if until is not None and view.running and view.left.trainings < view.running + 1:
        return None
    if trial := view.unstarted:
        return Run(trial.id, until)
    return Create() if view.can_create else None
